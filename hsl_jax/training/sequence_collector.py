"""Collects fixed-length sequences from environments that reset as their episodes end."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, Key, PyTree

from hsl_jax.algorithms.base import Algorithm, Model
from hsl_jax.data.packing import Tiling
from hsl_jax.data.replay import ReplayBuffer
from hsl_jax.data.sequence_batch import SequenceBatch
from hsl_jax.data.trajectories import Positions, Sequences
from hsl_jax.envs.base import Environment, Frame
from hsl_jax.envs.rowwise import Rows, RowwiseEnvironment
from hsl_jax.ops import data_parallel
from hsl_jax.ops.control_flow import tree_where
from hsl_jax.steps import Inputs, observe
from hsl_jax.training.collector import (
    Collector,
    EpisodeTotals,
    Rollout,
    allocate_decisions,
    allocate_like,
    assert_decision_shape,
)


class RunningEpisodes(NamedTuple):
    """The episode in progress in each environment. Every leaf leads with B."""

    env_state: Rows
    frame: Frame
    memory: PyTree
    last_action: Int[Array, "B N"]
    time: Int[Array, " B"]
    total_reward: Float[Array, " B"]
    is_over: Bool[Array, " B"]
    """`frame` is the episode's final one. It takes a position, and then the environment resets."""


class CollectorState(NamedTuple):
    episodes: RunningEpisodes
    lookback: Positions | None
    """The last `Algorithm.lookback` positions, with leaves of shape [B, P, ...]."""


class SequenceCollector(Collector):
    """A rollout takes `sequence_length` positions in each environment.

    The policy also acts on the position after those, without effect, so that the bootstrap there
    has a decision and extras like any other.
    """

    def __init__(self, env: Environment, algorithm: Algorithm, tiling: Tiling) -> None:
        super().__init__(env, algorithm, tiling)
        assert self.config.sequence_length is not None
        self.length = self.config.sequence_length
        self.lookback = min(algorithm.lookback, env.spec.max_steps)
        self.rowwise = RowwiseEnvironment(env)

    def init(self, key: Key[Array, ""]) -> CollectorState:
        count = self.config.num_envs
        episodes = self._start_episodes(*self.rowwise.reset(jax.random.split(key, count)))
        lookback = self._allocate_positions(count, self.lookback) if self.lookback else None
        return CollectorState(episodes, lookback)

    def allocate(self, count: int) -> Sequences:
        positions = self._allocate_positions(count, self.lookback + self.length + 1)
        return Sequences(positions, self.algorithm.initial_memory(count))

    def collect(
        self,
        state: CollectorState,
        model: Model,
        key: Key[Array, ""],
        active: Bool[Array, ""],
        epsilon: Float[Array, ""],
    ) -> tuple[CollectorState, Rollout]:
        def collect_shard(episodes: RunningEpisodes, keys: Key[Array, "B 3 T"]) -> PyTree:
            act_keys, env_keys, reset_keys = keys.transpose(1, 2, 0)
            # All resets at once: inside the loop they would add kernels to every step.
            resets = jax.vmap(self.rowwise.reset)(reset_keys)
            advances = active & (np.arange(self.length + 1) < self.length)

            def step(carry: tuple[RunningEpisodes, EpisodeTotals], inputs: tuple) -> PyTree:
                episodes, position, totals = self._step(model, epsilon, carry[0], *inputs)
                # Each output costs a kernel in every step, and this one follows from another.
                position = position._replace(last_action=None)  # type: ignore[arg-type]
                return (episodes, jax.tree.map(jnp.add, carry[1], totals)), position

            zeros = jnp.zeros_like(episodes.time)
            carry = episodes, EpisodeTotals(zeros, zeros, zeros.astype(jnp.float32), zeros, zeros)
            carry, positions = jax.lax.scan(step, carry, (act_keys, env_keys, resets, advances))
            action = positions.decisions.action
            last_action = jnp.append(
                episodes.last_action[None].astype(action.dtype), action[:-1], 0
            )
            positions = positions._replace(last_action=last_action)
            return *carry, jax.tree.map(lambda x: x.swapaxes(0, 1), positions)

        keys = jax.random.split(key, (self.config.num_envs, 3, self.length + 1))
        episodes, totals, positions = data_parallel.map_shards(collect_shard, state.episodes, keys)
        step_count = active * positions.is_step[:, :-1].sum()

        lookback = state.lookback
        if lookback is not None:
            positions = jax.tree.map(lambda *x: jnp.concatenate(x, axis=1), lookback, positions)
            latest = jax.tree.map(lambda x: x[:, self.length : -1], positions)
            lookback = tree_where(active, latest, lookback)
        sequences = Sequences(positions, state.episodes.memory)
        keep = jnp.full(self.config.num_envs, active)
        return CollectorState(episodes, lookback), Rollout(sequences, keep, step_count, totals)

    def make_batch(self, buffer: ReplayBuffer, slots: Int[Array, " batch_size"]) -> SequenceBatch:
        return SequenceBatch(self.env, buffer.read(slots), self.lookback, self.config.reward_scale)

    def _step(
        self,
        model: Model,
        epsilon: Float[Array, ""],
        episodes: RunningEpisodes,
        act_keys: Key[Array, " B"],
        env_keys: Key[Array, " B"],
        reset: tuple[Rows, Frame],
        advances: Bool[Array, ""],
    ) -> tuple[RunningEpisodes, Positions, EpisodeTotals]:
        obs, state, available, alive = observe(self.env, episodes.frame)
        inputs = Inputs(obs, available, alive, episodes.last_action, episodes.time, state=state)
        memory, decision, extras = self.algorithm.act_for_training(
            model, episodes.memory, inputs, act_keys, epsilon
        )
        assert_decision_shape(decision, inputs)
        running = advances & ~episodes.is_over
        env_state, frame, outcome = self.rowwise.step(
            episodes.env_state, decision.action, env_keys, running
        )

        time, total_reward = episodes.time + 1, episodes.total_reward + outcome.reward
        dropped = running & outcome.dropped
        stepped = running & ~dropped
        ended = stepped & (
            outcome.terminated | outcome.timed_out | (time == self.env.spec.max_steps)
        )
        terminal = ended & (outcome.terminated | (not self.config.bootstrap_timeouts))
        is_over = ended & (~terminal | self.algorithm.reads_next_obs)
        continued = RunningEpisodes(
            env_state, frame, memory, decision.action, time, total_reward, is_over
        )
        resets = episodes.is_over | dropped | (ended & ~is_over)
        next_episodes = tree_where(resets, self._start_episodes(*reset), continued)

        position = Positions(
            frames=episodes.frame,
            decisions=decision,
            last_action=episodes.last_action,
            time=episodes.time,
            reward=jnp.where(stepped, outcome.reward, 0),
            is_step=~episodes.is_over & ~dropped,
            terminal=terminal,
            extras=extras,
        )
        stored = jax.eval_shape(lambda: self._allocate_positions(1, 1))
        position = jax.tree.map(lambda x, like: x.astype(like.dtype), position, stored)
        totals = EpisodeTotals(
            ended, ended & outcome.won, jnp.where(ended, total_reward, 0), ended * time, dropped
        )
        return tree_where(advances, next_episodes, episodes), position, totals

    def _start_episodes(self, env_state: Rows, frame: Frame) -> RunningEpisodes:
        count = len(jax.tree.leaves(frame)[0])
        return RunningEpisodes(
            env_state=env_state,
            frame=frame,
            memory=self.algorithm.initial_memory(count),
            last_action=jnp.full((count, self.env.spec.num_agents), -1, jnp.int32),
            time=jnp.zeros(count, jnp.int32),
            total_reward=jnp.zeros(count),
            is_over=jnp.zeros(count, bool),
        )

    def _allocate_positions(self, *shape: int) -> Positions:
        decisions = allocate_decisions(self.algorithm, shape)
        return Positions(
            frames=allocate_like(self.rowwise.frame_shapes, shape),
            decisions=decisions,
            last_action=decisions.action,
            time=jnp.zeros(shape, jnp.int32),
            reward=jnp.zeros(shape),
            is_step=jnp.zeros(shape, bool),
            terminal=jnp.zeros(shape, bool),
            extras=allocate_like(self.algorithm.allocate_step_extras(1), shape),
        )

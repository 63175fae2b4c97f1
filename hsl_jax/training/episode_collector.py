"""Runs whole episodes, for training and for evaluation."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, Key, PyTree

from hsl_jax.algorithms.base import Algorithm, Model
from hsl_jax.algorithms.choice import split_keys
from hsl_jax.data.episode_batch import EpisodeBatch
from hsl_jax.data.replay import ReplayBuffer
from hsl_jax.data.trajectories import Episodes
from hsl_jax.envs.base import Environment, Observation
from hsl_jax.envs.rollout import EpisodeState, reset_episodes, step_episodes
from hsl_jax.ops import data_parallel
from hsl_jax.ops.control_flow import mask_leaves, max_over_seeds, tree_where
from hsl_jax.steps import Inputs
from hsl_jax.training.collector import (
    Collector,
    EpisodeTotals,
    Rollout,
    allocate_decisions,
    allocate_like,
    assert_decision_shape,
)


class EpisodeMetrics(NamedTuple):
    """The outcome of each episode."""

    complete: Bool[Array, " B"]
    """The episode ended, and was neither inactive nor dropped."""
    won: Bool[Array, " B"]
    total_reward: Float[Array, " B"]
    length: Int[Array, " B"]
    skill_steps: Int[Array, "B N K"]
    """The steps that each living agent spent in each skill."""


class RolloutCarry(NamedTuple):
    time: Int[Array, ""]
    state: EpisodeState
    memory: PyTree
    last_action: Int[Array, "B N"]
    episodes: Episodes
    metrics: EpisodeMetrics


class EpisodeCollector(Collector):
    """A rollout runs one episode to its end in each environment, so no state carries over."""

    def allocate(self, count: int) -> Episodes:
        return allocate_episodes(self.env, self.algorithm, count)

    def collect(
        self,
        state: None,
        model: Model,
        key: Key[Array, ""],
        active: Bool[Array, ""],
        epsilon: Float[Array, ""],
    ) -> tuple[None, Rollout]:
        keys = jax.random.split(key, self.config.num_envs)
        episodes, metrics = collect_episodes(
            self.env, self.algorithm, model, keys, jnp.full(len(keys), active), epsilon
        )
        keep = metrics.complete
        sums = mask_leaves(keep, (metrics.won, metrics.total_reward, metrics.length))
        totals = EpisodeTotals(keep, *sums, active & ~keep)
        episodes = episodes._replace(length=totals.length, timed_out=episodes.timed_out & keep)
        return None, Rollout(episodes, keep, totals.length.sum(), totals)

    def make_batch(self, buffer: ReplayBuffer, slots: Int[Array, " batch_size"]) -> EpisodeBatch:
        return EpisodeBatch(
            self.env,
            buffer,
            slots,
            self.tiling,
            self.config.reward_scale,
            self.config.bootstrap_timeouts,
            self.algorithm.initial_memory,
        )


def collect_episodes(
    env: Environment,
    algorithm: Algorithm,
    model: Model,
    keys: Key[Array, " B"],
    active: Bool[Array, " B"],
    epsilon: Float[Array, ""] | float | None,
) -> tuple[Episodes, EpisodeMetrics]:
    """One episode for each active key. An episode depends only on its key and the policy.

    With `epsilon` None, the policy is being evaluated.
    """

    def act(memory: PyTree, inputs: Inputs, keys: Key[Array, " B"]) -> PyTree:
        if epsilon is not None:
            return algorithm.act_for_training(model, memory, inputs, keys, epsilon)
        extras = algorithm.allocate_step_extras(len(keys))
        return *algorithm.act(model, memory, inputs._replace(state=None), keys, 0.0), extras

    return data_parallel.map_shards(partial(_run_episodes, env, algorithm, act), keys, active)


def _run_episodes(
    env: Environment,
    algorithm: Algorithm,
    act: Callable[..., PyTree],
    keys: Key[Array, " B"],
    active: Bool[Array, " B"],
) -> tuple[Episodes, EpisodeMetrics]:
    spec, count = env.spec, len(keys)

    def derive_step_keys(time: Array | int) -> Key[Array, "2 B"]:
        return split_keys(jax.vmap(jax.random.fold_in, (0, None))(keys, time))

    def write_step(history: PyTree, time: Array | int, values: PyTree, mask: Array) -> PyTree:
        return jax.tree.map(
            lambda old, new: jax.lax.dynamic_update_index_in_dim(
                old, new.astype(old.dtype), time, 1
            ),
            history,
            mask_leaves(mask, values),
        )

    def run_policy(
        carry: RolloutCarry, keys: Key[Array, " B"], observation: Observation
    ) -> tuple[Array, PyTree]:
        obs, state, available, alive = observation
        time, state = jnp.full(count, carry.time), state * env.state_scale
        inputs = Inputs(obs, available, alive, carry.last_action, time, state=state)
        memory, decision, extras = act(carry.memory, inputs, keys)
        assert_decision_shape(decision, inputs)
        return decision.action, (memory, decision, extras, alive)

    def update_final_extras(carry: RolloutCarry, extras: PyTree) -> PyTree:
        # An episode's length equals the time until the iteration after its last step.
        stored, is_current = carry.episodes.final_extras, carry.episodes.length == carry.time
        return None if stored is None else tree_where(is_current, extras, stored)

    def step(carry: RolloutCarry) -> RolloutCarry:
        time, episodes, metrics = carry.time, carry.episodes, carry.metrics
        running, (act_keys, env_keys) = carry.state.running, derive_step_keys(time + 1)
        state, outcome, (memory, decision, extras, alive) = step_episodes(
            env, carry.state, partial(run_policy, carry, act_keys), env_keys
        )
        ended = running & (outcome.terminated | outcome.timed_out | (time + 1 == spec.max_steps))
        episodes = Episodes(
            frames=write_step(episodes.frames, time + 1, state.frame, running),
            decisions=write_step(episodes.decisions, time, decision, running),
            reward=write_step(episodes.reward, time, outcome.reward, running),
            length=episodes.length + running,
            timed_out=episodes.timed_out | (ended & ~outcome.terminated),
            extras=write_step(episodes.extras, time, extras, running),
            final_extras=update_final_extras(carry, extras),
        )
        skill_steps = metrics.skill_steps
        if decision.skill is not None:
            in_skill = decision.skill[..., None] == jnp.arange(algorithm.num_skills)
            skill_steps += in_skill & (alive & running[:, None])[..., None]
        metrics = EpisodeMetrics(
            complete=metrics.complete | (ended & ~outcome.dropped),
            won=metrics.won | (ended & outcome.won),
            total_reward=metrics.total_reward + jnp.where(running, outcome.reward, 0),
            length=episodes.length,
            skill_steps=skill_steps,
        )
        state = state._replace(running=state.running & ~ended)
        return RolloutCarry(time + 1, state, memory, decision.action, episodes, metrics)

    state = reset_episodes(env, derive_step_keys(0)[1], active)
    episodes = allocate_episodes(env, algorithm, count)
    initial = RolloutCarry(
        time=jnp.int32(0),
        state=state,
        memory=algorithm.initial_memory(count),
        last_action=jnp.full((count, spec.num_agents), -1),
        episodes=episodes._replace(frames=write_step(episodes.frames, 0, state.frame, active)),
        metrics=EpisodeMetrics(
            complete=jnp.zeros(count, bool),
            won=jnp.zeros(count, bool),
            total_reward=jnp.zeros(count),
            length=episodes.length,
            skill_steps=jnp.zeros((count, spec.num_agents, algorithm.num_skills), jnp.int32),
        ),
    )
    final = jax.lax.while_loop(
        lambda carry: max_over_seeds(carry.state.running.any()), step, initial
    )
    if final.episodes.final_extras is None:
        return final.episodes, final.metrics
    # The loop has not acted on the last frame of the longest episodes.
    with jax.default_matmul_precision("highest"):
        observation = env.observe(final.state.frame)
    _, (_, _, extras, _) = run_policy(final, derive_step_keys(final.time + 1)[0], observation)
    return final.episodes._replace(final_extras=update_final_extras(final, extras)), final.metrics


def allocate_episodes(env: Environment, algorithm: Algorithm, count: int) -> Episodes:
    """Zeros in the shape of `count` episodes."""
    shape = (count, env.spec.max_steps)
    _, frame = jax.eval_shape(
        lambda: env.reset(jax.random.split(jax.random.key(0), 1), jnp.ones(1, bool))
    )
    return Episodes(
        frames=allocate_like(frame, (count, env.spec.max_steps + 1)),
        decisions=allocate_decisions(algorithm, shape),
        reward=jnp.zeros(shape),
        length=jnp.zeros(count, jnp.int32),
        timed_out=jnp.zeros(count, bool),
        extras=allocate_like(algorithm.allocate_step_extras(1), shape),
        final_extras=(
            algorithm.allocate_step_extras(count) if algorithm.config.bootstrap_timeouts else None
        ),
    )

"""A batch of whole episodes, packed into rows."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, Key, PyTree

from hsl_jax.data.batch import Batch, RecurrentFunction, StepFunction
from hsl_jax.data.packing import Tiling, pack_episodes
from hsl_jax.data.replay import ReplayBuffer
from hsl_jax.envs.base import Environment, Observation
from hsl_jax.ops import data_parallel
from hsl_jax.ops.control_flow import (
    mask_leaves,
    merge_leading_axes,
    scan_dynamic_length,
    tree_where,
)
from hsl_jax.steps import Inputs, Steps, observe_steps


class EpisodeBatch(Batch):
    """Episodes packed end to end into B rows of T positions.

    `unroll` and `map` rebuild observations a block at a time, and skip the empty end of the rows.
    An episode whose time-out bootstraps takes one more position, for its last observation.
    """

    def __init__(
        self,
        env: Environment,
        replay: ReplayBuffer,
        slots: Int[Array, " episodes"],
        tiling: Tiling,
        reward_scale: Float[Array, ""] | float,
        bootstrap_timeouts: bool,
        initial_memory: Callable[[int], PyTree],
    ) -> None:
        self._env, self._replay, self._slots = env, replay, slots
        self._tiling, self._reward_scale = tiling, reward_scale
        self.lengths: Int[Array, " episodes"] = replay.storage.length[replay.get_index(slots)]
        bootstraps = replay.storage.timed_out[replay.get_index(slots)] & bootstrap_timeouts
        packing = pack_episodes(
            self.lengths + bootstraps, env.spec.max_steps + bootstrap_timeouts, tiling
        )
        packing = data_parallel.get_shard(packing, axis=1)
        steps_left = self.lengths[packing.episode] - packing.time

        self.episode, self.time = packing.episode, packing.time
        self.valid = packing.filled & (steps_left > 0)
        self.cut = packing.filled & (steps_left == 0)
        self.terminal = (steps_left == 1) & ~bootstraps[packing.episode]
        self.boundary = jnp.zeros_like(self.valid)
        self.reward = jnp.where(self.valid, self._read_reward(packing.episode, packing.time), 0)
        self.memory = initial_memory(self.time.shape[1])
        self._block_count = -(-packing.filled.sum(axis=0).max() // tiling.block)

    def map(
        self,
        function: StepFunction,
        weights: PyTree,
        where: Bool[Array, "T B"],
        values: PyTree = None,
        one_in: int = 1,
        evenly_spaced: bool = False,
    ) -> PyTree:
        size = min(max(self._tiling.flat_block // one_in, 16), where.size)
        capacity = -(-where.size // size) * size
        rank = jnp.cumsum(where.ravel()) - 1
        indices = (
            jnp.zeros(capacity, jnp.int32)
            .at[jnp.where(where.ravel(), rank, capacity)]
            .set(jnp.arange(where.size), mode="drop")
        )
        blocks = jax.tree.map(
            lambda x: x.reshape(-1, *x.shape[2:])[indices.reshape(-1, size)],
            (self.episode, self.time, values),
        )
        outputs = scan_dynamic_length(
            lambda weights, _, block: (
                None,
                function(weights, self.steps_at(*block[:2]), block[2]),
            ),
            weights,
            None,
            blocks,
            rank[-1] // size + 1,
        )
        outputs = jax.tree.map(
            lambda x: x.reshape(-1, *x.shape[2:])[rank.reshape(where.shape)], outputs
        )
        return mask_leaves(where, outputs)

    def episode_means(self, values: Float[Array, "T B"]) -> Float[Array, " batch_size"]:
        values = jnp.where(self.valid, jax.lax.stop_gradient(values), 0)
        totals = jnp.zeros(len(self.lengths)).at[self.episode].add(values)
        return data_parallel.sum_replicas(totals) / jnp.maximum(self.lengths, 1)

    def sample_steps(self, key: Key[Array, ""], stride: int) -> Bool[Array, "T B"]:
        offset = jax.random.randint(key, self.lengths.shape, 0, stride)[self.episode]
        return self.valid & (self.time % stride == offset)

    def steps_at(self, episode: Int[Array, "*B"], time: Int[Array, "*B"]) -> Steps:
        storage, length = self._replay.storage, self.lengths[episode]

        def observe_at(time: Array) -> Observation:
            return observe_steps(self._env, self._read(storage.frames, episode, time), time)

        def read_step(stored: PyTree, time: Array) -> PyTree:
            # The position after a time-out has no decision of its own, and keeps the last one.
            return self._read(stored, episode, jnp.clip(time, 0, length - 1))

        obs, state, available, alive = observe_at(time)
        decision, last_action = jax.tree.map(
            lambda x: x.astype(jnp.int32),
            (read_step(storage.decisions, time), read_step(storage.decisions.action, time - 1)),
        )
        last_action = jnp.where(time[..., None] > 0, last_action, -1)
        extras = read_step(storage.extras, time)
        if storage.final_extras is not None:
            index = self._replay.get_index(self._slots[episode])
            final_extras = jax.tree.map(lambda x: x[index], storage.final_extras)
            extras = tree_where(time == length, final_extras, extras)
        return Steps(
            inputs=Inputs(obs, available, alive, last_action, time),
            state=state,
            decision=decision,
            reward=self._read_reward(episode, time),
            next_obs=observe_at(jnp.minimum(time + 1, length)).obs,
            episode=episode,
            boundary=jnp.zeros(time.shape, bool),
            extras=extras,
        )

    def _unroll(self, step: RecurrentFunction, weights: PyTree, memory: PyTree) -> PyTree:
        shape = (-1, self._tiling.block, self.time.shape[1])
        outputs = scan_dynamic_length(
            lambda weights, memory, index: step(weights, memory, self.steps_at(*index)),
            weights,
            memory,
            (self.episode.reshape(shape), self.time.reshape(shape)),
            self._block_count,
        )
        return merge_leading_axes(outputs)

    def _count_max_decisions(self, interval: int) -> int:
        # Each episode may add a part of an interval, and a cut.
        return min(len(self.time), len(self.time) // interval + 2 * len(self.lengths))

    def _read_reward(self, episode: Int[Array, "*B"], time: Int[Array, "*B"]) -> Float[Array, "*B"]:
        time = jnp.clip(time, 0, self.lengths[episode] - 1)
        return self._read(self._replay.storage.reward, episode, time) * self._reward_scale

    def _read(self, stored: PyTree, episode: Int[Array, "*B"], time: Int[Array, "*B"]) -> PyTree:
        index = self._replay.get_index(self._slots[episode], time)
        return jax.tree.map(
            lambda x: x.at[index].get(mode="clip", wrap_negative_indices=False), stored
        )

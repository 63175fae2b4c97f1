"""A batch of fixed-length sequences. Every shape and trip count is static."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, Key, PyTree

from hsl_jax.data.batch import Batch, RecurrentFunction, StepFunction
from hsl_jax.data.trajectories import Positions, Sequences
from hsl_jax.envs.base import Environment
from hsl_jax.ops import data_parallel
from hsl_jax.ops.control_flow import mask_leaves, merge_leading_axes
from hsl_jax.steps import Inputs, Steps, observe_steps


class SequenceBatch(Batch):
    """One row for each sequence: T is `sequence_length` + 1."""

    def __init__(
        self,
        env: Environment,
        sequences: Sequences,
        lookback: int,
        reward_scale: Float[Array, ""] | float,
    ) -> None:
        # Traced once, however many losses read it. XLA then merges the identical computations.
        self._observe = jax.jit(partial(observe_steps, env), inline=True)
        self._lookback = lookback
        self._batch_size = len(sequences.positions.time)
        stored, self.memory = data_parallel.get_shard(sequences)
        stored = jax.tree.map(lambda x: x.swapaxes(0, 1), stored)
        self._stored = stored._replace(reward=stored.reward * reward_scale)
        self._positions = positions = jax.tree.map(lambda x: x[lookback:], self._stored)

        length, row_count = positions.time.shape
        index = np.arange(length, dtype=np.int32)[:, None]
        self._first_row = data_parallel.get_replica_index() * row_count
        self.time = positions.time
        # An episode is numbered by its first position in the row, which is 0 if it started earlier.
        rows = self._first_row + np.arange(row_count, dtype=np.int32)
        self.episode = rows * length + jnp.maximum(index - self.time, 0)
        self.valid = positions.is_step & (index < length - 1)
        self.cut = ~self.valid
        self.terminal = positions.terminal
        self.boundary = self._find_boundary(positions, index)
        self.reward = jnp.where(self.valid, positions.reward, 0)

    def map(
        self,
        function: StepFunction,
        weights: PyTree,
        where: Bool[Array, "T B"],
        values: PyTree = None,
        one_in: int = 1,
        evenly_spaced: bool = False,
    ) -> PyTree:
        def apply(steps: Steps, values: PyTree) -> PyTree:
            outputs = function(weights, *merge_leading_axes((steps, values)))
            return jax.tree.map(lambda x: x.reshape(*steps.reward.shape, *x.shape[1:]), outputs)

        if not evenly_spaced or one_in == 1:
            return mask_leaves(where, apply(self._build_all_steps(), values))

        # Each window of `one_in` positions holds at most one step.
        length, row_count = where.shape
        windows = jnp.pad(where, ((0, -length % one_in), (0, 0))).reshape(-1, one_in, row_count)
        index = windows.argmax(axis=1) + one_in * np.arange(len(windows))[:, None]
        episode, time, values = jax.tree.map(
            lambda x: x[index, np.arange(row_count)], (self.episode, self.time, values)
        )
        outputs = apply(self.steps_at(episode, time), values)
        return mask_leaves(where, jax.tree.map(lambda x: x.repeat(one_in, 0)[:length], outputs))

    def steps_at(self, episode: Int[Array, "*B"], time: Int[Array, "*B"]) -> Steps:
        length = len(self.time)
        row, first_index = episode // length - self._first_row, episode % length
        index = first_index + time - self.time[first_index, row]

        def read(stored: PyTree, index: Array) -> PyTree:
            return jax.tree.map(
                lambda x: x.at[self._lookback + index, row].get(
                    mode="clip", wrap_negative_indices=False
                ),
                stored,
            )

        positions = read(self._stored, index)
        steps = self._build_steps(positions, episode, self._find_boundary(positions, index))
        return steps._replace(
            next_obs=self._observe(read(self._stored.frames, index + 1), time).obs
        )

    def episode_means(self, values: Float[Array, "T B"]) -> Float[Array, " batch_size"]:
        totals = jnp.where(self.valid, jax.lax.stop_gradient(values), 0).sum(axis=0)
        return data_parallel.gather_shards(totals / jnp.maximum(self.valid.sum(axis=0), 1))

    def sample_steps(self, key: Key[Array, ""], stride: int) -> Bool[Array, "T B"]:
        offset = data_parallel.get_shard(jax.random.randint(key, (self._batch_size,), 0, stride))
        return self.valid & (np.arange(len(self.time))[:, None] % stride == offset)

    def _unroll(self, step: RecurrentFunction, weights: PyTree, memory: PyTree) -> PyTree:
        return step(weights, memory, self._build_all_steps())[1]

    def _find_boundary(
        self, positions: Positions, index: Int[Array | np.ndarray, "*#B"]
    ) -> Bool[Array, "*B"]:
        return positions.is_step & ((index == 0) | (index == len(self.time) - 1))

    def _build_all_steps(self) -> Steps:
        steps = self._build_steps(self._positions, self.episode, self.boundary)
        return steps._replace(next_obs=jnp.roll(steps.inputs.obs, -1, axis=0))

    def _build_steps(
        self, positions: Positions, episode: Int[Array, "*B"], boundary: Bool[Array, "*B"]
    ) -> Steps:
        """The steps at `positions`, apart from `next_obs`."""
        time = positions.time
        obs, state, available, alive = self._observe(positions.frames, time)
        decision, last_action = jax.tree.map(
            lambda x: x.astype(jnp.int32), (positions.decisions, positions.last_action)
        )
        inputs = Inputs(
            obs, available, alive, jnp.where(time[..., None] > 0, last_action, -1), time
        )
        return Steps(
            inputs, state, decision, positions.reward, obs, episode, boundary, positions.extras
        )

"""A batch of trajectories, in the form that losses receive."""

from abc import ABC, abstractmethod
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, Key, PyTree

from hsl_jax.ops import data_parallel
from hsl_jax.ops.control_flow import scan_dynamic_length
from hsl_jax.steps import Steps

type RecurrentFunction = Callable[[PyTree, PyTree, Steps], tuple[PyTree, PyTree]]
"""(weights, memory, steps) to (memory, outputs)."""
type StepFunction = Callable[[PyTree, Steps, PyTree], PyTree]
"""(weights, steps, values) to outputs."""


class Batch(ABC):
    """B rows of T positions. A row is a sequence, or whole episodes packed end to end.

    Per-step scalars are plain [T, B] arrays. Observations are large, so they exist only inside
    `unroll` and `map`. With data parallelism, B is this replica's shard of the rows, and the
    means cover all of them.
    """

    time: Int[Array, "T B"]
    """Steps since the start of the episode."""
    episode: Int[Array, "T B"]
    """An index that differs between any two episodes of the batch."""
    valid: Bool[Array, "T B"]
    """A real step, with an action and a reward."""
    cut: Bool[Array, "T B"]
    """An observation that is only valued: the one after a time-out, or a sequence's last."""
    terminal: Bool[Array, "T B"]
    """A step after which no value follows."""
    boundary: Bool[Array, "T B"]
    """The first or last position of a sequence, unless an episode's final observation is there."""
    reward: Float[Array, "T B"]
    """Scaled by `reward_scale`, and 0 outside `valid`."""
    memory: PyTree
    """What `act` carried into each row's first position, with leaves of shape [B, ...]."""

    def unroll(self, step: RecurrentFunction, weights: PyTree, memory: PyTree) -> PyTree:
        """Run `step(weights, memory, steps)` along the rows. Returns its outputs as [T, B, ...].

        `memory` is a part of `self.memory`, or a function from B to the initial memory. `steps`
        is a block of time steps and rows, and the outputs are floats. Gradients reach `weights`
        only, so `step` must not close over anything that is being trained.
        """
        return self._unroll(step, weights, resolve_memory(memory, self))

    @abstractmethod
    def map(
        self,
        function: StepFunction,
        weights: PyTree,
        where: Bool[Array, "T B"],
        values: PyTree = None,
        one_in: int = 1,
        evenly_spaced: bool = False,
    ) -> PyTree:
        """Apply `function(weights, steps, values)` to flat blocks of the steps in `where`.

        `values` and the result are [T, B, ...] floats; the result is zero outside `where`.
        Gradients reach `weights` and `values`. `one_in` says that `where` holds about one in so
        many steps, and `evenly_spaced` that no two in a sequence are closer. Both are hints.
        """

    @abstractmethod
    def steps_at(self, episode: Int[Array, "*B"], time: Int[Array, "*B"]) -> Steps:
        """Steps of the batch's episodes: any in a row, or up to `Algorithm.lookback` before it."""

    @abstractmethod
    def episode_means(self, values: Float[Array, "T B"]) -> Float[Array, " batch_size"]:
        """Each sampled trajectory's mean over its real steps, without a gradient."""

    @abstractmethod
    def sample_steps(self, key: Key[Array, ""], stride: int) -> Bool[Array, "T B"]:
        """Every `stride`-th real step of each trajectory, from a random offset."""

    def mean(
        self, values: Float[Array, "T B"], where: Bool[Array, "T B"] | None = None
    ) -> Float[Array, ""]:
        """The mean over the real steps, or over those of them in `where`."""
        mask = self.valid if where is None else self.valid & where
        return data_parallel.divide_sums(jnp.where(mask, values, 0).sum(), mask.sum())

    def find_decisions(self, interval: int) -> Bool[Array, "T B"]:
        """The steps on which a level that decides every `interval` steps has a value to learn.

        A sequence that starts between two decisions learns the value of keeping the earlier one,
        from which the previous sequence bootstraps.
        """
        return self.valid & ((self.time % interval == 0) | self.boundary)

    def unroll_decisions(
        self, step: RecurrentFunction, weights: PyTree, memory: PyTree, interval: int
    ) -> PyTree:
        """Like `unroll`, one position at a time, over only `find_decisions` and `cut`."""
        where = self.find_decisions(interval) | self.cut
        (length, row_count), capacity = where.shape, self._count_max_decisions(interval)
        rank, rows = jnp.cumsum(where, axis=0) - 1, jnp.arange(row_count)
        indices = (
            jnp.zeros((capacity, row_count), jnp.int32)
            .at[jnp.where(where, rank, capacity), rows]
            .set(jnp.arange(length)[:, None], mode="drop")
        )
        outputs = scan_dynamic_length(
            lambda weights, memory, index: step(weights, memory, self.steps_at(*index)),
            weights,
            memory,
            (self.episode[indices, rows], self.time[indices, rows]),
            rank[-1].max() + 1,
        )
        return jax.tree.map(lambda x: x[jnp.maximum(rank, 0), rows], outputs)

    @abstractmethod
    def _unroll(self, step: RecurrentFunction, weights: PyTree, memory: PyTree) -> PyTree: ...

    def _count_max_decisions(self, interval: int) -> int:
        """A bound on the positions of one row that `unroll_decisions` visits."""
        return len(self.time)


def resolve_memory(memory: PyTree, batch: Batch) -> PyTree:
    """`memory` itself or, if it is a function, its result for the batch's row count."""
    return memory(batch.time.shape[1]) if callable(memory) else memory

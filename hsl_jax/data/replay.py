"""A ring buffer of trajectories, sampled uniformly or by priority."""

from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, Key, PyTree

from hsl_jax.ops import data_parallel
from hsl_jax.ops.control_flow import mask_leaves


class ReplayBuffer(NamedTuple):
    """One seed's view of a storage that may hold several seeds.

    Seeds that run sequentially on a device index the storage in place; slicing would copy it.
    Each replica stores one equal range of the slots.
    """

    storage: PyTree
    """Leaves of shape [seeds, capacity, ...], or [capacity, ...] if `seed_index` is None."""
    seed_index: Int[Array, ""] | int | None = None

    def get_index(self, *index: Array) -> tuple[Array | int, ...]:
        """A slot, and optionally a time, as an index into the storage's leaves."""
        return index if self.seed_index is None else (self.seed_index, *index)

    def write(self, slots: Int[Array, " B"], trajectories: PyTree) -> Self:
        """Writes trajectories to their slots. A slot past the capacity discards its trajectory."""
        index = self.get_index(self._localise_slots(slots)[0])
        storage = jax.tree.map(
            lambda old, new: old.at[index].set(new, mode="drop", wrap_negative_indices=False),
            self.storage,
            trajectories,
        )
        return self._replace(storage=storage)

    def read(self, slots: Int[Array, " B"]) -> PyTree:
        """The trajectories in this device's `slots`."""
        index = self.get_index(slots)
        return jax.tree.map(
            lambda x: x.at[index].get(mode="clip", wrap_negative_indices=False), self.storage
        )

    def gather(self, slots: Int[Array, " B"]) -> "tuple[ReplayBuffer, Int[Array, ' B']]":
        """Gathers `slots` from all replicas. Returns a local buffer, and their slots in it."""
        if data_parallel.get_replica_count() == 1:
            return self, slots
        local_slots, is_local = self._localise_slots(slots)
        trajectories = data_parallel.sum_replicas(mask_leaves(is_local, self.read(local_slots)))
        return ReplayBuffer(trajectories), jnp.arange(len(slots))

    def _localise_slots(
        self, slots: Int[Array, " B"]
    ) -> tuple[Int[Array, " B"], Bool[Array, " B"]]:
        """`slots` in this replica's storage, or its capacity where another replica holds them."""
        capacity = jax.tree.leaves(self.storage)[0].shape[self.seed_index is not None]
        is_local = slots // capacity == data_parallel.get_replica_index()
        return jnp.where(is_local, slots % capacity, capacity), is_local


def get_next_slots(
    stored: Int[Array, ""], keep: Bool[Array, " B"], capacity: int
) -> Int[Array, " B"]:
    """The slots, oldest first, for the trajectories to keep after `stored` earlier ones."""
    return jnp.where(keep, (stored + jnp.cumsum(keep) - 1) % capacity, capacity)


def sample_uniform(key: Key[Array, ""], size: Int[Array, ""], count: int) -> Int[Array, " count"]:
    """`count` distinct slots below `size`, by Floyd's algorithm: its cost is O(count^2)."""
    order = jnp.arange(count)
    upper_bounds = jnp.maximum(size, count) - count + order
    draws = jax.random.randint(key, (count,), 0, upper_bounds + 1)
    # draws[i] is replaced with upper_bounds[i] if it equals an earlier draw or an earlier
    # replacement. Pointer jumping resolves such chains in log2(count) parallel steps.
    collides = jnp.any((draws[:, None] == draws) & (order[:, None] > order), axis=1)
    pointer = jnp.where(draws >= upper_bounds[0], draws - upper_bounds[0], order)
    for _ in range((count - 1).bit_length()):
        collides, pointer = collides | collides[pointer], pointer[pointer]
    return jnp.where(collides, upper_bounds, draws)


def sample_by_priority(
    key: Key[Array, ""], size: Int[Array, ""], count: int, priorities: Float[Array, " capacity"]
) -> Int[Array, " count"]:
    """`count` distinct slots, each drawn in proportion to its priority (Gumbel top-k)."""
    scores = jnp.log(jnp.maximum(priorities, 1e-30)) + jax.random.gumbel(key, priorities.shape)
    return jax.lax.top_k(jnp.where(jnp.arange(len(priorities)) < size, scores, -jnp.inf), count)[1]

"""Sorts, searches and compacts fixed-capacity arrays along their slot axis.

The slot axis is axis 0 of an index or mask. Leaves may have a further leading axis for x and y.
"""

import functools
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, Shaped

from hsl_jax.ops.fusion import materialize_for_vectorization

NO_KEY = np.int32(2**31 - 1)


def make_slot_indices(like: Shaped[Array, "M *S"]) -> Int[Array, "M *S"]:
    return jax.lax.broadcasted_iota(jnp.int32, like.shape, 0)


def take_slots[Tree](tree: Tree, index: Int[Array, "N *S"]) -> Tree:
    """`take_along_axis` for each leaf. Leaves of one shape share a flat index."""
    flatten_index = functools.cache(functools.partial(_flatten_index, index))

    def take_leaf(leaf: Array) -> Array:
        if leaf.ndim > index.ndim:
            return jnp.stack([take_leaf(component) for component in leaf])
        flat_index = flatten_index(leaf.shape[1:])
        return (
            leaf.ravel().at[flat_index].get(mode="promise_in_bounds", wrap_negative_indices=False)
        )

    return jax.tree.map(take_leaf, tree)


def sum_by_slot(
    terms: Sequence[Shaped[Array, "#M *#S"]], slot: Int[Array, "M *S"], capacity: int
) -> list[Shaped[Array, "capacity *S"]]:
    """For each of `terms`, the sum of its values in each slot. Slots >= `capacity` are dropped."""
    flat_index, shape = _flatten_index(slot, slot.shape[1:]), (capacity, *slot.shape[1:])
    return [
        jnp.zeros(math.prod(shape), values.dtype)
        .at[flat_index]
        .add(values, mode="drop", wrap_negative_indices=False)
        .reshape(shape)
        for values in terms
    ]


def select_slots[Tree](mask: Bool[Array, "M *S"], on_true: Tree, on_false: Tree) -> Tree:
    return jax.tree.map(lambda a, b: jnp.where(mask, a, b), on_true, on_false)


def rank_descending(values: Float[Array, "K *S"], reverse_ties: bool = False) -> Int[Array, "K *S"]:
    """Each slot's index after a stable sort. At this size, comparing all pairs is fastest."""
    index = make_slot_indices(values)
    precedes = (
        jnp.where((other > index) if reverse_ties else (other < index), row >= values, row > values)
        for other, row in enumerate(values)
    )
    return functools.reduce(jnp.add, (mask.astype(jnp.int32) for mask in precedes))


def invert_permutation(rank: Int[Array, "K *S"]) -> Int[Array, "K *S"]:
    index, rank = make_slot_indices(rank), materialize_for_vectorization(rank)
    return functools.reduce(jnp.add, ((row == index) * slot for slot, row in enumerate(rank)))


def find_smallest(
    values: Float[Array, "M *S"], allowed: Bool[Array, "M *S"], count: int
) -> tuple[Int[Array, "count *S"], Bool[Array, "count *S"]]:
    """The slots of the `count` smallest allowed values, and whether each exists.

    Non-negative floats sort like their bit patterns, whose lowest bits here carry the slot.
    """
    slot_bits = 2 ** (len(values) - 1).bit_length() - 1
    keys = values.view(jnp.int32) & ~slot_bits | make_slot_indices(allowed)
    keys = materialize_for_vectorization(jnp.where(allowed, keys, NO_KEY))

    def find_next(previous: Array, _: None) -> tuple[Array, Array]:
        key = jnp.where(keys > previous, keys, NO_KEY).min(0)
        return key, key

    smallest = jax.lax.scan(find_next, jnp.full(keys.shape[1:], -1), length=count, unroll=4)[1]
    return jnp.minimum(smallest & slot_bits, len(values) - 1), smallest != NO_KEY


def compact_slots[Tree](tree: Tree, keep: Bool[Array, "M B"], capacity: int) -> Tree:
    """The first `capacity` slots where `keep` holds, in order, followed by zeros."""
    destination = jnp.where(keep, jnp.cumsum(keep, 0) - 1, capacity)
    (source,) = sum_by_slot([make_slot_indices(keep) + 1], destination, capacity)
    taken = take_slots(tree, jnp.maximum(source - 1, 0))
    return jax.tree.map(lambda leaf: jnp.where(source > 0, leaf, 0), taken)


def concatenate_slots[Tree](first: Tree, second: Tree) -> Tree:
    """For leaves that end in [M, B]."""
    return jax.tree.map(lambda *leaves: jnp.concatenate(leaves, -2), first, second)


def _flatten_index(slot: Int[Array, "N *S"], shape: tuple[int, ...]) -> Int[Array, "N *S"]:
    """Indices into a flattened [M, *shape] array. They are faster on a CPU than index tuples."""
    columns = np.arange(math.prod(shape), dtype=np.int32).reshape(1, *shape)
    return materialize_for_vectorization(slot * columns.size + columns)

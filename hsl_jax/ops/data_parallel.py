"""Data parallelism within one seed, where a CPU has more cores than seeds.

Each replica stores a shard of the replay buffer, steps a shard of the environments and learns from
a shard of each batch's rows. All other state is replicated. With one replica these are no-ops.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree
from jax.lax import stop_gradient
from jaxtyping import Array, Float, Int, PyTree

AXIS = "replicas"


def get_replica_count() -> int:
    return jax.sharding.get_abstract_mesh().shape.get(AXIS, 1)


def get_replica_index() -> Int[Array, ""] | int:
    return jax.lax.axis_index(AXIS) if get_replica_count() > 1 else 0


def get_shard(tree: PyTree, axis: int = 0) -> PyTree:
    """This replica's equal part of every leaf."""

    def slice_leaf(x: Array) -> Array:
        length = x.shape[axis] // get_replica_count()
        return jax.lax.dynamic_slice_in_dim(x, get_replica_index() * length, length, axis)

    return jax.tree.map(slice_leaf, tree) if get_replica_count() > 1 else tree


def gather_shards(shards: PyTree) -> PyTree:
    """The inverse of `get_shard` on the first axis."""
    return jax.lax.all_gather(shards, AXIS, tiled=True) if get_replica_count() > 1 else shards


def map_shards[Result](function: Callable[..., Result], *arguments: PyTree) -> Result:
    """`function(*arguments)`, for a function that treats the rows of its arguments separately.

    If the rows do not divide evenly, every replica computes all of them.
    """
    if len(jax.tree.leaves(arguments)[0]) % get_replica_count():
        return function(*arguments)
    return gather_shards(function(*get_shard(arguments)))


def sum_replicas(tree: PyTree) -> PyTree:
    """The sum over the replicas. It carries no gradient between them."""
    if get_replica_count() == 1:
        return tree
    summed = jax.lax.psum(jax.tree.map(_cast_mask, stop_gradient(tree)), AXIS)
    return jax.tree.map(lambda new, old: new.astype(old.dtype), summed, tree)


def divide_sums(part: Float[Array, ""], count: Int[Array, ""]) -> Float[Array, ""]:
    """The replicas' sum of `part` over their sum of `count`, or 0 if that is 0.

    The gradient is this replica's alone, scaled so that `average_gradients` gives the true one.
    """
    total, count = sum_replicas(jnp.stack([stop_gradient(part), count]))
    return (total + get_replica_count() * (part - stop_gradient(part))) / jnp.maximum(count, 1)


def average_gradients(gradients: PyTree) -> PyTree:
    """The mean over the replicas, in one all-reduce."""
    if get_replica_count() == 1:
        return gradients
    flat, unflatten = ravel_pytree(gradients)
    return unflatten(sum_replicas(flat) / get_replica_count())


def _cast_mask(x: Array) -> Array:
    """`psum` would widen a mask to 32 bits."""
    return x.astype(jnp.uint8) if x.dtype == bool else x

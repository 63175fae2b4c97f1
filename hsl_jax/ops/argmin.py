"""Argmin as two scalar reductions on a CPU, where they vectorise, and as one on an accelerator."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int


def argmin(
    values: Float[Array, "..."], axis: int, allowed: Bool[Array, "..."] | bool = True
) -> Int[Array, "..."]:
    """The first allowed index of lowest value. It is an allowed one even among NaNs."""

    def reduce_in_two_passes(values: Array, allowed: Array) -> Array:
        values = jnp.where(allowed, values, jnp.inf)
        return find_nearest_above(values, values.min(axis, keepdims=True), axis, allowed)

    def reduce_in_one_pass(values: Array, allowed: Array) -> Array:
        values = jnp.where(allowed & ~jnp.isnan(values), values, jnp.inf)
        last_index = values.shape[axis] - 1
        index = jax.lax.broadcasted_iota(jnp.int32, values.shape, axis % values.ndim)
        # A masked entry loses a tie at infinity to every allowed one.
        return _reduce_to_minimum(values, jnp.where(allowed, index, last_index), (), axis)[1]

    values, allowed = jnp.broadcast_arrays(jax.lax.stop_gradient(values), allowed)
    return jax.lax.platform_dependent(
        values, allowed, cpu=reduce_in_two_passes, default=reduce_in_one_pass
    )


def take_at_minimum(
    values: Float[Array, "K *S"], payloads: tuple[Float[Array, "K *#S"], ...]
) -> tuple[Float[Array, "*S"], Int[Array, "*S"], tuple[Float[Array, "*S"], ...]]:
    """The minimum of `values` over axis 0, its first index, and each payload at that index."""

    def gather_payloads(values: Array, payloads: tuple[Array, ...]) -> Any:
        minimum = values.min(0)
        index = find_nearest_above(values, minimum[None], 0)
        taken = (jnp.take_along_axis(p, index[None], axis=0, mode="clip")[0] for p in payloads)
        return minimum, index, tuple(taken)

    def reduce_in_one_pass(values: Array, payloads: tuple[Array, ...]) -> Any:
        index = jax.lax.broadcasted_iota(jnp.int32, values.shape, 0)
        payloads = tuple(jnp.broadcast_to(payload, values.shape) for payload in payloads)
        return _reduce_to_minimum(values, index, payloads, 0)

    return jax.lax.platform_dependent(
        values, payloads, cpu=gather_payloads, default=reduce_in_one_pass
    )


def _reduce_to_minimum(
    values: Float[Array, "..."],
    index: Int[Array, "..."],
    payloads: tuple[Float[Array, "..."], ...],
    axis: int,
) -> tuple[Float[Array, "..."], Int[Array, "..."], tuple[Float[Array, "..."], ...]]:
    """The entry with the lexicographically lowest (value, index), in one variadic reduction."""

    def select_lower(a: Any, b: Any) -> Any:
        is_lower = (a[0] < b[0]) | ((a[0] == b[0]) & (a[1] < b[1]))
        return jax.tree.map(lambda first, second: jax.lax.select(is_lower, first, second), a, b)

    zeros = tuple(np.zeros((), payload.dtype) for payload in payloads)
    identity = np.array(np.inf, values.dtype), np.int32(2**31 - 1), zeros
    return jax.lax.reduce((values, index, payloads), identity, select_lower, (axis % values.ndim,))


def find_nearest_above(
    values: Float[Array, "..."],
    minimum: Float[Array, "..."],
    axis: int,
    allowed: Array | bool = True,
) -> Int[Array, "..."]:
    """The first allowed index that least exceeds `minimum`.

    An equality test with the minimum is unsafe: XLA may compute `values` once for each
    reduction and round them differently, and then none is equal.
    """
    size = values.shape[axis]
    index_bits = 2 ** (size - 1).bit_length() - 1
    excess = jnp.where(values > minimum, values - minimum, 0).astype(jnp.float32)
    # Non-negative floats sort like their bit patterns, and the lowest bits can carry the index.
    index = jax.lax.broadcasted_iota(jnp.int32, excess.shape, axis % excess.ndim)
    keys = jnp.where(allowed, excess.view(jnp.int32) & ~index_bits | index, 2**31 - 1)
    return jnp.minimum(keys.min(axis) & index_bits, size - 1)

"""A first-order linear recurrence, solved backwards in time."""

import math

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

MAX_RADIX = 20


def solve_recurrence(
    decay: Float[Array, "T ..."], offset: Float[Array, "T ..."]
) -> Float[Array, "T ..."]:
    """y_t = offset_t + decay_t y_{t+1}, with y_T = 0."""
    return jax.lax.platform_dependent(decay, offset, cpu=solve_with_scan, default=solve_with_passes)


def solve_with_scan(
    decay: Float[Array, "T ..."], offset: Float[Array, "T ..."]
) -> Float[Array, "T ..."]:
    def step(later: Array, coefficients: tuple[Array, Array]) -> tuple[Array, Array]:
        value = coefficients[0] * later + coefficients[1]
        return value, value

    return jax.lax.scan(step, jnp.zeros_like(offset[0]), (decay, offset), reverse=True)[1]


def solve_with_passes(
    decay: Float[Array, "T ..."], offset: Float[Array, "T ..."]
) -> Float[Array, "T ..."]:
    """Each pass is one elementwise kernel that composes `radix` steps of the previous pass."""
    length = len(offset)
    pass_count = max(math.ceil(math.log(length, MAX_RADIX)), 1)
    radix = math.ceil(length ** (1 / pass_count))
    for stride in (radix**index for index in range(pass_count)):
        padding = [(0, length)] + [(0, 0)] * (offset.ndim - 1)
        decays, offsets = jnp.pad(decay, padding), jnp.pad(offset, padding)
        for shift in range(stride, min(stride * radix, length), stride):
            offset = offset + decay * offsets[shift : shift + length]
            decay = decay * decays[shift : shift + length]
        # Fusing the passes would multiply their work.
        decay, offset = jax.lax.optimization_barrier((decay, offset))
    return offset

"""Random keys. Each is derived from a seed's number and counters, and none is carried."""

from enum import IntEnum

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int, Key


class RngStream(IntEnum):
    """Stored runs depend on these values."""

    INIT = 0
    COLLECT = 1
    UPDATE = 2
    PHASE = 3
    EVALUATE = 4


def derive_key(seed: Int[Array, ""] | int, stream: RngStream, count: Array | int) -> Key[Array, ""]:
    """The key for a seed's `count`-th use of `stream`."""
    return jax.random.fold_in(jax.random.fold_in(jax.random.key(seed), int(stream)), count)


def derive_holdout_key(seed: Int[Array, ""]) -> Key[Array, ""]:
    """Training evaluates on counts from 0 up, so it never uses this key's episodes."""
    return derive_key(seed, RngStream.EVALUATE, jnp.int32(-1))

"""Samples two uniform numbers from each 32-bit word, because generating bits is expensive."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Key


def sample_uniform_pairs(
    keys: Key[Array, " B"], count: int
) -> tuple[Float[Array, "count B"], Float[Array, "count B"]]:
    """Two independent sets of 16-bit uniform numbers in (0, 1), each column from its own key."""
    words = jax.vmap(lambda key: jax.random.bits(key, (count,), jnp.uint32), out_axes=1)(keys)
    high, low = ((half.astype(jnp.float32) + 0.5) / 2**16 for half in (words >> 16, words & 0xFFFF))
    return high, low

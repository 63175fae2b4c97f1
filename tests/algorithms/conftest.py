"""Replaces Threefry with a 32-bit hash in tests that compile a trainer.

Each Threefry call compiles to its own loop, which dominates the compile time of small networks.
A module opts in with the fixture `hash_prng`. tests/release checks the real random streams.
"""

import math
from functools import partial

import jax
import jax.numpy as jnp
import pytest
from jax.extend.random import define_prng_impl


def hash_counters(key, counters, stream):
    """MurmurHash3's finaliser, applied to the key and then to each counter."""

    def mix_bits(x):
        x = (x ^ (x >> 16)) * jnp.uint32(0x85EBCA6B)
        x = (x ^ (x >> 13)) * jnp.uint32(0xC2B2AE35)
        return x ^ (x >> 16)

    return mix_bits(mix_bits(key[0] + stream) + jnp.uint32(0x9E3779B9) * counters)


@partial(jax.jit, static_argnums=(1, 2))
def generate_bits(key, shape, stream):
    return hash_counters(key, jnp.arange(math.prod(shape), dtype=jnp.uint32), stream).reshape(shape)


HASH_PRNG = define_prng_impl(
    key_shape=(1,),
    seed=lambda seed: seed.astype(jnp.uint32)[None],
    split=lambda key, shape: generate_bits(key, shape, 1)[..., None],
    random_bits=lambda key, width, shape: generate_bits(key, shape, 2).astype(f"uint{width}"),
    fold_in=jax.jit(lambda key, data: hash_counters(key, jnp.uint32(data), 3)[None]),
    name="hash",
)


@pytest.fixture(scope="module")
def hash_prng():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(jax.random, "key", partial(jax.random.key, impl=HASH_PRNG))
        yield

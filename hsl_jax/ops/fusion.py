"""Operations whose fastest formulation differs between XLA's CPU and accelerator backends.

On a CPU, each loop must vectorise. On an accelerator, each kernel launch costs more than the
arithmetic on a small array. The formulation is selected at compile time, also under `jax.vmap`.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.layout import Layout, with_layout_constraint
from jaxtyping import Array, Bool, Float, Int, Shaped


def iterate_function[T](function: Callable[[T], T], count: int, initial: T) -> T:
    """Applies `function` `count` times: in a loop on a CPU, and unrolled on an accelerator."""

    def apply_function(carry: T, _: None) -> tuple[T, None]:
        return function(carry), None

    return jax.lax.platform_dependent(
        initial,
        cpu=lambda carry: jax.lax.scan(apply_function, carry, length=count)[0],
        default=lambda carry: jax.lax.scan(apply_function, carry, length=count, unroll=True)[0],
    )


def materialize_for_vectorization[T](arrays: T) -> T:
    """Stores `arrays` on a CPU, so that their producers and consumers vectorise separately."""
    return jax.lax.platform_dependent(
        arrays, cpu=jax.lax.optimization_barrier, default=lambda arrays: arrays
    )


def materialize_for_reuse[T](arrays: T) -> T:
    """Stores `arrays` on an accelerator, so that their consumers do not recompute them."""

    def materialize(arrays: T) -> T:
        # Left to choose layouts, XLA mixes them and adds a transposition kernel for each array.
        layouts = jax.tree.map(lambda x: Layout(tuple(range(x.ndim))), arrays)
        return with_layout_constraint(jax.lax.optimization_barrier(arrays), layouts)

    return jax.lax.platform_dependent(arrays, cpu=lambda arrays: arrays, default=materialize)


def make_indices(size: int) -> Int[Array, " size"]:
    """`arange(size)`, for masks that are known at compile time.

    A CPU folds comparisons with an iota into its unrolled loop. An accelerator would launch a
    kernel for each, but folds comparisons with a constant.
    """
    return jax.lax.platform_dependent(
        cpu=lambda: jax.lax.iota(jnp.int32, size),
        default=lambda: jnp.asarray(np.arange(size, dtype=np.int32)),
    )


def sum_terms(*terms: Shaped[Array, "K *S"]) -> tuple[Shaped[Array, "*S"], ...]:
    """Sums each of `terms` over axis 0, in one kernel on an accelerator."""

    def reduce_in_one_pass(*terms: Array) -> tuple[Array, ...]:
        zeros = tuple(np.zeros((), term.dtype) for term in terms)
        return jax.lax.reduce(terms, zeros, lambda a, b: jax.tree.map(jax.lax.add, a, b), (0,))

    return jax.lax.platform_dependent(
        *terms, cpu=lambda *terms: tuple(term.sum(0) for term in terms), default=reduce_in_one_pass
    )


def count_cumulatively(mask: Bool[Array, "K M B"]) -> Float[Array, "K M B"]:
    """The cumulative sum of `mask` over axis 0."""
    triangle = np.tri(len(mask), dtype=np.float32)
    return jax.lax.platform_dependent(
        mask.astype(jnp.float32),
        # Products of zeros and ones are exact at any matmul precision.
        cpu=lambda ones: jnp.tensordot(triangle, ones, axes=1),
        # Unlike a matrix multiplication, a reduction fuses with the producer of `mask`.
        default=lambda ones: (triangle.T[:, :, None, None] * ones[:, None]).sum(0),
    )

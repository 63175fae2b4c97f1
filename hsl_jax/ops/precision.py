"""Matrix multiplication in float32, or with bfloat16 operands and float32 accumulation."""

from contextlib import AbstractContextManager
from functools import partial

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float

BLOCK_ROWS = 512
MIN_BLOCKED_ROWS = 4096


def use_precision(mixed: bool) -> AbstractContextManager:
    """The context that sets the activations' dtype. Float32 is exact, never TensorFloat."""
    return jax.default_matmul_precision("bfloat16" if mixed else "highest")


def get_activation_dtype() -> DTypeLike:
    mixed = jax.config.jax_default_matmul_precision == "bfloat16"  # type: ignore[attr-defined]
    return jnp.bfloat16 if mixed else jnp.float32


def matmul(
    x: Float[Array, "*B I"], kernel: Float[Array, "I O"], dtype: DTypeLike = jnp.float32
) -> Float[Array, "*B O"]:
    """x W as one two-dimensional multiplication, the form that XLA's fast kernels take."""
    rows = x.reshape(-1, x.shape[-1]).astype(get_activation_dtype())
    return multiply_matrices(rows, kernel, dtype).reshape(*x.shape[:-1], kernel.shape[-1])


def contract(
    a: Float[Array, "_ _"], a_axis: int, b: Float[Array, "_ _"], b_axis: int, dtype: DTypeLike
) -> Float[Array, "_ _"]:
    """The product of two matrices of one dtype over the given axes, as `dtype`."""
    return jax.lax.dot_general(
        a, b, (((a_axis,), (b_axis,)), ((), ())), preferred_element_type=dtype
    )


def sum_outer_products(a: Float[Array, "B I"], b: Float[Array, "B O"]) -> Float[Array, "I O"]:
    """a^T b in float32: the gradient of a layer's weights."""

    def multiply(a: Array, b: Array) -> Array:
        return contract(a, 0, b, 0, jnp.float32)

    def multiply_in_blocks(a: Array, b: Array) -> Array:
        def add_block(index: Array, total: Array) -> Array:
            blocks = (
                jax.lax.dynamic_slice_in_dim(x, index * BLOCK_ROWS, BLOCK_ROWS) for x in (a, b)
            )
            return total + multiply(*blocks)

        count = len(a) // BLOCK_ROWS
        remainder = multiply(a[count * BLOCK_ROWS :], b[count * BLOCK_ROWS :])
        return jax.lax.fori_loop(0, count, add_block, remainder)

    if len(a) < MIN_BLOCKED_ROWS:
        return multiply(a, b)
    # XLA's CPU kernel does not tile the contracted axis, so long operands miss the cache.
    return jax.lax.platform_dependent(a, b, cpu=multiply_in_blocks, default=multiply)


# Autodiff would multiply the gradients in float32, and round the kernel's gradient to bfloat16.
@partial(jax.custom_vjp, nondiff_argnums=(2,))
def multiply_matrices(
    x: Float[Array, "B I"], kernel: Float[Array, "I O"], dtype: DTypeLike
) -> Float[Array, "B O"]:
    """x W as `dtype`. Both passes round their operands to the dtype of `x`."""
    return _run_forward(x, kernel, dtype)[0]


def _run_forward(x: Array, kernel: Array, dtype: DTypeLike) -> tuple[Array, tuple[Array, Array]]:
    return contract(x, 1, kernel.astype(x.dtype), 0, dtype), (x, kernel)


def _run_backward(_: DTypeLike, saved: tuple[Array, Array], gradient: Array) -> tuple[Array, Array]:
    x, kernel = saved
    gradient = gradient.astype(x.dtype)
    d_x = contract(gradient, 1, kernel.astype(x.dtype), 1, x.dtype)
    return d_x, sum_outer_products(x, gradient).astype(kernel.dtype)


multiply_matrices.defvjp(_run_forward, _run_backward)

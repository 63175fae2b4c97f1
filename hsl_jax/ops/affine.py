"""An affine map of several inputs, in the form that moves the fewest bytes."""

from collections.abc import Sequence

import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from hsl_jax.ops.precision import get_activation_dtype, matmul

ALIGNMENT = 8  # tensor cores load rows of 16 bytes


def apply_affine(
    inputs: Sequence[Float[Array, "... _"]],
    kernels: Sequence[Float[Array, "_ O"]],
    bias: Float[Array, "... O"] | None,
    dtype: DTypeLike = jnp.float32,
) -> Float[Array, "... O"]:
    """sum_k x_k W_k + b, as `dtype`. The inputs broadcast."""
    leading_shape = jnp.broadcast_shapes(*(x.shape[:-1] for x in inputs))
    if all(x.shape[:-1] != leading_shape for x in inputs):
        # An outer sum, such as of agents and skills: broadcasting first would repeat the work.
        terms = [apply_affine([x], [w], None, dtype) for x, w in zip(inputs, kernels, strict=True)]
        total = sum(terms, jnp.float32(0) if bias is None else bias)
        return total.astype(dtype)

    input_size, output_size = sum(len(kernel) for kernel in kernels), kernels[0].shape[1]
    is_copied = len(inputs) > 1 or input_size % ALIGNMENT
    if is_copied and bias is not None and bias.ndim == 1 and dtype == get_activation_dtype():
        # A column of ones adds the bias, and sums its gradient, inside the multiplications.
        inputs, kernels, bias = [*inputs, jnp.ones(1)], [*kernels, bias[None]], None
        input_size += 1

    padding = -input_size % ALIGNMENT
    parts = [
        jnp.broadcast_to(x.astype(get_activation_dtype()), (*leading_shape, x.shape[-1]))
        for x in (*inputs, jnp.zeros(padding))
    ]
    x, kernel = jnp.concatenate(parts, axis=-1), jnp.concatenate(kernels)
    if output_size == 1:  # a reduction fuses with its neighbours, where a multiplication cannot
        total = jnp.sum(x[..., :input_size] * kernel[:, 0], axis=-1, keepdims=True)
    else:
        kernel = jnp.pad(kernel, ((0, padding), (0, -output_size % ALIGNMENT)))
        total = matmul(x, kernel, dtype)[..., :output_size]
    return (total if bias is None else total + bias).astype(dtype)

"""h_t = GRU(ReLU(x_t), keep_t h_{t-1}) over M rows, with XLA or with the Mosaic GPU kernel."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Float

from hsl_jax.ops.control_flow import get_slice, set_slice
from hsl_jax.ops.fusion import materialize_for_vectorization
from hsl_jax.ops.gru_cell import (
    HIDDEN_GATES,
    INPUT_GATES,
    Gates,
    GruWeights,
    compute_gradients,
    compute_hidden,
)
from hsl_jax.ops.precision import contract, matmul, sum_outer_products, use_precision

KERNEL_COMPUTE_CAPABILITY = "9.0"
KERNEL_WIDTH = 64
KERNEL_TOLERANCE = 0.02

use_gru_kernel = jax.make_user_context(False)
"""The context in which `unroll_gru` runs the kernel, where its width and dtype allow."""


def step_gru(
    weights: GruWeights,
    hidden: Float[Array, "M H"],
    x: Float[Array, "M H"],
    keep: Float[Array, " M"],
) -> Float[Array, "M H"]:
    """One step. The state is float32, and matrices are multiplied in the dtype of `x`."""
    previous = hidden * keep[:, None]
    from_hidden = matmul(previous, weights.hidden_kernel, x.dtype)
    gates = _sum_gates(_multiply_input(weights, x), from_hidden, weights.bias)
    return compute_hidden(gates, previous)


def unroll_gru(
    weights: GruWeights,
    initial: Float[Array, "M H"],
    x: Float[Array, "T M H"],
    keep: Float[Array, "T M"],
) -> Float[Array, "T M H"]:
    """Every h_t, in the dtype of `x`."""
    if use_gru_kernel.value and x.dtype == jnp.bfloat16 and x.shape[-1] == KERNEL_WIDTH:
        from hsl_jax.ops.gru_kernel import unroll_with_kernel  # Pallas is slow to import

        return unroll_with_kernel(weights, initial, x, keep)
    return unroll_with_xla(weights, initial, x, keep)


@functools.cache
def check_kernel() -> str | None:
    """Why the kernel cannot run on this machine's default device, or None if it can."""
    try:
        error = measure_kernel_error()
    except Exception as failure:  # Mosaic GPU's API is unstable, and raises errors of many types
        return f"the kernel raised {type(failure).__name__}"
    return None if error < KERNEL_TOLERANCE else f"the kernel's relative error is {error:.2g}"


def measure_kernel_error(length: int = 5, row_count: int = 96, seed_count: int = 2) -> float:
    """The kernel's largest relative error against XLA, over its output and all its gradients."""
    rng, width = np.random.default_rng(0), KERNEL_WIDTH

    def draw(*shape: int, scale: float = 1) -> np.ndarray:
        return np.float32(scale) * rng.standard_normal((seed_count, *shape), np.float32)

    kernels = [draw(width, 3 * width, scale=width**-0.5) for _ in range(2)]
    weights = GruWeights._make([*kernels, draw(4, width, scale=0.5)])
    x, d_history = (draw(length, row_count, width).astype(jnp.bfloat16) for _ in range(2))
    arguments = (weights, draw(row_count, width), x)
    keep = (draw(length, row_count) > -1).astype(np.float32)

    def run_both_paths(arguments: tuple, keep: Array, d_history: Array) -> list[list[Array]]:
        results = []
        for enabled in (False, True):
            with use_precision(mixed=True), use_gru_kernel(enabled):
                history, vjp = jax.vjp(functools.partial(unroll_gru, keep=keep), *arguments)
                results.append(jax.tree.leaves((history, vjp(d_history))))
        return results

    results = jax.device_get(jax.jit(jax.vmap(run_both_paths))(arguments, keep, d_history))
    expected, actual = jax.tree.map(lambda x: x.astype(np.float32), results)
    pairs = zip(actual, expected, strict=True)
    return float(np.max([np.linalg.norm(a - e) / np.linalg.norm(e) for a, e in pairs]))


def _multiply_input(weights: GruWeights, x: Float[Array, "*B H"]) -> Float[Array, "*B 3*H"]:
    return matmul(jnp.maximum(x, 0), weights.input_kernel, x.dtype)


def _sum_gates(
    from_input: Float[Array, "M 3*H"], from_hidden: Float[Array, "M 3*H"], bias: Float[Array, "4 H"]
) -> Gates:
    gates = list(bias)
    for product, indices in ((from_input, INPUT_GATES), (from_hidden, HIDDEN_GATES)):
        for block, index in zip(jnp.split(product, 3, axis=-1), indices, strict=True):
            gates[index] += block
    return Gates(*gates)


# Autodiff would store every intermediate of every step, in float32.
@jax.custom_vjp
def unroll_with_xla(weights: GruWeights, initial: Array, x: Array, keep: Array) -> Array:
    return _run_forward(weights, initial, x, keep)[0]


def _run_forward(weights: GruWeights, initial: Array, x: Array, keep: Array) -> tuple[Array, tuple]:
    input_kernel, hidden_kernel, bias = weights
    weights = GruWeights(input_kernel.astype(x.dtype), hidden_kernel.astype(x.dtype), bias)
    from_input, next_keep = _multiply_input(weights, x), jnp.roll(keep, -1, axis=0)

    # The carry holds the masked state in both dtypes, so that one kernel writes all of them.
    def step(time: Array, carry: tuple[Array, Array, tuple]) -> tuple[Array, Array, tuple]:
        previous, operand, outputs = carry
        from_input_t, keep_t = materialize_for_vectorization(
            get_slice((from_input, next_keep), time)
        )
        from_hidden = matmul(operand, weights.hidden_kernel, x.dtype)
        hidden = compute_hidden(_sum_gates(from_input_t, from_hidden, bias), previous)
        previous = hidden * keep_t[:, None]
        outputs = set_slice(outputs, time, (hidden.astype(x.dtype), from_hidden))
        return previous, previous.astype(x.dtype), outputs

    previous = initial * keep[0, :, None]
    carry = previous, previous.astype(x.dtype), (jnp.zeros_like(x), jnp.zeros_like(from_input))
    history, from_hidden = jax.lax.fori_loop(0, len(x), step, carry)[2]
    return history, (weights, initial, x, keep, history, (from_input, from_hidden))


def _run_backward(saved: tuple, d_history: Array) -> tuple[GruWeights, Array, Array, None]:
    weights, initial, x, keep, history, products = saved
    previous = jnp.concatenate([initial[None].astype(x.dtype), history[:-1]])
    previous *= keep[..., None].astype(x.dtype)
    next_keep = jnp.roll(keep, -1, axis=0)

    # The state's gradient has two terms, which the next step's kernel adds and masks.
    def step(count: Array, carry: tuple[Array, Array, tuple]) -> tuple[Array, Array, tuple]:
        # Each step's gradients overwrite its products, which saves clearing two more arrays.
        (d_direct, d_recurrent, products), time = carry, len(x) - 1 - count
        from_input, from_hidden, previous_t, keep_t, d_output = materialize_for_vectorization(
            get_slice((*products, previous, next_keep, d_history), time)
        )
        gates = _sum_gates(from_input, from_hidden, weights.bias)
        d_hidden = (d_direct + d_recurrent) * keep_t[:, None] + d_output
        d_gates, d_direct = compute_gradients(gates, previous_t, d_hidden)
        # Fused into the writes, the reads of `products` would force copies of it.
        d_gates, d_direct = jax.lax.optimization_barrier(
            (optax.tree.cast(d_gates, x.dtype), d_direct)
        )
        d_products = tuple(
            jnp.concatenate([d_gates[index] for index in indices], axis=-1)
            for indices in (INPUT_GATES, HIDDEN_GATES)
        )
        d_recurrent = contract(d_products[1], 1, weights.hidden_kernel, 1, x.dtype)
        return d_direct, d_recurrent, set_slice(products, time, d_products)

    carry = jnp.zeros_like(initial), jnp.zeros_like(x[0]), products
    d_direct, d_recurrent, d_products = jax.lax.fori_loop(0, len(x), step, carry)
    d_initial = (d_direct + d_recurrent) * keep[0, :, None]
    rows, previous, d_from_input, d_from_hidden = (
        values.reshape(-1, values.shape[-1]) for values in (x, previous, *d_products)
    )
    width = x.shape[-1]
    biased = (d_from_input, d_from_hidden[:, 2 * width :])
    d_weights = GruWeights(
        sum_outer_products(jnp.maximum(rows, 0), d_from_input),
        sum_outer_products(previous, d_from_hidden),
        jnp.concatenate([part.sum(axis=0, dtype=jnp.float32) for part in biased]).reshape(4, width),
    )
    d_x = contract(d_from_input, 1, weights.input_kernel, 1, x.dtype)
    return d_weights, d_initial, jnp.where(rows > 0, d_x, 0).reshape(x.shape), None


unroll_with_xla.defvjp(_run_forward, _run_backward)

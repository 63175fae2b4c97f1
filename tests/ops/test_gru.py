"""The GRU's implementations against autodiff of the textbook equations, and each other."""

import json
import os
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from hsl_jax.ops import gru, gru_kernel
from hsl_jax.ops.gru_cell import GruWeights


def unroll_reference(weights, hidden, x, keep):
    history = []
    for x_t, keep_t in zip(x, keep, strict=True):
        hidden = hidden * keep_t[:, None]
        x_r, x_z, x_n = jnp.split(jax.nn.relu(x_t) @ weights.input_kernel, 3, axis=-1)
        h_r, h_z, h_n = jnp.split(hidden @ weights.hidden_kernel, 3, axis=-1)
        b_r, b_z, b_in, b_hn = weights.bias
        z = jax.nn.sigmoid(x_z + h_z + b_z)
        n = jnp.tanh(x_n + b_in + jax.nn.sigmoid(x_r + h_r + b_r) * (h_n + b_hn))
        hidden = (1 - z) * n + z * hidden
        history.append(hidden)
    return jnp.stack(history)


def draw_arguments(length, row_count, width):
    rng = np.random.default_rng(0)

    def draw(*shape):
        return rng.standard_normal(shape, np.float32)

    scale = np.float32(width**-0.5)
    weights = GruWeights(*(scale * draw(2, width, 3 * width)), draw(4, width))
    keep = np.float32(draw(length, row_count) > -0.5)
    return weights, draw(row_count, width), draw(length, row_count, width), keep


def compute_output_and_gradients(unroll, weights, initial, x, keep):
    history, vjp = jax.vjp(lambda *arguments: unroll(*arguments, keep), weights, initial, x)
    return history, vjp(jnp.cos(x))


def test_the_xla_path_has_the_values_and_gradients_of_the_equations():
    actual, expected = (
        jax.jit(compute_output_and_gradients, static_argnums=0)(unroll, *draw_arguments(6, 5, 8))
        for unroll in (gru.unroll_gru, unroll_reference)
    )
    jax.tree.map(lambda a, e: np.testing.assert_allclose(a, e, atol=2e-5), actual, expected)


def test_one_step_is_the_first_of_a_sequence():
    weights, initial, x, keep = draw_arguments(1, 5, 8)
    actual = gru.step_gru(weights, initial, x[0], keep[0])
    np.testing.assert_allclose(actual, unroll_reference(weights, initial, x, keep)[0], atol=1e-5)


INTERPRET_KERNEL = """
import json, sys
from jax._src.pallas.mosaic_gpu.interpret.interpret_pallas_call import get_races
from jax.experimental.pallas import mosaic_gpu as plgpu
from hsl_jax.ops.gru import measure_kernel_error

with plgpu.force_gpu_interpret_mode(plgpu.InterpretGPUParams(detect_races=True)):
    error = measure_kernel_error(*map(int, sys.argv[1:]))
print(json.dumps([error, get_races().races_found]))
"""


@pytest.mark.parametrize(
    ("length", "row_count", "seed_count"),
    [
        (4, 40, 1),
        pytest.param(1, 64, 1, marks=pytest.mark.slow),
        pytest.param(5, 96, 2, marks=pytest.mark.slow),
    ],
)
def test_the_kernel_agrees_with_xla_in_the_interpreter_without_races(length, row_count, seed_count):
    # The interpreter blocks a thread of XLA's pool for the launch and one for each warpgroup.
    # The pool has one thread per core unless PJRT_NPROC is set at start-up, so two cores deadlock.
    output = subprocess.check_output(
        [sys.executable, "-c", INTERPRET_KERNEL, *map(str, (length, row_count, seed_count))],
        env=os.environ | {"PJRT_NPROC": "8"},
        timeout=300,
    )
    error, has_races = json.loads(output)
    assert 0 < error < 0.01
    assert not has_races


@pytest.mark.parametrize(
    ("width", "dtype", "kernel_count"),
    [(64, jnp.bfloat16, 2), (32, jnp.bfloat16, 0), (64, jnp.float32, 0)],
)
def test_the_kernel_lowers_for_cuda_at_its_width_and_dtype_only(width, dtype, kernel_count):
    def run(weights, initial, x, keep):
        with gru.use_gru_kernel(True):
            x = x.astype(dtype)
            return compute_output_and_gradients(gru.unroll_gru, weights, initial, x, keep)

    arguments = jax.tree.map(lambda x: np.stack([x, x]), draw_arguments(3, 70, width))
    lowered = jax.jit(jax.vmap(run)).trace(*arguments).lower(lowering_platforms=("cuda",))
    assert lowered.as_text().count("custom_call @mosaic_gpu") == kernel_count


@pytest.mark.parametrize(
    ("factor", "expected"), [(1, None), (1.1, "relative error is 0.1"), (np.nan, "error is nan")]
)
def test_the_start_up_check_accepts_only_a_kernel_that_agrees(monkeypatch, factor, expected):
    monkeypatch.setattr(
        gru_kernel,
        "unroll_with_kernel",
        lambda *arguments: factor * gru.unroll_with_xla(*arguments),
    )
    failure = gru.check_kernel.__wrapped__()
    assert failure is None if expected is None else expected in failure


def test_the_start_up_check_rejects_a_kernel_that_cannot_compile():
    assert gru.check_kernel.__wrapped__().startswith("the kernel raised")

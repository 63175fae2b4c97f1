import jax
import jax.numpy as jnp
import numpy as np
import pytest

from hsl_jax.ops.affine import apply_affine
from hsl_jax.ops.precision import MIN_BLOCKED_ROWS, sum_outer_products, use_precision

SHAPES = {
    "aligned": [(4, 3, 8)],
    "padded": [(4, 3, 5)],
    "broadcast": [(4, 3, 5), (4, 3, 2), (3, 3)],
    "outer sum": [(4, 1, 5), (3, 2)],
}


def draw_arguments(shapes, output_size):
    rng = np.random.default_rng(0)
    inputs = [rng.standard_normal(shape, np.float32) for shape in shapes]
    kernels = [rng.standard_normal((shape[-1], output_size), np.float32) for shape in shapes]
    return inputs, kernels, rng.standard_normal(output_size, np.float32)


def apply_reference(inputs, kernels, bias):
    return sum(x @ kernel for x, kernel in zip(inputs, kernels, strict=True)) + bias


@pytest.mark.parametrize("output_size", [1, 5])
@pytest.mark.parametrize("shapes", SHAPES.values(), ids=SHAPES)
@pytest.mark.parametrize(("mixed", "tolerance"), [(False, 1e-5), (True, 0.02)])
def test_values_and_gradients_equal_the_definition(shapes, output_size, mixed, tolerance):
    def run(function, arguments):
        output, vjp = jax.vjp(function, *arguments)
        return jax.tree.leaves((output, vjp(jnp.cos(jnp.cumsum(jnp.ones_like(output), 0)))))

    arguments, run = draw_arguments(shapes, output_size), jax.jit(run, static_argnums=0)
    with use_precision(mixed):
        results = run(apply_affine, arguments)
    for actual, expected in zip(results, run(apply_reference, arguments), strict=True):
        assert actual.dtype == jnp.float32
        assert np.linalg.norm(actual - expected) <= tolerance * np.linalg.norm(expected)


def test_several_inputs_take_one_multiplication_with_a_bfloat16_result():
    arguments = draw_arguments(SHAPES["broadcast"], 5)
    with use_precision(mixed=True):
        lowered = jax.jit(lambda *a: apply_affine(*a, jnp.bfloat16)).lower(*arguments)
    assert lowered.as_text().count("stablehlo.dot_general") == 1
    assert lowered.out_info.dtype == jnp.bfloat16


@pytest.mark.parametrize(
    "row_count", [MIN_BLOCKED_ROWS - 1, MIN_BLOCKED_ROWS, MIN_BLOCKED_ROWS + 37]
)
def test_sum_of_outer_products_includes_every_row(row_count):
    a, b = np.random.default_rng(0).integers(-9, 10, (2, row_count, 3)).astype(np.float32)
    np.testing.assert_array_equal(jax.jit(sum_outer_products)(a, b[:, :2]), a.T @ b[:, :2])

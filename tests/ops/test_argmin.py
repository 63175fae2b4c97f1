import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from hsl_jax.ops.argmin import argmin, find_nearest_above, take_at_minimum
from tests.envs.smax_helpers import use_accelerator_formulations

BOTH_FORMULATIONS = pytest.mark.parametrize("accelerator", [False, True])


@BOTH_FORMULATIONS
@given(st.integers(0, 2**32 - 1), st.sampled_from([1, 2, 5, 64, 300]), st.sampled_from([0, -1]))
def test_argmin_equals_numpy_with_ties_infinities_and_adjacent_floats(
    accelerator, seed, size, axis
):
    rng = np.random.default_rng(seed)
    levels = np.float32([-3, 0, 1e-20, 7, np.inf])
    levels = np.concatenate([levels, np.nextafter(levels[[0, 3]], np.float32(9))])
    values = rng.choice(rng.choice(levels, 3), (size, size))
    with use_accelerator_formulations(accelerator):
        actual = jax.jit(lambda values: argmin(values, axis))(values)
    np.testing.assert_array_equal(actual, values.argmin(axis))


@BOTH_FORMULATIONS
def test_the_index_is_allowed_among_nans_and_infinities(accelerator):
    rng = np.random.default_rng(0)
    values = rng.choice(np.float32([np.nan, np.inf, -np.inf, 1]), (500, 4))
    allowed = rng.random(values.shape) < 0.5
    with use_accelerator_formulations(accelerator):
        index = np.asarray(jax.jit(lambda values: argmin(values, -1, allowed))(values))
    np.testing.assert_array_equal(allowed[np.arange(len(index)), index], allowed.any(-1))


@BOTH_FORMULATIONS
def test_take_at_minimum_returns_the_first_minimum_and_its_payload(accelerator):
    rng = np.random.default_rng(0)
    values = rng.choice(np.float32([-1, 2, np.inf]), (3, 5, 40))
    payload = rng.random((3, 1, 40), np.float32)
    with use_accelerator_formulations(accelerator):
        minimum, index, (taken,) = jax.jit(lambda v: take_at_minimum(v, (payload,)))(values)
    np.testing.assert_array_equal(minimum, values.min(0))
    np.testing.assert_array_equal(index, values.argmin(0))
    np.testing.assert_array_equal(taken, np.take_along_axis(payload[:, 0], values.argmin(0), 0))


@given(st.integers(0, 2**32 - 1), st.sampled_from([-np.inf, np.inf]))
def test_a_minimum_that_was_rounded_differently_gives_the_same_index(seed, towards):
    values = np.random.default_rng(seed).normal(size=(9, 50)).astype(np.float32)
    floor = np.nextafter(values.min(0, keepdims=True), np.float32(towards))
    actual = jax.jit(find_nearest_above, static_argnums=2)(values, floor, 0)
    np.testing.assert_array_equal(actual, values.argmin(0))

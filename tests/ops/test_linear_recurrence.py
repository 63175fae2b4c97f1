import jax
import numpy as np
import pytest

from hsl_jax.ops.linear_recurrence import solve_with_passes, solve_with_scan


@pytest.mark.parametrize("solve", [solve_with_scan, solve_with_passes])
@pytest.mark.parametrize("length", [1, 2, 17, 20, 21, 129, 401])
def test_both_formulations_equal_a_loop(solve, length):
    rng = np.random.default_rng(length)
    decay, offset = (
        np.float32(rng.uniform(0.97, 1, (length, 3))),
        rng.random((length, 3), np.float32),
    )
    decay[length // 2, 0] = 0
    expected = np.zeros((length + 1, 3))
    for t in reversed(range(length)):
        expected[t] = offset[t] + decay[t] * expected[t + 1]
    np.testing.assert_allclose(jax.jit(solve)(decay, offset), expected[:-1], rtol=1e-5)

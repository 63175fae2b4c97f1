import jax
import numpy as np
import pytest

from hsl_jax.ops.control_flow import set_slice


@pytest.mark.parametrize("in_axes", [(0, None, 0), (None, None, 0), (0, None, None)])
def test_set_slice_under_vmap_writes_without_a_scatter(in_axes):
    array, values = np.zeros((2, 4, 3), np.float32), np.arange(6, dtype=np.float32).reshape(2, 3)
    arguments = [
        x[0] if axis is None else x for x, axis in zip((array, [1], values), in_axes, strict=True)
    ]
    write = jax.jit(jax.vmap(set_slice, in_axes))
    expected = array.copy()
    expected[:, 1] = arguments[2]
    np.testing.assert_array_equal(write(*arguments), expected)
    assert "scatter" not in write.lower(*arguments).as_text()

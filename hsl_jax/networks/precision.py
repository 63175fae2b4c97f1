"""`matmul`, the matrix multiplication for layers, which follows the config's `precision`."""

from hsl_jax.ops.precision import matmul

__all__ = ["matmul"]

"""Heterogeneous Skill Learning (Liu et al., 2022). See docs/hsl.md."""

from hsl_jax.algorithms.hsl.algorithm import HSL
from hsl_jax.algorithms.hsl.settings import HSLSettings

__all__ = ["HSL", "HSLSettings"]

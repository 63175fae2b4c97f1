"""RODE (Wang et al., 2021). See docs/baselines.md."""

from hsl_jax.algorithms.rode.algorithm import RODE, RODESettings

__all__ = ["RODE", "RODESettings"]

"""ROMA (Wang et al., 2020). See docs/baselines.md."""

from hsl_jax.algorithms.roma.algorithm import ROMA, ROMASettings

__all__ = ["ROMA", "ROMASettings"]

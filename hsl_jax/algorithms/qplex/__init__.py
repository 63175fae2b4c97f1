"""QPLEX (Wang et al., 2021). See docs/baselines.md."""

from hsl_jax.algorithms.qplex.algorithm import QPLEX, QPLEXSettings

__all__ = ["QPLEX", "QPLEXSettings"]

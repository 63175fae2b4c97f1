"""HSD (Yang et al., 2020), as in its PyMARL port. See docs/baselines.md."""

from hsl_jax.algorithms.hsd.algorithm import HSD, HSDSettings

__all__ = ["HSD", "HSDSettings"]

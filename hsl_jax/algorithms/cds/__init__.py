"""CDS (Li et al., 2021). See docs/baselines.md."""

from hsl_jax.algorithms.cds.algorithm import CDS, CDSSettings

__all__ = ["CDS", "CDSSettings"]

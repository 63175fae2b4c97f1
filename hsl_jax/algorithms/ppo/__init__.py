"""IPPO (de Witt et al., 2020) and MAPPO (Yu et al., 2022). See docs/on_policy.md."""

from hsl_jax.algorithms.ppo.algorithm import IPPO, MAPPO
from hsl_jax.algorithms.ppo.settings import MAPPOSettings, PPOSettings

__all__ = ["IPPO", "MAPPO", "MAPPOSettings", "PPOSettings"]

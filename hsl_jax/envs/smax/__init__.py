"""SMAX battles against a scripted enemy. docs/smax.md describes the rules.

Axes: B environments, N allies, M enemies, U = N + M units (allies first).
"""

from hsl_jax.envs.smax.env import Smax
from hsl_jax.envs.smax.settings import SmaxSettings

__all__ = ["Smax", "SmaxSettings"]

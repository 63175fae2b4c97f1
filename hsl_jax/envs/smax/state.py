"""A batch of battles, in one layout for stepping and in another for the replay buffer."""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float, Int, UInt8

from hsl_jax.envs.smax.maps import Scenario
from hsl_jax.envs.smax.units import UnitStats, get_unit_stats


class SmaxFrame(NamedTuple):
    """A step as the replay buffer stores it: 17 bytes per unit, or 18 on randomised maps."""

    values: Float[Array, "*B 4 U"]
    """x, y, health and charge."""
    action: UInt8[Array, "*B U"]
    kinds: UInt8[Array, "*B U"] | None
    """None unless the map is randomised: `Scenario.kinds` has them."""

    @property
    def x(self) -> Float[Array, "*B U"]:
        return self.values[..., 0, :]

    @property
    def y(self) -> Float[Array, "*B U"]:
        return self.values[..., 1, :]

    @property
    def health(self) -> Float[Array, "*B U"]:
        return self.values[..., 2, :]

    @property
    def charge(self) -> Float[Array, "*B U"]:
        return self.values[..., 3, :]


class SmaxState(NamedTuple):
    """The running state. B is the last axis, so that every rule vectorises across episodes."""

    x: Float[Array, "U B"]
    y: Float[Array, "U B"]
    health: Float[Array, "U B"]
    """Zero for dead units."""
    charge: Float[Array, "U B"]
    """Seconds until the weapon is ready, negative while idle; or a healer's energy."""
    action: Int[Array, "U B"]
    """The previous action."""
    kinds: UInt8[Array, "U B"] | None
    goal_x: Float[Array, "M B"]
    goal_y: Float[Array, "M B"]
    steps: Int[Array, " B"]

    def get_stats(self, scenario: Scenario) -> UnitStats:
        """Every unit's stats, shaped [U, B] or, where they are fixed, [U, 1]."""
        return get_unit_stats(scenario.kinds[:, None] if self.kinds is None else self.kinds)

    def to_frame(self) -> SmaxFrame:
        values = jnp.stack([self.x, self.y, self.health, self.charge])
        kinds = None if self.kinds is None else self.kinds.T
        return SmaxFrame(values.transpose(2, 0, 1), self.action.T.astype(jnp.uint8), kinds)

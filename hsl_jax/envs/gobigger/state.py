"""A batch of matches. B is the last axis, so that every rule vectorises across matches.

A size is a radius squared, and is 0 in an empty slot. An age counts ticks.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float, Int

TICKS_PER_STEP, TICK_S = 2, 0.1
SECOND_TICKS = 11
"""The game's one-second timers add up 0.1 in floating point, and so expire on the 11th tick."""
MIN_BALL_SIZE, MAX_BALL_SIZE = 3**2, 300**2
MIN_THORN_RADIUS, MAX_THORN_RADIUS = 12, 20
FOOD_RADIUS, SPORE_RADIUS = 2, 3
MAX_SPORES = 64
"""The game has no limit. Here a further spore replaces the oldest."""


class Balls(NamedTuple):
    """Between ticks, each player's balls are sorted by decreasing size, older first in a tie."""

    position: Float[Array, "2 K P B"]
    velocity: Float[Array, "2 K P B"]
    launch_velocity: Float[Array, "2 K P B"]
    """The additional velocity of a ball that has just split off."""
    launch_acceleration: Float[Array, "2 K P B"]
    brake_acceleration: Float[Array, "2 K P B"]
    heading: Float[Array, "2 K P B"]
    """The total velocity of the last movement, before any wall stopped it."""
    size: Float[Array, "K P B"]
    age: Int[Array, "K P B"]
    brake_age: Int[Array, "K P B"]

    def count_by_player(self) -> Int[Array, "P B"]:
        return (self.size > 0).sum(0)


class PassiveBalls(NamedTuple):
    """Thorns, oldest first, or spores, newest first. Between steps, empty slots are last."""

    position: Float[Array, "2 M B"]
    direction: Float[Array, "2 M B"]
    """The unit vector of the last push, without the components that a wall stopped."""
    size: Float[Array, "M B"]
    age: Int[Array, "M B"]
    """Ticks since the last push."""

    @classmethod
    def create(
        cls,
        position: Float[Array, "2 M B"],
        size: Float[Array, "M B"],
        direction: Float[Array, "2 M B"] | None = None,
    ) -> PassiveBalls:
        """Balls that have just been pushed along `direction`, or are at rest without one."""
        if direction is None:
            return cls(
                position,
                jnp.zeros_like(position),
                size,
                jnp.full(size.shape, SECOND_TICKS, jnp.int32),
            )
        return cls(position, direction, size, jnp.zeros(size.shape, jnp.int32))


class MatchState(NamedTuple):
    balls: Balls
    direction: Float[Array, "2 P B"]
    """The unit vector along which each player accelerates, or zero if it has stopped."""
    thorns: PassiveBalls
    spores: PassiveBalls
    food: Float[Array, "2 F B"]
    """Zero in an empty slot. Between steps, it is in the order of the global state."""
    bot_plan_steps: Int[Array, "bots B"]
    """The number of actions that remain in each bot's fixed plan."""
    steps: Int[Array, " B"]


class Commands(NamedTuple):
    """The players' actions in the game's own form."""

    direction: Float[Array, "2 P B"]
    """A unit vector, or zero to keep the previous one."""
    kind: Int[Array, "P B"]
    """MOVE, EJECT, SPLIT or STOP."""

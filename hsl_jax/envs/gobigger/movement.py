"""One tick of movement and decay."""

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from hsl_jax.envs.gobigger.geometry import (
    clip_norm,
    clip_to_map,
    compute_centroid,
    compute_squared_norm,
)
from hsl_jax.envs.gobigger.slots import select_slots
from hsl_jax.envs.gobigger.state import MIN_BALL_SIZE, SECOND_TICKS, TICK_S, Balls, PassiveBalls

ACCELERATION, COHESION = 100, 20
STOPPED_DAMPING = 0.95
DECAY_PER_TICK = 5e-5
SPORE_SPEED, SPORE_TICKS = 250, 3
THORN_SPEED, THORN_TICKS = 10, 10


def move_balls(
    balls: Balls, direction: Float[Array, "2 P B"], is_active: Bool[Array, "P B"]
) -> Balls:
    """v <- clip(v + (a + clip(a + c / sqrt(r), 100)) dt, 500 / (r + 10)), then sizes decay.

    a is the player's acceleration, and c pulls towards its centroid. A player that has stopped
    brakes for one second. After that a single ball rests, and several move only under c.
    """
    radius = jnp.sqrt(jnp.maximum(balls.size, MIN_BALL_SIZE))
    is_stopped = compute_squared_norm(direction) == 0
    is_braking = is_stopped & (balls.brake_age < SECOND_TICKS)
    is_resting = is_stopped & ~is_braking & (balls.count_by_player() == 1)
    age, brake_age = balls.age + 1, balls.brake_age + is_braking

    acceleration = ACCELERATION * direction[:, None]
    to_centroid = compute_centroid(balls.position, balls.size)[:, None] - balls.position
    cohesion = clip_norm(to_centroid, 1.0) * (COHESION / jnp.sqrt(radius))
    acceleration += clip_norm(acceleration + cohesion, ACCELERATION)
    velocity = jnp.where(is_stopped, STOPPED_DAMPING, 1) * balls.velocity + acceleration * TICK_S
    velocity = jnp.where(
        is_braking,
        (brake_age < SECOND_TICKS) * (balls.velocity + balls.brake_acceleration * TICK_S),
        clip_norm(velocity, 500 / (radius + 10)),
    )
    is_launching = jnp.where(is_stopped, brake_age, age) < SECOND_TICKS
    launch_velocity = is_launching * (balls.launch_velocity + balls.launch_acceleration * TICK_S)
    heading = velocity + launch_velocity
    moved = balls._replace(
        position=balls.position + heading * TICK_S,
        velocity=velocity,
        launch_velocity=launch_velocity,
        launch_acceleration=is_launching * balls.launch_acceleration,
        heading=heading,
        brake_age=brake_age,
    )
    moved = confine_balls(select_slots(is_active & ~is_resting, moved, balls))
    decayed = jnp.maximum(balls.size * (1 - DECAY_PER_TICK), MIN_BALL_SIZE)
    return moved._replace(
        size=jnp.where(is_active & (balls.size > 0), decayed, balls.size),
        age=balls.age + is_active,
    )


def confine_balls(balls: Balls) -> Balls:
    position, is_blocked = clip_to_map(balls.position, jnp.sqrt(balls.size))
    return stop_at_walls(balls._replace(position=position), is_blocked)


def stop_at_walls(balls: Balls, is_blocked: Bool[Array, "2 K P B"]) -> Balls:
    """A wall does not cancel the launch velocity, only its deceleration."""
    return balls._replace(
        velocity=jnp.where(is_blocked, 0, balls.velocity),
        launch_acceleration=jnp.where(is_blocked, 0, balls.launch_acceleration),
    )


def move_passive_balls(balls: PassiveBalls, speed: float, duration_ticks: int) -> PassiveBalls:
    """The speed falls linearly from `speed` to zero, `duration_ticks` after a push."""
    distance = speed * TICK_S * jnp.maximum(1 - balls.age / duration_ticks, 0)
    moved = confine_passive_balls(
        balls._replace(position=balls.position + distance * balls.direction, age=balls.age + 1)
    )
    return select_slots(balls.age <= duration_ticks, moved, balls)


def confine_passive_balls(balls: PassiveBalls) -> PassiveBalls:
    position, is_blocked = clip_to_map(balls.position, jnp.sqrt(balls.size))
    return balls._replace(position=position, direction=jnp.where(is_blocked, 0, balls.direction))

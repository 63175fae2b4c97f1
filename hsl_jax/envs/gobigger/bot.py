"""GoBigger's scripted bots. Each decides from its own view, relative to its largest ball."""

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from hsl_jax.envs.gobigger.geometry import compute_squared_norm, compute_views, normalize_vectors
from hsl_jax.envs.gobigger.settings import MatchSettings
from hsl_jax.envs.gobigger.slots import find_smallest, take_slots
from hsl_jax.envs.gobigger.state import Commands, MatchState
from hsl_jax.envs.gobigger.task import EJECT, MAX_BALLS, MOVE, NUM_AGENTS, NUM_PLAYERS, STOP
from hsl_jax.ops.argmin import argmin

LEVEL_2_PLAN_STEPS = 6
GATHER_PLAN_STEPS, GATHER_EJECT_STEPS = 15, 8
STOP_INTERVAL = 0.02, 0.04
DIRECTION_NOISE = 0.1


def select_bot_commands(
    settings: MatchSettings,
    state: MatchState,
    uniform_stop: Float[Array, "bots B"],
    uniform_direction: Float[Array, "2 bots B"],
) -> tuple[Commands, Int[Array, "bots B"]]:
    """The bots' commands, and the next value of `state.bot_plan_steps`.

    Level 1 approaches the nearest food. Level 2 approaches the nearest smaller thorn, and decides
    every sixth step. Level 3 flees from the largest ball of any other player if that is larger
    than its own, and otherwise prefers a thorn to food. With many large balls, it stops and then
    ejects towards its centroid. A bot without a target approaches the origin.
    """
    position, size = state.balls.position[:, :, NUM_AGENTS:], state.balls.size[:, NUM_AGENTS:]
    views, origin = compute_views(position, size, settings.vision), position[:, 0]

    def approach_nearest(
        targets: Float[Array, "2 M B"], allowed: Bool[Array, "M bots B"], default: Array
    ) -> Float[Array, "2 bots B"]:
        squared_distance = compute_squared_norm(targets[:, :, None] - origin[:, None])
        (slot,), (exists,) = find_smallest(squared_distance, allowed, 1)
        return jnp.where(exists, take_slots(targets, slot) - origin, default)

    direction, thorns = -origin, state.thorns
    if settings.bot_level != 2:
        direction = approach_nearest(state.food, views.contain_food(state.food), direction)
    if settings.bot_level != 1 and settings.thorns:
        is_edible = thorns.size[:, None] < size[0]
        allowed = views.contain_balls(thorns.position, thorns.size) & is_edible
        direction = approach_nearest(thorns.position, allowed, direction)

    plan_steps, kind = state.bot_plan_steps, jnp.full(size.shape[1:], MOVE)
    if settings.bot_level == 2:
        direction = jnp.where(plan_steps > 0, 0, direction)
        plan_steps = jnp.where(plan_steps > 0, plan_steps, LEVEL_2_PLAN_STEPS)
    if settings.bot_level == 3:
        all_positions = state.balls.position.reshape(2, MAX_BALLS * NUM_PLAYERS, -1)
        all_sizes = state.balls.size.reshape(MAX_BALLS * NUM_PLAYERS, -1)
        owner = np.tile(np.arange(NUM_PLAYERS), MAX_BALLS)[:, None, None]
        is_threat = views.contain_balls(all_positions, all_sizes) & (all_sizes[:, None] > size[0])
        is_threat &= owner != np.arange(NUM_AGENTS, NUM_PLAYERS)[:, None]
        threat = take_slots(all_positions, argmin(-all_sizes[:, None], 0, is_threat))
        flees = is_threat.any(0)
        direction = jnp.where(flees, origin - threat, direction)
        direction *= 1 + DIRECTION_NOISE * (2 * uniform_direction - 1)
        stops = ~flees & (uniform_stop > STOP_INTERVAL[0]) & (uniform_stop < STOP_INTERVAL[1])

        starts_plan = (plan_steps == 0) & (size[8] > 0) & (size[4] > 14**2)
        plan_steps = jnp.where(starts_plan, GATHER_PLAN_STEPS, plan_steps)
        direction = jnp.where(plan_steps > 0, 0, direction)
        kind = jnp.where(starts_plan | (stops & (plan_steps == 0)), STOP, MOVE)
        kind = jnp.where((plan_steps > 0) & (plan_steps <= GATHER_EJECT_STEPS), EJECT, kind)
    return Commands(normalize_vectors(direction), kind), jnp.maximum(plan_steps - 1, 0)

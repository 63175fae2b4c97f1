"""Samples initial states."""

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Key

from hsl_jax.envs.smax.actions import STOP
from hsl_jax.envs.smax.maps import Scenario
from hsl_jax.envs.smax.rules import Units, resolve_collisions
from hsl_jax.envs.smax.sampling import sample_uniform_pairs
from hsl_jax.envs.smax.state import SmaxState
from hsl_jax.envs.smax.terrain import MAP_SIZE
from hsl_jax.envs.smax.units import NUM_FIGHTER_KINDS, START_ENERGY, get_unit_stats

CLUSTER_WIDTH = 4.0
NUM_CORNERS = 4


def spawn_units(scenario: Scenario, keys: Key[Array, " B"]) -> SmaxState:
    """Place both armies at full health, with their weapons ready."""
    n, units = scenario.num_allies, scenario.num_units
    if scenario.randomised:
        first, second = sample_uniform_pairs(keys, units + n + NUM_CORNERS)
        x, y = _get_smacv2_positions(
            jnp.stack([first[:units], second[:units]]),
            corner=first[units:-NUM_CORNERS],
            depth=first[-NUM_CORNERS:],
            layout=second[-1],
        )
        kinds = jnp.tile((second[units:-NUM_CORNERS] * NUM_FIGHTER_KINDS).astype(jnp.uint8), (2, 1))
    else:
        starts = np.array([scenario.ally_start, scenario.enemy_start], np.float32)
        centres = np.repeat(starts, [n, scenario.num_enemies], axis=0).T[:, :, None]
        x, y = _get_cluster_positions(centres, jnp.stack(sample_uniform_pairs(keys, units)))
        kinds = None

    stats = get_unit_stats(scenario.kinds[:, None] if kinds is None else kinds)
    health = jnp.broadcast_to(stats.max_health, x.shape)
    charge = jnp.broadcast_to(stats.heals * np.float32(START_ENERGY), x.shape)
    x, y, _, _ = resolve_collisions(scenario, stats, Units(x, y, health, charge))
    if scenario.enemy_goal is None:
        goal_x, goal_y = MAP_SIZE - x[n:], MAP_SIZE - y[n:]
    else:
        goal_x, goal_y = (jnp.full_like(x[n:], value) for value in scenario.enemy_goal)
    action = jnp.full(x.shape, STOP, jnp.int32)
    return SmaxState(x, y, health, charge, action, kinds, goal_x, goal_y, jnp.zeros_like(action[0]))


def _get_cluster_positions(
    centre: Array | np.ndarray | float, noise: Float[Array, "2 U B"]
) -> Float[Array, "2 U B"]:
    return centre + CLUSTER_WIDTH * (noise - 0.5)


def _get_smacv2_positions(
    noise: Float[Array, "2 U B"],
    corner: Float[Array, "N B"],
    depth: Float[Array, "4 B"],
    layout: Float[Array, " B"],
) -> Float[Array, "2 U B"]:
    """SMACv2's starts for two equal armies, from uniform numbers.

    Half the time the allies are scattered over the west and the enemies mirror them. Otherwise
    either side holds the centre, and the other is split into four groups, each somewhere on the
    line from the centre to a corner.
    """
    n, half = len(corner), MAP_SIZE / 2
    west_x, west_y = noise[0, :n] * half, noise[1, :n] * MAP_SIZE
    mirrored = jnp.stack([jnp.concatenate([west_x, MAP_SIZE - west_x]), jnp.tile(west_y, (2, 1))])

    group = (corner * NUM_CORNERS).astype(jnp.int32)
    diagonal = jnp.stack([group // 2, group % 2]) * 2.0 - 1
    offset = jnp.tile(diagonal * half * jnp.take_along_axis(depth, group, axis=0)[None], (1, 2, 1))
    outside = (np.arange(2 * n) < n)[:, None] == (layout < 0.25)[None]
    surrounded = _get_cluster_positions(half + offset * outside[None], noise)
    return jnp.where(layout < 0.5, surrounded, mirrored)

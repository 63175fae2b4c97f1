"""The agents' observations. docs/simulators.md lists the features."""

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from hsl_jax.envs.gobigger.frame import Snapshot
from hsl_jax.envs.gobigger.geometry import Views, compute_squared_norm, compute_views
from hsl_jax.envs.gobigger.slots import find_smallest, sum_by_slot, take_slots
from hsl_jax.envs.gobigger.state import SPORE_RADIUS
from hsl_jax.envs.gobigger.task import (
    DENSITY_AREA,
    GRID_SIZE,
    MAX_BALLS,
    NUM_AGENTS,
    NUM_PLAYERS,
    OBSERVED_BALLS,
    OBSERVED_SPORES,
    OFFSET_UNIT,
    RADIUS_UNIT,
    normalize_coordinate,
)
from hsl_jax.ops.fusion import materialize_for_vectorization

PLAYER_ORDER = np.array([sorted(range(NUM_PLAYERS), key=n.__ne__) for n in range(NUM_AGENTS)])
"""For each agent, itself and then the other players."""


def compute_observations(snapshot: Snapshot, vision: int) -> Float[Array, "B N O"]:
    snapshot = materialize_for_vectorization(snapshot)
    own = snapshot.balls[:, :, :NUM_AGENTS]
    views = compute_views(own[:2], own[2] ** 2, vision)
    thorns, spores = snapshot.thorns, snapshot.spores
    spores = jnp.concatenate([spores, (spores[:1] > 0) * jnp.float32(SPORE_RADIUS)])
    parts = [
        normalize_coordinate(jnp.concatenate([views.low, views.high])).T,
        _compute_food_grid(views, snapshot.food),
        *([_observe_nearest(views, thorns, thorns.shape[1])] if thorns.size else []),
        _observe_nearest(views, spores, OBSERVED_SPORES)[..., :2],
        _observe_players(views, snapshot.balls),
    ]
    parts = materialize_for_vectorization(parts)
    return jnp.concatenate([part.reshape(*part.shape[:2], -1) for part in parts], -1)


def _compute_food_grid(views: Views, food: Float[Array, "2 F B"]) -> Float[Array, "B N cells 3"]:
    """For each cell, row by row: the density of its food, and that food's mean offset."""
    cell_size = (views.high[0] - views.low[0]) / GRID_SIZE
    offset = food[:, :, None] - views.centroid[:, None]
    column, row = jnp.floor(offset * (1 / cell_size) + GRID_SIZE / 2)
    is_inside = (jnp.minimum(column, row) >= 0) & (jnp.maximum(column, row) < GRID_SIZE)
    cell = jnp.where(is_inside & views.contain_food(food), row * GRID_SIZE + column, GRID_SIZE**2)

    # Sums of a frame's fixed-point coordinates are exact, so their order does not matter.
    x, y = food[:, :, None]
    count, *sums = sum_by_slot([jnp.ones_like(x), x, y], cell.astype(jnp.int32), GRID_SIZE**2)
    mean = jnp.stack(sums) / jnp.maximum(count, 1)
    mean_offset = jnp.where(count > 0, mean - views.centroid[:, None], 0) / OFFSET_UNIT
    return jnp.concatenate([(count * (DENSITY_AREA / cell_size**2))[None], mean_offset]).T


def _observe_nearest(
    views: Views, balls: Float[Array, "3 M B"], count: int
) -> Float[Array, "B N count 3"]:
    squared_distance = compute_squared_norm(balls[:2, :, None] - views.centroid[:, None])
    is_visible = views.contain_balls(balls[:2], balls[2] ** 2)
    slot, exists = find_smallest(squared_distance, is_visible, count)
    features = _get_relative_features(views, take_slots(balls[:, :, None], slot))
    return jnp.where(exists, features, 0).T


def _observe_players(
    views: Views, balls: Float[Array, "3 K P B"]
) -> Float[Array, "B N P observed 5"]:
    flat = balls.reshape(3, MAX_BALLS * NUM_PLAYERS, -1)
    is_visible = views.contain_balls(flat[:2], flat[2] ** 2)
    is_visible = is_visible.reshape(MAX_BALLS, NUM_PLAYERS, NUM_AGENTS, -1)
    # Balls are already sorted by size, so the slot alone decides.
    slot, exists = find_smallest(jnp.zeros(is_visible.shape), is_visible, OBSERVED_BALLS)
    features = _get_relative_features(views, take_slots(balls[..., None, :], slot))
    player = np.arange(NUM_PLAYERS)
    ids = np.float32([(player + 1) / NUM_PLAYERS, player >= NUM_AGENTS])[:, None, :, None, None]
    features = jnp.concatenate([features, jnp.broadcast_to(ids, (2, *slot.shape))])
    return jnp.where(exists, features, 0).T[:, np.arange(NUM_AGENTS)[:, None], PLAYER_ORDER]


def _get_relative_features(
    views: Views, balls: Float[Array, "3 *S N B"]
) -> Float[Array, "3 *S N B"]:
    x, y = ((balls[axis] - views.centroid[axis]) / OFFSET_UNIT for axis in range(2))
    return jnp.stack([x, y, balls[2] / RADIUS_UNIT])

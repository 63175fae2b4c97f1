"""A step as the replay buffer stores it: every position and radius in 16-bit fixed point.

A frame has the layout of the global state, followed by the spores that the state omits.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, UInt16

from hsl_jax.envs.gobigger.state import MAX_SPORES, MatchState
from hsl_jax.envs.gobigger.task import (
    MAX_BALLS,
    NUM_FOOD,
    NUM_PLAYERS,
    RADIUS_UNIT,
    STATE_SPORES,
    normalize_coordinate,
)
from hsl_jax.ops.fusion import materialize_for_vectorization

type MatchFrame = UInt16[Array, "B features"]

RESOLUTION = 1 / 128
EXTRA_FEATURES = 2 * (MAX_SPORES - STATE_SPORES)


class Snapshot(NamedTuple):
    """x, y and, where it varies, the radius of every ball. Empty slots are zero."""

    balls: Float[Array, "3 K P B"]
    thorns: Float[Array, "3 M B"]
    spores: Float[Array, "2 M B"]
    food: Float[Array, "2 F B"]


def take_snapshot(state: MatchState) -> Snapshot:
    balls, thorns, spores = (
        jnp.where(x.size > 0, jnp.concatenate([x.position, jnp.sqrt(x.size)[None]]), 0)
        for x in (state.balls, state.thorns, state.spores)
    )
    return Snapshot(balls, thorns, spores[:2], state.food)


def encode_frame(snapshot: Snapshot) -> MatchFrame:
    balls, thorns, spores, food = snapshot
    parts = balls, thorns, spores[:, :STATE_SPORES], food, spores[:, STATE_SPORES:]
    fixed_point = [jnp.round(part / RESOLUTION).astype(jnp.uint16) for part in parts]
    return jnp.concatenate(
        [part.T.reshape(food.shape[-1], -1) for part in materialize_for_vectorization(fixed_point)],
        1,
    )


def decode_frame(frame: MatchFrame, thorn_count: int) -> Snapshot:
    shapes = [
        (NUM_PLAYERS, MAX_BALLS, 3),
        (thorn_count, 3),
        (STATE_SPORES, 2),
        (NUM_FOOD, 2),
        (MAX_SPORES - STATE_SPORES, 2),
    ]
    parts = jax.lax.split(frame * np.float32(RESOLUTION), list(map(math.prod, shapes)), axis=1)
    balls, thorns, new_spores, food, old_spores = (
        part.reshape(len(frame), *shape).T for part, shape in zip(parts, shapes, strict=True)
    )
    return Snapshot(balls, thorns, jnp.concatenate([new_spores, old_spores], 1), food)


def decode_global_state(frame: MatchFrame, thorn_count: int) -> Float[Array, "B S"]:
    values = frame[:, :-EXTRA_FEATURES] * np.float32(RESOLUTION)
    index = np.arange(values.shape[1])
    is_radius = (index < 3 * (NUM_PLAYERS * MAX_BALLS + thorn_count)) & (index % 3 == 2)
    return jnp.where(is_radius | (values == 0), values / RADIUS_UNIT, normalize_coordinate(values))

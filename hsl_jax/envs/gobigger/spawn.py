"""Creates players, food and thorns from uniform numbers in (0, 1)."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Key

from hsl_jax.envs.gobigger.geometry import clip_to_map
from hsl_jax.envs.gobigger.slots import (
    compact_slots,
    concatenate_slots,
    make_slot_indices,
    select_slots,
)
from hsl_jax.envs.gobigger.state import (
    FOOD_RADIUS,
    MAX_SPORES,
    MAX_THORN_RADIUS,
    MIN_BALL_SIZE,
    MIN_THORN_RADIUS,
    Balls,
    MatchState,
    PassiveBalls,
)
from hsl_jax.envs.gobigger.task import (
    FOOD_STRIP_WIDTH,
    MAP_SIZE,
    MAX_BALLS,
    NUM_AGENTS,
    NUM_FOOD,
    NUM_PLAYERS,
)
from hsl_jax.envs.smax.sampling import sample_uniform_pairs


def sample_uniform(keys: Key[Array, " B"], *counts: int) -> Sequence[Float[Array, "2 count B"]]:
    """One array of pairs for each of `counts`."""
    return jax.lax.split(jnp.stack(sample_uniform_pairs(keys, sum(counts))), counts, axis=1)


def start_matches(keys: Key[Array, " B"], thorn_count: int) -> MatchState:
    players, food, thorn_position, thorn_radius = sample_uniform(
        keys, NUM_PLAYERS, NUM_FOOD + 1, thorn_count, thorn_count
    )
    no_spores = jnp.zeros((2, MAX_SPORES, len(keys)))
    return MatchState(
        balls=_create_players(players),
        direction=jnp.zeros_like(players),
        thorns=_create_thorns(thorn_position, thorn_radius[0]),
        spores=PassiveBalls.create(no_spores, no_spores[0]),
        food=_create_sorted_food(food),
        bot_plan_steps=jnp.zeros((NUM_PLAYERS - NUM_AGENTS, len(keys)), jnp.int32),
        steps=jnp.zeros(len(keys), jnp.int32),
    )


def respawn_players(state: MatchState, uniform: Float[Array, "2 P B"]) -> MatchState:
    is_dead = state.balls.count_by_player() == 0
    return state._replace(
        balls=select_slots(is_dead, _create_players(uniform), state.balls),
        direction=jnp.where(is_dead, 0, state.direction),
    )


def add_food(
    food: Float[Array, "2 F B"], uniform: Float[Array, "2 M B"], is_due: Bool[Array, " B"]
) -> Float[Array, "2 F B"]:
    """Adds as many of the M balls as fit, and sorts the food."""
    fits = is_due & (make_slot_indices(uniform[0]) < (food[0] == 0).sum(0))
    new_food = jnp.where(fits, clip_to_map(uniform * MAP_SIZE, FOOD_RADIUS)[0], 0)
    x, y = concatenate_slots(food, new_food)
    strip = jnp.where(x > 0, jnp.floor(x / FOOD_STRIP_WIDTH), MAP_SIZE)
    _, y, x = jax.lax.sort((strip, y, x), dimension=0, num_keys=2)
    # A match that is not due keeps its order, whether or not the others in its batch are.
    return jnp.where(is_due, jnp.stack([x, y])[:, :NUM_FOOD], food)


def add_thorns(
    thorns: PassiveBalls,
    uniform_position: Float[Array, "2 M B"],
    uniform_radius: Float[Array, "M B"],
    is_due: Bool[Array, " B"],
) -> PassiveBalls:
    """Adds as many of the M thorns as fit, and moves the empty slots to the end."""
    new_thorns = _create_thorns(uniform_position, uniform_radius)
    combined = concatenate_slots(thorns, new_thorns._replace(size=is_due * new_thorns.size))
    return compact_slots(combined, combined.size > 0, len(thorns.size))


def _create_players(uniform: Float[Array, "2 P B"]) -> Balls:
    zeros = jnp.zeros((2, MAX_BALLS, *uniform.shape[1:]))
    position = clip_to_map(uniform * MAP_SIZE, MIN_BALL_SIZE**0.5)[0][:, None] + zeros
    size = (make_slot_indices(zeros[0]) == 0) * jnp.float32(MIN_BALL_SIZE)
    age = jnp.zeros(size.shape, jnp.int32)
    return Balls(position, zeros, zeros, zeros, zeros, zeros, size, age, age)


def _create_thorns(
    uniform_position: Float[Array, "2 M B"], uniform_radius: Float[Array, "M B"]
) -> PassiveBalls:
    radius = MIN_THORN_RADIUS + (MAX_THORN_RADIUS - MIN_THORN_RADIUS) * uniform_radius
    return PassiveBalls.create(clip_to_map(uniform_position * MAP_SIZE, radius)[0], radius**2)


def _create_sorted_food(uniform: Float[Array, "2 F+1 B"]) -> Float[Array, "2 F B"]:
    """Independent uniform positions, generated in the order of the global state without a sort.

    The normalised partial sums of F + 1 exponential variables are distributed as F sorted uniform
    ones. Each is the fraction of the map's area that precedes a ball in that order.
    """
    sums = jnp.cumsum(-jnp.log(uniform[0]), 0)
    swept_width = MAP_SIZE * sums[:-1] / sums[-1]
    left = jnp.floor(swept_width / FOOD_STRIP_WIDTH) * FOOD_STRIP_WIDTH
    width = jnp.minimum(MAP_SIZE - left, FOOD_STRIP_WIDTH)
    position = jnp.stack([left + width * uniform[1, :-1], MAP_SIZE * (swept_width - left) / width])
    return clip_to_map(position, FOOD_RADIUS)[0]

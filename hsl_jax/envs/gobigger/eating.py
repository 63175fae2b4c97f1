"""Balls eat other players' balls, food, spores and thorns, and thorns eat spores.

A ball eats what has its centre inside the ball. The game visits balls in order of decreasing
size, so the largest candidate gets each item. Here all items are assigned at once.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from hsl_jax.envs.gobigger.actions import launch_balls
from hsl_jax.envs.gobigger.geometry import compute_squared_norm, normalize_vectors
from hsl_jax.envs.gobigger.movement import SPORE_TICKS, confine_balls
from hsl_jax.envs.gobigger.slots import (
    find_smallest,
    make_slot_indices,
    select_slots,
    sum_by_slot,
    take_slots,
)
from hsl_jax.envs.gobigger.state import (
    FOOD_RADIUS,
    MAX_BALL_SIZE,
    MAX_THORN_RADIUS,
    Balls,
    MatchState,
    PassiveBalls,
)
from hsl_jax.envs.gobigger.task import MAP_SIZE, MAX_BALLS, NUM_AGENTS, NUM_FOOD, NUM_PLAYERS
from hsl_jax.ops.argmin import argmin
from hsl_jax.ops.bounded_loop import apply_if_any, iterate_bounded

MAX_FRAGMENTS, MAX_FRAGMENT_SIZE = 10, 20**2
SCAN_STRIP_WIDTH = 10
NO_EATER = 127
"""An eater is the index k * P + p of a ball, or this. It is also the mask of an index's bits."""
PLAYERS = np.arange(NUM_PLAYERS, dtype=np.int32)[:, None]
BALL_INDICES = np.arange(MAX_BALLS * NUM_PLAYERS, dtype=np.int32).reshape(MAX_BALLS, -1, 1)


def resolve_eating(state: MatchState, is_active: Bool[Array, "P B"]) -> MatchState:
    """Only the balls of players with `is_active` eat. Eaten items leave empty slots."""
    balls, thorns, spores = state.balls, state.thorns, state.spores
    ball_eater = _assign_balls(balls, is_active)
    survivors = balls._replace(size=jnp.where(ball_eater == NO_EATER, balls.size, 0))

    position = jnp.concatenate([state.food, spores.position, thorns.position], 1)
    eater = _decode_eaters(_find_claims(survivors, is_active, position, lambda *_: True))
    pellet_size = jnp.concatenate([(state.food[0] > 0) * jnp.float32(FOOD_RADIUS**2), spores.size])
    pellet_eater, thorn_eater = jnp.split(eater, [len(pellet_size)])
    gain = _sum_by_eater(pellet_eater, pellet_size) + _sum_by_eater(ball_eater, balls.size)
    balls = confine_balls(balls._replace(size=jnp.minimum(survivors.size + gain, MAX_BALL_SIZE)))
    food = jnp.where(pellet_eater[:NUM_FOOD] == NO_EATER, state.food, 0)
    spores = spores._replace(size=jnp.where(pellet_eater[NUM_FOOD:] == NO_EATER, spores.size, 0))

    def sum_later_pellets(eater: Int[Array, "1 B"], thorn: PassiveBalls) -> Float[Array, " B"]:
        is_later = _get_scan_order(position[:, : len(pellet_size)]) > _get_scan_order(
            thorn.position
        )
        return jnp.where((pellet_eater == eater) & is_later, pellet_size, 0).sum(0)

    if len(thorns.size):
        balls, thorns = _eat_thorns(balls, thorns, thorn_eater, sum_later_pellets)
        thorns, spores = apply_if_any(spores.size > 0, lambda x: _feed_thorns(*x), (thorns, spores))
    return state._replace(balls=balls, thorns=thorns, spores=spores, food=food)


def _find_claims(
    balls: Balls,
    is_active: Bool[Array, "P B"],
    position: Float[Array, "2 *S B"],
    can_eat: Callable[[int, Float[Array, " B"]], Bool[Array, "*S B"] | bool],
) -> Int[Array, "*S B"]:
    """The highest claim on each position among the balls with `can_eat(player, size)`, or 0.

    A claim is the bit pattern of the ball's size, with its index in the lowest bits.
    """
    size = jnp.where(is_active, balls.size, 0)
    claims = size.view(jnp.int32) & ~NO_EATER | (NO_EATER - BALL_INDICES)

    def add_claims(slot: Int[Array, ""], highest: Array) -> Array:
        (x, y), sizes, slot_claims = (
            jax.lax.dynamic_index_in_dim(values, slot, values.ndim - 3, keepdims=False)
            for values in (balls.position, size, claims)
        )
        for player in range(NUM_PLAYERS):
            squared_distance = (position[0] - x[player]) ** 2 + (position[1] - y[player]) ** 2
            eats = (squared_distance < sizes[player]) & can_eat(player, sizes[player])
            highest = jnp.maximum(highest, jnp.where(eats, slot_claims[player], 0))
        return highest

    slot_counts = jnp.where(size > 0, make_slot_indices(size) + 1, 0)
    zeros = jnp.zeros(position.shape[1:], jnp.int32)
    return iterate_bounded(add_claims, slot_counts, MAX_BALLS, zeros, unroll=True)


def _decode_eaters(claims: Int[Array, "*S"]) -> Int[Array, "*S"]:
    return NO_EATER - (claims & NO_EATER)


def _assign_balls(balls: Balls, is_active: Bool[Array, "P B"]) -> Int[Array, "K P B"]:
    """Each ball's eater. The later player wins a tie, and no player eats a teammate's last ball."""
    exists, has_several = balls.size > 0, balls.count_by_player() > 1

    def is_opponent(player: Int[Array, "..."] | int) -> Bool[Array, "..."]:
        return jnp.not_equal(player < NUM_AGENTS, PLAYERS < NUM_AGENTS)

    def can_eat(player: int, size: Float[Array, " B"]) -> Bool[Array, "K P B"]:
        is_larger = jnp.where(player > PLAYERS, size >= balls.size, size > balls.size)
        return is_larger & (is_opponent(player) | (has_several & (player != PLAYERS)))

    def resolve_conflicts(claims: Int[Array, "K P B"]) -> Int[Array, "K P B"]:
        # Claims are served in decreasing order, so a player's last ball has the lowest.
        is_last = make_slot_indices(claims) == argmin(claims.view(jnp.float32), 0, exists)
        is_last &= ((claims > 0) | ~exists).all(0)
        claims = jnp.where(is_last & ~is_opponent(_decode_eaters(claims) % NUM_PLAYERS), 0, claims)
        # An eater that a larger ball has claimed is eaten before its own turn.
        flat_claims = _flatten_balls(claims)
        eater = jnp.minimum(_decode_eaters(flat_claims), len(flat_claims) - 1)
        return jnp.where(take_slots(flat_claims, eater).reshape(claims.shape) > 0, 0, claims)

    claims = jnp.where(exists, _find_claims(balls, is_active, balls.position, can_eat), 0)
    return _decode_eaters(apply_if_any(claims > 0, resolve_conflicts, claims))


def _sum_by_eater(eater: Int[Array, "*S B"], size: Float[Array, "*S B"]) -> Float[Array, "K P B"]:
    eater, size = (x.reshape(-1, x.shape[-1]) for x in (eater, size))
    return sum_by_slot([size], eater, BALL_INDICES.size)[0].reshape(MAX_BALLS, NUM_PLAYERS, -1)


def _eat_thorns(
    balls: Balls,
    thorns: PassiveBalls,
    thorn_eater: Int[Array, "M B"],
    sum_later_pellets: Callable[[Int[Array, "1 B"], PassiveBalls], Float[Array, " B"]],
) -> tuple[Balls, PassiveBalls]:
    """A ball that eats a smaller thorn bursts into a ring of fragments around its remainder.

    The food and spores that it eats after the thorn, in the same tick, go to the remainder.
    """
    thorn_eater = jnp.minimum(thorn_eater, BALL_INDICES.size)
    sizes = jnp.pad(_flatten_balls(balls.size), ((0, 1), (0, 0)))
    is_hit = (thorns.size > 0) & (take_slots(sizes, thorn_eater) > thorns.size)
    hit_number = jnp.where(is_hit, jnp.cumsum(is_hit, 0) - 1, -1)

    def eat_thorn(index: Int[Array, ""], carry: tuple[Balls, Array]) -> tuple[Balls, Array]:
        balls, thorn_size = carry
        is_current = hit_number == index
        thorn, eater = take_slots((thorns, thorn_eater), is_current.argmax(0)[None])
        eater = jnp.minimum(eater, BALL_INDICES.size - 1)
        parent = take_slots(jax.tree.map(_flatten_balls, balls), eater)
        later_size = sum_later_pellets(eater, thorn)
        eats = is_current.any(0) & (parent.size - later_size > thorn.size)
        total_size = jnp.minimum(parent.size - later_size + thorn.size, MAX_BALL_SIZE)

        is_free = eats & (balls.size == 0) & (eater % NUM_PLAYERS == PLAYERS)
        count = jnp.minimum(is_free.sum((0, 1)), MAX_FRAGMENTS)
        fragment_size = jnp.minimum(total_size / (count + 1), MAX_FRAGMENT_SIZE)
        remainder = jnp.maximum(total_size - count * MAX_FRAGMENT_SIZE, fragment_size)
        number = jnp.cumsum(is_free.any(1, keepdims=True), 0)
        angle = 2 * np.pi * number / jnp.maximum(count, 1)
        fragments = launch_balls(
            jax.tree.map(lambda x: x[..., None, :], parent),
            jnp.stack([jnp.cos(angle), jnp.sin(angle)]),
            jnp.sqrt(remainder) + jnp.sqrt(fragment_size),
            fragment_size,
        )
        size = jnp.where(eats & (eater == BALL_INDICES), remainder + later_size, balls.size)
        balls = select_slots(is_free & (number <= count), fragments, balls._replace(size=size))
        return confine_balls(balls), jnp.where(is_current & eats, 0, thorn_size)

    balls, size = iterate_bounded(eat_thorn, hit_number + 1, len(is_hit), (balls, thorns.size))
    return balls, thorns._replace(size=size)


def _feed_thorns(thorns: PassiveBalls, spores: PassiveBalls) -> tuple[PassiveBalls, PassiveBalls]:
    """The oldest thorn that covers a spore eats it, and the last moving spore pushes the thorn."""
    offset = spores.position[:, :, None] - thorns.position[:, None]
    covers = (compute_squared_norm(offset) < thorns.size) & (spores.size[:, None] > 0)
    eats = covers & (jnp.cumsum(covers, 1) == 1)
    size = thorns.size + jnp.where(eats, spores.size[:, None], 0).sum(0)

    is_moving = (spores.age < SPORE_TICKS) & (compute_squared_norm(spores.direction) > 0)
    reverse_order = _get_scan_order(MAP_SIZE - spores.position)[:, None]
    (pusher,), (is_pushed,) = find_smallest(reverse_order, eats & is_moving[:, None], 1)
    direction = normalize_vectors(take_slots(spores.direction, pusher))
    thorns = select_slots(is_pushed, PassiveBalls.create(thorns.position, size, direction), thorns)
    return (
        thorns._replace(size=jnp.minimum(size, MAX_THORN_RADIUS**2)),
        spores._replace(size=jnp.where(covers.any(1), 0, spores.size)),
    )


def _get_scan_order(position: Float[Array, "2 *S"]) -> Float[Array, "*S"]:
    """The order in which one ball eats several items: by vertical strip, and then by y."""
    return jnp.floor(position[0] / SCAN_STRIP_WIDTH) * MAP_SIZE + position[1]


def _flatten_balls(values: Array) -> Array:
    """[..., K, P, B] as [..., K * P, B]."""
    return values.reshape(*values.shape[:-3], -1, values.shape[-1])

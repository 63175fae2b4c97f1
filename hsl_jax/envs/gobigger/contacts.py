"""Contacts between the balls of one player: they push each other apart, or merge."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from hsl_jax.envs.gobigger.geometry import TINY, clip_to_map, compute_squared_norm
from hsl_jax.envs.gobigger.movement import stop_at_walls
from hsl_jax.envs.gobigger.state import MAX_BALL_SIZE, Balls
from hsl_jax.envs.gobigger.task import MAX_BALLS
from hsl_jax.ops.bounded_loop import iterate_bounded

MERGE_AGE = 200


class _Contacts(NamedTuple):
    position: Float[Array, "2 K P B"]
    size: Float[Array, "K P B"]
    is_blocked: Bool[Array, "2 K P B"]
    is_absorbed: Bool[Array, "K P B"]
    """Absorbed as the first ball of a pair. The game still visits that ball's remaining pairs."""


def resolve_contacts(balls: Balls) -> Balls:
    """The game visits the pairs i < j in lexicographic order, and each sees the earlier results.

    Pairs with equal i + j share no ball, and depend only on pairs with a lower sum. One pass for
    each sum therefore gives the same result, in at most 29 passes instead of 120.
    """
    slot = np.arange(MAX_BALLS, dtype=np.int32)
    can_merge = balls.age >= MERGE_AGE

    def resolve_pairs(index: Int[Array, ""], contacts: _Contacts) -> _Contacts:
        position, size = contacts.position, contacts.size
        partner = index + 1 - slot
        other_position, other_size, other_can_merge = jax.tree.map(
            lambda x: jnp.take(x, partner, axis=-3, mode="clip"), (position, size, can_merge)
        )
        has_partner = ((partner >= 0) & (partner < MAX_BALLS) & (partner != slot))[:, None, None]
        is_pair = has_partner & (size > 0) & (other_size > 0)
        offset = other_position - position
        squared_distance = compute_squared_norm(offset)
        distance = jnp.sqrt(squared_distance)
        is_rigid = ~(can_merge & other_can_merge)

        overlap = jnp.maximum(jnp.sqrt(size) + jnp.sqrt(other_size) - distance, 0)
        divisor = jnp.maximum(distance + 1e-5, 1) * jnp.maximum(size + other_size, TINY)
        position -= offset * jnp.where(is_pair & is_rigid, overlap * other_size / divisor, 0)

        merges = is_pair & ~is_rigid & (squared_distance < jnp.maximum(size, other_size))
        is_first = (slot < partner)[:, None, None]
        absorbs = merges & jnp.where(is_first, size > other_size, size >= other_size)
        size = jnp.where(merges & ~is_first, 0, size)
        size = jnp.where(absorbs, jnp.minimum(contacts.size + other_size, MAX_BALL_SIZE), size)
        position, is_blocked = clip_to_map(position, jnp.sqrt(size))
        is_absorbed = contacts.is_absorbed | (merges & ~absorbs)
        return _Contacts(position, size, contacts.is_blocked | is_blocked, is_absorbed)

    is_blocked = jnp.zeros(balls.position.shape, bool)
    contacts = iterate_bounded(
        resolve_pairs,
        2 * balls.count_by_player() - 3,
        2 * MAX_BALLS - 3,
        _Contacts(balls.position, balls.size, is_blocked, is_blocked[0]),
    )
    size = jnp.where(contacts.is_absorbed, 0, contacts.size)
    return stop_at_walls(balls._replace(position=contacts.position, size=size), contacts.is_blocked)

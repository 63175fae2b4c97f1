"""The immediate effects of the players' commands: ejecting, splitting, stopping and turning."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from hsl_jax.envs.gobigger.geometry import compute_squared_norm, normalize_vectors
from hsl_jax.envs.gobigger.movement import confine_balls, confine_passive_balls
from hsl_jax.envs.gobigger.slots import (
    compact_slots,
    concatenate_slots,
    invert_permutation,
    make_slot_indices,
    rank_descending,
    select_slots,
    take_slots,
)
from hsl_jax.envs.gobigger.state import (
    MAX_SPORES,
    SPORE_RADIUS,
    Balls,
    Commands,
    MatchState,
    PassiveBalls,
)
from hsl_jax.envs.gobigger.task import ACTIONS, EJECT, MAX_BALLS, SPLIT, STOP
from hsl_jax.ops.bounded_loop import apply_if_any

MIN_ACTION_SIZE = 10**2
"""A smaller ball neither ejects nor splits."""
LAUNCH_SPEED = 30


def decode_actions(actions: Int[Array, "B N"]) -> Commands:
    table = np.array([[value or 0 for value in action] for action in ACTIONS], np.int32).T
    values = jnp.take(table, actions.T, axis=1, mode="clip")
    return Commands(values[:2].astype(jnp.float32), values[2])


def apply_commands(state: MatchState, commands: Commands) -> MatchState:
    can_act = state.balls.size >= MIN_ACTION_SIZE
    ejects, splits = (can_act & (commands.kind == kind) for kind in (EJECT, SPLIT))
    balls, spores = apply_if_any(
        ejects,
        lambda carry: _eject_spores(*carry, ejects, commands.direction),
        (state.balls, state.spores),
    )
    balls = apply_if_any(splits, lambda x: _split_balls(x, splits, commands.direction), balls)

    stops = commands.kind == STOP
    starts_braking = stops & (compute_squared_norm(state.direction) > 0)
    braking = balls._replace(
        brake_acceleration=-(balls.velocity + balls.launch_velocity),
        brake_age=jnp.zeros_like(balls.brake_age),
    )
    turns = compute_squared_norm(commands.direction) > 0
    return state._replace(
        balls=sort_balls(select_slots(starts_braking, braking, balls)),
        direction=jnp.where(stops, 0, jnp.where(turns, commands.direction, state.direction)),
        spores=spores,
    )


def sort_balls(balls: Balls) -> Balls:
    return apply_if_any(
        balls.size[1:] > balls.size[:-1],
        lambda balls: take_slots(balls, invert_permutation(rank_descending(balls.size))),
        balls,
    )


def launch_balls(
    parents: Balls,
    direction: Float[Array, "2 #K #P B"],
    distance: Float[Array, "#K #P B"],
    size: Float[Array, "#K #P B"],
) -> Balls:
    """New balls at `distance` from their parents. The launch velocity decays in one second."""
    launch_velocity = LAUNCH_SPEED * direction
    zeros = jnp.zeros_like(parents.age)
    return confine_balls(
        Balls(
            position=parents.position + distance * direction,
            velocity=parents.velocity,
            launch_velocity=launch_velocity,
            launch_acceleration=-launch_velocity,
            brake_acceleration=jnp.zeros_like(parents.velocity),
            heading=parents.velocity + launch_velocity,
            size=size,
            age=zeros,
            brake_age=zeros,
        )
    )


def _eject_spores(
    balls: Balls,
    spores: PassiveBalls,
    ejects: Bool[Array, "K P B"],
    direction: Float[Array, "2 P B"],
) -> tuple[Balls, PassiveBalls]:
    """Without a `direction`, each ball ejects along its heading, or diagonally if it has none."""
    heading = jnp.where(compute_squared_norm(balls.heading) > 0, balls.heading, 1)
    has_direction = compute_squared_norm(direction) > 0
    direction = jnp.where(has_direction, direction[:, None], normalize_vectors(heading))
    spore_size = ejects * jnp.float32(SPORE_RADIUS**2)
    size = balls.size - spore_size
    position = balls.position + direction * (jnp.sqrt(size) + SPORE_RADIUS)
    ejected = jax.tree.map(
        lambda x: jnp.flip(x.swapaxes(-3, -2).reshape(*x.shape[:-3], -1, x.shape[-1]), -2),
        confine_passive_balls(PassiveBalls.create(position, spore_size, direction)),
    )
    spores = concatenate_slots(ejected, spores)
    return balls._replace(size=size), compact_slots(spores, spores.size > 0, MAX_SPORES)


def _split_balls(
    balls: Balls, splits: Bool[Array, "K P B"], direction: Float[Array, "2 P B"]
) -> Balls:
    """Balls split in order of decreasing size, newer first in a tie, until the slots are full."""
    count, rank = balls.count_by_player(), rank_descending(balls.size, reverse_ties=True)
    splits &= rank < MAX_BALLS - count
    balls = balls._replace(size=jnp.where(splits, balls.size / 2, balls.size))
    parent_rank = make_slot_indices(rank) - count
    parents = take_slots(balls, take_slots(invert_permutation(rank), jnp.maximum(parent_rank, 0)))
    children = launch_balls(parents, direction[:, None], 2 * jnp.sqrt(parents.size), parents.size)
    return select_slots((parent_rank >= 0) & (parent_rank < splits.sum(0)), children, balls)

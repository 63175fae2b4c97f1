"""The scripted opponent. It computes JaxMARL's heuristic policy from the state."""

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from hsl_jax.envs.smax.actions import FIRST_TARGET, STOP
from hsl_jax.envs.smax.maps import Scenario
from hsl_jax.envs.smax.state import SmaxState
from hsl_jax.envs.smax.units import UnitStats
from hsl_jax.ops.argmin import take_at_minimum
from hsl_jax.ops.fusion import count_cumulatively

type PerEnemy = Float[Array, "M B"]

CHASE_COST = 1e6
"""Exceeds the squared distance to any ally in attack range."""


def select_enemy_actions(
    scenario: Scenario, state: SmaxState, target_noise: PerEnemy
) -> Int[Array, "M B"]:
    """Shoot the last target while it is in range, or else the closest one that is.

    With no ally in range, chase the visible ally that the uniform `target_noise` selects. With
    none visible, move towards the goal. A unit ignores allies that it cannot attack.
    """
    n, stats = scenario.num_allies, state.get_stats(scenario)
    x, y = state.x[n:], state.y[n:]
    # Pairs are [slot, M, B]. An enemy's slots index the allies in reverse order.
    slots = np.arange(n)[:, None, None]
    ally_x, ally_y, ally_health = (
        value[:n][::-1, None] for value in (state.x, state.y, state.health)
    )
    squared_distance = (ally_x - x[None]) ** 2 + (ally_y - y[None]) ** 2
    squared_distance = jnp.where(ally_health > 0, squared_distance, jnp.inf)
    if scenario.has_healers:
        squared_distance = jnp.where(
            scenario.can_target[n:, :n].T[::-1, :, None], squared_distance, jnp.inf
        )

    visible = squared_distance < stats.sight[None, n:] ** 2
    rank = count_cumulatively(visible)
    chased = visible & (rank == jnp.floor(target_noise * rank[-1])[None] + 1)
    is_last_target = slots == state.action[None, n:] - FIRST_TARGET
    # One cost orders all three choices, so one reduction selects the ally.
    cost = jnp.where(
        squared_distance < stats.attack_range[None, n:] ** 2,
        jnp.where(is_last_target, -1, squared_distance),
        jnp.where(chased, CHASE_COST, jnp.inf),
    )
    cost, slot, (to_x, to_y) = take_at_minimum(cost, (ally_x, ally_y))
    to_x = jnp.where(cost <= CHASE_COST, to_x, state.goal_x)
    to_y = jnp.where(cost <= CHASE_COST, to_y, state.goal_y)

    action = jnp.where(
        cost < CHASE_COST, FIRST_TARGET + slot, select_move(scenario, x, y, to_x, to_y)
    )
    if scenario.has_healers:
        action = jnp.where(stats.heals[n:], _select_healer_actions(scenario, stats, state), action)
    return jnp.where(state.health[n:] > 0, action, STOP)


def _select_healer_actions(
    scenario: Scenario, stats: UnitStats, state: SmaxState
) -> Int[Array, "M B"]:
    """Follow the fighter with the lowest health fraction, and heal it once in range."""
    n = scenario.num_allies
    x, y, health = state.x[n:], state.y[n:], state.health[n:]
    missing_fraction = (stats.max_health[n:] - health) / stats.max_health[n:]
    cost = jnp.where((health > 0) & ~stats.heals[n:], -missing_fraction, jnp.inf)
    _, heal_target, (to_x, to_y) = take_at_minimum(cost[:, None], (x[:, None], y[:, None]))
    in_range = (to_x - x) ** 2 + (to_y - y) ** 2 < stats.attack_range[n:] ** 2
    return jnp.where(in_range, FIRST_TARGET + heal_target, select_move(scenario, x, y, to_x, to_y))


def select_move(
    scenario: Scenario, x: PerEnemy, y: PerEnemy, to_x: PerEnemy, to_y: PerEnemy
) -> Int[Array, "M B"]:
    """The move best aligned with the direction to (to_x, to_y), among those on a shortest path."""
    progress = [to_y - y, to_x - x, y - to_y, x - to_x]
    if scenario.terrain:
        on_path = scenario.terrain.get_shortest_path_moves(x, y, to_x, to_y)
        progress = [
            jnp.where(is_on_path, p, -jnp.inf)
            for is_on_path, p in zip(on_path, progress, strict=True)
        ]
    best, move = progress[0], jnp.zeros(x.shape, jnp.int32)
    for candidate in range(1, len(progress)):
        move = jnp.where(progress[candidate] > best, candidate, move)
        best = jnp.maximum(best, progress[candidate])
    return move

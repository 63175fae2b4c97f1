"""One step of battle: eight ticks of attacks, healing, movement and collisions."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from hsl_jax.envs.base import Outcome
from hsl_jax.envs.smax.actions import FIRST_TARGET, get_direction
from hsl_jax.envs.smax.maps import Scenario
from hsl_jax.envs.smax.melee import compute_approach, compute_damage
from hsl_jax.envs.smax.state import SmaxState
from hsl_jax.envs.smax.terrain import MAP_SIZE
from hsl_jax.envs.smax.units import ENERGY_PER_HEALTH, ENERGY_RATE, HEAL_RATE, UnitStats
from hsl_jax.ops.fusion import iterate_function, materialize_for_reuse, sum_terms
from hsl_jax.ops.graph import NO_TARGET, add_laplacian, send_messages

TICK = 1 / 16
TICKS_PER_STEP = 8

type PerUnit = Float[Array, "U B"]


class Units(NamedTuple):
    """The fields of `SmaxState` that a tick updates."""

    x: PerUnit
    y: PerUnit
    health: PerUnit
    charge: PerUnit


def simulate_step(
    scenario: Scenario, state: SmaxState, action: Int[Array, "U B"], jitter: PerUnit
) -> SmaxState:
    """Applies both sides' actions. Within a tick, every unit acts on the same state.

    A shot sets the cooldown to max_charge + (3 jitter - 1) ticks, for jitter in [0, 1). That is
    never under seven ticks, so a unit fires at most once per step and one sample suffices.
    """
    stats = state.get_stats(scenario)
    # Every tick reads these, and would otherwise recompute them.
    action, target, cooldown = materialize_for_reuse(
        (
            action,
            _decode_targets(scenario, stats, action),
            stats.max_charge + (3 * jitter - 1) * TICK,
        )
    )
    east, north = get_direction(action)
    stride_x, stride_y = east * stats.speed * TICK, north * stats.speed * TICK

    def run_tick(units: Units) -> Units:
        x, y, alive = units.x, units.y, units.health > 0
        attacked = _resolve_combat(scenario, stats, units, target, cooldown)
        health, charge = attacked.health, attacked.charge
        to_x, to_y = (
            jnp.where(alive, attacked.x + stride_x, x),
            jnp.where(alive, attacked.y + stride_y, y),
        )
        if scenario.terrain:
            x, y = scenario.terrain.constrain_move(x, y, to_x, to_y)
        else:
            x, y = jnp.clip(to_x, 0, MAP_SIZE), jnp.clip(to_y, 0, MAP_SIZE)
            on_edge = (jnp.minimum(x, y) <= 0) | (jnp.maximum(x, y) >= MAP_SIZE)
            health = jnp.where(on_edge, 0, health)
        units = materialize_for_reuse(Units(x, y, health, charge))
        return resolve_collisions(scenario, stats, units)

    units = Units(state.x, state.y, state.health, state.charge)
    units = iterate_function(run_tick, TICKS_PER_STEP, units)
    return state._replace(**units._asdict(), action=action, steps=state.steps + 1)


def _resolve_combat(
    scenario: Scenario, stats: UnitStats, units: Units, target: Int[Array, "U B"], cooldown: PerUnit
) -> Units:
    """The units after one tick of damage, healing and approach to a melee target."""

    def compute_effects(
        actor: tuple[Units, UnitStats], recipient: tuple[Units, UnitStats]
    ) -> tuple[dict[str, Array], dict[str, Array]]:
        (own, own_stats), (other, other_stats) = actor, recipient
        dx, dy, sent = other.x - own.x, other.y - own.y, {}
        both_alive = (own.health > 0) & (other.health > 0)
        if scenario.has_melee_rules:
            in_range, sent["dx"], sent["dy"] = compute_approach(
                dx, dy, own_stats.radius + other_stats.radius, both_alive * own_stats.speed * TICK
            )
            damage = compute_damage(own_stats, other_stats, other.health)
        else:
            in_range, damage = dx**2 + dy**2 < own_stats.attack_range**2, own_stats.damage
        engaged = both_alive & in_range
        sent["shots"] = (engaged & (own.charge <= 0)).astype(jnp.float32)
        received = {"damage": sent["shots"] * damage}
        if scenario.has_healers:
            limit = jnp.minimum(HEAL_RATE * TICK, own.charge / ENERGY_PER_HEALTH)
            healing = jnp.minimum(other_stats.max_health - other.health, limit)
            sent["healing"] = received["healing"] = jnp.where(engaged & own_stats.heals, healing, 0)
        return sent, received

    sent, received = send_messages(compute_effects, (units, stats), (units, stats), target)
    health = jnp.maximum(units.health - received["damage"], 0)
    charge = jnp.where(sent["shots"] > 0, cooldown, units.charge - TICK)
    if scenario.has_healers:
        healed = jnp.minimum(health + received["healing"], stats.max_health)
        health = jnp.where(health > 0, healed, 0)
        energy = units.charge - sent["healing"] * ENERGY_PER_HEALTH + ENERGY_RATE * TICK
        charge = jnp.where(stats.heals, jnp.minimum(energy, stats.max_charge), charge)
    if scenario.has_melee_rules:
        units = units._replace(x=units.x + sent["dx"], y=units.y + sent["dy"])
    return units._replace(health=health, charge=charge)


def resolve_collisions(scenario: Scenario, stats: UnitStats, units: Units) -> Units:
    """Push living ground units apart, each by half of every overlap.

    p_i += sum_j (p_i - p_j) max(0, (r_i + r_j) / |p_i - p_j| - 1) / 2
    """
    # A large negative radius overlaps nothing, which avoids a mask over pairs.
    radius = jnp.where((units.health > 0) & ~stats.flies, stats.radius, -MAP_SIZE)
    dx, dy = units.x[None] - units.x[:, None], units.y[None] - units.y[:, None]
    distance = jnp.sqrt(dx**2 + dy**2) + 1e-6
    overlap = jnp.maximum((radius[None] + radius[:, None]) / distance - 1, 0)
    x, y = add_laplacian(overlap / 2, units.x, units.y)
    if scenario.terrain:
        x, y = scenario.terrain.constrain_move(units.x, units.y, x, y)
    return units._replace(x=x, y=y)


def compute_outcome(
    scenario: Scenario, before: SmaxState, after: SmaxState, won_battle_bonus: float
) -> Outcome:
    """reward = the mean over enemies of the decrease in health / max_health, plus the win bonus."""
    n, stats = scenario.num_allies, after.get_stats(scenario)
    is_enemy = (np.arange(scenario.num_units) >= n)[:, None]
    fighting = ((after.health > 0) & ~stats.heals).astype(jnp.float32)
    ally_count, enemy_count, damage_fraction = sum_terms(
        jnp.where(is_enemy, 0, fighting),
        jnp.where(is_enemy, fighting, 0),
        jnp.where(is_enemy, (before.health - after.health) / stats.max_health, 0),
    )
    allies_remain, enemies_remain = ally_count > 0, enemy_count > 0
    won = allies_remain & ~enemies_remain
    terminated = ~(allies_remain & enemies_remain)
    return Outcome(
        reward=damage_fraction / scenario.num_enemies + won_battle_bonus * won,
        terminated=terminated,
        timed_out=(after.steps >= scenario.max_steps) & ~terminated,
        won=won,
        dropped=jnp.zeros_like(won),
    )


def _decode_targets(
    scenario: Scenario, stats: UnitStats, action: Int[Array, "U B"]
) -> Int[Array, "U B"]:
    """The index of the unit that each action targets, or NO_TARGET if it has no valid one."""
    n, units = scenario.num_allies, scenario.num_units
    slot = action - FIRST_TARGET
    is_ally = (np.arange(units) < n)[:, None]
    # Enemies index the allies in reverse order, as in JaxMARL; observations expose it.
    target = jnp.where(is_ally, n + slot, n - 1 - slot)
    allowed = slot >= 0
    if scenario.has_healers:
        target = jnp.where(stats.heals, jnp.where(is_ally, slot, n + slot), target)
        allowed &= jnp.take_along_axis(scenario.can_target, target, axis=1, mode="clip")
    allowed &= (target >= 0) & (target < units)
    return jnp.where(allowed, target, NO_TARGET)

"""StarCraft II's rules for zealots and zerglings: contact, double hits and armour."""

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from hsl_jax.envs.smax.units import UnitStats

CONTACT_RANGE = 0.1
"""The largest gap between the edges of two units across which one hits the other."""

type PerAttack = Float[Array, "*U B"]


def compute_approach(
    dx: PerAttack, dy: PerAttack, radius_sum: PerAttack, stride: PerAttack
) -> tuple[Bool[Array, "*U B"], PerAttack, PerAttack]:
    """Whether a target at (dx, dy) is in contact, and otherwise a move of up to `stride` to it."""
    distance = jnp.sqrt(dx**2 + dy**2) + 1e-6
    gap = distance - radius_sum
    in_contact = gap <= CONTACT_RANGE
    fraction = jnp.where(in_contact, 0, jnp.minimum(gap, stride) / distance)
    return in_contact, fraction * dx, fraction * dy


def compute_damage(attacker: UnitStats, target: UnitStats, target_health: PerAttack) -> PerAttack:
    """hit_count (damage - armour), where armour counts once the target's shield is depleted."""
    is_unshielded = target_health <= target.max_health - target.shield
    return attacker.hit_count * (attacker.damage - target.armour * is_unshielded)

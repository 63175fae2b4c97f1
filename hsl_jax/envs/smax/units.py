"""The kinds of unit. Distances are in map cells and times in seconds; a step lasts 0.5 s."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int


class UnitStats(NamedTuple):
    """The attributes of one kind of unit, or arrays that hold them for many units."""

    max_health: Any
    speed: Any
    damage: Any
    attack_range: Any
    """Attack or heal range, centre to centre."""
    sight: Any
    radius: Any
    max_charge: Any
    """The weapon's mean cooldown before jitter, or a healer's full energy."""
    hits_air: Any = False
    flies: Any = False
    heals: Any = False
    hit_count: Any = 1
    """Hits per attack. Only `Scenario.has_melee_rules` reads this and the next two."""
    armour: Any = 0
    shield: Any = 0
    """The part of `max_health` that is lost first, and that armour does not protect."""


# A unit's kind is its index here. All but the medivac are JaxMARL's, in its order.
UNITS = {
    "marine": UnitStats(45, 3.15, 9, 5, 9, 0.375, 0.61, hits_air=True),
    "marauder": UnitStats(125, 2.25, 10, 6, 10, 0.5625, 1.07),
    "stalker": UnitStats(160, 4.13, 13, 6, 10, 0.625, 1.87, hits_air=True),
    "zealot": UnitStats(150, 3.15, 8, 2, 9, 0.5, 0.86, hit_count=2, armour=1, shield=50),
    "zergling": UnitStats(35, 4.13, 5, 2, 8, 0.375, 0.5),
    "hydralisk": UnitStats(80, 3.15, 12, 5, 9, 0.625, 0.59, hits_air=True),
    "medivac": UnitStats(150, 3.5, 0, 4, 9, 0.75, 200, flies=True, heals=True),
}
NUM_FIGHTER_KINDS = sum(not unit.heals for unit in UNITS.values())

# StarCraft II's rates are per game second, and SMAX's clock runs 1.4 times as fast.
HEAL_RATE = 9 * 1.4
ENERGY_RATE = 0.5625 * 1.4
ENERGY_PER_HEALTH = 0.33
START_ENERGY = 50.0

type Kinds = Int[np.ndarray | Array, "..."]
"""NumPy where a map fixes its units, so that their stats are compile-time constants."""

_COLUMNS = [
    np.array(column, bool if isinstance(column[0], bool) else np.float32)
    for column in zip(*UNITS.values(), strict=True)
]


def get_unit_stats(kinds: Kinds) -> UnitStats:
    """The stats of each unit, as arrays shaped like `kinds`."""
    if isinstance(kinds, np.ndarray):
        return UnitStats(*(column[kinds] for column in _COLUMNS))

    def select_values(column: np.ndarray) -> Array:
        # Selects vectorise, whereas a gather does not. Random scenarios sample only fighters.
        values = jnp.full(kinds.shape, column[0])
        for kind in range(1, NUM_FIGHTER_KINDS):
            values = jnp.where(kinds == kind, column[kind], values)
        return values

    return UnitStats(*map(select_values, _COLUMNS))

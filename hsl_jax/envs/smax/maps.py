"""The scenarios: armies, start positions and terrain."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from jaxtyping import Bool, UInt8

from hsl_jax.envs.smax.actions import FIRST_TARGET
from hsl_jax.envs.smax.terrain import CORRIDOR, Terrain
from hsl_jax.envs.smax.units import NUM_FIGHTER_KINDS, UNITS, get_unit_stats

type Army = Mapping[str, int]
type Point = tuple[float, float]


@dataclass(frozen=True, eq=False)
class Scenario:
    """The properties of a battle that are known at compile time."""

    allies: Army
    enemies: Army
    randomised: bool = False
    """As in SMACv2, each episode samples kinds and positions. The armies give only the sizes."""
    ally_start: Point = (8, 16)
    enemy_start: Point = (24, 16)
    enemy_goal: Point | None = None
    """Enemies' destination while they see no ally. The default is opposite each one's start."""
    terrain: Terrain | None = None
    max_steps: int = 101
    """JaxMARL's limit of 100 is checked before the step is counted."""
    has_melee_rules: bool = False
    """An attack moves to its target and hits on contact. Every unit must be a melee unit."""

    @cached_property
    def kinds(self) -> UInt8[np.ndarray, " U"]:
        """Each unit's index into UNITS: allies first, and each side in the order of UNITS."""
        counts = [army.get(name, 0) for army in (self.allies, self.enemies) for name in UNITS]
        return np.repeat(np.tile(np.arange(len(UNITS), dtype=np.uint8), 2), counts)

    @cached_property
    def can_target(self) -> Bool[np.ndarray, "U U"]:
        """Whether unit i may ever shoot or heal unit j."""
        stats = get_unit_stats(self.kinds)
        is_ally = np.arange(self.num_units) < self.num_allies
        same_side = is_ally[:, None] == is_ally
        shoots = ~same_side & (stats.hits_air[:, None] | ~stats.flies)
        return np.where(stats.heals[:, None], same_side & ~stats.heals, shoots)

    @property
    def num_allies(self) -> int:
        return sum(self.allies.values())

    @property
    def num_enemies(self) -> int:
        return sum(self.enemies.values())

    @property
    def num_units(self) -> int:
        return len(self.kinds)

    @property
    def has_healers(self) -> bool:
        return bool(get_unit_stats(self.kinds).heals.any())

    @property
    def num_kinds(self) -> int:
        """The width of a one-hot kind. The medivac has a bit only where there is one."""
        return len(UNITS) if self.has_healers else NUM_FIGHTER_KINDS

    @property
    def num_actions(self) -> int:
        return _count_actions(self.allies, self.enemies)

    @property
    def num_enemy_actions(self) -> int:
        return _count_actions(self.enemies, self.allies)


def _count_actions(army: Army, opponents: Army) -> int:
    """A healer's target slots are its own side's units, so there may be more than opponents."""
    heal_target_count = sum(army.values()) if any(UNITS[name].heals for name in army) else 0
    return FIRST_TARGET + max(sum(opponents.values()), heal_target_count)


def _make_marine_scenario(allies: int, enemies: int, randomised: bool = False) -> Scenario:
    return Scenario({"marine": allies}, {"marine": enemies}, randomised)


_CORRIDOR_VERSION_1 = Scenario(
    {"zealot": 6},
    {"zergling": 24},
    ally_start=(19.04, 19.12),
    enemy_start=(27.91, 28.24),
    enemy_goal=(4.47, 4.33),
    terrain=CORRIDOR,
)
MAPS = {
    "3m": _make_marine_scenario(3, 3),
    "8m": _make_marine_scenario(8, 8),
    "25m": _make_marine_scenario(25, 25),
    "5m_vs_6m": _make_marine_scenario(5, 6),
    "10m_vs_11m": _make_marine_scenario(10, 11),
    "27m_vs_30m": _make_marine_scenario(27, 30),
    "2s3z": Scenario({"stalker": 2, "zealot": 3}, {"stalker": 2, "zealot": 3}),
    "3s5z": Scenario({"stalker": 3, "zealot": 5}, {"stalker": 3, "zealot": 5}),
    "3s5z_vs_3s6z": Scenario({"stalker": 3, "zealot": 5}, {"stalker": 3, "zealot": 6}),
    "3s_vs_5z": Scenario({"stalker": 3}, {"zealot": 5}),
    "6h_vs_8z": Scenario({"hydralisk": 6}, {"zealot": 8}),
    "smacv2_5_units": _make_marine_scenario(5, 5, randomised=True),
    "smacv2_10_units": _make_marine_scenario(10, 10, randomised=True),
    "smacv2_20_units": _make_marine_scenario(20, 20, randomised=True),
    # JaxMARL lacks these two.
    "MMM2": Scenario(
        {"marine": 7, "marauder": 2, "medivac": 1}, {"marine": 8, "marauder": 3, "medivac": 1}
    ),
    # SMAC's limit is 400 steps of 8 frames at 22.4 frames per second.
    "corridor": replace(_CORRIDOR_VERSION_1, max_steps=286, has_melee_rules=True),
}
"""The latest version of each map."""
_EARLIER_VERSIONS = {"corridor": [_CORRIDOR_VERSION_1]}


def list_map_versions(name: str) -> list[Scenario]:
    """Every version of a map's rules, from version 1. Stored runs keep their version."""
    return [*_EARLIER_VERSIONS.get(name, []), MAPS[name]]

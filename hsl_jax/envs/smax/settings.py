"""The settings of SMAX."""

from collections.abc import Iterable, Mapping
from typing import Any, ClassVar, Self

from pydantic import (
    Field,
    NonNegativeFloat,
    PositiveInt,
    ValidationInfo,
    field_validator,
    model_validator,
)

from hsl_jax.envs.base import EnvSettings
from hsl_jax.envs.smax.maps import MAPS, list_map_versions
from hsl_jax.envs.smax.units import UNITS
from hsl_jax.errors import format_unknown_name_error

DEFAULT_MAP = "2s3z"
MAX_ARMY_SIZE = 100


class SmaxSettings(EnvSettings):
    """A named map, or two armies on open ground."""

    stored_defaults: ClassVar = {"version": 1}

    name: str = "smax"
    """A built-in environment, or the import path of an Environment subclass."""
    map: str | None = None
    """One of JaxMARL's maps, MMM2 or corridor. 2s3z unless armies are given."""
    allies: dict[str, int] | None = None
    """Instead of a map, the agents' army of 1 to 100 units, such as {marine:4,medivac:1}."""
    enemies: dict[str, int] | None = None
    """The scripted army that `allies` fights, such as {zealot:3}."""
    won_battle_bonus: NonNegativeFloat = 1.0
    """The reward for a win. Removing all enemy health gives a total reward of 1."""
    version: PositiveInt | None = Field(default=None, validate_default=True)
    """The version of the map's rules. The default is the latest: 2 for corridor, otherwise 1."""

    @property
    def label(self) -> str:
        """The map's name, or the armies', such as 4marine1medivac_vs_3zealot."""
        return self.map or "_vs_".join(
            "".join(f"{count}{name}" for name, count in army.items())
            for army in (self.allies, self.enemies)
            if army
        )

    @model_validator(mode="before")
    @classmethod
    def _set_default_map(cls, values: Any) -> Any:
        battle_keys = ("map", "allies", "enemies")
        if isinstance(values, dict) and all(values.get(key) is None for key in battle_keys):
            return values | {"map": DEFAULT_MAP}
        return values

    @field_validator("map")
    @classmethod
    def _validate_map(cls, name: str | None) -> str | None:
        return None if name is None else _get_canonical_name("map", name, MAPS)

    @field_validator("version")
    @classmethod
    def _resolve_version(cls, version: int | None, info: ValidationInfo) -> int:
        map_name = info.data.get("map")
        latest = len(list_map_versions(map_name)) if map_name else 1
        if version and version > latest and "map" in info.data:
            raise ValueError(f"the latest version of this map's rules is {latest}, not {version}.")
        return version or latest

    @field_validator("allies", "enemies", mode="before")
    @classmethod
    def _validate_army(cls, army: Any) -> dict[str, int] | None:
        """Equal armies become equal dicts: in the order of UNITS, without empty entries."""
        if army is None:
            return None
        if not isinstance(army, Mapping):
            raise ValueError(f"expected an army such as {{marine:4,medivac:1}}, not {army!r}.")
        counts = dict.fromkeys(UNITS, 0)
        for name, count in army.items():
            unit = _get_canonical_name("unit", name, UNITS)
            if type(count) is not int or count < 0:
                raise ValueError(f"'{unit}' takes a non-negative integer, not {count!r}.")
            counts[unit] += count
        size = sum(counts.values())
        if not 1 <= size <= MAX_ARMY_SIZE:
            raise ValueError(f"an army has 1 to {MAX_ARMY_SIZE} units, not {size}.")
        counts = {name: count for name, count in counts.items() if count}
        if all(UNITS[name].heals for name in counts):
            raise ValueError("an army of only medivacs is invalid. Add a unit that attacks.")
        return counts

    @model_validator(mode="after")
    def _validate_map_or_armies(self) -> Self:
        if self.map and (self.allies or self.enemies):
            raise ValueError(
                f"map '{self.map}' has its own armies. Custom armies need env.map=null."
            )
        if not self.map and not (self.allies and self.enemies):
            missing = "enemies" if self.allies else "allies"
            raise ValueError(f"a battle needs two armies. Add 'env.{missing}={{marine:3}}'.")
        return self


def _get_canonical_name(kind: str, name: object, valid: Iterable[str]) -> str:
    """The valid name that equals `name` apart from case."""
    for choice in valid:
        if choice.lower() == str(name).lower():
            return choice
    raise ValueError(format_unknown_name_error(kind, name, valid))

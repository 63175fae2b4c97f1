"""The settings and the `Environment` class of SMAC."""

from typing import Literal

from pydantic import PositiveFloat, PositiveInt, field_validator

from hsl_jax.envs.host.bridge import HostEnvironment, HostSettings, require_module
from hsl_jax.envs.host.simulators.smac import INSTALL_COMMAND, validate_smac_package


class SmacSettings(HostSettings):
    map: str = "MMM2"
    """A map in the client's registry."""
    difficulty: Literal["1", "2", "3", "4", "5", "6", "7", "8", "9", "A"] = "7"
    """The level of the game's AI."""
    step_mul: PositiveInt = 8
    """The number of game loops per step."""
    game_version: str | None = None
    """A StarCraft II version such as 4.10.0. By default the latest installed."""
    timeout_s: PositiveFloat = 400
    """The timeout of one reset or step, in seconds, including the launch of a game."""

    @field_validator("difficulty", mode="before")
    @classmethod
    def _convert_to_string(cls, value: object) -> str:
        return str(value)

    @property
    def label(self) -> str:
        return f"smac_{self.map.lower()}"


class Smac(HostEnvironment):
    settings_class = SmacSettings
    simulator = "hsl_jax.envs.host.simulators.smac.SmacSimulator"
    worker_per_episode = True
    repeatable = False

    def __init__(self, settings: SmacSettings) -> None:
        super().__init__(settings)
        require_module("smac", "oxwhirl's SMAC client", INSTALL_COMMAND)
        validate_smac_package()

"""The `env.*` keys of both GoBigger environments."""

from typing import Annotated

from pydantic import Field, NonNegativeInt, PositiveInt

from hsl_jax.settings import EnvSettings


class MatchSettings(EnvSettings):
    thorns: NonNegativeInt = 0
    """The number of thorn balls on the map."""
    match_time_s: PositiveInt = 60
    """The length of a match in game seconds, at five steps per second."""
    vision: PositiveInt = 50
    """GoBigger's vision size. A small player sees a square three times as wide."""
    bot_level: Annotated[int, Field(ge=1, le=3)] = 3
    """The level of GoBigger's built-in bot."""

    @property
    def label(self) -> str:
        return "gobigger_3v3_thorn" if self.thorns else "gobigger_3v3"


class JaxGoBiggerSettings(MatchSettings):
    @property
    def label(self) -> str:
        return f"jax_{super().label}"

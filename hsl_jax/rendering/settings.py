"""The keys of `python -m hsl_jax.render`."""

from pathlib import Path
from typing import Annotated, Literal

from pydantic import Field, field_validator

from hsl_jax.inference.settings import PolicySettings
from hsl_jax.settings import PathText


class RenderSettings(PolicySettings):
    out: PathText = "episode.gif"
    """A .gif or .mp4 file. Skill figures are written to the same directory."""
    seed: int | None = None
    """The training seed whose policy acts. By default the first that did not fail."""
    episode: Annotated[int, Field(ge=0, le=1_000_000_000)] = 0
    """The random seed of the animated episode."""
    episodes: Annotated[int, Field(gt=0, le=1024)] | None = None
    """The number of episodes in the skill summary. By default 32, or 1 on a host simulator."""
    view: Literal["map", "game"] = "map"
    """`map` is a top-down view, coloured by skill. `game` uses the simulator's renderer."""
    speed: Annotated[float, Field(ge=0.05, le=4)] = 1.0
    """Multiplies the playback speed."""

    @field_validator("out")
    @classmethod
    def _validate_suffix(cls, out: str) -> str:
        if Path(out).suffix.lower() not in (".gif", ".mp4"):
            raise ValueError(f"'{out}' must end in .gif or .mp4.")
        return out

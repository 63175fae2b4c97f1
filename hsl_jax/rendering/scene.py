"""The environment-specific parts of rendering. The base class works for any environment."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple

import numpy as np
from jaxtyping import Float, Int
from PIL import Image

from hsl_jax.rendering.recording import RecordedEpisode


class LegendEntry(NamedTuple):
    """A line, or a marker with the arguments of `Canvas.draw_marker`."""

    label: str
    color: str
    sides: int = 0
    rotation: float = 0
    is_line: bool = False


class Scene:
    steps_per_second: ClassVar[float] = 10
    frames_per_step: ClassVar[int] = 1
    trace_label: ClassVar[str] = "Return"
    behaviours: Sequence[str]
    """The names of the categories of actions."""

    def __init__(self, env: Any) -> None:
        self.env = env
        self.behaviours = [f"action {action}" for action in range(env.spec.num_actions)]

    def classify_actions(self, episode: RecordedEpisode) -> Int[np.ndarray, "T N"]:
        """Indices into `behaviours`."""
        return episode.action

    def get_unit_types(self, episode: RecordedEpisode) -> list[str] | None:
        """Each agent's unit type, or None if the environment has no unit types."""
        return None

    def compute_trace(self, episode: RecordedEpisode) -> Float[np.ndarray, " T+1"]:
        """The quantity that is plotted under the skills' timeline."""
        return np.concatenate([[0], np.cumsum(episode.reward)])


class MapScene(Scene, ABC):
    """An environment that is drawn top-down from its recorded frames."""

    @abstractmethod
    def draw_image(
        self, episode: RecordedEpisode, time: float, colors: Sequence[str]
    ) -> Image.Image:
        """The image at `time`, from 0 to T. `colors` has one colour per agent."""

    @abstractmethod
    def get_legend(self, episode: RecordedEpisode) -> list[LegendEntry]:
        """The legend entries for all shapes other than the agents."""


class GroupedActionsScene(Scene):
    """An environment whose behaviours are ranges of consecutive action indices."""

    first_actions: ClassVar[dict[str, int]]

    def __init__(self, env: Any) -> None:
        super().__init__(env)
        self.behaviours = list(self.first_actions)

    def classify_actions(self, episode: RecordedEpisode) -> Int[np.ndarray, "T N"]:
        return np.digitize(episode.action, list(self.first_actions.values())) - 1


class SmacScene(GroupedActionsScene):
    """Draws no images: StarCraft II renders the saved replay."""

    first_actions: ClassVar = {"stop": 0, "move": 2, "attack or heal": 6}

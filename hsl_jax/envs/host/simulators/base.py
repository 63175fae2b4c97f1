"""The interface that a host simulator implements."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import numpy as np
from jaxtyping import UInt8
from numpy.typing import ArrayLike

from hsl_jax.envs.spec import EnvSpec
from hsl_jax.errors import UserError

type StepArrays = Mapping[str, ArrayLike]
"""One step of one episode: an array for each of `Simulator.fields`."""


class Step(NamedTuple):
    """The result of one joint action. The bridge adds the time-out at `spec.max_steps`."""

    view: StepArrays
    reward: float
    terminated: bool = False
    timed_out: bool = False
    won: bool = False


class Simulator(ABC):
    """One game instance in a worker process, which runs episodes sequentially.

    The constructor receives the `env.*` keys and sets `spec`. It should launch nothing, since an
    instance is also built just to read `spec`. After any exception the instance is replaced.
    """

    fields: ClassVar[Mapping[str, str]] = {
        "obs": "float32",
        "state": "float32",
        "available": "bool",
        "alive": "bool",
    }
    """A step's arrays and their dtypes in the replay buffer. An omitted mask is all true."""

    spec: EnvSpec

    def __init__(self, settings: Any) -> None:
        self.settings = settings

    @abstractmethod
    def reset(self, seed: int) -> StepArrays:
        """Start an episode whose every random draw follows from `seed`, which is below 2**31."""

    @abstractmethod
    def step(self, actions: list[int]) -> Step:
        """Apply one action for each agent."""

    def check(self) -> None:  # noqa: B027 (optional to override)
        """Raise UserError if the task cannot be trained on. Runs once, before compiling."""

    def render(self) -> UInt8[np.ndarray, "height width 3"]:
        """An RGB image of the current step."""
        raise UserError(f"{type(self).__name__} does not implement render.")

    def save_replay(self, output_directory: Path) -> Path:
        """Write the game's own replay file into `output_directory`."""
        raise UserError(f"{type(self).__name__} does not implement save_replay.")

    def close(self) -> None:  # noqa: B027 (optional to override)
        """Release the simulator's resources, such as child processes."""

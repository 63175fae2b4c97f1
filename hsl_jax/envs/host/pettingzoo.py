"""The settings and the `Environment` class of the PettingZoo adapter."""

from typing import Annotated, Any, ClassVar

from pydantic import Field, PositiveInt

from hsl_jax.envs.host.bridge import HostEnvironment, HostSettings, require_module
from hsl_jax.envs.validation import resolve_factory


class PettingZooSettings(HostSettings):
    stored_defaults: ClassVar = {"version": 1}

    task: str = "mpe2.simple_spread_v4"
    """The import path of a module with `parallel_env`, or of a ParallelEnv class or factory."""
    options: dict[str, Any] = Field(default_factory=dict)
    """Its keyword arguments."""
    max_steps: PositiveInt | None = None
    """The step limit. The default is the environment's `max_cycles`, which it may not exceed."""
    version: Annotated[int, Field(ge=1, le=2)] = 2
    """The version of the adapter's rules. Runs stored by release 0.1.0 use 1."""

    @property
    def label(self) -> str:
        return f"pettingzoo_{self.task.rpartition('.')[2]}"


class PettingZoo(HostEnvironment):
    settings_class = PettingZooSettings
    simulator = "hsl_jax.envs.host.simulators.pettingzoo.PettingZooSimulator"

    def __init__(self, settings: PettingZooSettings) -> None:
        super().__init__(settings)
        require_module("pettingzoo", "PettingZoo", "pip install pettingzoo mpe2")
        # Only this process knows which run directories are open, and workers' output is hidden.
        resolve_factory(settings.task, "PettingZoo")

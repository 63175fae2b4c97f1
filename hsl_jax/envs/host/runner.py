"""Runs one simulator inside a worker, and serializes its steps as fixed-size records."""

import pkgutil
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import UInt8

from hsl_jax.envs.host.simulators.base import Simulator, Step
from hsl_jax.envs.spec import EnvSpec

OUTCOME_DTYPE = np.dtype(
    [("reward", "float32")]
    + [(flag, "bool") for flag in ("terminated", "timed_out", "won", "dropped")]
)


class SimulatorSpec(NamedTuple):
    """The shapes and dtypes that the trainer needs before compilation."""

    spec: EnvSpec
    record_dtype: np.dtype
    """The layout of one step, with the fields `view` and `outcome`."""


class SimulatorRunner:
    """Owns one simulator, counts its steps and validates its outputs."""

    def __init__(self, simulator_path: str, settings: dict[str, Any]) -> None:
        simulator_class = pkgutil.resolve_name(simulator_path)
        self._simulator: Simulator = simulator_class(SimpleNamespace(**settings))
        spec = self._simulator.spec
        shapes = {
            "obs": (spec.num_agents, spec.obs_size),
            "state": (spec.state_size,),
            "available": (spec.num_agents, spec.num_actions),
            "alive": (spec.num_agents,),
        }
        fields = [(name, dtype, shapes[name]) for name, dtype in self._simulator.fields.items()]
        self._record = np.zeros((), [("view", fields), ("outcome", OUTCOME_DTYPE)])
        self._step_count = 0

    def get_spec(self) -> SimulatorSpec:
        self._simulator.check()
        return SimulatorSpec(self._simulator.spec, self._record.dtype)

    def reset(self, seed: int) -> bytes:
        self._step_count = 0
        return self._serialize_step(Step(self._simulator.reset(seed), reward=0.0))

    def step(self, actions: list[int]) -> bytes:
        self._step_count += 1
        return self._serialize_step(self._simulator.step(actions))

    def render(self) -> UInt8[np.ndarray, "height width 3"]:
        return self._simulator.render()

    def save_replay(self, output_directory: Path) -> Path:
        return self._simulator.save_replay(output_directory)

    def close(self) -> None:
        self._simulator.close()

    def _serialize_step(self, step: Step) -> bytes:
        for name in self._simulator.fields:
            value, field = np.asarray(step.view[name]), self._record["view"][name]
            if value.shape != field.shape:
                raise ValueError(f"'{name}': expected shape {field.shape}, found {value.shape}.")
            field[...] = value
            if not np.isfinite(field).all():
                raise ValueError(f"'{name}' has a value that is not finite in {field.dtype}.")
        if not np.isfinite(step.reward):
            raise ValueError(f"expected a finite reward, found {step.reward}.")
        reached_limit = step.timed_out or self._step_count >= self._simulator.spec.max_steps
        timed_out = reached_limit and not step.terminated
        self._record["outcome"] = (step.reward, step.terminated, timed_out, step.won, False)
        return self._record.tobytes()

"""An environment whose episodes run in worker processes, with one host callback per step."""

import importlib.util
import os
import threading
import traceback
from collections.abc import Callable
from contextlib import closing
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_batching import custom_vmap
from jax.experimental import io_callback
from jaxtyping import Array, ArrayLike, Bool, Int, Key, UInt8, UInt32
from pydantic import PositiveFloat, PositiveInt

from hsl_jax.envs.base import Environment, Frame, Observation, Outcome
from hsl_jax.envs.host.episode_table import (
    NO_EPISODE,
    EpisodeTable,
    FailureLimitError,
    Handles,
    Records,
    allocate_records,
)
from hsl_jax.envs.host.pool import WorkerPool
from hsl_jax.envs.host.runner import SimulatorSpec
from hsl_jax.envs.spec import EnvSpec
from hsl_jax.errors import UserError
from hsl_jax.settings import EnvSettings

type StepResult = tuple[Int[Array, "*B"], Frame, Outcome]


class HostSettings(EnvSettings):
    """The settings of every host environment."""

    operational = frozenset({"workers", "timeout_s", "max_failures"})

    workers: PositiveInt | None = None
    """The number of worker processes. The default is one per core, or for SMAC one per game."""
    timeout_s: PositiveFloat = 60
    """The timeout of one reset or step, in seconds. A worker that exceeds it is replaced."""
    max_failures: PositiveInt = 5
    """The run stops after this many simulator failures within 100 episodes."""


class HostEnvironment(Environment):
    """Set `simulator` in a subclass. The state is one handle for each episode."""

    settings_class: ClassVar[type[EnvSettings]] = HostSettings
    on_host = True

    simulator: ClassVar[str]
    """The import path of a `Simulator`. Only workers import it."""
    worker_per_episode: ClassVar[bool] = False
    """For simulators that mostly wait on a process of their own."""
    repeatable: ClassVar[bool] = True
    """Whether the same seed and actions give the same episode."""

    def __init__(self, settings: Any) -> None:
        super().__init__(settings)
        # Each device calls back from its own thread. The pool's timeouts bound the wait.
        self._lock = threading.Lock()

    @cached_property
    def spec(self) -> EnvSpec:  # type: ignore[override]
        return self._simulator_spec.spec

    @property
    def workers(self) -> int | None:
        """The maximum number of workers, or None for one per episode."""
        return self.settings.workers or (
            None if self.worker_per_episode else (os.process_cpu_count() or 1)
        )

    @staticmethod
    def derive_seeds(keys: Key[Array, " B"]) -> UInt32[Array, " B"]:
        """The seeds that `reset` passes to the simulators. They fit a signed 32-bit integer."""
        return jax.vmap(lambda key: jax.random.bits(key, dtype=jnp.uint32))(keys) >> 1

    def reset(
        self, keys: Key[Array, " B"], active: Bool[Array, " B"]
    ) -> tuple[Int[Array, " B"], Frame]:
        handles, frame, _ = self._call_on_host(
            self._episode_table.reset, self.derive_seeds(keys), active
        )
        return handles, frame

    def step(
        self,
        state: Int[Array, " B"],
        actions: Int[Array, "B N"],
        keys: Key[Array, " B"],
        active: Bool[Array, " B"],
    ) -> StepResult:
        return self._call_on_host(self._episode_table.step, state, actions, active)

    def observe(self, frame: Frame) -> Observation:
        obs = frame["obs"].astype(jnp.float32)
        agents = obs.shape[:-1]
        return Observation(
            obs=obs,
            state=frame["state"].astype(jnp.float32),
            available=frame.get("available", jnp.ones((*agents, self.spec.num_actions), bool)),
            alive=frame.get("alive", jnp.ones(agents, bool)),
        )

    def render(self, episode: Int[ArrayLike, ""]) -> UInt8[np.ndarray, "height width 3"]:
        """An RGB image of `episode`, an element of the state. Valid until the next reset."""
        return self._call_simulator(episode, "render")

    def save_replay(self, episode: Int[ArrayLike, ""], folder: Path) -> Path:
        """Writes the replay file of `episode` into `folder`. Valid until the next reset."""
        return self._call_simulator(episode, "save_replay", folder.absolute())

    def close(self) -> None:
        with self._lock:
            if "_episode_table" in vars(self):
                self._episode_table.close()

    def _call_simulator(self, episode: Int[ArrayLike, ""], method: str, *arguments: Any) -> Any:
        handle = int(np.asarray(episode))  # Waits for the step, which needs the lock.
        with self._lock:
            return self._episode_table.call_simulator(handle, method, *arguments)

    def _make_pool(self) -> WorkerPool:
        settings = self.settings
        return WorkerPool(self.simulator, settings.model_dump(), self.workers, settings.timeout_s)

    @cached_property
    def _simulator_spec(self) -> SimulatorSpec:
        """Read by a short-lived worker, so the simulator's libraries stay out of this process."""
        with closing(self._make_pool()) as pool:
            return pool.call_simulator(pool.acquire_slots(1)[0], "get_spec")

    @cached_property
    def _episode_table(self) -> EpisodeTable:
        return EpisodeTable(
            self._make_pool(), self._simulator_spec.record_dtype, self.settings.max_failures
        )

    def _call_on_host(
        self, method: Callable[..., tuple[Handles, Records]], *arguments: Array
    ) -> StepResult:
        """Calls `method` on the host once, under any number of `vmap`s. `active` comes last."""

        def run_callback(*arrays: Array) -> Any:
            batch_shape = arrays[-1].shape
            flat_arrays = [np.asarray(x).reshape(-1, *x.shape[len(batch_shape) :]) for x in arrays]
            handles, records = self._call_without_raising(method, *flat_arrays)
            return _unpack_records(handles.reshape(batch_shape), records.reshape(batch_shape))

        @custom_vmap
        def invoke_callback(*arrays: Array) -> StepResult:
            placeholders = self._drop_episodes(np.zeros(arrays[-1].shape, bool))
            return io_callback(run_callback, _unpack_records(*placeholders), *arrays)

        @invoke_callback.def_vmap
        def invoke_batched(
            size: int, batched: list[bool], *arrays: Array
        ) -> tuple[StepResult, Any]:
            results = invoke_callback(
                *(
                    x if has_axis else jnp.broadcast_to(x, (size, *x.shape))
                    for x, has_axis in zip(arrays, batched, strict=True)
                )
            )
            return results, jax.tree.map(lambda _: True, results)

        return invoke_callback(*map(jnp.asarray, arguments))

    def _call_without_raising(
        self, method: Callable[..., tuple[Handles, Records]], *arrays: np.ndarray
    ) -> tuple[Handles, Records]:
        """Stores any exception in `failure`: raising would lose the trainer's donated state."""
        with self._lock:
            try:
                if self.failure is None:
                    return method(*arrays)
            except FailureLimitError as error:
                self.failure = str(error)
            except Exception:
                self.failure = traceback.format_exc().rstrip()
        return self._drop_episodes(arrays[-1])

    def _drop_episodes(self, active: Bool[np.ndarray, "*B"]) -> tuple[Handles, Records]:
        handles = np.full(active.shape, NO_EPISODE, np.int32)
        return handles, allocate_records(self._simulator_spec.record_dtype, active)


def _unpack_records(handles: Handles, records: Records) -> Any:
    view, outcome = records["view"], records["outcome"]
    return (
        handles,
        {name: view[name].copy() for name in view.dtype.names or ()},
        Outcome._make(outcome[name].copy() for name in Outcome._fields),
    )


def require_module(module: str, display_name: str, install_command: str) -> None:
    """Raises UserError if `module` is not installed, without importing it."""
    if importlib.util.find_spec(module) is None:
        raise UserError(f"{display_name} is not installed. Install it with: {install_command}")

"""Maps episode handles to simulator slots, and steps a batch of episodes in NumPy."""

import logging
from collections import deque
from typing import Any

import numpy as np
from jaxtyping import Bool, Int, Shaped

from hsl_jax.envs.host.pool import Request, SimulatorSlot, WorkerPool
from hsl_jax.envs.host.worker import WorkerError
from hsl_jax.errors import UserError

NO_EPISODE = -1
FAILURE_WINDOW = 100
"""A failure counts towards `env.max_failures` until this many more episodes have finished."""

type Handles = Int[np.ndarray, " B"]
type Records = Shaped[np.ndarray, " B"]

logger = logging.getLogger(__name__)


class FailureLimitError(Exception):
    """The simulator reached `env.max_failures`. The message includes the worker's last error."""


def allocate_records(record_dtype: np.dtype, active: Bool[np.ndarray, " B"]) -> Records:
    """Zeroed records with all masks true, which are marked as dropped where `active`."""
    records = np.zeros(active.shape, record_dtype)
    for name in record_dtype["view"].names or ():
        if record_dtype["view"][name].base.kind == "b":
            records["view"][name] = True
    records["outcome"]["dropped"] = active
    return records


class EpisodeTable:
    """Identifies each episode by a handle, which the compiled loop uses as the environment state.

    Handles are independent of batch rows, so any number of seeds and devices can share the pool.
    """

    def __init__(self, pool: WorkerPool, record_dtype: np.dtype, max_failures: int) -> None:
        self._pool = pool
        self._record_dtype = record_dtype
        self._slots: dict[int, SimulatorSlot] = {}
        self._last_handle = NO_EPISODE
        self._finished_count = 0
        self._finished_counts_at_failures: deque[int] = deque(maxlen=max_failures)

    def reset(
        self, seeds: Int[np.ndarray, " B"], active: Bool[np.ndarray, " B"]
    ) -> tuple[Handles, Records]:
        # Finished episodes stay until the next reset, so that their last step can be rendered.
        self._slots = {handle: slot for handle, slot in self._slots.items() if slot.in_use}
        handles = np.full(len(active), NO_EPISODE, np.int32)
        rows = np.flatnonzero(active).tolist()
        requests: dict[int, Request] = {}
        for row, slot in zip(rows, self._pool.acquire_slots(len(rows)), strict=True):
            handles[row] = self._last_handle = (self._last_handle + 1) % 2**31
            self._slots[self._last_handle] = slot
            requests[row] = (slot, "reset", (int(seeds[row]),))
        return handles, self._execute_requests(requests, active)

    def step(
        self, handles: Handles, actions: Int[np.ndarray, "B N"], active: Bool[np.ndarray, " B"]
    ) -> tuple[Handles, Records]:
        requests: dict[int, Request] = {}
        for row in np.flatnonzero(active).tolist():
            slot = self._slots.get(handles[row])
            if slot and slot.in_use and self._pool.has_slot(slot):
                requests[row] = (slot, "step", (actions[row].tolist(),))
            else:
                self._slots.pop(handles[row], None)
        return handles, self._execute_requests(requests, active)

    def call_simulator(self, handle: int, method: str, *arguments: Any) -> Any:
        """Calls a method of one episode's simulator, outside the compiled loop."""
        slot = self._slots.get(handle)
        if slot is None or not self._pool.has_slot(slot):
            raise UserError(f"episode handle {handle} was dropped, or ended before the last reset.")
        return self._pool.call_simulator(slot, method, *arguments)

    def close(self) -> None:
        self._pool.close()

    def _execute_requests(
        self, requests: dict[int, Request], active: Bool[np.ndarray, " B"]
    ) -> Records:
        records = allocate_records(self._record_dtype, active)
        record_bytes = records.view(np.uint8).reshape(len(records), self._record_dtype.itemsize)
        responses, errors = self._pool.execute_requests(list(requests.values())), []
        for row, response in zip(requests, responses, strict=True):
            if isinstance(response, WorkerError):
                errors.append(response)
            else:
                record_bytes[row] = np.frombuffer(response, np.uint8)
        outcome = records["outcome"]
        finished = outcome["terminated"] | outcome["timed_out"]
        ended = finished | outcome["dropped"]
        for row, (slot, _, _) in requests.items():
            slot.in_use = not ended[row]
        self._finished_count += int(finished.sum())
        if errors:
            self._record_failure(errors[0].message, len(errors))
        return records

    def _record_failure(self, message: str, episode_count: int) -> None:
        recent = self._finished_counts_at_failures
        recent.append(self._finished_count)
        if len(recent) == recent.maxlen and self._finished_count - recent[0] < FAILURE_WINDOW:
            raise FailureLimitError(
                f"the simulator failed {len(recent)} times (env.max_failures) within "
                f"{FAILURE_WINDOW} episodes. Last error: {message}"
            )
        logger.warning("Dropped %d episode(s) after a simulator error: %s", episode_count, message)

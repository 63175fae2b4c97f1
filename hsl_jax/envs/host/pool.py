"""Worker processes that start on demand, execute calls in parallel and are replaced on failure."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from multiprocessing.connection import wait
from typing import Any

from hsl_jax.envs.host.process import WorkerProcess
from hsl_jax.envs.host.worker import Call, WorkerError
from hsl_jax.errors import UserError

POLL_INTERVAL_S = 0.25
STARTUP_TIMEOUT_S = 120
"""Added to the timeout of a worker's first response, which includes its imports."""
CLOSE_TIMEOUT_S = 5


@dataclass(eq=False)
class SimulatorSlot:
    """The address of one simulator. It becomes invalid when its worker is removed."""

    worker: WorkerProcess
    simulator_index: int
    in_use: bool = False


type Request = tuple[SimulatorSlot, str, tuple[Any, ...]]
"""A slot, the name of a `SimulatorRunner` method, and its arguments."""


class WorkerPool:
    """Distributes simulators over `max_workers` processes, or over one each if it is None."""

    def __init__(
        self,
        simulator_path: str,
        settings: dict[str, Any],
        max_workers: int | None,
        timeout_s: float,
    ) -> None:
        self._simulator_path, self._settings = simulator_path, settings
        self._max_workers = max_workers
        self._timeout_s = timeout_s
        self._slots: dict[WorkerProcess, list[SimulatorSlot]] = {}
        self._starting_workers: set[WorkerProcess] = set()

    def acquire_slots(self, count: int) -> list[SimulatorSlot]:
        """Unused slots on the least loaded workers. Clear `in_use` to release one."""
        load = Counter({w: sum(s.in_use for s in slots) for w, slots in self._slots.items()})
        # A worker that exited while idle is replaced without dropping an episode.
        for worker in [w for w in load if not load[w] and w.has_exited()]:
            self._remove_worker(worker)
            del load[worker]
        acquired = []
        for _ in range(count):
            if all(load.values()) and len(load) != self._max_workers:
                load[self._start_worker()] = 0
            worker = min(load, key=load.__getitem__)
            slots = self._slots[worker]
            if load[worker] == len(slots):
                slots.append(SimulatorSlot(worker, len(slots)))
            slot = next(slot for slot in slots if not slot.in_use)
            slot.in_use = True
            load[worker] += 1
            acquired.append(slot)
        return acquired

    def has_slot(self, slot: SimulatorSlot) -> bool:
        return slot.worker in self._slots

    def execute_requests(self, requests: Sequence[Request]) -> list[Any]:
        """One response for each request: the method's return value, or a `WorkerError`."""
        calls: dict[WorkerProcess, list[Call]] = defaultdict(list)
        for slot, method, arguments in requests:
            calls[slot.worker].append(Call(slot.simulator_index, method, arguments))
        try:
            for worker, batch in calls.items():
                worker.send(batch)
            responses = self._receive_responses({w: len(batch) for w, batch in calls.items()})
        except BaseException:  # Unread responses would be attributed to the next requests.
            self.close()
            raise
        return [responses[slot.worker].pop(0) for slot, _, _ in requests]

    def call_simulator(self, slot: SimulatorSlot, method: str, *arguments: Any) -> Any:
        """Executes one request, and raises UserError if it fails."""
        (response,) = self.execute_requests([(slot, method, arguments)])
        if isinstance(response, WorkerError):
            raise UserError(response.message)
        return response

    def close(self) -> None:
        for worker in self._slots:
            worker.connection.close()  # On EOF, a worker closes its simulators and exits.
        for worker in list(self._slots):
            worker.has_exited(CLOSE_TIMEOUT_S)
            self._remove_worker(worker)

    def _receive_responses(
        self, expected_counts: dict[WorkerProcess, int]
    ) -> dict[WorkerProcess, list[Any]]:
        responses: dict[WorkerProcess, list[Any]] = {worker: [] for worker in expected_counts}
        # Counted in polls and not by the clock, so that a suspended job does not time out.
        elapsed_s = dict.fromkeys(expected_counts, 0.0)

        def fail_worker(worker: WorkerProcess, message: str) -> None:
            responses[worker] = [WorkerError(message)] * expected_counts[worker]
            self._remove_worker(worker)

        while pending := [w for w, count in expected_counts.items() if len(responses[w]) < count]:
            ready = wait([worker.connection for worker in pending], POLL_INTERVAL_S)
            for worker in pending:
                if worker.connection in ready:
                    try:
                        responses[worker] += worker.connection.recv()
                    except EOFError, OSError:
                        fail_worker(worker, worker.format_exit_error())
                    elapsed_s[worker] = 0
                    self._starting_workers.discard(worker)
                elif not ready:
                    elapsed_s[worker] += POLL_INTERVAL_S
                    is_starting = worker in self._starting_workers
                    timeout_s = self._timeout_s + STARTUP_TIMEOUT_S * is_starting
                    if worker.has_exited():
                        fail_worker(worker, worker.format_exit_error())
                    elif elapsed_s[worker] >= timeout_s:
                        fail_worker(worker, worker.format_timeout_error(timeout_s))
        return responses

    def _start_worker(self) -> WorkerProcess:
        timeout_s = self._timeout_s + STARTUP_TIMEOUT_S
        worker = WorkerProcess(self._simulator_path, self._settings, timeout_s)
        self._slots[worker] = []
        self._starting_workers.add(worker)
        return worker

    def _remove_worker(self, worker: WorkerProcess) -> None:
        worker.kill()
        del self._slots[worker]
        self._starting_workers.discard(worker)

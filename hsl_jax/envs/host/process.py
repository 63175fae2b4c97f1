"""Starts, monitors and kills one worker process. Every blocking call has a timeout."""

import contextlib
import math
import os
import signal
import socket
import struct
import subprocess
import sys
import tempfile
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from hsl_jax.envs.host.worker import DUMP_STACK_SIGNAL, IGNORED_SIGNALS

WORKER_ENVIRONMENT = {
    "CUDA_VISIBLE_DEVICES": "",
    "HIP_VISIBLE_DEVICES": "-1",
    "JAX_PLATFORMS": "cpu",
    # The pool already has one process per core.
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "MKL_NUM_THREADS": "1",
}
# The watchdog reads EOF when the trainer exits, even by SIGKILL. It then kills its process group:
# the worker, even if blocked in native code, and the worker's child processes.
WATCHDOG_SCRIPT = f"trap '' {' '.join(str(int(n)) for n in IGNORED_SIGNALS)}; read line; kill -9 0"
LOG_TAIL_BYTES = 2000
KILL_TIMEOUT_S = 10
MAX_SOCKET_TIMEOUT_S = 2**31 - 1


class WorkerProcess:
    """A new interpreter, not a fork: JAX's threads and device memory must not be copied."""

    def __init__(self, simulator_path: str, settings: dict[str, Any], timeout_s: float) -> None:
        """A send, or the receipt of an incomplete message, raises OSError after `timeout_s`."""
        trainer_socket, worker_socket = socket.socketpair()
        trainer_socket.setblocking(True)  # overrides `socket.setdefaulttimeout`
        worker_socket.setblocking(True)
        timeval = struct.pack("ll", min(math.ceil(timeout_s), MAX_SOCKET_TIMEOUT_S), 0)
        for option in (socket.SO_SNDTIMEO, socket.SO_RCVTIMEO):
            trainer_socket.setsockopt(socket.SOL_SOCKET, option, timeval)
        self.connection = Connection(trainer_socket.detach())
        self._log = tempfile.TemporaryFile("a+b")  # noqa: SIM115 (closed by `kill`)
        search_path = os.pathsep.join(str(Path(entry).absolute()) for entry in sys.path)
        code = f"from hsl_jax.envs.host.worker import main; main({worker_socket.fileno()})"
        # Children inherit the mask, which protects them until they have set their own handlers.
        previous_mask = signal.pthread_sigmask(signal.SIG_BLOCK, IGNORED_SIGNALS)
        try:
            self._watchdog = subprocess.Popen(
                ["/bin/sh", "-c", WATCHDOG_SCRIPT], stdin=subprocess.PIPE, process_group=0
            )
            self._process = subprocess.Popen(
                [sys.executable, "-u", "-P", "-c", code],
                stdin=subprocess.DEVNULL,
                stdout=self._log,
                stderr=self._log,
                pass_fds=[worker_socket.fileno()],
                env=os.environ | WORKER_ENVIRONMENT | {"PYTHONPATH": search_path},
                process_group=self._watchdog.pid,
            )
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, previous_mask)
            worker_socket.close()
        self.send((simulator_path, settings))

    def send(self, message: Any) -> None:
        with contextlib.suppress(OSError):  # The next read reports the exit or the timeout.
            self.connection.send(message)

    def has_exited(self, timeout_s: float = 0) -> bool:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(timeout_s)
        return self._process.returncode is not None

    def format_exit_error(self) -> str:
        if not self.has_exited(timeout_s=1):
            return self._format_error("closed its connection or sent an incomplete response")
        status = self._process.returncode
        if status < 0:
            name = signal.strsignal(-status)
            return self._format_error(f"was killed by signal {-status} ({name})")
        return self._format_error(f"exited with status {status}")

    def format_timeout_error(self, timeout_s: float) -> str:
        self._process.send_signal(DUMP_STACK_SIGNAL)
        self.has_exited(timeout_s=0.25)  # Lets the worker print its stack.
        return self._format_error(f"did not respond within {timeout_s:g} s (env.timeout_s)")

    def kill(self) -> None:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self._watchdog.pid, signal.SIGKILL)
        self._process.kill()  # A simulator can move the worker to another process group.
        for process in (self._watchdog, self._process):
            # A process in uninterruptible sleep, as in a GPU driver, outlives SIGKILL.
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.communicate(timeout=KILL_TIMEOUT_S)
        self.connection.close()
        self._log.close()

    def _format_error(self, event: str) -> str:
        self._log.seek(0)
        output = self._log.read()[-LOG_TAIL_BYTES:].decode(errors="replace").strip()
        return f"a worker {event}." + (f" Its last output:\n{output}" if output else "")

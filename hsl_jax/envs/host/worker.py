"""The worker process: executes batches of simulator calls until the connection closes."""

import contextlib
import faulthandler
import os
import signal
import sys
import time
import traceback
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

from hsl_jax.envs.host.runner import SimulatorRunner
from hsl_jax.errors import UserError
from hsl_jax.runtime.signals import DEFAULT_FATAL_SIGNALS, STOP_SIGNALS

# A scheduler sends these to every process of a job, and the trainer needs its workers until it
# has written a checkpoint.
IGNORED_SIGNALS = tuple(signal.Signals[name] for name in STOP_SIGNALS + DEFAULT_FATAL_SIGNALS)
DUMP_STACK_SIGNAL = signal.SIGVTALRM
"""Makes a worker print its stack. It must not be one of IGNORED_SIGNALS."""
# Partial responses show progress, so the timeout applies to one call and not to a batch.
RESPONSE_INTERVAL_S = 0.1


class Call(NamedTuple):
    simulator_index: int
    method: str
    arguments: tuple[Any, ...] = ()


class WorkerError(NamedTuple):
    """The response to a call that raised, or whose worker exited or timed out."""

    message: str


def serve_calls(connection: Connection) -> None:
    simulator_path, settings = connection.recv()
    runners: dict[int, SimulatorRunner] = {}

    def execute_call(call: Call) -> Any:
        try:
            if call.simulator_index not in runners:
                runners[call.simulator_index] = SimulatorRunner(simulator_path, settings)
            return getattr(runners[call.simulator_index], call.method)(*call.arguments)
        except UserError as error:
            return WorkerError(str(error))
        except Exception:
            response = WorkerError(traceback.format_exc().rstrip())
            with contextlib.suppress(Exception):
                runners.pop(call.simulator_index).close()
            return response

    with contextlib.suppress(EOFError, ConnectionError):
        while True:
            calls = connection.recv()
            os.ftruncate(sys.stderr.fileno(), 0)  # A crash report needs only this batch's output.
            responses, send_time = [], time.monotonic()
            for call in calls:
                responses.append(execute_call(call))
                if call is calls[-1] or time.monotonic() - send_time > RESPONSE_INTERVAL_S:
                    connection.send(responses)
                    responses, send_time = [], time.monotonic()
    for runner in runners.values():
        runner.close()


def main(socket_descriptor: int) -> None:
    for signal_number in IGNORED_SIGNALS:
        signal.signal(signal_number, signal.SIG_IGN)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, IGNORED_SIGNALS)  # A simulator may use SIGALRM.
    faulthandler.enable()
    faulthandler.register(DUMP_STACK_SIGNAL, chain=False)
    # If a child process inherited the socket, the trainer would not see EOF when this one exits.
    os.set_inheritable(socket_descriptor, False)
    # SCHED_BATCH stops this worker from preempting the trainer before it has sent every request.
    with contextlib.suppress(AttributeError, OSError):  # Linux only
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    serve_calls(Connection(socket_descriptor))

"""Defers termination signals, so that training can save a checkpoint before it exits."""

import signal
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

STOP_SIGNALS = ("SIGINT", "SIGTERM", "SIGUSR1", "SIGUSR2")
# Deferred only if they would terminate the process: `nohup` ignores SIGHUP, timers handle SIGALRM.
DEFAULT_FATAL_SIGNALS = ("SIGHUP", "SIGQUIT", "SIGXCPU", "SIGALRM")


class Interrupted(SystemExit):
    """A signal stopped training, after a checkpoint. The exit status is 128 + the signal number."""

    def __init__(self, number: int, received: Sequence[int] = ()) -> None:
        super().__init__(128 + number)
        self.received = tuple(received)
        self.signal = signal.Signals(number)


@contextmanager
def defer_signals() -> Iterator[list[int]]:
    """Yields a list that collects the termination signals received inside the block."""
    received: list[int] = []
    previous_handlers = {}
    if threading.current_thread() is threading.main_thread():
        for number in signal.Signals:
            is_fatal = (
                number.name in DEFAULT_FATAL_SIGNALS and signal.getsignal(number) == signal.SIG_DFL
            )
            if number.name in STOP_SIGNALS or is_fatal:
                previous_handlers[number] = signal.signal(
                    number, lambda number, _: received.append(number)
                )
    try:
        yield received
    finally:
        for number, handler in previous_handlers.items():
            signal.signal(number, handler)

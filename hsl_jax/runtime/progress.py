"""Progress on stderr: a bar on a terminal, lines in a file. Output never raises or blocks."""

import os
import select
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from tqdm import tqdm

LINE_INTERVAL_S = 15
BAR_FORMAT = "{percentage:3.0f}%|{bar}| {n:,}/{total:,} steps, ETA {remaining}{postfix}"
# tqdm's default lock is a multiprocessing lock, which would start a resource tracker process.
tqdm.set_lock(threading.RLock())


def log_message(message: str) -> None:
    _try_output(partial(tqdm.write, message, file=sys.stderr))


class ProgressBar:
    """The step count of the slowest seed, the ETA and a status text."""

    def __init__(self, initial_step: int, total_steps: int) -> None:
        self._initial_step, self._total_steps = initial_step, total_steps
        # The first line is delayed: the first chunks are short, so an early ETA is too high.
        self._start_time = self._last_line_time = time.monotonic()
        self._bar: tqdm | None = None

    def update(self, step: int, status: str, is_final: bool) -> None:
        _try_output(partial(self._draw, min(step, self._total_steps), status, is_final))

    def close(self) -> None:
        if self._bar is not None:
            _try_output(self._bar.close)

    def _draw(self, step: int, status: str, is_final: bool) -> None:
        now = time.monotonic()
        if sys.stderr.isatty():
            if self._bar is None:
                self._bar = tqdm(initial=step, total=self._total_steps, bar_format=BAR_FORMAT)
            self._bar.set_postfix_str(status, refresh=False)
            self._bar.update(step - self._bar.n)
        elif is_final or now - self._last_line_time >= LINE_INTERVAL_S:
            self._last_line_time = now
            log_message(
                tqdm.format_meter(
                    step,
                    self._total_steps,
                    now - self._start_time,
                    initial=self._initial_step,
                    bar_format=BAR_FORMAT.replace("|{bar}|", ""),
                    postfix=status,
                )
            )


def _try_output(write: Callable[[], object]) -> None:
    """Call `write`, unless stderr is closed or would block. I/O errors are discarded."""
    if sys.stderr is None:
        return
    with suppress(OSError, ValueError):  # an in-memory stream has no file descriptor
        if not select.select([], [sys.stderr], [], 0)[1]:
            return
    try:
        write()
    except OSError, ValueError:
        _redirect_broken_streams()


def _redirect_broken_streams() -> None:
    """Send unwritable streams to the null device, or the flush at exit sets exit status 120."""
    for stream in filter(None, (sys.stdout, sys.stderr)):
        try:
            stream.flush()
        except OSError, ValueError:
            with suppress(OSError, ValueError), open(os.devnull, "wb") as null_device:  # noqa: PTH123
                os.dup2(null_device.fileno(), stream.fileno())

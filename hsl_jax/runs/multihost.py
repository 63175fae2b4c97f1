"""Collectives on host values, which keep the control flow of all processes identical."""

import os
from pathlib import Path

import jax
import numpy as np
from jax.experimental import multihost_utils

MAX_PATH_BYTES = 4096


def all_reduce_max(*values: int) -> list[int]:
    """The maximum of each value over all processes."""
    if jax.process_count() == 1:
        return list(values)
    return multihost_utils.process_allgather(np.array(values, np.int32)).max(axis=0).tolist()


def broadcast_path(path: Path | None) -> Path | None:
    """The `path` of process 0."""
    if jax.process_count() == 1:
        return path
    padded = np.frombuffer(os.fsencode(path or "").ljust(MAX_PATH_BYTES, b"\0"), np.uint8)
    received = multihost_utils.broadcast_one_to_all(padded).astype(np.uint8).tobytes()
    return Path(os.fsdecode(received.rstrip(b"\0"))) if any(received) else None

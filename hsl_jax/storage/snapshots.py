"""Policy snapshots: all seeds' weights at one evaluation, or at each seed's best evaluation.

A snapshot is one uncompressed .npz file, which is much faster to write than an Orbax checkpoint.
The ZIP format supplies a CRC-32 for each array.
"""

import json
import math
import os
import re
import zipfile
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Literal

import numpy as np
from jaxtyping import Shaped

from hsl_jax.errors import UserError
from hsl_jax.storage.checkpoints import STAGING_NAME, format_error
from hsl_jax.storage.files import Record, open_regular_file, replace_non_finite
from hsl_jax.storage.run_directory import RunFolder
from hsl_jax.storage.summary import parse_summary, validate_complete

SUMMARY_MEMBER = "hsl_jax_summary"

type Arrays = dict[str, Shaped[np.ndarray, "seeds ..."]]
"""The leaves of a `Model` without its target network, by dotted pytree path."""


class Snapshots:
    """The files checkpoints/snapshots/PREFIX-STEP.npz of one run."""

    def __init__(self, run_directory: RunFolder, prefix: Literal["step", "best"]) -> None:
        self._run_directory, self._prefix = run_directory, prefix

    @property
    def directory(self) -> Path:
        return self._run_directory.checkpoints / "snapshots"  # the run may have been renamed

    def get_path(self, step: int) -> Path:
        return self.directory / f"{self._prefix}-{step}.npz"

    def list_steps(self) -> list[int]:
        pattern = re.compile(rf"{self._prefix}-(0|[1-9][0-9]*)\.npz")
        matches = (pattern.fullmatch(path.name) for path in self.directory.glob("*"))
        return sorted(int(match[1]) for match in matches if match)

    def write(self, step: int, arrays: Arrays, summary: Record) -> None:
        """Write a snapshot atomically. It replaces an existing file only if that is a snapshot."""
        path, staging_path = self.get_path(step), self.directory / STAGING_NAME
        if path.exists(follow_symlinks=False) and not _is_snapshot(path):
            raise FileExistsError(f"{path} exists and is not a snapshot")
        summary_bytes = json.dumps(replace_non_finite(summary)).encode()
        members = arrays | {SUMMARY_MEMBER: np.frombuffer(summary_bytes, np.uint8)}
        for directory in (self.directory.parent, self.directory):  # never a deleted run directory
            directory.mkdir(exist_ok=True)
        staging_path.unlink(missing_ok=True)
        try:
            with staging_path.open("xb") as file:
                np.savez(file, allow_pickle=False, **members)
                file.flush()
                os.fsync(file.fileno())
            staging_path.replace(path)
        finally:
            staging_path.unlink(missing_ok=True)

    def read(self, step: int) -> tuple[Arrays, Record]:
        """The arrays, and the run's summary at the time of the snapshot."""
        path = self.get_path(step)
        with open_regular_file(path) as file:
            try:
                with zipfile.ZipFile(file) as archive:
                    # Without compression, the file's size bounds the memory that is read into.
                    if any(member.compress_type for member in archive.infolist()):
                        raise ValueError("it has a compressed member")
                with np.lib.npyio.NpzFile(file, allow_pickle=False) as members:
                    arrays = {name: np.asarray(array) for name, array in members.items()}
                record = dict(json.loads(arrays.pop(SUMMARY_MEMBER).tobytes()))
            except Exception as error:  # zipfile and NumPy raise many types for corrupt data
                raise UserError(
                    f"snapshot {path} cannot be read ({format_error(error)}). "
                    "Restore it from a backup, or delete it."
                ) from error
        summary = parse_summary(record, path)
        validate_complete(summary, path)
        return arrays, summary

    def delete(self, step: int) -> None:
        if _is_snapshot(path := self.get_path(step)):
            path.unlink()


def restore_dtype(stored: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """An .npz file returns a type that NumPy lacks, such as bfloat16, as raw bytes."""
    return stored.view(dtype) if stored.dtype == np.dtype((np.void, dtype.itemsize)) else stored


def compute_score(row: Mapping[str, object]) -> tuple[float, float]:
    """Orders a seed's evaluations: by win rate, then by return. A missing value is lowest."""
    win_rate, mean_return = (
        value if isinstance(value, int | float) and math.isfinite(value) else -math.inf
        for value in (row.get("win_rate"), row.get("return"))
    )
    return win_rate, mean_return


def _is_snapshot(path: Path) -> bool:
    if path.is_file() and not path.is_symlink():
        with suppress(zipfile.BadZipFile), zipfile.ZipFile(path) as archive:
            return f"{SUMMARY_MEMBER}.npy" in archive.namelist()
    return False

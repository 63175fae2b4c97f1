"""Atomic writes, and size-limited reads of untrusted JSON files."""

import json
import math
import os
import uuid
from collections.abc import Iterable
from pathlib import Path
from typing import Any, BinaryIO

from pydantic_core import from_json

from hsl_jax.errors import UserError

type Record = dict[str, Any]

MAX_RECORD_BYTES = 256 << 20


def open_regular_file(path: Path) -> BinaryIO:
    """Open `path` for reading. A FIFO or a device could block or never end, so it is rejected."""
    if path.exists() and not path.is_file():
        raise UserError(f"{path} is not a regular file.")
    try:
        return path.open("rb")
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror}.") from error


def read_json(path: Path) -> Any:
    with open_regular_file(path) as file:
        _validate_size(os.fstat(file.fileno()).st_size, path)
        return _parse_json(file.read(), path)


def read_record(path: Path) -> Record:
    """The JSON object in the file `path`."""
    return _require_record(read_json(path), path)


def read_record_lines(path: Path) -> list[Record]:
    """The JSON objects of a JSON Lines file, without a last line that is still being written."""
    records = []
    with open_regular_file(path) as file:
        while (line := file.readline(MAX_RECORD_BYTES + 1)).endswith(b"\n"):
            if not line.isspace():
                records.append(_require_record(_parse_json(line, path), path))
    _validate_size(len(line), path)
    return records


def write_json(path: Path, value: Any) -> None:
    replace_file(path, json.dumps(replace_non_finite(value), indent=2) + "\n")


def replace_file(path: Path, text: str) -> None:
    """Replace `path` atomically, so that a crash leaves either the old or the new content."""
    temporary_path = path.with_name(f".{path.name}.{uuid.uuid4().hex[:12]}")
    try:
        write_and_sync(temporary_path, "x", text)
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)


def write_and_sync(path: Path, mode: str, text: str) -> None:
    # File names that are not UTF-8 reach `text` as lone surrogates.
    with path.open(mode, encoding="utf-8", errors="backslashreplace") as file:
        file.write(text)
        file.flush()
        os.fsync(file.fileno())


def format_record_lines(records: Iterable[Record]) -> str:
    return "".join(json.dumps(replace_non_finite(record)) + "\n" for record in records)


def replace_non_finite(value: Any) -> Any:
    """`value` with None for NaN and infinity, which JSON cannot represent."""
    if isinstance(value, dict):
        return {key: replace_non_finite(item) for key, item in value.items()}
    if isinstance(value, list):
        return [replace_non_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def make_corruption_error(path: Path, reason: object) -> UserError:
    return UserError(f"{path} is corrupt ({reason}). Restore it from a backup.")


def _validate_size(byte_count: int, path: Path) -> None:
    if byte_count > MAX_RECORD_BYTES:
        raise make_corruption_error(path, f"a JSON object exceeds {MAX_RECORD_BYTES >> 20} MiB")


def _parse_json(text: bytes, path: Path) -> Any:
    try:
        return from_json(text)  # over twice as fast as `json`, which matters in large reports
    except ValueError as error:
        raise make_corruption_error(path, error) from error


def _require_record(record: Any, path: Path) -> Record:
    if not isinstance(record, dict):
        raise make_corruption_error(path, "expected a JSON object")
    return record

"""The SHA-256 manifest of a checkpoint directory."""

import hashlib
from collections.abc import Collection
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from hsl_jax.storage.files import read_record, write_json

MANIFEST_NAME = "checksums.json"


def write_manifest(directory: Path) -> None:
    write_json(directory / MANIFEST_NAME, _compute_checksums(directory, list_files(directory)))


def verify_manifest(directory: Path, names: Collection[str] | None = None) -> None:
    """Raise ValueError if a file in `names`, by default any in the manifest, has changed."""
    expected = read_record(directory / MANIFEST_NAME)
    names = expected.keys() if names is None else names
    # Only files that the directory contains are opened, whichever paths the manifest lists.
    actual = _compute_checksums(directory, list_files(directory) & set(names))
    for name in names:
        if name not in actual:
            raise ValueError(f"the file {name} is missing")
        if actual[name] != expected.get(name):
            raise ValueError(f"checksum mismatch in {name}")


def list_files(directory: Path) -> set[str]:
    """The relative paths of the regular files below `directory`, except the manifest."""
    paths = (path for path in directory.rglob("*") if path.is_file())
    return {path.relative_to(directory).as_posix() for path in paths} - {MANIFEST_NAME}


def _compute_checksums(directory: Path, names: set[str]) -> dict[str, str]:
    def compute_checksum(name: str) -> tuple[str, str]:
        with (directory / name).open("rb") as file:
            return name, hashlib.file_digest(file, "sha256").hexdigest()

    with ThreadPoolExecutor() as pool:
        return dict(pool.map(compute_checksum, sorted(names)))

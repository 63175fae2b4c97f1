"""Writes output files without overwriting or deleting a file that hsl_jax did not write.

Each output directory has a manifest of the name and SHA-256 of every file written there. It is
append-only and is updated before the files, so neither a crash nor a concurrent command loses an
entry. A file may be replaced only if its current contents are in the manifest.
"""

import hashlib
import json
import uuid
from collections.abc import Iterable, Mapping
from pathlib import Path

from hsl_jax.errors import UserError

MANIFEST = ".hsl_jax_outputs"


def validate_outputs(directory: Path, names: Iterable[str]) -> None:
    """Raises UserError if writing one of `names` would replace a file that is not hsl_jax's."""
    entries = _read_manifest(directory)
    conflicts = [name for name in names if not _is_replaceable(directory, name, entries)]
    if conflicts:
        raise UserError(
            f"cannot overwrite {', '.join(conflicts)} in {directory}: not written by hsl_jax, or "
            "modified since. Move or delete them, or choose another output path."
        )


def write_outputs(
    directory: Path, files: Mapping[str, str | bytes], obsolete: Iterable[str] = ()
) -> list[Path]:
    """Writes `files`, by name relative to `directory`, or none of them if one conflicts.

    The files named in `obsolete` are deleted if hsl_jax wrote them and they are unmodified.
    """
    validate_outputs(directory, files)
    contents = {
        name: data.encode() if isinstance(data, str) else data for name, data in files.items()
    }
    entries = _read_manifest(directory)
    new_entries = {
        _format_entry(name, hashlib.sha256(data).hexdigest()) for name, data in contents.items()
    }
    directory.mkdir(parents=True, exist_ok=True)
    with (directory / MANIFEST).open("ab") as manifest:
        manifest.write(b"".join(entry + b"\n" for entry in sorted(new_entries - entries)))
    for name, data in contents.items():
        _replace_atomically(directory / name, data)
    for name in obsolete:
        if _is_replaceable(directory, name, entries):
            (directory / name).unlink(missing_ok=True)
    return [directory / name for name in files]


def _read_manifest(directory: Path) -> set[bytes]:
    path = directory / MANIFEST
    if path.is_symlink():  # Appending would modify the link's target.
        raise UserError(f"{path} is a symbolic link. Delete it, or choose another output path.")
    return set(path.read_bytes().splitlines()) if path.exists() else set()


def _is_replaceable(directory: Path, name: str, entries: set[bytes]) -> bool:
    path = directory / name
    if not path.is_file(follow_symlinks=False):
        return not path.exists(follow_symlinks=False)
    with path.open("rb") as file:
        return _format_entry(name, hashlib.file_digest(file, "sha256").hexdigest()) in entries


def _format_entry(name: str, digest: str) -> bytes:
    return json.dumps([name, digest]).encode()


def _replace_atomically(path: Path, data: bytes) -> None:
    path.parent.mkdir(exist_ok=True)
    temporary_path = path.with_name(f".{uuid.uuid4().hex}")
    try:
        temporary_path.write_bytes(data)
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)

"""Numbered Orbax checkpoints with checksums. An atomic rename commits each one."""

import os
import shutil
import tempfile
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jaxtyping import PyTree

from hsl_jax.errors import UserError
from hsl_jax.storage.checksums import MANIFEST_NAME, list_files, verify_manifest, write_manifest
from hsl_jax.storage.files import Record, read_record, replace_non_finite
from hsl_jax.storage.migrations import FORMAT_VERSION, get_stored_name
from hsl_jax.storage.run_directory import RunFolder
from hsl_jax.storage.summary import parse_summary, validate_complete

# By default an array is one chunk, and compressing it would copy the whole replay buffer.
CHUNK_BYTES = 8 << 20
METADATA_NAME = "_CHECKPOINT_METADATA"
# Holds a checkpoint while it is written or deleted, so that a numbered one is always complete.
STAGING_NAME = ".uncommitted"


class Checkpoints:
    """The checkpoints in one directory. Arrays are stored under their dotted pytree paths."""

    def __init__(self, directory: Path, retained_count: int) -> None:
        self.directory, self._retained_count = directory.absolute(), retained_count

    def find_latest(self) -> Path | None:
        return next(reversed(_list_checkpoints(self.directory)), None)

    def save(self, tree: PyTree, summary: Record) -> None:
        """Write a checkpoint, then delete the oldest ones. Every process must call this."""
        orbax = _import_orbax()
        context = orbax.Context()
        context.array.saving.storage_options.chunk_byte_size = CHUNK_BYTES
        context.memory.deepcopy_host_arrays = False  # the call is synchronous
        try:
            self.directory.mkdir(parents=True, exist_ok=True)
            self._delete_uncommitted()
            with context, _link_as_utf8(self.directory) as directory:
                orbax.save(
                    directory / STAGING_NAME,
                    flatten_by_path(tree),
                    custom_metadata=replace_non_finite(summary),
                    overwrite=True,  # another process may look before process 0 has deleted it
                )
            if jax.process_index() == 0:
                self._commit_checkpoint()
        except (OSError, ValueError) as error:
            self._delete_uncommitted()
            raise UserError(f"cannot save to {self.directory}: {format_error(error)}") from error
        self._delete_oldest(self._retained_count)

    def clear(self) -> None:
        self._delete_oldest(0)

    @staticmethod
    def read_summary(path: Path) -> Record:
        """The run's summary at the time of the checkpoint."""
        with _convert_read_errors(path):
            record = _read_verified_metadata(path, [METADATA_NAME])
        summary = parse_summary(record, path)
        validate_complete(summary, path)
        return summary

    @staticmethod
    def load(path: Path, shapes: PyTree) -> PyTree:
        """The arrays, with the shardings in `shapes`. The seed axis is padded or truncated."""
        orbax = _import_orbax()
        context = orbax.Context()
        context.array.loading.enable_padding_and_truncation = True
        with _convert_read_errors(path), _link_as_utf8(path) as orbax_path:
            version = _read_verified_metadata(path).get("format_version", FORMAT_VERSION)
            names = [get_stored_name(name, version) for name in flatten_by_path(shapes)]
            expected = dict(zip(names, jax.tree.leaves(shapes), strict=True))
            stored = orbax.metadata(orbax_path).metadata
            for name, array in expected.items():
                stored_shape = tuple(stored[name].shape[1:]) if name in stored else None
                if stored_shape != array.shape[1:]:
                    raise ValueError(
                        f"array {name}: expected shape {array.shape[1:]} per seed from "
                        f"config.yaml, found {stored_shape}"
                    )
            # Orbax holds two copies of what it is reading, so shards are read sequentially.
            shard_bytes = max(_count_shard_bytes(stored[name], expected[name]) for name in expected)
            context.memory.read_concurrent_bytes = shard_bytes + CHUNK_BYTES
            with context:
                arrays = orbax.load(orbax_path, expected)
        # Two leaves may come from one stored array, and a buffer cannot be donated twice.
        leaves = [arrays[name].copy() if names.count(name) > 1 else arrays[name] for name in names]
        return jax.tree.unflatten(jax.tree.structure(shapes), leaves)

    @staticmethod
    def load_into_arrays(path: Path, destination: PyTree) -> None:
        """Fill a pytree of NumPy arrays, dropping any padding seeds."""
        loaded = Checkpoints.load(path, destination)  # Orbax does not truncate NumPy arrays
        jax.tree.map(lambda out, array: np.copyto(out, array[: len(out)]), destination, loaded)

    @staticmethod
    def load_arrays(path: Path) -> dict[str, np.ndarray]:
        """Every array, in its stored shape and under its stored name."""
        orbax = _import_orbax()
        with _convert_read_errors(path), _link_as_utf8(path) as orbax_path:
            _read_verified_metadata(path)
            stored = orbax.metadata(orbax_path).metadata
            return orbax.load(
                orbax_path, {k: np.empty(x.shape, x.dtype) for k, x in stored.items()}
            )

    def _commit_checkpoint(self) -> None:
        staging_path = self.directory / STAGING_NAME
        write_manifest(staging_path)
        numbers = [int(path.name) for path in self.directory.iterdir() if path.name.isdecimal()]
        staging_path.rename(self.directory / str(max(numbers, default=0) + 1))

    def _delete_oldest(self, retained_count: int) -> None:
        if jax.process_index() == 0:
            self._delete_uncommitted()
            for path in _list_checkpoints(self.directory)[::-1][retained_count:]:
                if not path.is_symlink() and _contains_only_own_files(path):
                    shutil.rmtree(path.rename(self.directory / STAGING_NAME))

    def _delete_uncommitted(self) -> None:
        """Delete the temporary directories of a failed or killed `save`."""
        if jax.process_index() == 0:
            for pattern in (STAGING_NAME, "*.orbax-checkpoint-tmp"):
                for path in self.directory.glob(pattern):
                    shutil.rmtree(path, ignore_errors=True)


def get_state_checkpoints(run_directory: RunFolder) -> Checkpoints:
    """The whole training state, including the replay buffer."""
    return Checkpoints(run_directory.checkpoints / "state", retained_count=1)


def get_policy_checkpoints(run_directory: RunFolder) -> Checkpoints:
    """The weights only. Three are retained, so that the next save deletes none being read."""
    return Checkpoints(run_directory.checkpoints / "policy", retained_count=3)


def find_latest_policy(run_directory: RunFolder) -> Path:
    path = get_policy_checkpoints(run_directory).find_latest()
    if path is None:
        raise UserError(f"{run_directory.path} has no policy checkpoint yet.")
    return path


def _import_orbax() -> Any:
    from orbax.checkpoint import v1  # slow to import, and not needed to start a new run

    return v1


def _list_checkpoints(directory: Path) -> list[Path]:
    """The committed checkpoints, oldest first."""
    paths = [
        path
        for path in directory.glob("*")
        if path.name.isdecimal()
        and any((path / name).exists() for name in (METADATA_NAME, MANIFEST_NAME))
    ]
    return sorted(paths, key=lambda path: int(path.name))


def _contains_only_own_files(path: Path) -> bool:
    """Whether `save` wrote every file in the checkpoint. Format 1 has only Orbax's layout."""
    with suppress(UserError):
        if (path / MANIFEST_NAME).exists():
            return list_files(path) <= read_record(path / MANIFEST_NAME).keys()
        orbax_names = {METADATA_NAME, "commit_success.txt", "orbax.checkpoint", "state"}
        return {child.name for child in path.iterdir()} <= orbax_names
    return False


def _read_verified_metadata(path: Path, names: Collection[str] | None = None) -> Record:
    """The checkpoint's custom metadata, after verifying the files in `names`, by default all."""
    if any(not (child.is_file() or child.is_dir()) for child in path.rglob("*")):
        raise ValueError("it contains an entry that is not a regular file or a directory")
    has_manifest = (path / MANIFEST_NAME).exists()
    if has_manifest:
        verify_manifest(path, names)
    metadata = dict(read_record(path / METADATA_NAME)["custom_metadata"])
    if not has_manifest and metadata.get("format_version") != 1:
        raise ValueError(f"the file {MANIFEST_NAME} is missing")
    return metadata


@contextmanager
def _convert_read_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # Orbax raises bare Exceptions for corrupt data
        raise UserError(
            f"checkpoint {path} cannot be read ({format_error(error)}). {_format_recovery(path)}"
        ) from error


def _format_recovery(unreadable_path: Path) -> str:
    """Names the newest other checkpoint whose checksums match, if the failure is corruption."""
    intact_paths = []
    for path in reversed(_list_checkpoints(unreadable_path.parent)):
        with suppress(UserError, OSError, ValueError):
            verify_manifest(path)
            intact_paths.append(path)
    if unreadable_path in intact_paths:
        return "Its checksums match, so config.yaml or the code has changed since it was saved."
    if intact_paths:
        return (
            f"The newest intact checkpoint is {intact_paths[0]}. To use it, move those with "
            "higher numbers out of their directory."
        )
    return "Restore it from a backup, or train again in another run_dir."


@contextmanager
def _link_as_utf8(path: Path) -> Iterator[Path]:
    """`path`, or a temporary symbolic link to it if it is not UTF-8, which TensorStore requires."""
    if os.fsencode(path).decode(errors="replace") == str(path):
        yield path
        return
    with tempfile.TemporaryDirectory() as temporary_directory:
        link = Path(temporary_directory, "checkpoint")
        link.symlink_to(path)
        yield link


def _count_shard_bytes(stored: Any, expected: jax.ShapeDtypeStruct | np.ndarray) -> int:
    """An upper bound on what Orbax reads for one shard: all the chunks that it can overlap."""
    shard_shape, chunk_shape = stored.shape, np.array(stored.storage_metadata.chunk_shape)
    if isinstance(expected, jax.ShapeDtypeStruct):
        shard_shape = expected.sharding.shard_shape(expected.shape)
    read_shape = np.where(
        shard_shape % chunk_shape, (shard_shape // chunk_shape + 2) * chunk_shape, shard_shape
    )
    return int(np.minimum(read_shape, stored.shape).prod()) * stored.dtype.itemsize


def flatten_by_path(tree: PyTree) -> dict[str, Any]:
    leaves = jax.tree.leaves_with_path(tree)
    return {jax.tree_util.keystr(path, simple=True, separator="."): leaf for path, leaf in leaves}


def format_error(error: BaseException) -> str:
    return str(error).partition("\n")[0].partition(" [source locations")[0][:300]

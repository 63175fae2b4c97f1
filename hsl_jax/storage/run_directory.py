"""A run directory: its config, metrics and summary, and the conditions for writing to it."""

import os
import shlex
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
from filelock import FileLock, Timeout

from hsl_jax.config.experiment_id import diff_configs
from hsl_jax.config.load import STORED_CONFIG, format_yaml, read_stored_config, resolve_config
from hsl_jax.config.schema import Config
from hsl_jax.envs.spec import EnvSpec
from hsl_jax.errors import UserError
from hsl_jax.storage.files import (
    Record,
    format_record_lines,
    make_corruption_error,
    read_record,
    read_record_lines,
    replace_file,
    write_and_sync,
    write_json,
)
from hsl_jax.storage.source_hashes import compute_source_hashes
from hsl_jax.storage.summary import is_initial_summary, parse_summary

METRICS_NAME = "metrics.jsonl"
SUMMARY_NAME = "summary.json"
LOCK_NAME = ".lock"
# Training writes or deletes inside these. Other files are replaced, which never follows a link.
WRITTEN_DIRECTORIES = (
    "checkpoints",
    "checkpoints/state",
    "checkpoints/policy",
    "checkpoints/snapshots",
    "checkpoints/*/.uncommitted*",
    "tensorboard",
    "tensorboard/seed_*",
    "wandb",
    "wandb/logs",
)


class RunFolder:
    """Reads and writes a run directory. Reading imports nothing that the run names.

    A run can be read while it trains: files are replaced atomically or gain whole lines.
    """

    def __init__(self, path: str | Path) -> None:
        self.path = Path(path).expanduser()
        self._locked_stat: os.stat_result | None = None

    @property
    def checkpoints(self) -> Path:
        return self.path / "checkpoints"

    def config(self) -> Config:
        """The stored config, without the keys that would upload data."""
        if not (self.path / STORED_CONFIG).is_file():
            raise UserError(f"{self.path} is not a run directory: it has no {STORED_CONFIG}.")
        self.summary()  # an unsupported format version is the more informative error
        return read_stored_config(self.path)

    def metrics(self) -> list[Record]:
        """One row for each seed and evaluation."""
        path = self.path / METRICS_NAME
        rows = read_record_lines(path) if path.exists() else []
        for number, row in enumerate(rows, start=1):
            if type(row.get("seed")) is not int or type(row.get("step")) is not int:
                raise make_corruption_error(path, f"row {number} lacks an integer seed or step")
        return rows

    def summary(self) -> Record | None:
        """The run's state at its last checkpoint or at its start. None if it has not started."""
        path = self.path / SUMMARY_NAME
        return parse_summary(read_record(path), path) if path.exists() else None

    def validate_for_config(self, config: Config) -> None:
        """Reject the directory unless it is empty or is a run of the same experiment and code."""
        if not (self.path / STORED_CONFIG).exists():
            if self.path.is_file() or any(self.path.glob("[!.]*")):
                raise UserError(
                    f"{self.path} is not empty and is not a run. Choose another run_dir."
                )
            return
        summary = self.summary()
        self._validate_same_experiment(config, (summary or {}).get("precision"))
        if summary is None and not any(self.checkpoints.glob("state/[0-9]*")):
            raise UserError(
                f"{self.path} has neither {SUMMARY_NAME} nor a checkpoint to resume from, and "
                f"training would overwrite its files. To repeat the run, give "
                f"config={self.path / STORED_CONFIG} and another run_dir."
            )
        if summary is not None and not is_initial_summary(summary):
            reject_changed_sources(list_changed_sources(summary, config), self)

    @contextmanager
    def acquire_lock(self) -> Iterator[None]:
        """Become the only writer. The operating system releases the lock if the process dies."""
        self.path.mkdir(parents=True, exist_ok=True)
        self._reject_symbolic_links()
        try:
            lock = FileLock(self.path / LOCK_NAME).acquire(blocking=False)
        except Timeout:
            raise UserError(
                f"{self.path} is locked by a running process. Stop it, or choose another run_dir."
            ) from None
        with lock:
            self._locked_stat = self.path.stat()
            yield

    def follow_rename(self) -> bool:
        """Update `path` if the locked directory was renamed. Returns whether it still exists."""
        if self._is_locked_directory(self.path):
            return True
        lock_paths = [Path(file.path) for file in psutil.Process().open_files()]
        for path in lock_paths:
            if path.name == LOCK_NAME and self._is_locked_directory(path.parent):
                self.path = path.parent
                return True
        # Some FUSE file systems change inode numbers.
        return self.path.resolve() / LOCK_NAME in lock_paths

    def prepare_for_training(self, config: Config, evaluated_step: int) -> None:
        """Store `config`, and drop the rows after `evaluated_step`, which training will repeat."""
        rows = [row for row in self.metrics() if row["step"] <= evaluated_step]
        replace_file(self.path / STORED_CONFIG, format_yaml(config))
        replace_file(self.path / METRICS_NAME, format_record_lines(rows))

    def append_metrics(self, rows: Iterable[Record]) -> None:
        write_and_sync(self.path / METRICS_NAME, "a", format_record_lines(rows))

    def write_summary(self, summary: Record) -> None:
        write_json(self.path / SUMMARY_NAME, summary)

    def _validate_same_experiment(self, config: Config, recorded_precision: str | None) -> None:
        stored = self.config()
        if (stored.env.name, stored.algo.name) == (config.env.name, config.algo.name):
            stored = resolve_config(stored)  # the caller has already imported these classes
        differences = diff_configs(stored, config)
        if differences.get("precision") == ("auto", recorded_precision):
            del differences["precision"]
        if differences.keys() <= {"seed", "seeds"}:
            self._reject_added_seeds(stored, config, recorded_precision)
        if differences:
            changes = ", ".join(f"{key}: {old} -> {new}" for key, (old, new) in differences.items())
            raise UserError(
                f"{self.path} contains another experiment ({changes:.1000}). "
                f"Choose another run_dir, or give run_dir={self.path} alone to resume it."
            )

    def _reject_added_seeds(self, stored: Config, config: Config, precision: str | None) -> None:
        """A run's seeds advance together, so the error gives commands that train the new ones."""
        old, new = stored.seed_numbers, config.seed_numbers
        below = range(new.start, min(old.start, new.stop))
        above = range(max(old.stop, new.start), new.stop)
        path = self.path.resolve() if self.path.name in ("", "..") else self.path
        commands = [
            shlex.join(
                [
                    *("python", "-m", "hsl_jax.train", f"config={self.path / STORED_CONFIG}"),
                    *(f"seed={seeds.start}", f"seeds={len(seeds)}"),
                    f"total_steps={config.total_steps}",
                    f"precision={precision or stored.precision}",
                    f"run_dir={path}-seeds-{seeds[0]}-{seeds[-1]}",
                ]
            )
            for seeds in (below, above)
            if seeds
        ]
        if commands:
            raise UserError(
                f"{self.path} has seeds {old[0]} to {old[-1]}, and a run cannot gain seeds. Train "
                "the others in a new run_dir, and give both runs to `report`, which pools them:\n  "
                + "\n  ".join(commands)
            )

    def _reject_symbolic_links(self) -> None:
        for pattern in WRITTEN_DIRECTORIES:
            for path in self.path.glob(pattern):
                if path.is_symlink():
                    raise UserError(
                        f"{path} is a symbolic link, and training would modify its target. "
                        "Replace it with a directory, or link the whole run directory instead."
                    )

    def _is_locked_directory(self, path: Path) -> bool:
        with suppress(OSError):
            return self._locked_stat is None or os.path.samestat(path.stat(), self._locked_stat)
        return False


def check_env_version(summary: Record, spec: EnvSpec, run_directory: RunFolder) -> None:
    stored_version = summary["environment"].get("version")
    if stored_version != spec.version:
        raise UserError(
            f"{run_directory.path} was trained on version {stored_version!s:.100} of its "
            f"environment, and this is version {spec.version}. Train again in another run_dir."
        )


def reject_changed_sources(changed_paths: list[str], run_directory: RunFolder) -> None:
    if changed_paths:
        raise UserError(
            f"the source of {', '.join(changed_paths)} has changed since {run_directory.path} was "
            "trained. Restore it, or train in another run_dir. If the change cannot affect "
            f"results, delete source_hashes from the run's {SUMMARY_NAME}."
        )


def list_changed_sources(summary: Record, config: Config) -> list[str]:
    """The import paths in `config` whose source differs from that recorded in `summary`."""
    stored_hashes = summary.get("source_hashes")
    if not stored_hashes:
        return []
    hashes = compute_source_hashes(config)
    return [path for path, digest in hashes.items() if stored_hashes.get(path, digest) != digest]

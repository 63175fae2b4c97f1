"""Finds run directories and reads the data that a report needs, importing no outside class."""

import functools
import gc
import glob
import hashlib
import operator
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from jaxtyping import Float, Int

from hsl_jax.analysis.formats import escape_unprintable
from hsl_jax.config.experiment_id import get_experiment_fields
from hsl_jax.config.load import STORED_CONFIG, read_stored_config
from hsl_jax.config.schema import MAX_STEPS, Config, UnresolvedEnvSettings
from hsl_jax.envs.host.bridge import HostSettings
from hsl_jax.errors import UserError, format_unknown_name_error
from hsl_jax.storage.run_directory import RunFolder

COLUMNS = ("step", "wall_s", "win_rate", "return", "failed")
UNKNOWN: Any = object()
"""The value of a field that the run did not record."""

type Fields = dict[str, Any]
type SeedMetrics = dict[str, Float[np.ndarray, " evaluations"]]
"""One seed's COLUMNS in step order, `episodes` and the plotted metric, with NaN for null."""


@dataclass(frozen=True, eq=False)
class StoredRun:
    name: str
    """The directory's path, as printable text."""
    path: Path
    """The resolved path."""
    config: Config
    env_label: str | None
    """None for an outside environment whose label was not recorded."""
    task_fields: Fields
    """The fields that must be equal for two runs to have the same task."""
    method_fields: Fields
    """The fields that must also be equal for their seeds to be pooled."""
    protocol_fields: Fields
    """Evaluation settings and package versions. A difference is reported in the notes."""
    metrics: dict[int, SeedMetrics]
    """By seed."""
    logged_metrics: set[str]
    """The keys of metrics.jsonl that hold numbers."""

    @functools.cached_property
    def failed_seeds(self) -> set[int]:
        return {seed for seed, columns in self.metrics.items() if columns["failed"].any()}

    @property
    def all_failed(self) -> bool:
        return len(self.failed_seeds) == len(self.metrics)

    @functools.cached_property
    def steps(self) -> Int[np.ndarray, " T"]:
        """The steps at which every seed that did not fail was evaluated."""
        steps = {seed: columns["step"].astype(int) for seed, columns in self.metrics.items()}
        if self.all_failed:  # Training stopped early, but the result at total_steps is known.
            return np.unique(np.concatenate([*steps.values(), [self.config.total_steps]]))
        return functools.reduce(
            np.intersect1d, (steps[s] for s in steps.keys() - self.failed_seeds)
        )

    @property
    def finished(self) -> bool:
        return bool(self.steps[-1] >= self.config.total_steps)


def read_runs(paths: Iterable[str | Path], metric: str | None, notes: list[str]) -> list[StoredRun]:
    """Reads each run that has an evaluation once, with the logged `metric` if it is given.

    A path is a run directory, an ancestor of some, or a glob pattern.
    """
    directories: dict[Path, Path] = {}
    for path in (Path(path).expanduser() for path in paths):
        matches = [path] if path.exists() else map(Path, sorted(glob.glob(str(path))))  # noqa: PTH207
        run_directories = list(_find_run_directories(matches))
        if not run_directories:
            raise UserError(f"{path} is not a run directory and contains none.")
        for directory in run_directories:
            directories.setdefault(directory.resolve(), directory)
    gc_was_enabled = gc.isenabled()
    gc.disable()  # Rows have no reference cycles, and scanning them doubles the read time.
    try:
        runs = [_read_run(directory, metric) for directory in directories.values()]
    finally:
        if gc_was_enabled:
            gc.enable()
    empty_runs = [run for run in runs if not run.metrics or not run.steps.size]
    notes += [f"{run.name} has no evaluation yet, and is excluded." for run in empty_runs]
    runs = [run for run in runs if run not in empty_runs]
    if not runs:
        raise UserError("none of the runs has an evaluation yet.")
    logged_metrics = sorted({name for run in runs for name in run.logged_metrics})
    if metric and metric not in logged_metrics:
        raise UserError(format_unknown_name_error("metric", metric, logged_metrics))
    return runs


def _find_run_directories(roots: Iterable[Path]) -> Iterator[Path]:
    """Searches depth first. Symbolic links can form cycles, so each directory is visited once."""
    stack, visited = list(roots)[::-1], set[Path]()
    while stack:
        path = stack.pop()
        if not path.is_dir() or path.resolve() in visited:
            continue
        visited.add(path.resolve())
        if (path / STORED_CONFIG).is_file() and (path / "metrics.jsonl").is_file():
            yield path
        else:
            stack += sorted((p for p in path.iterdir() if not p.name.startswith(".")), reverse=True)


def _read_run(path: Path, metric: str | None) -> StoredRun:
    run_directory = RunFolder(path)
    try:
        summary = run_directory.summary() or {}
        config = read_stored_config(path)
    except UserError as error:
        raise UserError(f"cannot read the run {path}: {error}") from error
    rows = run_directory.metrics()
    logged_metrics = {
        key
        for row in (*rows[:1], *rows[-1:])
        for key, value in row.items()
        if isinstance(value, int | float | None)
    }
    try:
        metrics = _parse_metrics(rows, metric, metric in logged_metrics)
        episode_counts = _get_episode_counts(rows, config)
    except (KeyError, TypeError, ValueError, OverflowError) as error:
        raise UserError(f"{path} has an invalid row in metrics.jsonl ({error!r:.200}).") from error

    environment = summary.get("environment", {})
    fields = get_experiment_fields(config)
    task_fields = {key: value for key, value in fields.items() if key.startswith("env.")}
    method_fields = {key: fields[key] for key in fields.keys() - {*task_fields, "seed", "seeds"}}
    method_fields |= {  # Experiment fields omit a new key's default, which names must show.
        f"algo.{key}": value
        for key, value in config.algo.stored_defaults.items()
        if f"algo.{key}" not in fields
    }
    is_outside_env = isinstance(config.env, UnresolvedEnvSettings)
    host_keys = {f"env.{key}" for key in HostSettings.operational}
    if is_outside_env and host_keys <= task_fields.keys():
        task_fields = {key: value for key, value in task_fields.items() if key not in host_keys}

    hashes = summary.get("source_hashes", {})
    env_paths = [path for path in hashes if path in task_fields.values()]
    version = environment.get("version", task_fields.get("env.version"))
    task_fields["env.version"] = UNKNOWN if version is None else str(version)
    task_fields["env.source"] = _combine_hashes([hashes[path] for path in env_paths])
    method_fields["source"] = _combine_hashes([hashes[p] for p in hashes if p not in env_paths])
    configured_precision = UNKNOWN if config.precision == "auto" else config.precision
    method_fields["precision"] = summary.get("precision", configured_precision)
    protocol_fields = {"eval.episodes": episode_counts, "eval.interval": config.eval.interval}
    protocol_fields |= {f"versions.{k}": v for k, v in summary.get("versions", {}).items()}
    env_label = environment.get("label") if is_outside_env else config.env.label
    return StoredRun(
        escape_unprintable(path),
        path.resolve(),
        config,
        env_label,
        task_fields,
        method_fields,
        protocol_fields,
        metrics,
        logged_metrics,
    )


def _parse_metrics(
    rows: Sequence[Fields], metric: str | None, is_logged: bool
) -> dict[int, SeedMetrics]:
    by_seed: dict[int, dict[int, tuple]] = {}
    get_columns = operator.itemgetter(*COLUMNS)
    for row in rows:
        seed, step = row["seed"], row["step"]
        if not 0 <= step <= MAX_STEPS:
            raise ValueError(f"step is outside [0, {MAX_STEPS}]")
        value = row.get(metric) if metric and is_logged else None
        by_seed.setdefault(seed, {})[step] = (*get_columns(row), row.get("episodes"), value)
    names = (*COLUMNS, "episodes", *filter(None, [metric]))
    return {
        seed: dict(zip(names, np.array(sorted(by_step.values()), float).T, strict=False))
        for seed, by_step in by_seed.items()
    }


def _get_episode_counts(rows: Sequence[Fields], config: Config) -> int | str:
    """From the rows, since config.yaml holds only the value that the run was last resumed with."""
    counts = {int(row["episodes"]) for row in rows if row.get("episodes")}
    low, high = min(counts or [config.eval.episodes]), max(counts or [config.eval.episodes])
    return low if low == high else f"{low}..{high}"


def _combine_hashes(hashes: Sequence[str]) -> str:
    """A short digest that changes if any of `hashes` does."""
    if len(set(hashes)) > 1:
        return hashlib.sha256("".join(sorted(hashes)).encode()).hexdigest()[:8]
    return hashes[0][:8] if hashes else UNKNOWN

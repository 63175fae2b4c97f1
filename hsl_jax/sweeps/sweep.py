"""Expands `key=a,b` overrides into cells, each an ordinary run directory, and trains them.

Cells that differ only in float keys form one job, which is one compiled program. There is one job
for each combination of the other keys.
"""

import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from hsl_jax.config.experiment_id import get_hyperparameters, get_run_directory, replace_fields
from hsl_jax.config.layers import Layer
from hsl_jax.config.load import build_config, holds_whole_episodes, load_config, validate_settings
from hsl_jax.config.overrides import (
    MAX_SWEEP_SIZE,
    get_override_key,
    get_sweep_values,
    parse_overrides,
)
from hsl_jax.config.schema import Config
from hsl_jax.config.stored import STORED_CONFIG
from hsl_jax.config.yaml_format import parse_plain_scalar
from hsl_jax.errors import UserError, abbreviate_value
from hsl_jax.runtime.progress import log_message
from hsl_jax.storage.run_directory import Record, RunFolder
from hsl_jax.sweeps.directories import SweepDirectory
from hsl_jax.sweeps.launch import launch_jobs

MULTIRUN_FLAGS = ("--multirun", "-m")

type Axes = Mapping[str, Sequence[str]]
"""Swept keys, and the text of each key's values."""


@dataclass(frozen=True)
class Sweep:
    """A command line, split into fixed overrides, float axes, job axes and Hydra's overrides."""

    fixed: Sequence[str]
    grid: Axes
    jobs: Axes
    hydra: Sequence[str]
    directory: SweepDirectory | None

    def build_cells(self, job: Sequence[str]) -> list[Config]:
        """The configs of the job that the overrides in `job` select."""
        cells = self._expand_grid(job, user_defaults={})
        if self.directory is None or not self.directory.path.is_dir():
            return cells
        # As for a single run, stored cells keep whole episodes unless the user overrides it.
        if cells[0].sequence_length and all(map(holds_whole_episodes, _list_stored(cells))):
            episode_cells = self._expand_grid(job, user_defaults={"sequence_length": None})
            if any(map(holds_whole_episodes, _list_stored(episode_cells))):
                return episode_cells
        return cells

    def train_job(self, job: Sequence[str]) -> None:
        """Trains the unfinished cells of one job."""
        if unfinished := [cell for cell in self.build_cells(job) if not is_finished(cell)]:
            from hsl_jax.sweeps.grid import train_grid  # the submitting process needs no trainer

            train_grid(unfinished)

    def _expand_grid(self, job: Sequence[str], user_defaults: Layer) -> list[Config]:
        points, cells = _list_combinations(self.grid), []
        # Built with a grid point, so that a key which this job's classes lack is rejected.
        overrides = parse_overrides([*self.fixed, *job, *points[0]])
        base = build_config([overrides], user_defaults)
        for point in points:
            values = replace_fields(base, parse_overrides(point)).model_dump(warnings=False)
            cell = validate_settings(Config, values)
            if self.directory:
                run_directory = self.directory.locate_cell(cell, (*job, *point))
                cell = cell.model_copy(update={"run_dir": str(run_directory)})
            cells.append(cell)
        return cells


def is_sweep(arguments: Iterable[str]) -> bool:
    return any(
        argument in MULTIRUN_FLAGS or _is_hydra_override(argument) or get_sweep_values(argument)
        for argument in arguments
    )


def run_sweep(*overrides: str) -> list[Record]:
    """Trains a sweep's unfinished cells, and returns each cell's summary with `run_dir` added.

    A cell that could not start has the status `not started`.
    """
    sweep = parse_sweep(overrides)
    for key, values in {**sweep.jobs, **sweep.grid}.items():
        log_message(
            f"Sweeping {key} over {len(values)} values: {abbreviate_value(' | '.join(values))}"
        )
    cells_by_job = {job: sweep.build_cells(job) for job in _list_combinations(sweep.jobs)}
    cells = list(itertools.chain(*cells_by_job.values()))
    _validate_run_directories(cells)
    log_message(
        f"Sweep: {len(cells)} cell(s) in {len(cells_by_job)} job(s), "
        f"{sum(map(is_finished, cells))} already finished."
    )
    jobs = [job for job, job_cells in cells_by_job.items() if not all(map(is_finished, job_cells))]
    if cells[0].dry_run or not (sweep.jobs or sweep.hydra):
        for job in jobs:
            sweep.train_job(job)
    elif jobs:
        launch_jobs(sweep.train_job, jobs, sweep.hydra)
    return [_summarize_cell(cell) for cell in cells]


def parse_sweep(arguments: Sequence[str]) -> Sweep:
    hydra = [argument for argument in arguments if _is_hydra_override(argument)]
    overrides = {  # by key, so that a repeated key takes its last value
        get_override_key(argument): argument
        for argument in arguments
        if argument not in (*MULTIRUN_FLAGS, *hydra)
    }
    axes = {key: values for key, item in overrides.items() if (values := get_sweep_values(item))}
    if math.prod(map(len, axes.values())) > MAX_SWEEP_SIZE:
        raise UserError(f"the sweep exceeds the limit of {MAX_SWEEP_SIZE:,} cells.")
    run_dir = [overrides.pop("run_dir")] if axes and "run_dir" in overrides else []
    fixed = [override for key, override in overrides.items() if key not in axes]

    first_cell = load_config(*fixed, *(f"{key}={values[0]}" for key, values in axes.items()))
    float_keys = get_hyperparameters(first_cell)
    grid = {
        key: values
        for key, values in axes.items()
        if key in float_keys and None not in map(parse_plain_scalar, values)
    }
    jobs = {key: values for key, values in axes.items() if key not in grid}
    if (jobs or hydra) and not set(MULTIRUN_FLAGS) & set(arguments):
        override = overrides[next(iter(jobs))] if jobs else hydra[0]
        raise UserError(
            f"'{abbreviate_value(override)}' needs separate jobs: add --multirun. "
            "If it is a single value, write a number without commas, or quote a string."
        )

    parent = validate_settings(Config, first_cell.model_dump() | parse_overrides(run_dir)).run_dir
    if not axes or parent is None:
        return Sweep(fixed, grid, jobs, hydra, directory=None)
    directory = SweepDirectory(parent, _list_combinations(jobs | grid), job_keys=list(jobs))
    return Sweep(fixed, grid, jobs, hydra, directory)


def is_finished(cell: Config) -> bool:
    summary = RunFolder(get_run_directory(cell)).summary() or {}
    return summary.get("status") == "finished" and (
        summary.get("step", 0) >= cell.total_steps
        or len(summary.get("failed_seeds", ())) == cell.seeds
    )


def _summarize_cell(cell: Config) -> Record:
    run_directory = get_run_directory(cell)
    summary = RunFolder(run_directory).summary() or {}
    if not is_finished(cell):
        status = "unfinished" if summary else "not started"
        summary["status"] = "dry run" if cell.dry_run else status
    return summary | {"run_dir": str(run_directory)}


def _validate_run_directories(cells: Sequence[Config]) -> None:
    """Runs before any cell trains, so that a conflict does not surface hours later."""
    used_paths = set()
    for cell in cells:
        path = get_run_directory(cell)
        if path in used_paths:
            raise UserError(
                f"two cells would share {path}. Remove the repeated value, or give a run_dir."
            )
        used_paths.add(path)
        RunFolder(path).validate_for_config(cell)


def _list_stored(cells: Iterable[Config]) -> list[Path]:
    """The run directories of the cells that have a stored config."""
    return [path for path in map(get_run_directory, cells) if (path / STORED_CONFIG).is_file()]


def _list_combinations(axes: Axes) -> list[tuple[str, ...]]:
    overrides = ([f"{key}={value}" for value in values] for key, values in axes.items())
    return list(itertools.product(*overrides))


def _is_hydra_override(argument: str) -> bool:
    return get_override_key(argument).startswith(("hydra.", "hydra/"))

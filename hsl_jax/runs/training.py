"""Training from Python. `python -m hsl_jax.train` is a thin wrapper around it."""

import time
from collections import defaultdict
from collections.abc import Sequence
from contextlib import ExitStack, closing

import jax

from hsl_jax.config.experiment_id import replace_fields
from hsl_jax.config.load import format_yaml, resolve_config
from hsl_jax.config.schema import Config
from hsl_jax.envs.base import Environment
from hsl_jax.registry import get_environment_class
from hsl_jax.runs.driver import TrainingDriver
from hsl_jax.runs.resources import estimate_resources, format_gigabytes, validate_resources
from hsl_jax.runs.run import Run
from hsl_jax.runs.warm_start import WarmStart
from hsl_jax.runtime.progress import log_message
from hsl_jax.storage.files import Record
from hsl_jax.training.devices import start_jax
from hsl_jax.training.trainer import Trainer


def run_training(config: Config) -> Record:
    """Train, resume or extend a run, and return its summary with `run_dir` added.

    Raises UserError for invalid input, and Interrupted after saving a checkpoint on a signal.
    """
    return train_together([resolve_config(config)])[0]


def train_together(configs: Sequence[Config]) -> list[Record]:
    """Train configs that differ only in seeds and float keys in one compiled program."""
    start_time, first_config = time.monotonic(), configs[0]
    start_jax(first_config.devices)
    with closing(get_environment_class(first_config.env.name)(first_config.env)) as env:
        runs = [Run(config, env.spec) for config in configs]
        if not first_config.dry_run:
            for run in runs:
                run.read_progress()
        finished_runs = [run for run in runs if run.finished]
        for precision, group in _group_by_precision(runs).items():
            _train_group(group, env, precision, start_time)
            start_time = time.monotonic()

    for run in finished_runs:
        log_message(f"{run.directory.path} has already finished. A larger total_steps extends it.")
        if jax.process_index() == 0:
            run.repair_summary()
    return [run.summary | {"run_dir": str(run.directory.path)} for run in runs]


def _group_by_precision(runs: Sequence[Run]) -> dict[str, list[Run]]:
    """The unfinished runs by precision. With `auto`, a new run takes that of a resumed one."""
    default_precision = runs[0].config.precision
    for run in runs:
        default_precision = run.summary.get("precision", default_precision)
    groups = defaultdict(list)
    for run in runs:
        if not run.finished:
            groups[run.summary.get("precision", default_precision)].append(run)
    return groups


def _train_group(runs: list[Run], env: Environment, precision: str, start_time: float) -> None:
    for run in runs:
        log_message(_format_header(run))
    trainer = Trainer([replace_fields(run.config, {"precision": precision}) for run in runs], env)
    warm_start = None
    if runs[0].config.init_from and not all(run.resume_path for run in runs):
        warm_start = WarmStart(runs[0].config, trainer.shapes.seeds.model)
    _report_resources(trainer, runs[0])
    if runs[0].config.dry_run:
        return
    with ExitStack() as stack:
        if jax.process_index() == 0:
            for run in runs:
                stack.enter_context(run.directory.acquire_lock())
                stack.callback(run.loggers.close)
                run.read_progress()  # another process may have written before the lock was taken
        log_message("Compiling...")
        TrainingDriver(runs, trainer, start_time).run(warm_start)


def _format_header(run: Run) -> str:
    config = run.config
    seeds = f"seed {config.seed}" if config.seeds == 1 else f"{config.seeds} seeds"
    suffix = f", resuming at step {run.summary['step']:,}" if run.resume_path else ""
    return f"{config.algo.label} on {config.env.label}, {seeds}, in {run.directory.path}{suffix}"


def _report_resources(trainer: Trainer, run: Run) -> None:
    """Print the device and the resource estimate, and reject a run that cannot fit."""
    requirements = estimate_resources(trainer, run.directory.path)
    amounts = (
        f"{format_gigabytes(requirement.compute_total(trainer.seed_count))} "
        f"of {requirement.resource}"
        for requirement in requirements
    )
    message = f"Device: {trainer.layout.describe()}. Needs {', '.join(amounts)}."
    if run.config.dry_run:
        print(f"{format_yaml(run.config)}# {message}")
    else:
        log_message(message)
    validate_resources(requirements, trainer.seed_count, run.config.buffer_size)

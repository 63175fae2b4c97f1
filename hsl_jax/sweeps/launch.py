"""Runs a sweep's jobs: sequentially, or through a Hydra launcher such as submitit."""

import os
import signal
import time
from collections.abc import Callable, Sequence
from pathlib import Path

import hydra
from hydra.core.global_hydra import GlobalHydra
from hydra.errors import HydraException
from hydra.types import RunMode
from omegaconf import DictConfig
from omegaconf.errors import OmegaConfBaseException

from hsl_jax.errors import UserError, abbreviate_value
from hsl_jax.runtime.optional_dependencies import require_extra
from hsl_jax.runtime.progress import log_message
from hsl_jax.runtime.signals import Interrupted

HYDRA_DEFAULTS = (
    # Hydra's logging configuration would show every library's INFO messages.
    "hydra/job_logging=none",
    "hydra/hydra_logging=none",
    "hydra.output_subdir=null",  # each run directory has its own config.yaml
)
# By default submitit does not requeue a job that reaches its time limit.
SLURM_DEFAULTS = ("hydra.launcher.max_num_timeout=100",)
JOB_INDEX_KEY = "hsl_jax_job"
REQUEUE_TIMEOUT_S = 30

type Job = Sequence[str]
"""The overrides that select one job of a sweep."""


def launch_jobs(
    train_job: Callable[[Job], None], jobs: Sequence[Job], hydra_overrides: Sequence[str]
) -> None:
    """Calls `train_job` with each job. One that fails on invalid input does not stop the others."""

    def run_job(index: int) -> None:
        try:
            train_job(jobs[index])
        except (UserError, OSError) as error:
            log_message(f"error: {error}")
        except Interrupted as interruption:
            if hydra_overrides and "SUBMITIT_FOLDER" in os.environ:
                _forward_signals_to_submitit(interruption)
            raise

    if hydra_overrides:
        _run_hydra_multirun(run_job, len(jobs), hydra_overrides)
    else:
        for index in range(len(jobs)):
            run_job(index)


def _run_hydra_multirun(
    run_job: Callable[[int], None], job_count: int, hydra_overrides: Sequence[str]
) -> None:
    """Hydra sweeps only a job index, so that config values never pass through its parser."""
    uses_submitit = any(item.startswith("hydra/launcher=submitit") for item in hydra_overrides)
    if uses_submitit:
        require_extra("submitit", "slurm", "Hydra's submitit launcher")
    overrides = [
        *HYDRA_DEFAULTS,
        *(SLURM_DEFAULTS if "hydra/launcher=submitit_slurm" in hydra_overrides else ()),
        *hydra_overrides,
        f"+{JOB_INDEX_KEY}=range({job_count})",
    ]

    def run_task(task_config: DictConfig) -> None:
        run_job(task_config[JOB_INDEX_KEY])

    # `hydra.main` builds an argument parser that Python 3.14's argparse rejects.
    try:
        with hydra.initialize(version_base="1.3", job_name="train"):
            instance = GlobalHydra.instance().hydra
            assert instance is not None
            hydra_config = instance.compose_config(None, overrides, RunMode.MULTIRUN).hydra
            _validate_log_directory(Path(hydra_config.sweep.dir))
            if uses_submitit:
                log_message(f"Submitting {job_count} job(s). Logs: {hydra_config.sweep.dir}")
            instance.multirun(None, run_task, overrides, with_log_configuration=False)
    # RuntimeError is the base class of submitit's errors.
    except (HydraException, OmegaConfBaseException, RuntimeError) as error:
        raise UserError(f"Hydra's launcher failed: {abbreviate_value(error, 400)}") from error


def _validate_log_directory(directory: Path) -> None:
    """Hydra overwrites multirun.yaml, which is acceptable only if an earlier sweep wrote it."""
    path = directory / "multirun.yaml"
    if path.is_symlink() or (path.exists() and JOB_INDEX_KEY.encode() not in path.read_bytes()):
        raise UserError(f"{path} would be overwritten. Choose another hydra.sweep.dir.")


def _forward_signals_to_submitit(interruption: Interrupted) -> None:
    """Re-raises the signals that training deferred, now that submitit's handlers are restored.

    Submitit requeues on its user signal and ignores SIGTERM, which preemption may send first.
    """
    for signal_number in interruption.received:
        signal.raise_signal(signal_number)
    time.sleep(REQUEUE_TIMEOUT_S)

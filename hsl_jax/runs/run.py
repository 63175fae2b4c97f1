"""The host-side state of one run: its directory, evaluation schedule and summary."""

import dataclasses
import platform
import statistics
from importlib.metadata import version
from pathlib import Path

from hsl_jax.config.experiment_id import get_run_directory, replace_fields
from hsl_jax.config.schema import Config
from hsl_jax.envs.base import EnvSpec
from hsl_jax.errors import UserError
from hsl_jax.runs.loggers import Loggers
from hsl_jax.runs.snapshots import SnapshotWriter
from hsl_jax.storage.checkpoints import Checkpoints, get_state_checkpoints
from hsl_jax.storage.files import Record
from hsl_jax.storage.migrations import FORMAT_VERSION
from hsl_jax.storage.run_directory import (
    SUMMARY_NAME,
    RunFolder,
    check_env_version,
    list_changed_sources,
    reject_changed_sources,
)
from hsl_jax.storage.source_hashes import compute_source_hashes
from hsl_jax.storage.summary import is_initial_summary, make_initial_summary, validate_complete

RECORDED_PACKAGES = ("hsl_jax", "jax", "jaxlib", "flax", "optax", "orbax-checkpoint", "numpy")


class Run:
    """`summary` is the whole host-side state, and each checkpoint stores a copy of it."""

    def __init__(self, config: Config, spec: EnvSpec) -> None:
        self.config, self.spec = config, spec
        self.directory = RunFolder(get_run_directory(config))
        self.loggers = Loggers(config, self.directory)
        self.snapshots = SnapshotWriter(config, self.directory)
        self.summary = make_initial_summary()
        self.resume_path: Path | None = None
        self._source_hashes = compute_source_hashes(config)

    def read_progress(self) -> None:
        """Validate the run directory and read its latest summary. Writes nothing."""
        directory = self.directory
        directory.validate_for_config(self.config)
        self.resume_path = get_state_checkpoints(directory).find_latest()
        stored_summary = directory.summary()
        if self.resume_path is not None:
            self.summary = Checkpoints.read_summary(self.resume_path)
            if stored_summary is None:  # otherwise the directory has compared the hashes
                reject_changed_sources(list_changed_sources(self.summary, self.config), directory)
        elif stored_summary is None or is_initial_summary(stored_summary):
            return
        else:
            validate_complete(stored_summary, directory.path / SUMMARY_NAME)
            self.summary = stored_summary
            if not self.finished:
                raise UserError(
                    f"{directory.path} cannot resume from step {self.summary['step']:,}: "
                    "checkpoints/state was deleted, as checkpoint.keep_replay=false does. "
                    "Train again in another run_dir."
                )
        check_env_version(self.summary, self.spec, directory)
        # A stored `auto` stays in config.yaml, so that the original command still resumes.
        self.config = replace_fields(self.config, {"precision": directory.config().precision})

    @property
    def finished(self) -> bool:
        total_steps, summary = self.config.total_steps, self.summary
        all_failed = len(summary["failed_seeds"]) == self.config.seeds
        is_complete = summary["evaluated_step"] == total_steps or summary["step"] > total_steps
        return is_complete or all_failed

    @property
    def next_evaluation_step(self) -> int:
        interval = self.config.eval.interval
        last_step = max(self.summary["step"] - 1, self.summary["evaluated_step"])
        return min((last_step // interval + 1) * interval, self.config.total_steps)

    def record_setup(self, device: str, mixed_precision: bool, compile_s: float) -> None:
        """Record the hardware and the code that this process trains with."""
        versions = {package: version(package) for package in RECORDED_PACKAGES}
        self.summary |= {
            "format_version": FORMAT_VERSION,
            "compile_s": self.summary["compile_s"] + compile_s,
            "device": device,
            "precision": "mixed" if mixed_precision else "float32",
            "environment": {"label": self.config.env.label, **dataclasses.asdict(self.spec)},
            "source_hashes": self._source_hashes,
            "versions": {"python": platform.python_version()} | versions,
        }

    def start_writing(self) -> None:
        """Prepare the directory and the loggers for rows after the latest checkpoint."""
        self.snapshots.restore(self.summary["evaluated_step"])
        self.directory.prepare_for_training(self.config, self.summary["evaluated_step"])
        if self.resume_path is None:
            # Distinguishes a run killed before its first checkpoint from a partial copy of a run.
            self.directory.write_summary(self.summary)
        self.loggers.start()

    def repair_summary(self) -> None:
        """Rewrite summary.json if the process was killed between it and the last checkpoint."""
        stored_summary = self.directory.summary() or {}
        keys = self.summary.keys() - {"source_hashes"}  # the user may delete that one
        if any(stored_summary.get(key) != self.summary[key] for key in keys):
            self.directory.write_summary(self.summary)

    def record_chunk(self, step: int, env_steps: int, seconds: float) -> None:
        """Every seed that has not failed is at `step`. `env_steps` is the sum over all seeds."""
        train_s = self.summary["train_s"] + seconds
        self.summary |= {
            "step": step,
            "env_steps": env_steps,
            "train_s": train_s,
            "steps_per_s": env_steps / train_s,
        }

    def record_evaluation(self, rows: list[Record]) -> None:
        self.summary |= {
            "evaluated_step": rows[0]["step"],
            "failed_seeds": [row["seed"] for row in rows if row["failed"]],
            "results": rows,
        }
        for key in ("win_rate", "return"):
            values = [row[key] for row in rows if row[key] is not None]
            self.summary[key] = statistics.median(values) if values else None

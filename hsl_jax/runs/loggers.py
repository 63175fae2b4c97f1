"""Copies the rows of metrics.jsonl to TensorBoard and Weights & Biases, one run for each seed."""

import math
import os
import re
import time
import uuid
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from hsl_jax.config.schema import Config
from hsl_jax.errors import UserError
from hsl_jax.runtime.optional_dependencies import require_extra
from hsl_jax.runtime.progress import log_message
from hsl_jax.storage.files import Record, read_record, write_json
from hsl_jax.storage.run_directory import RunFolder

EVENT_FILE_SUFFIX = ".hsl_jax"
WANDB_STATE_NAME = "wandb.json"


class Loggers:
    """The loggers that a config enables. The constructor only checks that they are installed."""

    def __init__(self, config: Config, run_directory: RunFolder) -> None:
        self._config, self._run_directory = config, run_directory
        enabled = {TensorBoardLogger: config.log.tensorboard, WandbLogger: config.log.wandb}
        self._classes: list[Any] = [cls for cls, is_enabled in enabled.items() if is_enabled]
        for cls in self._classes:
            require_extra(cls.extra, cls.extra, f"log.{cls.extra}")
        self._loggers: list[TensorBoardLogger | WandbLogger] = []
        self._exit_stack = ExitStack()

    def start(self) -> None:
        """Open each logger, and send it the rows that are already in metrics.jsonl."""
        self._loggers = [
            cls(self._config, self._run_directory, self._exit_stack) for cls in self._classes
        ]
        if self._loggers and (rows := self._run_directory.metrics()):
            self.write(rows)

    def write(self, rows: list[Record]) -> None:
        """A logger that raises is disabled, and receives the missing rows at the next start."""
        working_loggers = []
        for logger in self._loggers:
            with _report_failure(f"log.{logger.extra} is disabled until the run is resumed"):
                logger.write(rows)
                working_loggers.append(logger)
        self._loggers = working_loggers

    def close(self) -> None:
        with _report_failure("a logger failed to close"):
            self._exit_stack.close()


class TensorBoardLogger:
    """Rewrites its event files at every start, so that no step is missing or duplicated."""

    extra = "tensorboard"

    def __init__(self, config: Config, run_directory: RunFolder, exit_stack: ExitStack) -> None:
        self._run_directory = run_directory
        self._file_name = f"events.out.tfevents.{time.time():.6f}{EVENT_FILE_SUFFIX}"
        pattern = f"tensorboard/seed_*/events.out.tfevents.*{EVENT_FILE_SUFFIX}"
        for path in run_directory.path.glob(pattern):
            path.unlink()

    def write(self, rows: list[Record]) -> None:
        from tensorboard.compat.proto.event_pb2 import Event
        from tensorboard.plugins.scalar.summary_v2 import scalar_pb
        from tensorboard.summary.writer.record_writer import RecordWriter

        time_origin, events_by_seed = time.time() - rows[-1]["wall_s"], defaultdict(list)
        for row in rows:
            event = Event(step=row["step"], wall_time=time_origin + row["wall_s"])
            for name, value in extract_scalars(row).items():
                event.summary.MergeFrom(scalar_pb(name, value))
            events_by_seed[row["seed"]].append(event)
        # No file stays open, so the number of seeds is not limited by file descriptors.
        for seed, events in events_by_seed.items():
            directory = self._run_directory.path / "tensorboard" / f"seed_{seed}"
            directory.mkdir(parents=True, exist_ok=True)
            with (directory / self._file_name).open("ab") as file:
                if file.tell() == 0:
                    events.insert(0, Event(wall_time=time_origin, file_version="brain.Event:2"))
                for event in events:
                    RecordWriter(file).write(event.SerializeToString())


class WandbLogger:
    """W&B history is append-only, so wandb.json stores the run id and the last step logged."""

    extra = "wandb"

    def __init__(self, config: Config, run_directory: RunFolder, exit_stack: ExitStack) -> None:
        if config.log.wandb == "offline":
            os.environ["WANDB_ERROR_REPORTING"] = "false"  # or wandb uploads its crash reports
        import wandb

        self._run_directory = run_directory
        self._state = self._read_state()
        self._write_state()

        # W&B's service process keeps the working directory in which it first started.
        directory = run_directory.path.absolute()
        group = os.fsencode(directory.name).decode(errors="replace")
        settings = wandb.Settings(
            console="off", silent=True, disable_git=True, x_disable_stats=True, x_disable_meta=True
        )
        self._runs: dict[int, Any] = {}
        for seed in config.seed_numbers:
            try:
                run = wandb.init(
                    mode=config.log.wandb,
                    project=config.log.project,
                    entity=config.log.entity,
                    dir=directory,
                    id=f"{self._state['id']}-{seed}",
                    group=group,
                    name=f"{group} seed {seed}",
                    config=config.model_dump(mode="json", exclude={"run_dir"}) | {"seed": seed},
                    resume="allow",  # offline too, or `wandb sync` can overwrite the earlier part
                    reinit="create_new",
                    settings=settings,
                )
            except (wandb.Error, ValueError) as error:
                reason = " ".join(str(error).split())
                raise UserError(f"log.wandb={config.log.wandb} cannot start: {reason}") from error
            exit_stack.callback(run.finish)
            self._runs[seed] = run

    def write(self, rows: list[Record]) -> None:
        new_rows = [row for row in rows if row["step"] > self._state["step"]]
        for row in new_rows:
            self._runs[row["seed"]].log(extract_scalars(row), step=row["step"], commit=True)
        if new_rows:
            self._state["step"] = new_rows[-1]["step"]
            self._write_state()

    def _read_state(self) -> Record:
        path = self._run_directory.path / WANDB_STATE_NAME
        if not path.exists():
            return {"id": uuid.uuid4().hex[:12], "step": -1}
        state = read_record(path)
        # The id becomes part of a path.
        if not re.fullmatch(r"[0-9a-f]{12}", str(state.get("id"))) or (
            type(state.get("step")) is not int
        ):
            raise UserError(f"{path} has an invalid id or step. Remove it to start new W&B runs.")
        return state

    def _write_state(self) -> None:
        write_json(self._run_directory.path / WANDB_STATE_NAME, self._state)


def extract_scalars(row: Record) -> dict[str, float]:
    """A row's finite numbers, with each skill's `skill_share` averaged over the agents."""
    values = {key: value for key, value in row.items() if key not in ("seed", "step")}
    for skill, fractions in enumerate(zip(*values.pop("skill_share", ()), strict=True)):
        values[f"skill_share/{skill}"] = sum(fractions) / len(fractions)
    return {
        key: float(value)
        for key, value in values.items()
        if isinstance(value, int | float) and math.isfinite(value)
    }


@contextmanager
def _report_failure(consequence: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # metrics.jsonl has every row, so a logger must not stop training
        log_message(f"{consequence}: {type(error).__name__}: {error}")

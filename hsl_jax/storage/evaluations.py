"""The stored results of `evaluate`. A file's name identifies what was evaluated."""

import hashlib
import itertools
import os
import re
from pathlib import Path
from typing import Annotated, Any, Literal, NotRequired, TypedDict

from filelock import FileLock
from pydantic import Field

from hsl_jax.config.load import resolve_config
from hsl_jax.config.schema import CheckpointName
from hsl_jax.errors import UserError
from hsl_jax.runtime.progress import log_message
from hsl_jax.settings import EnvSettings
from hsl_jax.storage.files import Record, read_json, write_json
from hsl_jax.storage.run_directory import RunFolder
from hsl_jax.storage.summary import validate_type

LOCK_TIMEOUT_S = 60

type _Score = Annotated[float, Field(allow_inf_nan=False)] | None
_RowSchema = TypedDict(
    "_RowSchema",
    {
        "seed": int,
        "step": int,
        "run_step": NotRequired[int],
        "episodes": int,
        "win_rate": _Score,
        "return": _Score,
        "failed": bool,
    },
)


def read_evaluation(
    run_directory: RunFolder, checkpoint: Literal["last", "best"] = "last"
) -> list[Record] | None:
    """The latest rows for the training environment with no forced skill, if there are any."""
    path = get_evaluation_path(run_directory, checkpoint=checkpoint)
    if not path.exists():
        return None
    rows = read_json(path)
    validate_type(list[_RowSchema], rows, path, strict=True)
    return [{"run_step": row["step"]} | row for row in rows]  # format 1 has no `run_step`


def get_evaluation_path(
    run_directory: RunFolder,
    env: EnvSettings | None = None,
    checkpoint: CheckpointName = "last",
    skill: int | None = None,
    prefix: str = "evaluation",
) -> Path:
    """PREFIX[-best|-step-N][-skill-K][-LABEL-HASH].json; the last part is for another `env`."""
    parts = [prefix]
    if checkpoint != "last":
        parts.append("best" if checkpoint == "best" else f"step-{checkpoint}")
    if skill is not None:
        parts.append(f"skill-{skill}")
    if env is not None and not is_training_environment(run_directory, env):
        parts.append(re.sub(r"[^\w.+=-]", "_", env.label)[:100])  # it may contain a path separator
        parts.append(hashlib.sha256(_format_task(env).encode()).hexdigest()[:8])
    return run_directory.path / f"{'-'.join(parts)}.json"


def is_training_environment(run_directory: RunFolder, env: EnvSettings) -> bool:
    return _format_task(resolve_config(run_directory.config()).env) == _format_task(env)


def validate_writable(run_directory: RunFolder) -> None:
    if not os.access(run_directory.path, os.W_OK):
        raise UserError(f"{run_directory.path} is not writable. Evaluate a copy of the run.")


def write_evaluation(path: Path, results: Any) -> None:
    """Write `results`, after renaming any existing file to NAME.1.json, NAME.2.json, ..."""
    with FileLock(path.with_name(".evaluation.lock"), timeout=LOCK_TIMEOUT_S):
        if path.exists(follow_symlinks=False):
            candidates = (path.with_suffix(f".{number}.json") for number in itertools.count(1))
            backup_path = next(p for p in candidates if not p.exists(follow_symlinks=False))
            path.rename(backup_path)
            log_message(f"Moved the previous {path.name} to {backup_path}")
        write_json(path, results)


def _format_task(env: EnvSettings) -> str:
    return env.model_dump_json(exclude=set(env.operational))

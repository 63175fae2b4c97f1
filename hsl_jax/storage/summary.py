"""The schema of a run's summary, which is stored in summary.json and in every checkpoint."""

from functools import cache
from pathlib import Path
from typing import Annotated, Any, Literal, TypedDict

from pydantic import Field, TypeAdapter, ValidationError

from hsl_jax.envs.spec import EnvSpec
from hsl_jax.errors import UserError
from hsl_jax.storage.files import Record, make_corruption_error
from hsl_jax.storage.migrations import FORMAT_VERSION, migrate_summary

type _Count = Annotated[int, Field(ge=0, lt=2**63)]
type _Size = Annotated[int, Field(ge=0, le=100_000_000)]
type _Seconds = Annotated[float, Field(ge=0, allow_inf_nan=False)]


class _UnitsSchema(TypedDict, total=False):
    enemies: _Size
    size: _Size
    first_target: _Size


class _EnvironmentSchema(TypedDict, total=False):
    label: str
    version: str
    num_agents: Annotated[_Size, Field(gt=0)]
    num_actions: Annotated[_Size, Field(gt=0)]
    obs_size: _Size
    state_size: _Size
    ally_state_size: _Size
    units: _UnitsSchema | None


_BestResultSchema = TypedDict(
    "_BestResultSchema", {"step": _Count, "win_rate": float | None, "return": float | None}
)
_SummarySchema = TypedDict(
    "_SummarySchema",
    {
        "status": Literal["running", "interrupted", "finished"],
        "step": _Count,
        "evaluated_step": Annotated[int, Field(ge=-1)],
        "env_steps": _Count,
        "steps_per_s": float | None,
        "wall_s": _Seconds,
        "train_s": _Seconds,
        "compile_s": _Seconds,
        "win_rate": float | None,
        "return": float | None,
        "failed_seeds": list[int],
        "results": list[dict[str, Any]],
        "best_results": list[_BestResultSchema],
        "device": str,
        "precision": Literal["float32", "mixed"],
        "environment": _EnvironmentSchema,
        "source_hashes": dict[str, str],
        "versions": dict[str, str],
    },
    total=False,
)


def make_initial_summary() -> Record:
    return {
        "format_version": FORMAT_VERSION,
        "status": "running",
        "step": 0,
        "evaluated_step": -1,
        "env_steps": 0,
        "steps_per_s": None,
        "wall_s": 0.0,
        "train_s": 0.0,
        "compile_s": 0.0,
        "win_rate": None,
        "return": None,
        "failed_seeds": [],
        "results": [],
    }


def is_initial_summary(summary: Record) -> bool:
    """Whether `summary` was written when the run started, before its first checkpoint."""
    return (summary.get("step"), summary.get("evaluated_step")) == (0, -1)


def parse_summary(record: Record, path: Path) -> Record:
    """`record` in the current format. The keys that are present are type-checked."""
    version = record.get("format_version")
    if type(version) is not int or version < 1:
        raise make_corruption_error(path, "format_version: expected a positive integer")
    if version > FORMAT_VERSION:
        raise UserError(
            f"{path} has format version {version!s:.20}, and this hsl_jax reads "
            f"versions 1 to {FORMAT_VERSION}. Upgrade hsl_jax."
        )
    validate_type(_SummarySchema, record, path, strict=True)
    return migrate_summary(record)


def validate_complete(summary: Record, path: Path) -> None:
    """Reject a summary without the keys that resuming and inference read."""
    for key in (*make_initial_summary(), "environment", "precision"):
        if key not in summary:
            raise make_corruption_error(path, f"the key '{key}' is missing")
    parse_env_spec(summary, path)


def parse_env_spec(summary: Record, path: Path) -> EnvSpec:
    return validate_type(EnvSpec, summary["environment"], path, strict=False)


_get_type_adapter = cache(TypeAdapter)


def validate_type(schema: Any, value: Any, path: Path, strict: bool) -> Any:
    try:
        return _get_type_adapter(schema).validate_python(value, strict=strict)
    except ValidationError as error:
        first_error = error.errors(include_input=False)[0]
        key = ".".join(map(str, first_error["loc"]))
        raise make_corruption_error(path, f"{key:.100}: {first_error['msg']}") from error

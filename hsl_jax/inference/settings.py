"""The keys of `python -m hsl_jax.evaluate`."""

from contextlib import suppress
from typing import Annotated, Any, Literal

from pydantic import NonNegativeInt, ValidationError, ValidatorFunctionWrapHandler, WrapValidator

from hsl_jax.config.schema import CheckpointName, Count
from hsl_jax.errors import abbreviate_value
from hsl_jax.settings import PathText, Settings


def _validate_skill(value: Any, handler: ValidatorFunctionWrapHandler) -> Any:
    if not isinstance(value, bool):
        with suppress(ValidationError):
            return handler(value)
    raise ValueError(f"expected a skill's index or all, got {abbreviate_value(repr(value))}.")


class PolicySettings(Settings):
    run_dir: PathText
    """The run directory. Training may still be in progress."""
    checkpoint: CheckpointName = "last"
    """`last`, `best` (each seed's best evaluation in training), or the step of a snapshot."""


class EvaluateSettings(PolicySettings):
    episodes: Count = 256
    """Greedy episodes for each seed."""
    skill: Annotated[NonNegativeInt | Literal["all"] | None, WrapValidator(_validate_skill)] = None
    """Force every agent to use this skill. `all` evaluates each skill and compares them."""

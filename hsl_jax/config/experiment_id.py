"""The keys that identify an experiment, and the float keys that a compiled program traces."""

import hashlib
import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from types import NoneType
from typing import Any

from hsl_jax.config.schema import Config
from hsl_jax.settings import Settings, get_leaf_types

# `config` and `recipe` only name where the other values came from.
OPERATIONAL_KEYS = {
    "config",
    "recipe",
    "total_steps",
    "eval",
    "checkpoint",
    "log",
    "devices",
    "run_dir",
    "dry_run",
}
# Format version 1 lacks these keys, and its run names must not change.
KEYS_OMITTED_AT_DEFAULT = ("sequence_length", "init_from", "init_checkpoint", "init_resize")


def flatten_keys(values: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Nested keys as dotted ones."""
    flat: dict[str, Any] = {}
    for key, value in values.items():
        if isinstance(value, Mapping) and value:
            flat |= flatten_keys(value, f"{prefix}{key}.")
        else:
            flat[f"{prefix}{key}"] = value
    return flat


def get_experiment_fields(config: Config) -> dict[str, Any]:
    """The dotted keys that affect learning, and their values."""
    values = config.model_dump(mode="json", exclude=OPERATIONAL_KEYS)
    for key in config.env.operational:
        del values["env"][key]
    for group, settings in (("env", config.env), ("algo", config.algo)):
        for key, stored_default in settings.stored_defaults.items():
            if values[group][key] == stored_default:
                del values[group][key]
    if config.lr_decay.steps is None:
        del values["lr_decay"]
    for key in KEYS_OMITTED_AT_DEFAULT:
        if values[key] == Config.model_fields[key].default:
            del values[key]
    return flatten_keys(values)


def diff_configs(first: Config, second: Config) -> dict[str, tuple[Any, Any]]:
    """The keys that make two configs different experiments, with both values."""
    left, right = get_experiment_fields(first), get_experiment_fields(second)
    pairs = {key: (left.get(key), right.get(key)) for key in left | right}
    return {key: pair for key, pair in pairs.items() if pair[0] != pair[1]}


def get_run_directory(config: Config) -> Path:
    """`run_dir`, or a readable name that differs whenever the experiment does."""
    if config.run_dir is not None:
        return Path(config.run_dir).expanduser()
    digest = hashlib.sha256(
        json.dumps(get_experiment_fields(config), sort_keys=True).encode()
    ).hexdigest()
    return Path("runs", f"{config.env.label}-{config.algo.label}-{config.recipe}-{digest[:8]}")


def get_hyperparameters(config: Config) -> dict[str, float]:
    """The experiment's non-null float keys. They affect no shape, so they are traced."""

    def is_float_field(settings_class: type[Settings], name: str) -> bool:
        field = settings_class.model_fields.get(name)
        return field is not None and get_leaf_types(field.annotation) - {NoneType} == {float}

    def iterate_floats(settings: Settings, prefix: str) -> Iterator[tuple[str, float]]:
        for name, value in settings:
            if prefix + name in OPERATIONAL_KEYS | {"env"}:
                continue
            if isinstance(value, Settings):
                yield from iterate_floats(value, f"{prefix}{name}.")
            elif isinstance(value, int | float) and is_float_field(type(settings), name):
                yield prefix + name, float(value)

    return dict(iterate_floats(config, ""))


def replace_fields[SettingsT: Settings](
    settings: SettingsT, values: Mapping[str, Any]
) -> SettingsT:
    """A copy with dotted keys replaced and not validated, so that the values may be tracers."""
    for key, value in values.items():
        name, _, rest = key.partition(".")
        replacement = replace_fields(getattr(settings, name), {rest: value}) if rest else value
        settings = settings.model_copy(update={name: replacement})
    return settings

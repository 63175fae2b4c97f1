"""The built-in YAML layers, and how layers are merged.

`OmegaConf.merge` does not fit: it parses `${` and `???` inside strings, and it merges every
mapping, whereas a mapping-valued key such as `env.allies` must be replaced.
"""

import annotationlib
import functools
from collections.abc import Collection, Iterable, Iterator, Mapping
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from hsl_jax.config.schema import Config
from hsl_jax.config.yaml_format import DEPTH_ERROR, MAX_DEPTH, read_yaml
from hsl_jax.errors import UserError, abbreviate_value, format_unknown_name_error
from hsl_jax.settings import Settings, is_settings_class

type Layer = Mapping[str, Any]
"""Keys, nested or dotted, and their values."""

_PACKAGE = Path(__file__).parents[1]
# The directory is inside the package in a wheel, and beside it in a checkout.
CONFIGS = _PACKAGE / "configs" if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent / "configs"


@functools.cache
def list_choices(group: str) -> tuple[str, ...]:
    """The names of the YAML files in `configs/<group>/`."""
    return tuple(sorted(path.stem for path in (CONFIGS / group).glob("*.yaml")))


@functools.cache
def read_layer(group: str, name: str) -> Layer:
    """`configs/<group>/<name>.yaml`. The result is cached, so callers must not modify it."""
    if name not in list_choices(group):
        kind = "preset" if group == "config" else group
        raise UserError(format_unknown_name_error(kind, name, list_choices(group)))
    return read_yaml(CONFIGS / group / f"{name}.yaml")


def select_conditional_layers(layer: Layer, conditions: Mapping[str, str]) -> Iterator[Layer]:
    """The `set` of each `when` entry in which every condition matches one of its patterns."""
    for entry in layer.get("when", []):
        if all(
            any(
                fnmatchcase(conditions[name], pattern)
                for pattern in (patterns if isinstance(patterns, list) else [patterns])
            )
            for name, patterns in entry.items()
            if name != "set"
        ):
            yield entry["set"]


def list_groups(settings_class: type[Settings], prefix: str = "") -> Iterator[str]:
    """The dotted names of the fields that are themselves settings."""
    for name, field in settings_class.model_fields.items():
        if is_settings_class(group_class := field.annotation):
            yield prefix + name
            yield from list_groups(group_class, f"{prefix}{name}.")


CORE_GROUPS = frozenset(list_groups(Config))


def flatten_layer(
    layer: Layer, groups: Collection[str], prefix: str = ""
) -> Iterator[tuple[str, Any]]:
    """The layer's dotted keys and values. `algo: qmix` is short for `algo.name: qmix`."""
    for name, value in layer.items():
        key = f"{prefix}{name}"
        if key in groups and isinstance(value, Mapping):
            yield from flatten_layer(value, groups, f"{key}.")
        else:
            value = str(value) if isinstance(value, Path) else value
            yield f"{key}.name" if key in ("env", "algo") else key, value


def flatten_layers(layers: Iterable[Layer]) -> dict[str, Any]:
    """The dotted keys of all `layers`, each with its last value."""
    return {key: value for layer in layers for key, value in flatten_layer(layer, CORE_GROUPS)}


def merge_layers(layers: Iterable[Layer], groups: Collection[str]) -> dict[str, Any]:
    """Nested values. Later layers take precedence, and only `groups` are merged key by key."""
    merged: dict[str, Any] = {}
    for layer in layers:
        for key, value in flatten_layer(layer, groups):
            *parents, name = key.split(".")
            if len(parents) >= MAX_DEPTH:
                raise UserError(f"cannot read the key '{abbreviate_value(key)}': {DEPTH_ERROR}.")
            target = merged
            for parent in parents:
                existing = target.get(parent)
                target[parent] = dict(existing) if isinstance(existing, Mapping) else {}
                target = target[parent]
            target[name] = value
    return merged


def select_inherited_values(
    values: Layer, settings_class: type[Settings], parent_class: type[Settings]
) -> dict[str, Any]:
    """The parent's `values`, without the keys that `settings_class` lacks or declares itself."""
    redeclared = {
        key
        for base in settings_class.__mro__
        if base not in parent_class.__mro__
        for key in annotationlib.get_annotations(base, format=annotationlib.Format.FORWARDREF)
    }
    inherited = settings_class.model_fields.keys() - redeclared
    return {key: value for key, value in values.items() if key in inherited}

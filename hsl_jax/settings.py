"""The base class of every group of config keys, and the typing of unquoted values."""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from types import NoneType
from typing import Annotated, Any, ClassVar, Literal, TypeAliasType, TypeGuard, get_args, get_origin

from pydantic import BaseModel, ConfigDict, Field, PlainValidator, model_validator

from hsl_jax.errors import abbreviate_value, format_unknown_name_error

_DIGITS = r"[0-9]+(?:_[0-9]+)*"
_INTEGER = re.compile(rf"[-+]?{_DIGITS}")
_FLOAT = re.compile(rf"[-+]?({_DIGITS}(\.({_DIGITS})?)?|\.{_DIGITS})(e[-+]?[0-9]+)?", re.I)
_INFINITY = re.compile(r"[-+]?\.?inf", re.I)
# YAML 1.1 reads these as booleans, or as octal, hexadecimal, binary or base-60 numbers.
_AMBIGUOUS = re.compile(
    r"yes|no|on|off|\.?nan|[-+]?(0[0-9_]+|0x[0-9a-f_]+|0b[01_]+|[0-9]+(:[0-5]?[0-9])+)", re.I
)

OPTIONAL_KEYS = frozenset(
    {"buffer_size", "replay_ratio", "priority_exponent", "learning_starts", "target", "epsilon"}
    | {"network.mixer_embed", "network.hypernet"}
)
"""The core keys and groups that only some algorithms read."""


class PlainScalar(str):
    """An unquoted value from YAML or the command line. Its key's type decides how it is read."""

    def parse_literal(self) -> bool | int | float | str:
        """The boolean or decimal number that the text spells, otherwise the text."""
        if self.lower() in ("true", "false"):
            return self.lower() == "true"
        if _INTEGER.fullmatch(self) and len(self) <= 100:
            return int(self)
        if _FLOAT.fullmatch(self):
            return float(self)
        return float(self.replace(".", "")) if _INFINITY.fullmatch(self) else str(self)

    @property
    def is_ambiguous(self) -> bool:
        return _AMBIGUOUS.fullmatch(self) is not None


def _validate_path(value: Any) -> str:
    text = os.fspath(value) if isinstance(value, os.PathLike) else value
    if not isinstance(text, str) or not text or "\0" in text or len(text) > 4096:
        raise ValueError(f"expected a path, got {abbreviate_value(repr(value))}.")
    try:
        Path(text).expanduser()
    except RuntimeError as error:
        raise ValueError(f"cannot expand '~' in '{abbreviate_value(text)}'.") from error
    return text


Fraction = Annotated[float, Field(ge=0, le=1)]
PathText = Annotated[str, PlainValidator(_validate_path)]
"""A file system path. Unlike pydantic's `str`, it accepts names that are not valid UTF-8."""


class Settings(BaseModel):
    """Frozen, validated keys. A field's docstring is its description in `--help`."""

    model_config = ConfigDict(
        frozen=True,
        extra="forbid",
        allow_inf_nan=False,
        ser_json_inf_nan="constants",
        use_attribute_docstrings=True,
        coerce_numbers_to_str=True,
        defer_build=True,
    )

    foreign_keys: ClassVar[Mapping[str, str]] = {}
    """Keys of other frameworks and their equivalents here, for error messages."""

    @model_validator(mode="before")
    @classmethod
    def convert_values(cls, values: Any) -> Any:
        """Rejects unknown keys, and converts each `PlainScalar` to its field's type."""
        if not isinstance(values, dict):
            return values
        converted = {}
        for key, value in values.items():
            field = cls.model_fields.get(key)
            if field is None and cls.model_config["extra"] == "forbid":
                if equivalent := cls.foreign_keys.get(key):
                    raise ValueError(f"unknown key '{key}'. Its equivalent here is {equivalent}.")
                raise ValueError(format_unknown_name_error("key", key, cls.model_fields))
            leaf_types = get_leaf_types(field.annotation if field else Any)
            converted[key] = _convert_value(abbreviate_value(key), value, leaf_types)
        return converted


class NamedSettings(Settings):
    stored_defaults: ClassVar[Mapping[str, Any]] = {}
    """Values of keys that older stored configs lack. At these values, run names omit the keys."""

    name: str
    """A built-in name, or the import path of your own class."""

    @property
    def label(self) -> str:
        """A short name, used for run directories and figures."""
        return self.name.replace(":", ".").rpartition(".")[2]


class EnvSettings(NamedSettings):
    """The `env.*` keys. Each environment adds its own in a subclass."""

    operational: ClassVar[frozenset[str]] = frozenset()
    """Keys that do not affect learning, so a run may resume with other values."""


class AlgoSettings(NamedSettings):
    """The `algo.*` keys. Each algorithm adds its own in a subclass; floats are traced."""

    unused_keys: ClassVar[frozenset[str]] = frozenset()
    """Those of `OPTIONAL_KEYS` that the algorithm does not read. Its config omits them."""


class OnPolicySettings(AlgoSettings):
    """The keys of every algorithm that has the on-policy learner."""

    unused_keys = OPTIONAL_KEYS - {"epsilon"}

    epochs: Annotated[int, Field(gt=0, le=1000)] = 4
    """Passes over each rollout. Each makes `num_envs / batch_size` updates."""
    agent_ids: bool = True
    """Give each agent its one-hot index as an input."""
    last_action: bool = True
    """Give each agent its one-hot last action as an input."""


def is_settings_class(annotation: Any) -> TypeGuard[type[Settings]]:
    return isinstance(annotation, type) and issubclass(annotation, Settings)


def get_leaf_types(annotation: Any) -> set[Any]:
    """The types of the scalars that `annotation` accepts, inside any unions and containers."""
    if isinstance(annotation, TypeAliasType):
        return {Any}  # an alias may be recursive
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin is Literal:
        return set(map(type, arguments))
    if origin is Annotated:
        arguments = arguments[:1]
    elif origin in (dict, Mapping):
        arguments = arguments[1:]
    if not arguments:
        return {annotation}
    return set().union(*(get_leaf_types(item) for item in arguments if item is not Ellipsis))


def _convert_value(key: str, value: Any, leaf_types: set[Any]) -> Any:
    types = leaf_types - {NoneType}
    if any(map(is_settings_class, types)):
        return value  # that class converts its own keys
    if isinstance(value, str | dict) and not types <= {str, Path}:
        "".join(map(str, value)).encode()  # a string or key that is not UTF-8 cannot be stored
    if type(value) is dict:
        return {name: _convert_value(key, item, types) for name, item in value.items()}
    if type(value) is list:
        return [_convert_value(key, item, types) for item in value]
    if isinstance(value, PlainScalar):
        if types <= {str, Path}:
            return str(value)
        if types <= {int, float} and re.fullmatch(r"[0-9.]+(,[0-9.]+)+", value):
            raise ValueError(
                f"{key}={abbreviate_value(value)} is ambiguous. Write one number without commas, "
                "such as 0.001 or 1_000_000; sweeps go on the command line."
            )
        if types == {int} and re.fullmatch(r"[1-9][0-9]{0,2}\.000", value):
            raise ValueError(f"{key}={value} is ambiguous. Write {value[:-4]} or {value[:-4]}000.")
        if not types <= {bool, int, float, str} and value.is_ambiguous:
            raise ValueError(
                f"'{abbreviate_value(value)}' in {key} is ambiguous. Write true, false or a "
                "decimal number without leading zeros, or quote it as a string."
            )
        value = value.parse_literal()
    if isinstance(value, bool) and types <= {int, float}:  # pydantic would read it as 0 or 1
        raise ValueError(f"'{key}' takes a number, not {str(value).lower()}.")
    return value

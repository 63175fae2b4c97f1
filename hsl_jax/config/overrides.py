"""Parses `key=value` arguments in Hydra's override syntax.

Hydra's own parser discards a scalar's text (`1.10` becomes 1.1) and rejects non-ASCII characters,
so the values are parsed here, into the same representation as `read_yaml` returns.
"""

import math
import re
from collections.abc import Iterable
from decimal import Decimal
from pathlib import Path
from typing import Any

from hsl_jax.config.yaml_format import (
    DEPTH_ERROR,
    MAX_DEPTH,
    MAX_SIZE,
    SIZE_ERROR,
    parse_plain_scalar,
)
from hsl_jax.errors import UserError, abbreviate_value
from hsl_jax.settings import PlainScalar

MAX_SWEEP_SIZE = 10_000
PATH_KEYS = {"run_dir", "out"}
"""Keys whose unquoted value is one path, even if it contains commas or brackets."""

_SYNTAX_ERROR = "write lists as [a,b] and mappings as {a:1,b:2}, and quote strings with symbols"
_QUOTED = re.compile(r"""'((?:\\.|[^\\'])*+)'|"((?:\\.|[^\\"])*+)\"""", re.DOTALL)
_ESCAPE = re.compile(r"\\([\\()\[\]{}:=, \t])")
_HYDRA_FUNCTION = re.compile(
    r"(choice|range|interval|glob|sort|shuffle|tag|int|float|str|bool)\((.*)\)", re.DOTALL
)
_DIGIT_SEPARATOR = re.compile(r"(^|,)[-+]?(0|[1-9][0-9]*),0[0-9]")


def parse_overrides(overrides: Iterable[str]) -> dict[str, Any]:
    """Dotted keys and their values, in order. A repeated key takes its last value."""
    values: dict[str, Any] = {}
    for override in overrides:
        key = get_override_key(override)
        if get_sweep_values(override):
            raise UserError(f"'{abbreviate_value(override)}' is a sweep. Give a single value.")
        values.pop(key, None)
        values[key] = _parse_values(override)[0][1]
    return values


def get_override_key(override: str) -> str:
    return override.partition("=")[0].lstrip("+")


def get_sweep_values(override: str) -> list[str]:
    """The text of each value of a sweep such as `lr=1,2` or `seed=range(4)`, otherwise []."""
    values = _parse_values(override)
    is_single = len(values) == 1 and values[0][0] == override.partition("=")[2].strip()
    return [] if is_single else [text for text, _ in values]


def _parse_values(override: str) -> list[tuple[str, Any]]:
    """The source text and the parsed form of each of an override's comma-separated values."""
    key, text = get_override_key(override), override.partition("=")[2]
    try:
        if len(override) > MAX_SIZE:
            raise ValueError(SIZE_ERROR)
        if not key or not text.strip() or key.startswith(("-", "~")):
            raise ValueError("write key=value, or see --help")
        is_path = key in PATH_KEYS or (key == "config" and Path(text).is_file())
        if is_path and text[0] not in "'\"":
            return [(text.strip(), parse_plain_scalar(text))]
        if function := _HYDRA_FUNCTION.fullmatch(text.strip()):
            if function[1] == "range":
                return [(item, PlainScalar(item)) for item in _expand_range(function[2])]
            if function[1] != "choice":
                raise ValueError(f"{function[1]}() is unsupported. Write key=a,b or key=range(1,4)")
            text = function[2]
        if re.fullmatch(r"[-+.,0-9eE]+", text) and _DIGIT_SEPARATOR.search(text):
            raise ValueError(
                "the comma is ambiguous, because commas separate the values of a sweep. "
                "Write numbers like 0.001 or 1_000_000"
            )
        return _ValueParser(text).parse_values()
    except ValueError as error:
        raise UserError(f"cannot read '{abbreviate_value(override)}': {error}.") from error


def _expand_range(arguments: str) -> list[str]:
    """`range([start,]stop[,step])`, in decimal arithmetic so that 0.1 * 3 is 0.3."""
    numbers: list[Any] = [
        PlainScalar(item.strip()).parse_literal() for item in arguments.split(",")
    ]
    if len(numbers) > 3 or not all(type(x) in (int, float) and math.isfinite(x) for x in numbers):
        raise ValueError("write range(stop), range(start,stop) or range(start,stop,step)")
    decimals = [Decimal(str(number)) for number in numbers]
    start, stop, step = (*([Decimal(0)] if len(numbers) == 1 else []), *decimals, Decimal(1))[:3]
    count = math.ceil((stop - start) / step) if step else 0
    if count < 1:
        raise ValueError("the range is empty")
    if count > MAX_SWEEP_SIZE:
        raise ValueError(f"the sweep exceeds the limit of {MAX_SWEEP_SIZE:,} cells")
    number_type = int if all(type(number) is int for number in numbers) else float
    return [str(number_type(start + index * step)) for index in range(count)]


class _ValueParser:
    """Recursive descent over scalars, quoted strings, `[a,b]` and `{a:1,b:2}`."""

    def __init__(self, text: str) -> None:
        self._text, self._position = text, 0

    def parse_values(self) -> list[tuple[str, Any]]:
        values: list[tuple[str, Any]] = []
        while not values or self._consume_token(","):
            start = self._position
            value = self._parse_value(depth=1, delimiters=",")
            values.append((self._text[start : self._position].strip(), value))
        if self._text[self._position :].strip():
            raise ValueError(_SYNTAX_ERROR)
        return values

    def _parse_value(self, depth: int, delimiters: str = r",\[\]{}") -> Any:
        if depth > MAX_DEPTH:
            raise ValueError(DEPTH_ERROR)
        if self._consume_token("["):
            items: list[Any] = []
            while self._has_next_item("]", is_first=not items):
                items.append(self._parse_value(depth + 1))
            return items
        if self._consume_token("{"):
            mapping: dict[str, Any] = {}
            while self._has_next_item("}", is_first=not mapping):
                key = str(self._parse_text(r":,\[\]{}"))
                if not self._consume_token(":"):
                    raise ValueError(_SYNTAX_ERROR)
                if key in mapping:
                    raise ValueError(f"duplicate key '{abbreviate_value(key)}'")
                mapping[key] = self._parse_value(depth + 1)
            return mapping
        text = self._parse_text(delimiters)
        return parse_plain_scalar(text) if isinstance(text, PlainScalar) else text

    def _parse_text(self, delimiters: str) -> str:
        """A quoted string, or a `PlainScalar` that ends at one of `delimiters`."""
        if quoted := _QUOTED.match(self._text, self._position):
            self._position = quoted.end()
            # As in Hydra, backslashes are escapes only directly before a quote.
            return re.sub(
                rf"(?<!\\)(\\++)(?={quoted[0][0]}|\Z)",
                lambda backslashes: "\\" * (len(backslashes[1]) // 2),
                quoted[0][1:-1],
            )
        plain = re.compile(rf"(?!['\"])(?:\\.|[^{delimiters}])++").match(self._text, self._position)
        if plain is None:
            raise ValueError(_SYNTAX_ERROR)
        self._position = plain.end()
        return PlainScalar(_ESCAPE.sub(r"\1", plain[0].strip()))

    def _has_next_item(self, closing_bracket: str, is_first: bool) -> bool:
        has_separator = is_first or self._consume_token(",")
        if self._consume_token(closing_bracket):
            return False
        if not has_separator:
            raise ValueError(_SYNTAX_ERROR)
        return True

    def _consume_token(self, token: str) -> bool:
        """Skips whitespace, then `token` if it is next."""
        while self._text[self._position : self._position + 1].isspace():
            self._position += 1
        is_next = self._text.startswith(token, self._position)
        self._position += is_next
        return is_next

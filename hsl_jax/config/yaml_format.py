"""Reads and writes YAML, under the size limits that also apply to the command line.

Unquoted scalars stay text (`PlainScalar`) until their key's type is known. PyYAML's own typing
follows YAML 1.1, which reads `1.10` as 1.1, `010` as 8 and `1e-3` as a string.
"""

from pathlib import Path
from typing import Any

import yaml

from hsl_jax.errors import UserError, abbreviate_value
from hsl_jax.settings import PlainScalar

MAX_SIZE = 100_000
"""Bytes in a YAML file with its aliases expanded, or characters in a command-line argument."""
MAX_DEPTH = 20
"""Levels of nested lists and mappings."""
SIZE_ERROR = f"it exceeds the limit of {MAX_SIZE:,} bytes"
DEPTH_ERROR = f"it exceeds the limit of {MAX_DEPTH} levels of nesting"

_TAG_PREFIX = "tag:yaml.org,2002:"
_SUPPORTED_TAGS = ("implicit", "str", "int", "float", "bool", "null", "seq", "map")


class _Loader(yaml.BaseLoader):
    def resolve(self, kind: Any, value: Any, implicit: Any) -> str:
        """The tag of every node that has no explicit one."""
        return "implicit"


class _Dumper(yaml.SafeDumper):
    def represent_str(self, data: str) -> yaml.ScalarNode:
        """Quotes each string that would otherwise be read back as another type."""
        scalar = parse_plain_scalar(data)
        is_plain = scalar is not None and not scalar.is_ambiguous and scalar.parse_literal() == data
        return self.represent_scalar(
            f"{_TAG_PREFIX}str", data, None if is_plain and data.isprintable() else '"'
        )


_Dumper.add_representer(str, _Dumper.represent_str)


def parse_plain_scalar(text: str) -> PlainScalar | None:
    """An unquoted value: None for each spelling of null, otherwise its text."""
    return None if text.lower() == "null" or text in ("", "~", "None") else PlainScalar(text)


def read_yaml(path: Path) -> dict[str, Any]:
    """The mapping in a YAML file."""
    try:
        with path.open("rb") as file:
            values = _parse_document(file.read(MAX_SIZE + 1))
    except (OSError, ValueError, yaml.YAMLError) as error:
        raise UserError(f"cannot read {path}: {_format_error(error)}.") from error
    if not isinstance(values, dict) or not values:
        raise UserError(f"{path} must contain lines of `key: value`.")
    return values


def dump_yaml(values: dict[str, Any]) -> str:
    """`values` as a document that `read_yaml` accepts."""
    document = yaml.dump(values, Dumper=_Dumper, sort_keys=False, allow_unicode=True)
    try:
        _parse_document(document.encode())
    except ValueError as error:
        raise UserError(f"cannot store the config: {error}.") from error
    return document


def _parse_document(content: bytes) -> Any:
    if len(content) > MAX_SIZE:
        raise ValueError(SIZE_ERROR)
    try:
        root = yaml.compose(content, _Loader)
    except RecursionError as error:
        raise ValueError(DEPTH_ERROR) from error
    return None if root is None else _NodeConverter().convert_node(root, depth=0)


class _NodeConverter:
    """Expands a node graph, in which aliases may be shared or cyclic, within the limits."""

    def __init__(self) -> None:
        self._size = 0

    def convert_node(self, node: yaml.Node, depth: int) -> Any:
        self._size += 1 + (len(node.value) if isinstance(node, yaml.ScalarNode) else 0)
        if self._size > MAX_SIZE:
            raise ValueError(f"with its aliases expanded, {SIZE_ERROR}")
        if depth > MAX_DEPTH:
            raise ValueError(DEPTH_ERROR)
        tag = node.tag.removeprefix(_TAG_PREFIX)
        if tag not in _SUPPORTED_TAGS:
            raise ValueError(f"line {node.start_mark.line + 1}: unsupported tag '{tag}'")
        if isinstance(node, yaml.ScalarNode):
            return node.value if node.style or tag == "str" else parse_plain_scalar(node.value)
        if isinstance(node, yaml.SequenceNode):
            return [self.convert_node(item, depth + 1) for item in node.value]
        return self._convert_mapping(node, depth)

    def _convert_mapping(self, node: yaml.Node, depth: int) -> dict[str, Any]:
        mapping: dict[str, Any] = {}
        for key_node, value_node in node.value:
            location = f"line {key_node.start_mark.line + 1}"
            if not isinstance(key_node, yaml.ScalarNode):
                raise ValueError(f"{location}: a key must be a string")
            if key_node.value in mapping:
                raise ValueError(f"{location}: duplicate key '{key_node.value}'")
            self._size += len(key_node.value)
            mapping[key_node.value] = self.convert_node(value_node, depth + 1)
        has_merge_key = any(key.value == "<<" and not key.style for key, _ in node.value)
        merged = mapping.pop("<<") if has_merge_key else []
        for base in merged if isinstance(merged, list) else [merged]:
            if not isinstance(base, dict):
                raise ValueError(f"line {node.start_mark.line + 1}: '<<' takes mappings")
            mapping = base | mapping
        return mapping


def _format_error(error: Exception) -> str:
    if isinstance(error, yaml.MarkedYAMLError) and error.problem_mark:
        return abbreviate_value(f"line {error.problem_mark.line + 1}: {error.problem}", 160)
    return abbreviate_value(getattr(error, "strerror", None) or error, 160)

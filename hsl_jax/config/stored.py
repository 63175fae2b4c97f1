"""The values in a run's config.yaml, which may come from another user or an earlier release."""

import functools
from collections.abc import Collection
from pathlib import Path
from typing import Any

from hsl_jax.config.layers import Layer, flatten_layers, merge_layers
from hsl_jax.config.schema import Config, LogSettings
from hsl_jax.config.yaml_format import read_yaml
from hsl_jax.registry import is_run_directory, resolve_class
from hsl_jax.runtime.progress import log_message

STORED_CONFIG = "config.yaml"
# Every stored config has these keys, and a hand-written file is unlikely to.
_STORED_KEYS = {"checkpoint", "devices", "log"} | {
    key for key, field in Config.model_fields.items() if field.is_required()
}
# These make a run upload or connect to another host, so a stored config never supplies them.
_NETWORK_KEYS = (
    *("log.wandb", "log.project", "log.entity"),
    *("devices.coordinator", "devices.processes", "devices.process_id"),
)
_log_once = functools.cache(log_message)  # a sweep loads the same file once per job


def is_stored_config(path: Path, values: Layer) -> bool:
    """Whether the file at `path`, which contains `values`, is a run's config or a copy of one."""
    in_run_directory = path.name == STORED_CONFIG and is_run_directory(path.parent)
    return in_run_directory or values.keys() >= _STORED_KEYS


def read_stored_values(path: Path, user_keys: Collection[str] = _NETWORK_KEYS) -> dict[str, Any]:
    """A stored config without `_NETWORK_KEYS`. Logs those that are not in `user_keys`."""
    values = flatten_layers([{"sequence_length": None}, read_yaml(path)])
    is_offline = values.get("log.wandb") == "offline"
    removed = {
        key: values.pop(key, None)
        for key in _NETWORK_KEYS
        if not (is_offline and key in ("log.wandb", "log.project"))
    }
    ignored = [
        key
        for key, value in removed.items()
        if value not in (None, LogSettings().project) and key not in user_keys
    ]
    if ignored:
        _log_once(f"Not inherited from {path}: {', '.join(ignored)}. Pass them to apply them.")
    return merge_layers([values], groups=())


def add_stored_defaults(values: dict[str, Any]) -> dict[str, Any]:
    """`values` with the `env.*` keys that were added after it was stored."""
    env = values.get("env")
    if not isinstance(env, dict):
        return values
    settings_class = resolve_class("env", str(env.get("name"))).settings_class
    return values | {"env": {**settings_class.stored_defaults, **env}}

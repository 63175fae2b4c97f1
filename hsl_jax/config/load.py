"""Builds a Config from the YAML layers and the user's keys, or from a stored run.

In increasing precedence: environment, algorithm, recipe, preset, the `when` entries of those four
files, the user's YAML file, the command line.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from hsl_jax.config.experiment_id import diff_configs
from hsl_jax.config.layers import (
    CORE_GROUPS,
    Layer,
    flatten_layer,
    flatten_layers,
    list_choices,
    list_groups,
    merge_layers,
    read_layer,
    select_conditional_layers,
    select_inherited_values,
)
from hsl_jax.config.overrides import parse_overrides
from hsl_jax.config.schema import (
    Config,
    UnresolvedAlgoSettings,
    UnresolvedEnvSettings,
    explain_whole_episodes,
    remove_keys,
)
from hsl_jax.config.stored import (
    STORED_CONFIG,
    add_stored_defaults,
    is_stored_config,
    read_stored_values,
)
from hsl_jax.config.yaml_format import dump_yaml, read_yaml
from hsl_jax.errors import UserError, abbreviate_value
from hsl_jax.registry import (
    BUILT_IN_CLASSES,
    find_built_in_parent,
    register_run_directory,
    resolve_class,
)
from hsl_jax.settings import OnPolicySettings, PathText, Settings

DEFAULT_CHOICES = {"env": "smax", "algo": "hsl", "recipe": "tuned"}
_SELECTOR_KEYS = {"config", "recipe", "env.name", "algo.name"}
_UNRESOLVED_SETTINGS = {"env": UnresolvedEnvSettings, "algo": UnresolvedAlgoSettings}


class _Paths(Settings):
    config: PathText | None = None
    run_dir: PathText | None = None


def load_config(*overrides: str, **keys: Any) -> Config:
    """The config for a command line, such as `load_config("config=smax_mmm2", seeds=4)`."""
    return build_config([parse_overrides(overrides), keys])


def build_config(user_layers: Sequence[Layer], user_defaults: Layer | None = None) -> Config:
    """The config for parsed overrides. `user_defaults` rank just below the user's YAML file."""
    user_values = flatten_layers(user_layers)
    name, stored_path = _parse_paths(user_values)
    if user_values.get("run_dir") and not user_values.keys() & _SELECTOR_KEYS:
        if stored_path:
            stored = read_stored_values(stored_path, user_values)
            stored.pop("devices", None)  # they describe the previous machine
            return _override_stored_values(stored, user_layers)
        if not any(key.startswith("env.") for key in user_values):
            raise UserError(
                f"{abbreviate_value(user_values['run_dir'], 200)} holds no run to resume. "
                "To start one there, add config=PRESET."
            )

    path = Path(name or "").expanduser()
    if name not in list_choices("config") and (
        path.suffix.lower() in (".yaml", ".yml") or path.is_file()
    ):
        file_layer = _read_config_file(path)
        user_layers = [*user_layers, {"config": file_layer.get("config")}]
        if is_stored_config(path, file_layer):
            file_layer = add_stored_defaults(read_stored_values(path, user_values))
            stored_algo = flatten_layers([file_layer]).get("algo.name")
            if user_values.get("algo.name", stored_algo) == stored_algo:
                return _override_stored_values(file_layer, user_layers)
        user_layers = [file_layer, *user_layers]
        name, stored_path = _parse_paths(flatten_layers(user_layers))
    if name in BUILT_IN_CLASSES["algo"]:  # PyMARL's --config selects the algorithm
        raise UserError(f"config={name} is not a preset. Write algo={name}.")

    user_layers = [user_defaults or {}, *user_layers]
    config = validate_settings(
        Config, _compose_values(name, user_layers, stored_path, inherit=True)
    )
    if stored_path:
        return _select_matching_config(config, name, user_layers, stored_path)
    return config


def read_stored_config(run_directory: Path) -> Config:
    """The config stored in `run_directory`. No outside class is imported: see `resolve_config`."""
    register_run_directory(run_directory)
    values = read_stored_values(run_directory / STORED_CONFIG)
    for key, settings_class in _UNRESOLVED_SETTINGS.items():
        group = values.get(key)
        if isinstance(group, dict) and str(group.get("name")) not in BUILT_IN_CLASSES[key]:
            values[key] = validate_settings(settings_class, group)
    return validate_settings(Config, add_stored_defaults(values) | {"run_dir": str(run_directory)})


def resolve_config(config: Config) -> Config:
    """`config` with its outside classes imported and their keys validated."""
    if config.is_resolved:
        return config
    return validate_settings(Config, add_stored_defaults(config.model_dump()))


def holds_whole_episodes(run_directory: Path) -> bool:
    """Whether `run_directory` contains a run that trains on whole episodes."""
    path = run_directory / STORED_CONFIG
    return path.is_file() and read_yaml(path).get("sequence_length") is None


def format_yaml(config: Config) -> str:
    """The resolved config. It omits `run_dir`, so that the run directory can be moved."""
    return dump_yaml(config.model_dump(mode="json", exclude={"run_dir", "dry_run"}))


def validate_settings[SettingsT: Settings](
    settings_class: type[SettingsT], values: Mapping[str, Any]
) -> SettingsT:
    """`values` as settings. Raises a UserError that names the first invalid key."""
    try:
        return settings_class.model_validate(values)
    except UnicodeEncodeError as error:  # raised by pydantic for a message that quotes the value
        raise UserError(f"invalid UTF-8 in {abbreviate_value(ascii(error.object), 200)}") from error
    except ValidationError as error:
        first = error.errors()[0]
        key = abbreviate_value(".".join(map(str, first["loc"])))
        if first["type"] == "value_error":
            reason = abbreviate_value(first["ctx"]["error"], 600)
            raise UserError(f"{key}: {reason}" if key else reason) from error
        if first["type"] == "missing":
            raise UserError(f"{key} is required: add {key}=...") from error
        reason = first["msg"].removeprefix("Input ")
        raise UserError(f"{key}={abbreviate_value(first['input'])}: {reason}.") from error


def _compose_values(
    preset_name: str | None, user_layers: Sequence[Layer], stored_path: Path | None, inherit: bool
) -> dict[str, Any]:
    """Merges all layers. With `inherit`, an outside class takes its built-in parent's layers."""
    preset = {} if preset_name is None else read_layer("config", preset_name)
    selected = flatten_layers([DEFAULT_CHOICES, preset, *user_layers])
    names = {key: str(selected[f"{key}.name"]) for key in ("env", "algo")}
    parents = {key: find_built_in_parent(key, name) or name for key, name in names.items()}
    if preset and preset["env"]["name"] != parents["env"]:
        raise UserError(
            f"config={preset_name} is not a task of env={names['env']}. Give only one of them."
        )
    if not inherit:
        parents = names
    env, algo = (
        read_layer(key, name) if name in list_choices(key) else {} for key, name in parents.items()
    )
    recipe_name = str(flatten_layers([DEFAULT_CHOICES, env, preset, *user_layers])["recipe"])
    recipe = read_layer("recipe", recipe_name)

    user_values = flatten_layers(user_layers)
    algo_settings = resolve_class("algo", names["algo"]).settings_class
    if "sequence_length" in user_values:
        uses_sequences = user_values["sequence_length"] is not None
    elif stored_path:
        uses_sequences = not holds_whole_episodes(stored_path.parent)
    elif issubclass(algo_settings, OnPolicySettings):  # a preset's choice is tuned for replay
        uses_sequences = not explain_whole_episodes(*names.values())
    elif "sequence_length" in preset:
        uses_sequences = preset["sequence_length"] is not None
    else:
        uses_sequences = recipe_name == "tuned" and not explain_whole_episodes(*names.values())
    conditions = parents | {
        "config": str(preset_name),
        "recipe": recipe_name,
        "collection": "sequences" if uses_sequences else "episodes",
    }
    layers = [DEFAULT_CHOICES, env, algo, recipe, preset]
    for layer in (env, recipe, preset, algo):
        layers += select_conditional_layers(layer, conditions)

    groups = _list_all_groups(names)
    defaults = remove_keys(merge_layers(layers, groups), {"when", *algo_settings.unused_keys})
    for key, name in names.items():
        if name != parents[key]:
            classes = (resolve_class(key, item).settings_class for item in (name, parents[key]))
            defaults[key] = select_inherited_values(defaults[key], *classes)
    return merge_layers([defaults, *user_layers], groups)


def _select_matching_config(
    config: Config, preset_name: str | None, user_layers: Sequence[Layer], stored_path: Path
) -> Config:
    """`config`, unless the stored run is what the same command meant in an earlier release.

    That release lacked the keys in `stored_defaults`, and 0.1.0 also had no inherited settings.
    """
    with suppress(UserError):  # training reports why the stored run cannot be resumed
        stored = read_stored_config(stored_path.parent)
        if (stored.env.name, stored.algo.name) == (config.env.name, config.algo.name):
            for inherit in (True, False):
                values = _compose_values(preset_name, user_layers, stored_path, inherit)
                original = validate_settings(Config, add_stored_defaults(values))
                if not diff_configs(resolve_config(stored), original):
                    return original
    return config


def _override_stored_values(stored: dict[str, Any], user_layers: Sequence[Layer]) -> Config:
    """A stored config under the user's keys. No built-in layer applies, as it may have changed."""
    selected = flatten_layers([stored, *user_layers])
    groups = _list_all_groups({key: str(selected.get(f"{key}.name")) for key in ("env", "algo")})
    values = merge_layers([add_stored_defaults(stored), *user_layers], groups)
    return validate_settings(Config, values)


def _read_config_file(path: Path) -> Layer:
    layer = read_yaml(path)
    for key, count in Counter(key for key, _ in flatten_layer(layer, CORE_GROUPS)).items():
        if count > 1:  # once dotted and once nested
            raise UserError(f"cannot read {path}: duplicate key '{abbreviate_value(key)}'.")
    return layer


def _parse_paths(values: Layer) -> tuple[str | None, Path | None]:
    """The value of `config`, and the path of the config stored in `run_dir`, if there is one."""
    paths = validate_settings(_Paths, {key: values.get(key) for key in _Paths.model_fields})
    if paths.run_dir and (stored := Path(paths.run_dir).expanduser() / STORED_CONFIG).is_file():
        register_run_directory(stored.parent)
        return paths.config, stored
    return paths.config, None


def _list_all_groups(names: Mapping[str, str]) -> set[str]:
    """The core groups, and those nested in the settings of the named environment and algorithm."""
    return set(CORE_GROUPS).union(
        *(list_groups(resolve_class(k, name).settings_class, f"{k}.") for k, name in names.items())
    )

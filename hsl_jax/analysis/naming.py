"""Names each run's task and method, so that runs share both names only if they can be pooled."""

import json
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any

from hsl_jax.analysis.formats import escape_unprintable
from hsl_jax.analysis.runs import UNKNOWN, Fields, StoredRun
from hsl_jax.errors import UserError
from hsl_jax.registry import ALGORITHMS
from hsl_jax.settings import AlgoSettings


def get_task_names(runs: Sequence[StoredRun]) -> dict[StoredRun, str]:
    """The environment's label, then the fields that differ among the runs with that label."""
    # An outside environment's label is recorded at the first save, so live runs may lack it.
    labels = {repr(run.config.env): run.env_label for run in runs if run.env_label}
    by_label = group_by(runs, lambda run: labels.get(repr(run.config.env), run.config.env.label))
    names: dict[StoredRun, str] = {}
    for label, group in by_label.items():
        varying_keys = find_varying_keys([run.task_fields for run in group])
        if "env.version" in varying_keys:
            versions = {run.task_fields["env.version"]: run.name for run in group}
            listing = " and ".join(f"version {format_value(v)} in {versions[v]}" for v in versions)
            raise UserError(
                f"cannot compare different versions of the environment {label}: {listing}. "
                "Write a separate report for each version."
            )
        names |= {run: _format_name(label, run.task_fields, varying_keys) for run in group}
    return names


def get_algorithm_title(algo: AlgoSettings) -> str:
    """A built-in algorithm's acronym, such as PQN-VDN, or an outside class's name as written."""
    is_built_in = algo.name in ALGORITHMS
    return algo.name.upper().replace("_", "-") if is_built_in else escape_unprintable(algo.label)


def get_method_names(
    runs: Sequence[StoredRun], task_names: Mapping[StoredRun, str]
) -> dict[StoredRun, str]:
    """The algorithm's label, then the fields that differ among its runs on any one task."""
    names: dict[StoredRun, str] = {}
    by_algorithm = group_by(runs, lambda run: get_algorithm_title(run.config.algo))
    for label, algorithm_runs in by_algorithm.items():
        by_recipe = group_by(algorithm_runs, lambda run: run.config.recipe)
        for recipe, group in by_recipe.items():
            varying_keys = {
                key
                for task_runs in group_by(group, task_names.__getitem__).values()
                for key in find_varying_keys([run.method_fields for run in task_runs])
            }
            title = label if len(by_recipe) == 1 else f"{label} ({recipe})"
            names |= {run: _format_name(title, run.method_fields, varying_keys) for run in group}
    return names


def group_by[Item, Key: Hashable](
    items: Iterable[Item], get_key: Callable[[Item], Key]
) -> dict[Key, list[Item]]:
    groups: dict[Key, list[Item]] = {}
    for item in items:
        groups.setdefault(get_key(item), []).append(item)
    return groups


def find_varying_keys(records: Sequence[Fields], default: Any = None) -> list[str]:
    """The sorted keys that have several known values. A missing key has the value `default`."""

    def is_varying(key: str) -> bool:
        values = [value for r in records if (value := r.get(key, default)) is not UNKNOWN]
        return any(value != values[0] for value in values)

    return sorted(filter(is_varying, {key for record in records for key in record}))


def format_fields(fields: Fields, keys: Iterable[str], default: Any = None) -> str:
    return " ".join(
        f"{escape_unprintable(key.removeprefix('algo.'))}={format_value(fields.get(key, default))}"
        for key in sorted(keys)
    )


def format_value(value: Any) -> str:
    if value is UNKNOWN:
        return "unknown"
    return escape_unprintable(
        value if isinstance(value, str) else json.dumps(value).removesuffix(".0")
    )


def _format_name(title: str, fields: Fields, keys: Iterable[str]) -> str:
    return f"{escape_unprintable(title)} {format_fields(fields, keys)}".removesuffix(" ")

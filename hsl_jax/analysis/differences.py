"""Describes the differences between compared runs that their task and method names do not show."""

from collections.abc import Iterable, Iterator, Mapping, Sequence

from hsl_jax.analysis.naming import find_varying_keys, format_fields, group_by
from hsl_jax.analysis.runs import UNKNOWN, Fields, StoredRun

MAX_LISTED_RUNS = 5


def describe_differences(task: str, pools: Mapping[str, Sequence[StoredRun]]) -> Iterator[str]:
    """The notes on one task. `pools` holds the runs of each method."""
    runs = [run for pool in pools.values() for run in pool]
    protocols = {
        run: run.protocol_fields | {"precision": run.method_fields["precision"]} for run in runs
    }
    if listing := _format_groups(protocols, UNKNOWN):
        yield f"{task}: runs differ in evaluation or software: {listing}."
    if mixed := [run for run in runs if isinstance(run.protocol_fields["eval.episodes"], str)]:
        yield f"{task}: the number of evaluation episodes varies within {format_runs(mixed)}."
    if len({run.config.algo.name for run in runs}) > 1:
        keys = find_varying_keys([run.method_fields for run in runs])
        if keys := [k for k in keys if not k.startswith("algo.") and k != "source"]:
            yield f"{task}: methods differ in {', '.join(keys)}. See settings.csv."
    yield from _describe_unknown_fields(task, {run: run.task_fields for run in runs})
    for method, pool in pools.items():
        fields = {run: run.method_fields for run in pool}
        yield from _describe_unknown_fields(f"{method} on {task}", fields)


def describe_method_variation(runs: Sequence[StoredRun]) -> tuple[list[str], str]:
    """The keys that differ among one method's runs, and a listing of their values."""
    fields = _get_comparable_fields(runs)
    return find_varying_keys(list(fields.values())), _format_groups(fields)


def get_varying_fields(runs: Sequence[StoredRun]) -> dict[StoredRun, Fields]:
    """Each run's values of all the fields that differ among `runs`."""
    fields = {run: run.task_fields | values for run, values in _get_comparable_fields(runs).items()}
    keys = find_varying_keys(list(fields.values()))
    return {run: {key: fields[run].get(key) for key in keys} for run in runs}


def format_runs(runs: Iterable[StoredRun]) -> str:
    names = [run.name for run in runs]
    omitted_count = len(names) - MAX_LISTED_RUNS
    return ", ".join(names[:MAX_LISTED_RUNS]) + f" and {omitted_count} more" * (omitted_count > 0)


def _get_comparable_fields(runs: Sequence[StoredRun]) -> dict[StoredRun, Fields]:
    unknown = {key: UNKNOWN for run in runs for key in run.protocol_fields}
    return {run: run.method_fields | unknown | run.protocol_fields for run in runs}


def _format_groups(fields: Mapping[StoredRun, Fields], default: object = None) -> str:
    """Lists the runs by their values of the varying keys. Empty if no key varies."""
    keys = find_varying_keys(list(fields.values()), default)
    groups = group_by(fields, lambda run: format_fields(fields[run], keys, default))
    return "; ".join(f"{values} in {format_runs(runs)}" for values, runs in groups.items() if keys)


def _describe_unknown_fields(subject: str, fields: Mapping[StoredRun, Fields]) -> Iterator[str]:
    for key in sorted({key for record in fields.values() for key in record}):
        runs = [run for run, record in fields.items() if record.get(key) is UNKNOWN]
        if 0 < len(runs) < len(fields):
            yield (
                f"{subject}: {key} is not recorded in {format_runs(runs)}, "
                "and is assumed to equal that of the other runs."
            )

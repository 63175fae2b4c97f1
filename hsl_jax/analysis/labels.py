"""Applies the user's labels, and resolves the keys that select tasks and methods."""

import glob
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from hsl_jax.analysis.differences import format_runs
from hsl_jax.analysis.formats import escape_unprintable
from hsl_jax.analysis.naming import get_algorithm_title, get_method_names, get_task_names, group_by
from hsl_jax.analysis.runs import StoredRun
from hsl_jax.errors import UserError, format_unknown_name_error

ALL_TASKS = "All tasks"
METRIC_LABELS = {
    "win_rate": "Win rate (%)",
    "return": "Return",
    "normalised_score": "Score (0 to 1)",
}

type RunNames = Mapping[StoredRun, str]


class Labels:
    """The displayed name of each run's task and method, and of each metric.

    A key is a task's or method's name, else an algorithm, else a directory or glob pattern.
    """

    def __init__(
        self, runs: Sequence[StoredRun], labels: Mapping[str, str], metric: str | None = None
    ) -> None:
        labels = {key: escape_unprintable(label) for key, label in labels.items()}
        self._default_tasks = get_task_names(runs)
        self._default_methods = get_method_names(runs, self._default_tasks)
        self.metrics = METRIC_LABELS | {
            key: labels.pop(key) for key in {*METRIC_LABELS, metric} if key and key in labels
        }
        task_labels: dict[str, str] = {}
        by_name: dict[str, str] = {}
        by_algorithm: dict[str, str] = {}
        by_directory: dict[str, str] = {}
        for key, label in labels.items():
            if selected := _match_names(key, self._default_tasks):
                task_labels |= {self._default_tasks[run]: label for run in selected}
            elif selected := _match_names(key, self._default_methods):
                by_name |= {self._default_methods[run]: label for run in selected}
            elif selected := _match_algorithm(key, runs):
                for run in selected:  # The settings that distinguish its variants stay.
                    name, title = self._default_methods[run], get_algorithm_title(run.config.algo)
                    by_algorithm[name] = label + name.removeprefix(title)
            elif selected := _match_directory(key, runs):
                by_directory |= {self._default_methods[run]: label for run in selected}
            else:
                choices = [*self._default_methods.values(), *self._default_tasks.values()]
                raise UserError(format_unknown_name_error("name in labels", key, choices))
        method_labels = by_algorithm | by_name | by_directory
        self.tasks = {run: task_labels.get(n, n) for run, n in self._default_tasks.items()}
        self.methods = {run: method_labels.get(n, n) for run, n in self._default_methods.items()}
        self.labelled_tasks = set(task_labels.values())
        self.labelled_methods = set(method_labels.values())
        self._validate_distinct()

    def find_tasks(self, key: str) -> list[str]:
        runs = _match_names(key, self.tasks) or _match_names(key, self._default_tasks)
        return list(dict.fromkeys(self.tasks[run] for run in runs))

    def find_methods(self, key: str, setting: str) -> list[str]:
        """The sorted labels of the methods that `key` selects. `setting` names it in the error."""
        runs = (
            _match_names(key, self.methods)
            or _match_names(key, self._default_methods)
            or _match_algorithm(key, self.methods)
            or _match_directory(key, self.methods)
        )
        if not runs:
            choices = [*self.methods.values(), *(self.tasks.values() if setting == "order" else ())]
            raise UserError(format_unknown_name_error(f"name in {setting}", key, choices))
        return sorted({self.methods[run] for run in runs})

    def _validate_distinct(self) -> None:
        """Runs with equal names are pooled, so a label must not merge different experiments."""
        for task, runs in group_by(self.tasks, self.tasks.__getitem__).items():
            if task == ALL_TASKS or len({self._default_tasks[run] for run in runs}) > 1:
                raise UserError(f"labels gives several tasks the name '{task}'.")
            for method, pool in group_by(runs, self.methods.__getitem__).items():
                examples = {self._default_methods[run]: run for run in pool}
                if len(examples) > 1:
                    raise UserError(
                        f"labels gives the name '{method}' to several methods on {task}: "
                        f"those of {format_runs(examples.values())}."
                    )


def _match_names(key: str, names: RunNames) -> list[StoredRun]:
    """The runs named `key`, ignoring case unless some match exactly."""
    exact_matches = [run for run, name in names.items() if name == key]
    return exact_matches or [run for run, name in names.items() if name.lower() == key.lower()]


def _match_algorithm(key: str, runs: Iterable[StoredRun]) -> list[StoredRun]:
    """The runs whose `algo` is `key`, as given to training or as displayed."""
    names = {run: run.config.algo.name for run in runs}
    titles = {run: get_algorithm_title(run.config.algo) for run in names}
    return _match_names(key, names) or _match_names(key, titles)


def _match_directory(key: str, runs: Iterable[StoredRun]) -> list[StoredRun]:
    """The runs at or below the path or glob pattern `key`."""
    pattern = Path(key).expanduser()
    matches = glob.glob(glob.escape(str(pattern))) or glob.glob(str(pattern))  # noqa: PTH207
    roots = {Path(match).resolve() for match in matches}
    return [run for run in runs if not roots.isdisjoint((run.path, *run.path.parents))]

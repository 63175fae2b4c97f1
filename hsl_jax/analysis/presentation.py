"""The order, colours and titles that all of a report's figures and tables share."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field

from matplotlib.colors import is_color_like, to_hex

from hsl_jax.analysis.labels import METRIC_LABELS, Labels
from hsl_jax.analysis.style import format_task_title, get_colors
from hsl_jax.errors import UserError, abbreviate_value


@dataclass(frozen=True)
class Presentation:
    """The user's choices, by the labels of tasks and methods."""

    task_order: Sequence[str] = ()
    method_order: Sequence[str] = ()
    colors: Mapping[str, str] = field(default_factory=dict)
    labelled_tasks: Collection[str] = ()
    labelled_methods: Collection[str] = ()
    metric_labels: Mapping[str, str] = field(default_factory=METRIC_LABELS.copy)

    def sort_tasks(self, tasks: Sequence[str]) -> list[str]:
        return _move_to_front(self.task_order, tasks)

    def sort_methods(self, methods: Sequence[str]) -> list[str]:
        return _move_to_front(self.method_order, methods)

    def assign_colors(self, methods: Sequence[str]) -> dict[str, str]:
        """The user's colours, and unused ones from the palette for the rest of `methods`."""
        used = [self.colors[method] for method in methods if method in self.colors]
        unused = (color for color in get_colors(len(methods)) if to_hex(color) not in used)
        return {method: self.colors.get(method) or next(unused) for method in methods}

    def get_task_title(self, env: str, task: str) -> str:
        return task if task in self.labelled_tasks else format_task_title(env, task)

    def get_metric_label(self, metric: str) -> str:
        return self.metric_labels.get(metric, metric + " (%)" * metric.endswith("win_rate"))


def resolve_presentation(
    labels: Labels, order: Sequence[str], colors: Mapping[str, str]
) -> Presentation:
    """`order` and `colors` are those of ReportSettings."""
    task_order, method_order, method_colors = [], [], dict[str, str]()
    for key in order:
        task_order += (tasks := labels.find_tasks(key))
        method_order += [] if tasks else labels.find_methods(key, "order")
    for key, color in colors.items():
        if not is_color_like(color):
            raise UserError(
                f"colors: '{abbreviate_value(color)}' is not a Matplotlib colour, "
                "such as red, tab:blue or #0072B2."
            )
        method_colors |= dict.fromkeys(labels.find_methods(key, "colors"), to_hex(color))
    return Presentation(
        task_order,
        method_order,
        method_colors,
        labels.labelled_tasks,
        labels.labelled_methods,
        labels.metrics,
    )


def _move_to_front(order: Sequence[str], names: Sequence[str]) -> list[str]:
    return list(dict.fromkeys([*(name for name in order if name in names), *names]))

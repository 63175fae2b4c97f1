"""The report's figures. Call them inside `use_paper_style`."""

import math
import textwrap
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import FuncFormatter, MaxNLocator

from hsl_jax.analysis.comparison import Comparison, Task
from hsl_jax.analysis.labels import ALL_TASKS
from hsl_jax.analysis.naming import group_by
from hsl_jax.analysis.presentation import Presentation
from hsl_jax.analysis.statistics import Estimate
from hsl_jax.analysis.style import PAGE_WIDTH
from hsl_jax.analysis.tables import get_scale

LINE_STYLES = ("-", "--", "-.", ":")
TIME_UNITS = (("hours", 3600), ("minutes", 60), ("seconds", 1))
DEFAULT_PRESENTATION = Presentation()
UNPLOTTED_COLOR = "0.4"
"""For the interval of a method that has no curve."""


def plot_curves(
    comparison: Comparison,
    top: int,
    by_time: bool,
    presentation: Presentation = DEFAULT_PRESENTATION,
    legend_key: Callable[[str], Any] = str,
) -> Figure:
    """One panel per task, with the IQM and its interval. `legend_key` sorts unordered methods."""
    tasks = [task for task in comparison.tasks if task.curves]
    plotted = {curve.series.method for task in tasks for curve in task.curves[:top]}
    styles = _assign_styles(comparison, top, presentation, legend_key)
    methods = [method for method in styles if method in plotted]
    labels = [textwrap.fill(method, 70) for method in methods]
    label_widths = [0.55 + 0.065 * min(len(method), 70) for method in methods]
    column_count = 2 if len(tasks) == 4 else min(len(tasks), 3)
    width = PAGE_WIDTH if column_count > 1 else max(4, *label_widths)
    row_count = math.ceil(len(tasks) / column_count)
    fits_one_line = sum(label_widths) <= width
    legend_column_count = len(methods) if fits_one_line else max(int(width / max(label_widths)), 1)
    legend_line_count = math.ceil(
        sum(label.count("\n") + 1 for label in labels) / legend_column_count
    )
    panel_height = 2.6 if column_count == 1 else 2.1
    figure = Figure(figsize=(width, row_count * panel_height + 0.17 * legend_line_count + 0.1))
    for index, task in enumerate(tasks, start=1):
        axes = figure.add_subplot(row_count, column_count, index)
        _plot_task(axes, task, top, styles, by_time, presentation)
    handles = [Line2D([], [], **styles[method]) for method in methods]  # type: ignore[arg-type]
    figure.legend(handles, labels, loc="outside lower center", ncols=legend_column_count)
    return figure


def plot_overall_scores(comparison: Comparison, top: int, presentation: Presentation) -> Figure:
    metric = comparison.overall_metric
    scores = {entry.method: entry.score for entry in comparison.overall[:top]}
    panels = {f"IQM over {len(comparison.tasks)} tasks": scores}
    # A label asserts that the runs are one method. The notes still list their differences.
    suffixes = {
        entry.method: " (runs differ)"
        for entry in comparison.overall
        if entry.varying_keys and entry.method not in presentation.labelled_methods
    }
    styles, label = (
        _assign_styles(comparison, top, presentation),
        presentation.get_metric_label(metric),
    )
    return _plot_intervals(panels, label, get_scale(metric), styles, presentation, suffixes)


def plot_improvements(comparison: Comparison, top: int, presentation: Presentation) -> Figure:
    """One panel over all tasks if any two methods are ranked on all, or else one per task."""
    by_task = group_by(comparison.improvements, lambda improvement: improvement.task)
    if ALL_TASKS in by_task:
        by_task = {ALL_TASKS: by_task[ALL_TASKS]}
    panels = {
        f"{task}: X = {group[0].method}": {entry.other: entry.probability for entry in group[:top]}
        for task, group in by_task.items()
    }
    styles = _assign_styles(comparison, top, presentation)
    figure = _plot_intervals(panels, "P(X > Y)", 1, styles, presentation, {})
    for axes in figure.axes:
        axes.axvline(0.5, color="0.5", linestyle="--", linewidth=0.8)
        axes.set_ylabel("Y", rotation=0, va="center", labelpad=8)
    return figure


def _assign_styles(
    comparison: Comparison, top: int, presentation: Presentation, key: Callable[[str], Any] = str
) -> dict[str, dict]:
    """The line style of each method, in legend order. It does not depend on who logs a metric."""
    plotted = {entry.series.method for task in comparison.tasks for entry in task.entries[:top]}
    plotted |= {curve.series.method for task in comparison.tasks for curve in task.curves[:top]}
    colors = presentation.assign_colors(presentation.sort_methods(sorted(plotted, key=key)))
    return {
        method: {"color": color, "linestyle": LINE_STYLES[index % len(LINE_STYLES)]}
        for index, (method, color) in enumerate(colors.items())
    }


def _plot_task(
    axes: Axes,
    task: Task,
    top: int,
    styles: Mapping[str, dict],
    by_time: bool,
    presentation: Presentation,
) -> None:
    curves, metric = task.curves[:top], task.curve_metric
    max_wall_s = max(curve.wall_s[-1] for curve in curves)
    unit, seconds = next((u for u in TIME_UNITS if max_wall_s >= 2 * u[1]), TIME_UNITS[-1])
    # The first method of the legend is drawn last, on top.
    draw_order = list(styles)[::-1]
    for series, steps, wall_s, estimate in sorted(
        curves, key=lambda curve: draw_order.index(curve.series.method)
    ):
        style, x = styles[series.method], wall_s / seconds if by_time else steps
        value, low, high = (get_scale(metric) * part for part in estimate)
        axes.fill_between(x, low, high, color=style["color"], alpha=0.18, linewidth=0)
        axes.plot(x, value, **style)
        if not series.finished or len(x) == 1:
            axes.plot(x[-1], value[-1], "o", color=style["color"], markerfacecolor="white", ms=4)
    suffix = f" (best {top} of {len(task.curves)})" * (top < len(task.curves))
    title = presentation.get_task_title(curves[0].series.env, task.name)
    axes.set_title(textwrap.fill(title + suffix, 32))
    axes.set_xlabel(f"Wall time ({unit})" if by_time else "Environment steps")
    axes.set_ylabel(presentation.get_metric_label(metric))
    axes.set_xlim(left=0)
    axes.xaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 2.5, 5, 10]))
    if not by_time:
        axes.xaxis.set_major_formatter(FuncFormatter(_format_count))
    if get_scale(metric) == 100:
        axes.set_ylim(-2, 102)
    axes.grid()


def _plot_intervals(
    panels: Mapping[str, Mapping[str, Estimate]],
    label: str,
    scale: float,
    styles: Mapping[str, dict],
    presentation: Presentation,
    suffixes: Mapping[str, str],
) -> Figure:
    """One row per method's estimate, on an axis from 0 to `scale`."""
    heights = [0.24 * len(estimates) + 0.1 for estimates in panels.values()]
    names = {method: method + suffixes.get(method, "") for row in panels.values() for method in row}
    max_length = min(max(map(len, names.values())), 48)
    figure = Figure(figsize=(3.6 + 0.065 * max_length, sum(heights) + 0.65 * len(panels) + 0.15))
    all_axes = figure.subplots(len(panels), squeeze=False, height_ratios=heights)[:, 0]
    for axes, (title, estimates) in zip(all_axes, panels.items(), strict=True):
        methods = presentation.sort_methods(list(estimates))
        value, low, high = scale * np.array([estimates[method] for method in methods]).T
        colors = [styles[m]["color"] if m in styles else UNPLOTTED_COLOR for m in methods]
        rows = np.arange(len(methods))
        axes.hlines(rows, low, high, colors, alpha=0.35, linewidth=8)
        axes.scatter(value, rows, s=100, c=colors, marker="|", linewidths=2)
        axes.set_yticks(rows, [textwrap.fill(names[method], 48) for method in methods])
        axes.set(ylim=(len(rows) - 0.4, -0.6), xlim=(-0.02 * scale, 1.02 * scale), xlabel=label)
        axes.set_title(textwrap.fill(title, 44))
        axes.grid(axis="x")
    return figure


def _format_count(count: float, _: int) -> str:
    size, suffix = (1e6, "M") if count >= 1e6 else (1e3, "k") if count >= 1e3 else (1, "")
    return f"{count / size:g}{suffix}"

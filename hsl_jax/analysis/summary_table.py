"""The methods-by-tasks table and its caption, in Markdown and LaTeX."""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import NamedTuple

from tabulate import tabulate

from hsl_jax.analysis.comparison import Comparison, ScoredSeries, Task
from hsl_jax.analysis.formats import escape_latex, escape_markdown, format_tabular
from hsl_jax.analysis.labels import ALL_TASKS
from hsl_jax.analysis.naming import group_by
from hsl_jax.analysis.presentation import Presentation
from hsl_jax.analysis.statistics import Estimate
from hsl_jax.analysis.tables import get_scale

MAX_INLINE_COLUMNS = 3
"""With more columns of scores, LaTeX puts each interval below its value, to fit the page."""
SOURCE_DESCRIPTIONS = {
    "training": "episodes of the evaluation during training",
    "last": "fresh episodes with the last policy",
    "best": "fresh episodes with each seed's best policy",
}


class Cell(NamedTuple):
    value: str = "-"
    interval: str = ""
    is_best: bool = False


def format_summary_files(
    comparison: Comparison, presentation: Presentation, notes: Sequence[str]
) -> dict[str, str]:
    """summary.md, summary.tex and summary_caption.tex."""
    columns = {
        task.name: _format_column(
            {e.series.method: e.final_score for e in task.ranked}, task.metric
        )
        for task in comparison.tasks
    }
    if comparison.overall:
        overall = {entry.method: entry.score for entry in comparison.overall}
        columns[ALL_TASKS] = _format_column(overall, comparison.overall_metric)
    methods = sorted({e.series.method for task in comparison.tasks for e in task.entries})
    rows = {
        method: [column.get(method, Cell()) for column in columns.values()]
        for method in presentation.sort_methods(methods)
    }
    header, caption = ["Method", *columns], format_caption(comparison, presentation)
    return {
        "summary.md": f"{_format_markdown(header, rows)}\n\n{escape_markdown(caption)}\n",
        "summary.tex": _format_latex(header, rows, [caption, *notes]),
        "summary_caption.tex": escape_latex(caption) + "%\n",
    }


def format_caption(comparison: Comparison, presentation: Presentation) -> str:
    """States the metric, seeds, step and source of every score."""
    tasks = [task for task in comparison.tasks if task.ranked]
    if not tasks:
        return "No method has reached the comparison step."

    def describe_tasks(describe: Callable[[Task], str]) -> str:
        groups = group_by(tasks, describe)
        names = {text: ", ".join(task.name for task in group) for text, group in groups.items()}
        return " or ".join(text + f" ({names[text]})" * (len(groups) > 1) for text in groups)

    def describe_source(task: Task) -> str:
        counts = {count for entry in task.ranked for count in entry.final.episode_counts}
        return f"{_format_range(counts)} {SOURCE_DESCRIPTIONS[task.source]}".lstrip()

    metric = describe_tasks(lambda task: presentation.get_metric_label(task.metric))
    steps = describe_tasks(lambda task: _format_range({e.series.step for e in task.ranked}))
    entries = [entry for task in tasks for entry in task.ranked]
    seed_counts = {len(entry.series.seeds) for entry in entries}
    statistic = f"interquartile mean of {_format_range(seed_counts)} seeds [95% bootstrap interval]"
    sentences = [
        f"{metric} after {steps} steps: {'one seed' if seed_counts == {1} else statistic}.",
        f"Scores are from {describe_tasks(describe_source)}.",
    ]
    if any(len(task.ranked) > 1 for task in tasks):
        sentences.append("The highest in each column is in bold.")
    if comparison.overall and comparison.overall_metric != "win_rate":
        sentences.append(f"{ALL_TASKS} scales each task's scores to [0, 1].")
    if failures := [_describe_failures(entry) for entry in entries if entry.failed_count]:
        sentences.append(f"Failed seeds count with the worst score: {', '.join(failures)}.")
    return " ".join(sentences)


def _describe_failures(entry: ScoredSeries) -> str:
    return f"{entry.failed_count} of {entry.series.name}"


def _format_range(values: Collection[int]) -> str:
    bounds = sorted({min(values), max(values)}) if values else []
    return " to ".join(f"{bound:,}" for bound in bounds)


def _format_column(scores: Mapping[str, Estimate], metric: str) -> dict[str, Cell]:
    """All cells have the same decimals, and those that round to the highest value are the best."""
    magnitude = max((abs(float(score.value)) for score in scores.values()), default=0) or 1
    decimals = 1 if metric == "win_rate" else max(2 - math.floor(math.log10(magnitude)), 0)
    texts = {
        method: [f"{get_scale(metric) * float(part):z.{decimals}f}" for part in score]
        for method, score in scores.items()
    }
    best = max((value for value, _, _ in texts.values()), key=float, default=None)
    return {
        method: Cell(value, f"[{low}, {high}]" * (low != "nan"), value == best and len(texts) > 1)
        for method, (value, low, high) in texts.items()
    }


def _format_markdown(header: Sequence[str], rows: Mapping[str, Sequence[Cell]]) -> str:
    def format_cell(cell: Cell) -> str:
        return f"{f'**{cell.value}**' if cell.is_best else cell.value} {cell.interval}"

    lines = [[escape_markdown(method), *map(format_cell, cells)] for method, cells in rows.items()]
    return tabulate(lines, list(map(escape_markdown, header)), "pipe", disable_numparse=True)


def _format_latex(
    header: Sequence[str], rows: Mapping[str, Sequence[Cell]], notes: Sequence[str]
) -> str:
    def format_value(cell: Cell) -> str:
        value = "--" if cell == Cell() else cell.value.replace("-", "$-$")
        return rf"\textbf{{{value}}}" if cell.is_best else value

    def format_interval(cell: Cell) -> str:
        return cell.interval and rf"{{\scriptsize {cell.interval.replace('-', '$-$')}}}"

    lines: list[list[str]] = []
    for method, cells in rows.items():
        values, intervals = list(map(format_value, cells)), list(map(format_interval, cells))
        if len(cells) > MAX_INLINE_COLUMNS and any(intervals):
            gap = r"\addlinespace{}" if lines else ""
            lines.append([gap + escape_latex(method), *values])
            lines.append([r"\noalign{\vskip-0.6ex}", *intervals])
        else:
            lines.append(
                [escape_latex(method), *map(" ".join, zip(values, intervals, strict=True))]
            )
    alignment = "l" + "c" * (len(header) - 1)
    return format_tabular(list(map(escape_latex, header)), lines, alignment, notes)

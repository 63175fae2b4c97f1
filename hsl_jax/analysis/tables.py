"""The rows of the report's tables: numeric for CSV, and formatted for display."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

from hsl_jax.analysis.comparison import Comparison
from hsl_jax.analysis.differences import get_varying_fields
from hsl_jax.analysis.formats import escape_unprintable
from hsl_jax.analysis.labels import ALL_TASKS, METRIC_LABELS
from hsl_jax.analysis.naming import format_value
from hsl_jax.analysis.statistics import Estimate

type Row = dict[str, Any]
SCORE_HEADING = "IQM [95% CI]"
SOURCE_LABELS = {"training": "training", "last": "fresh, last", "best": "fresh, best"}


def get_scale(metric: str) -> float:
    """Win rates are displayed as percentages."""
    return 100 if metric.endswith("win_rate") else 1


def generate_result_rows(comparison: Comparison) -> Iterator[Row]:
    for task in comparison.tasks:
        for rank, entry in enumerate(task.entries, start=1):
            series, scores = entry.series, entry.final_scores
            yield {
                "task": task.name,
                "rank": rank if series.ranked else None,
                "method": series.method,
                "metric": task.metric,
                **_get_estimate_columns("iqm", entry.final_score),
                "mean": scores.mean(),
                "curve_mean": entry.curve_mean,
                "seeds": len(scores),
                "failed_seeds": int(series.failed.sum()),
                "step": series.step,
                "budget": series.budget,
                "status": "finished" if series.finished else "unfinished",
                "wall_s": series.wall_s[series.index],
                "runs": "; ".join(run.name for run in series.runs),
                "scores": entry.final.source,
                "episodes": min(entry.final.episode_counts, default=None),
            }
    for rank, (method, score, varying_keys) in enumerate(comparison.overall, start=1):
        yield {
            "task": ALL_TASKS,
            "rank": rank,
            "method": method,
            "metric": comparison.overall_metric,
            **_get_estimate_columns("iqm", score),
            "varying_keys": escape_unprintable(", ".join(varying_keys)),
        }


def generate_improvement_rows(comparison: Comparison) -> Iterator[Row]:
    for task, method, other, probability in comparison.improvements:
        names = {"task": task, "method": method, "other": other}
        yield names | _get_estimate_columns("probability", probability)


def generate_curve_rows(comparison: Comparison) -> Iterator[Row]:
    for task in comparison.tasks:
        for series, steps, wall_s, estimate in task.curves:
            names = {"task": task.name, "method": series.method, "metric": task.curve_metric}
            for point in zip(*(x.tolist() for x in (steps, wall_s, *estimate)), strict=True):
                yield names | dict(
                    zip(("step", "wall_s", "iqm", "low", "high"), point, strict=True)
                )


def generate_settings_rows(comparison: Comparison) -> Iterator[Row]:
    """One row per run, with every field that differs within the report."""
    all_series = [entry.series for task in comparison.tasks for entry in task.entries]
    fields = get_varying_fields([run for series in all_series for run in series.runs])
    for series in all_series:
        for run in series.runs:
            yield {"task": series.task, "method": series.method, "run": run.name} | {
                key: value if type(value) in (int, float) else format_value(value)
                for key, value in fields[run].items()
            }


def format_results(rows: Sequence[Row]) -> list[dict[str, str]]:
    """The results for display. A metric that all rows share moves to the heading."""
    cells = [_format_result(row) for row in rows]
    if len({row["Metric"] for row in cells}) > 1:
        return cells
    headings = {SCORE_HEADING: f"{cells[0]['Metric']}, {SCORE_HEADING}"}
    return [{headings.get(k, k): v for k, v in row.items() if k != "Metric"} for row in cells]


def format_improvement(row: Row) -> dict[str, str]:
    names = {"Task": row["task"], "X": row["method"], "Y": row["other"]}
    return names | {"P(X > Y) [95% CI]": _format_estimate(row, "probability", 1, ".2f")}


def format_run_lists(results: Sequence[Row]) -> list[dict[str, str]]:
    rows = (row for row in results if "runs" in row)
    return [{"Task": row["task"], "Method": row["method"], "Runs": row["runs"]} for row in rows]


def _format_result(row: Row) -> dict[str, str]:
    scale, format_spec = (100, ".1f") if row["metric"] == "win_rate" else (1, "#.4g")
    is_single_task = "seeds" in row
    failed = f" ({row['failed_seeds']} failed)" if row.get("failed_seeds") else ""
    unfinished = " (unfinished)" if row.get("status") == "unfinished" else ""
    variation = f" (runs differ in {row['varying_keys']})" if row.get("varying_keys") else ""
    return {
        "Task": row["task"],
        "Rank": str(row["rank"] or "-"),
        "Method": row["method"] + variation,
        "Metric": METRIC_LABELS[row["metric"]],
        SCORE_HEADING: _format_estimate(row, "iqm", scale, format_spec),
        "Curve mean": format(scale * row["curve_mean"], format_spec) if is_single_task else "",
        "Seeds": f"{row['seeds']}{failed}" if is_single_task else "",
        "Step": f"{row['step']:,}{unfinished}" if is_single_task else "",
        "Episodes": SOURCE_LABELS[row["scores"]] if is_single_task else "",
    }


def _get_estimate_columns(name: str, estimate: Estimate) -> dict[str, float]:
    return dict(zip((name, "low", "high"), map(float, estimate), strict=True))


def _format_estimate(row: Row, name: str, scale: float, format_spec: str) -> str:
    value, low, high = (format(scale * row[key], format_spec) for key in (name, "low", "high"))
    return value if math.isnan(row["low"]) else f"{value} [{low}, {high}]"

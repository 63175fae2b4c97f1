"""Exports the raw scores in the JSON format of InstaDeep's marl-eval."""

from typing import Any

from hsl_jax.analysis.comparison import Comparison, ScoredSeries, impute_failed_scores
from hsl_jax.analysis.series import Series


def build_marl_eval_record(comparison: Comparison) -> dict[str, Any]:
    """Nested by environment, task, algorithm, run and step. marl-eval needs lower-case tasks."""
    record: dict[str, Any] = {}
    for task in comparison.tasks:
        metrics = ("win_rate", "return") if task.has_wins else ("return",)
        series, finals = [e.series for e in task.entries], [e.final for e in task.entries]
        imputed = {metric: impute_failed_scores(series, finals, metric)[0] for metric in metrics}
        methods = record.setdefault(series[0].env.lower(), {}).setdefault(task.name.lower(), {})
        for index, entry in enumerate(task.ranked):
            entries = {metric: imputed[metric][index] for metric in metrics}
            methods[entry.series.method] = {
                f"run_{seed_index + 1}": _build_seed_record(entry.series, entries, seed_index)
                for seed_index in range(len(entry.series.seeds))
            }
    return record


def _build_seed_record(
    series: Series, entries: dict[str, ScoredSeries], seed_index: int
) -> dict[str, Any]:
    """marl-eval averages each metric's list, so the list holds only the mean over episodes."""
    steps = series.steps[: series.index + 1].tolist()
    evaluations: list[dict[str, Any]] = [{"step_count": step} for step in steps]
    for metric, entry in entries.items():
        scores = entry.scores[: len(steps), seed_index, None].tolist()
        for evaluation, score in zip(evaluations, scores, strict=True):
            evaluation[metric] = score
    final = {metric: [float(entry.final_scores[seed_index])] for metric, entry in entries.items()}
    return {f"step_{i}": e for i, e in enumerate(evaluations, 1)} | {"absolute_metrics": final}

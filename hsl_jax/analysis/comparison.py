"""Ranks methods at an equal number of steps, on each task and over all tasks."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, NamedTuple

import numpy as np
from jaxtyping import Float

from hsl_jax.analysis.curves import Curve, compute_logged_curves
from hsl_jax.analysis.differences import describe_method_variation, format_runs
from hsl_jax.analysis.final_scores import FinalScores, ScoreSource, select_final_scores
from hsl_jax.analysis.labels import ALL_TASKS
from hsl_jax.analysis.naming import group_by
from hsl_jax.analysis.series import SCORE_METRICS, Series
from hsl_jax.analysis.statistics import Estimate, estimate_improvement_probability, estimate_iqm
from hsl_jax.errors import UserError

type Strata = list[Float[np.ndarray, " seeds"]]
"""One method's final scores on each task."""


@dataclass(eq=False)
class ScoredSeries:
    """A series with the scores of failed seeds imputed."""

    series: Series
    final: FinalScores
    scores: Float[np.ndarray, "T seeds"]
    """The task's metric during training."""
    final_scores: Float[np.ndarray, " seeds"]
    """The task's metric in `final`."""

    @cached_property
    def curve(self) -> Estimate:
        return estimate_iqm([self.scores])

    @cached_property
    def final_score(self) -> Estimate:
        return estimate_iqm([self.final_scores])

    @property
    def failed_count(self) -> int:
        """The number of seeds that had failed by the comparison step."""
        return int(np.isnan(self.final.scores["return"]).sum())

    @property
    def curve_mean(self) -> float:
        """The AUC up to the comparison step, divided by the number of steps."""
        end = self.series.index + 1
        steps, values = self.series.steps[:end], self.curve.value[:end]
        return float(np.trapezoid(values, steps) / np.ptp(steps) if end > 1 else values[0])


class Task(NamedTuple):
    name: str
    metric: str
    has_wins: bool
    entries: list[ScoredSeries]
    """In rank order."""
    curve_metric: str
    curves: list[Curve]
    """In rank order, for the methods that log `curve_metric`."""

    @property
    def ranked(self) -> list[ScoredSeries]:
        return [entry for entry in self.entries if entry.series.ranked]

    @property
    def source(self) -> ScoreSource:
        """The source of all the ranked methods' final scores."""
        return self.entries[0].final.source


class OverallScore(NamedTuple):
    method: str
    score: Estimate
    varying_keys: list[str]
    """The keys that differ among the method's runs."""


class Improvement(NamedTuple):
    task: str
    method: str
    other: str
    probability: Estimate


class Comparison(NamedTuple):
    tasks: list[Task]
    overall: list[OverallScore]
    """In rank order; empty with a single task."""
    improvements: list[Improvement]

    @property
    def overall_metric(self) -> str:
        uses_wins = all(task.metric == "win_rate" for task in self.tasks)
        return "win_rate" if uses_wins else "normalised_score"


def compare_methods(
    all_series: Sequence[Series],
    metric: str | None,
    reference: str | None,
    notes: list[str],
    source: ScoreSource | Literal["auto"] = "training",
) -> Comparison:
    """`source` is ReportSettings' `scores`, and `reference` a label. Appends caveats to `notes`."""
    by_method = group_by(all_series, lambda series: series.method)
    by_task = group_by(all_series, lambda series: series.task)
    tasks = [_rank_task(task_series, metric, source, notes) for task_series in by_task.values()]
    if not any(task.curves for task in tasks):
        raise UserError(f"metric={metric} is null in every run.")
    if metric not in (None, *SCORE_METRICS):
        notes.append(f"Only the curves show {metric}. Methods are ranked by their scores.")
    final_scores = {task.name: _normalise_final_scores(task) for task in tasks}
    improvements = []
    for name, scores in final_scores.items():
        improvements += _estimate_improvements(name, {m: [scores[m]] for m in scores}, reference)
    if len(tasks) == 1:
        return Comparison(tasks, [], improvements)

    strata = {
        method: [scores[method] for scores in final_scores.values()]
        for method in by_method
        if all(method in scores for scores in final_scores.values())
    }
    overall = _rank_overall(by_method, strata, notes)
    if overall and len({task.source for task in tasks}) > 1:
        notes.append(f"{ALL_TASKS} combines scores from evaluate with scores from training.")
    ranked_strata = {entry.method: strata[entry.method] for entry in overall}
    improvements += _estimate_improvements(ALL_TASKS, ranked_strata, reference)
    return Comparison(tasks, overall, improvements)


def impute_failed_scores(
    task_series: Sequence[Series], finals: Sequence[FinalScores], metric: str
) -> tuple[list[ScoredSeries], float]:
    """Each series' `metric`, with the task's worst score for failed seeds, and that score.

    Dropping failed seeds instead would bias a method's result upwards.
    """
    pairs = [(s.scores[metric], f.scores[metric]) for s, f in zip(task_series, finals, strict=True)]
    finite = np.concatenate([values[np.isfinite(values)] for pair in pairs for values in pair])
    worst_score = float(finite.min()) if metric == "return" and finite.size else 0.0
    entries = [
        ScoredSeries(series, final, *(np.where(np.isfinite(x), x, worst_score) for x in pair))
        for series, final, pair in zip(task_series, finals, pairs, strict=True)
    ]
    return entries, worst_score


def _rank_task(
    task_series: Sequence[Series],
    curve_metric: str | None,
    source: ScoreSource | Literal["auto"],
    notes: list[str],
) -> Task:
    name = task_series[0].task
    has_wins = any(np.isfinite(series.scores["win_rate"]).any() for series in task_series)
    if curve_metric == "win_rate" and not has_wins:
        raise UserError(f"metric=win_rate is undefined on {name}. Use metric=return.")
    metric = "win_rate" if has_wins and curve_metric != "return" else "return"
    finals = select_final_scores(task_series, source, notes)
    entries, worst_score = impute_failed_scores(task_series, finals, metric)
    for entry in entries:
        if caveats := _list_caveats(entry.series, worst_score):
            notes.append(f"{entry.series.name}: {'; '.join(caveats)}.")
    entries.sort(
        key=lambda e: (not e.series.ranked, -np.round(e.final_score.value, 9), -e.curve_mean)
    )
    if curve_metric and curve_metric != metric:
        curves = compute_logged_curves([entry.series for entry in entries], curve_metric, notes)
    else:
        curves = [Curve(e.series, e.series.steps, e.series.wall_s, e.curve) for e in entries]
    return Task(name, metric, has_wins, entries, curve_metric or metric, curves)


def _rank_overall(
    by_method: Mapping[str, Sequence[Series]], strata: Mapping[str, Strata], notes: list[str]
) -> list[OverallScore]:
    if missing := [method for method in by_method if method not in strata]:
        notes.append(f"{ALL_TASKS} excludes methods not ranked on each: {'; '.join(missing)}.")
    if any(len({len(scores) for scores in by_task}) > 1 for by_task in strata.values()):
        notes.append(f"{ALL_TASKS}: seed counts differ, so tasks are weighted by seed count.")
    overall = []
    for method, scores in strata.items():
        runs = [run for series in by_method[method] for run in series.runs]
        varying_keys, listing = describe_method_variation(runs)
        if varying_keys:
            notes.append(f"{ALL_TASKS}: the runs of {method} differ: {listing}.")
        overall.append(OverallScore(method, estimate_iqm(scores), varying_keys))
    return sorted(overall, key=lambda entry: -entry.score.value)


def _list_caveats(series: Series, worst_score: float) -> list[str]:
    step, caveats = series.comparison_step, []
    if not series.finished:
        names = format_runs(run for run in series.runs if not run.finished)
        caveats.append(f"unfinished, at step {series.last_step:,} of {series.budget:,} ({names})")
    if not series.ranked:
        caveats.append(f"not ranked, as it has not reached step {step:,}")
    elif series.step != step:
        caveats.append(f"not evaluated at step {step:,}, so {series.step:,} is used")
    if series.failed.any():
        failed_seeds = np.array(series.seeds)[series.failed].tolist()
        caveats.append(f"seeds {failed_seeds} failed, and score {worst_score:.4g} from then on")
    if len(series.seeds) == 1:
        caveats.append("one seed, so no confidence interval")
    return caveats


def _normalise_final_scores(task: Task) -> dict[str, Float[np.ndarray, " seeds"]]:
    """Win rates are unchanged. Returns are min-max scaled over all the task's evaluations."""
    low, span = 0.0, 1.0
    if task.metric == "return":
        scores = np.concatenate([np.append(e.scores, e.final_scores) for e in task.entries])
        low, span = scores.min(), np.ptp(scores) or 1.0
    return {entry.series.method: (entry.final_scores - low) / span for entry in task.ranked}


def _estimate_improvements(
    task: str, strata: Mapping[str, Strata], reference: str | None
) -> list[Improvement]:
    """Compares `reference`, or else the first method, with each of the others."""
    method = reference or next(iter(strata), "")
    return [
        Improvement(task, method, other, estimate_improvement_probability(strata[method], scores))
        for other, scores in strata.items()
        if other != method and method in strata
    ]

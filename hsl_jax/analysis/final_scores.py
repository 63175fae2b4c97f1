"""Takes a task's final scores from `evaluate`'s fresh episodes, for all its methods or for none."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

import numpy as np
from jaxtyping import Float

from hsl_jax.analysis.differences import format_runs
from hsl_jax.analysis.runs import StoredRun
from hsl_jax.analysis.series import SCORE_METRICS, Series
from hsl_jax.errors import UserError
from hsl_jax.storage.evaluations import read_evaluation
from hsl_jax.storage.run_directory import RunFolder

type ScoreSource = Literal["training", "last", "best"]
"""The evaluations during training, or `evaluate` with that `checkpoint`."""


class FinalScores(NamedTuple):
    source: ScoreSource
    scores: dict[str, Float[np.ndarray, " seeds"]]
    """By metric. NaN where the task has no wins, and for a seed that has failed."""
    episode_counts: set[int]
    """The distinct numbers of episodes per seed."""


def select_final_scores(
    task_series: Sequence[Series], source: ScoreSource | Literal["auto"], notes: list[str]
) -> list[FinalScores]:
    """Each series' scores at its comparison step. Those that are not ranked keep training's."""
    training_scores = list(map(_get_training_scores, task_series))
    if source == "training":
        return training_scores
    checkpoint: Literal["last", "best"] = "best" if source == "best" else "last"
    problems: dict[str, list[StoredRun]] = {}
    evaluated = [
        _read_evaluated_scores(series, scores, checkpoint, problems) if series.ranked else scores
        for series, scores in zip(task_series, training_scores, strict=True)
    ]
    task, counts = task_series[0].task, set[int]()
    for scores in evaluated:
        counts |= scores.episode_counts if scores.source == checkpoint else set()
    listing = "; ".join(f"{problem} in {format_runs(runs)}" for problem, runs in problems.items())
    if problems and source != "auto":
        raise UserError(
            f"scores={source} needs `python -m hsl_jax.evaluate checkpoint={source} run_dir=...` "
            f"on every run of {task}, at the comparison step: {listing}."
        )
    if problems and (counts or problems.keys() != {"no result"}):
        notes.append(f"{task}: evaluate's results are not used, as there is {listing}.")
    if not problems and len(counts) > 1:
        notes.append(f"{task}: evaluate used {min(counts):,} to {max(counts):,} episodes per seed.")
    return evaluated if not problems and (counts or source != "auto") else training_scores


def _get_training_scores(series: Series) -> FinalScores:
    scores = {metric: values[series.index] for metric, values in series.scores.items()}
    counts = {int(n) for n in scores.get("episodes", ()) if n > 0}
    return FinalScores("training", scores, counts)


def _read_evaluated_scores(
    series: Series,
    training: FinalScores,
    checkpoint: Literal["last", "best"],
    problems: dict[str, list[StoredRun]],
) -> FinalScores:
    """Adds to `problems` the runs that lack a result for the step at which `series` is ranked."""
    step, counts = series.step, set()
    scores = {metric: np.full(len(series.seeds), np.nan) for metric in SCORE_METRICS}
    for run in series.runs:
        rows = {row["seed"]: row for row in read_evaluation(RunFolder(run.path), checkpoint) or ()}
        for index, seed in enumerate(series.seeds):
            # A seed that had failed by then has no policy to evaluate.
            if series.seed_runs[index] is not run or training.scores["failed"][index]:
                continue
            row = rows.get(seed)
            if row is None or row["run_step"] != step:
                problem = f"no result for seed {seed}" if rows else "no result"
                if row:
                    problem = f"a result for step {row['run_step']:,} instead of {step:,}"
                problems.setdefault(problem, []).append(run)
                break
            if not row["failed"]:
                counts.add(row["episodes"])
                for metric in SCORE_METRICS:
                    scores[metric][index] = row[metric]
    return FinalScores(checkpoint, scores, counts)

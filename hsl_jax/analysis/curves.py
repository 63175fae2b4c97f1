"""The curves of a report: of each task's score, or of another logged metric."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from hsl_jax.analysis.series import Series
from hsl_jax.analysis.statistics import Estimate, estimate_iqm


class Curve(NamedTuple):
    series: Series
    steps: Int[np.ndarray, " T"]
    wall_s: Float[np.ndarray, " T"]
    estimate: Estimate


def compute_logged_curves(
    task_series: Sequence[Series], metric: str, notes: list[str]
) -> list[Curve]:
    """The IQM over the seeds that have a value. It omits the steps and series without any."""
    curves, missing = [], []
    for series in task_series:
        values = series.scores[metric]
        is_known = np.isfinite(values) & (series.scores["failed"] == 0)
        has_value = is_known.any(axis=1)
        if not has_value.any():
            missing.append(series.method)
            continue
        values, is_known = values[has_value], is_known[has_value]
        if not is_known.all():
            notes.append(f"{series.name}: the curve omits seeds where they have no {metric}.")
        estimates, seed_counts = np.empty((3, len(values))), is_known.sum(axis=1)
        for count in np.unique(seed_counts):
            rows = seed_counts == count
            estimates[:, rows] = estimate_iqm([values[rows][is_known[rows]].reshape(-1, count)])
        steps, wall_s = series.steps[has_value], series.wall_s[has_value]
        curves.append(Curve(series, steps, wall_s, Estimate(*estimates)))
    if missing:
        notes.append(f"{task_series[0].task}: no {metric} is logged by {'; '.join(missing)}.")
    return curves

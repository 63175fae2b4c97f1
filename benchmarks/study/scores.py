"""The study's metric: the area under a learning curve, and differences in it."""

from collections.abc import Sequence

import numpy as np
from jaxtyping import Float, Int
from scipy import stats

from benchmarks.processes import Row
from hsl_jax.analysis.statistics import CONFIDENCE, Estimate

type PerSeed = Float[np.ndarray, " seeds"]


def get_curve_steps(record: Row) -> Int[np.ndarray, " T"]:
    return np.append(np.arange(0, record["steps"], record["interval"]), record["steps"])


def compute_aucs(record: Row) -> PerSeed:
    """Each seed's mean score along its curve: a win rate in percent, or a return."""
    return np.trapezoid(record["curves"], get_curve_steps(record)) / record["steps"]


def compute_steps_to_win_rate(record: Row, percent: float) -> float:
    """The median over seeds of the first step with a win rate of `percent`, or of infinity."""
    reached = np.array(record["curves"]) >= percent
    return float(np.median(np.where(reached, get_curve_steps(record), np.inf).min(axis=1)))


def estimate_mean(values: PerSeed) -> Estimate:
    """The mean with Student's interval, for paired differences."""
    margin = stats.t.ppf((1 + CONFIDENCE) / 2, len(values) - 1) * stats.sem(values)
    return Estimate(*(values.mean() + margin * np.array([0, -1, 1])))


def estimate_mean_difference(first: Sequence[PerSeed], second: Sequence[PerSeed]) -> Estimate:
    """The mean over maps of the difference of means, with Welch's interval.

    With v = s^2 / n for each sample, the degrees of freedom are (sum v)^2 / sum (v^2 / (n - 1)).
    A bootstrap's interval would be too narrow with so few seeds.
    """
    value = np.mean([x.mean() - y.mean() for x, y in zip(first, second, strict=True)])
    counts = np.array([len(sample) for sample in (*first, *second)])
    variances = np.array([sample.var(ddof=1) for sample in (*first, *second)]) / counts
    margin = 0.0
    if variances.any():
        degrees_of_freedom = variances.sum() ** 2 / np.sum(variances**2 / (counts - 1))
        margin = (
            stats.t.ppf((1 + CONFIDENCE) / 2, degrees_of_freedom)
            * np.sqrt(variances.sum())
            / len(first)
        )
    return Estimate(*np.array([value, value - margin, value + margin]))

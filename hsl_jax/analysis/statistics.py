"""The statistics of Agarwal et al. (2021), with stratified percentile bootstrap intervals.

A stratum is one task's scores, with the seeds last. Leading axes, such as time, are kept.
Resamples are matrix multiplications where possible, which `scipy.stats.bootstrap` cannot do.
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

type Scores = Float[np.ndarray, "*T seeds"]
CONFIDENCE = 0.95
RESAMPLE_COUNT = 2000


class Estimate(NamedTuple):
    """A statistic and its percentile bootstrap interval, which is NaN with a single seed."""

    value: Float[np.ndarray, "*T"]
    low: Float[np.ndarray, "*T"]
    high: Float[np.ndarray, "*T"]


def estimate_iqm(strata: Sequence[Scores]) -> Estimate:
    """The interquartile mean of the scores of all strata."""
    middle = _trim_quartiles(np.concatenate(strata, axis=-1))
    if len(strata) == 1:
        # Resampling ranks instead of seeds trims each resample once for all of a curve's steps.
        counts = _count_draws(strata[0].shape[-1], trimmed=True)
        resampled = np.sort(strata[0]) @ counts.T / middle.shape[-1]
    else:
        samples = [s[..., _draw_indices(s.shape[-1], index)] for index, s in enumerate(strata)]
        resampled = _trim_quartiles(np.concatenate(samples, axis=-1)).mean(axis=-1)
    return _add_interval(middle.mean(axis=-1), resampled, strata)


def estimate_improvement_probability(
    first: Sequence[Float[np.ndarray, " _"]], second: Sequence[Float[np.ndarray, " _"]]
) -> Estimate:
    """P(X > Y) + P(X = Y) / 2 for random seeds X of `first` and Y of `second`, over tasks."""
    values, resampled = [], []
    for index, (x, y) in enumerate(zip(first, second, strict=True)):
        wins = (1 + np.sign(x[:, None] - y)) / 2
        x_counts, y_counts = _count_draws(len(x), 2 * index), _count_draws(len(y), 2 * index + 1)
        values.append(wins.mean())
        resampled.append(np.sum(x_counts @ wins * y_counts, axis=-1) / wins.size)
    return _add_interval(np.mean(values, axis=0), np.mean(resampled, axis=0), [*first, *second])


def _trim_quartiles(values: np.ndarray) -> np.ndarray:
    """The sorted middle half of the last axis, as in `scipy.stats.trim_mean(values, 0.25)`."""
    count = values.shape[-1]
    return np.sort(values)[..., count // 4 : count - count // 4]


def _draw_indices(seed_count: int, stream: int) -> Int[np.ndarray, "resamples seeds"]:
    """Each `stream` is independent and fixed, which makes reports reproducible."""
    return np.random.default_rng(stream).integers(seed_count, size=(RESAMPLE_COUNT, seed_count))


@functools.lru_cache(64)
def _count_draws(
    seed_count: int, stream: int = 0, trimmed: bool = False
) -> Float[np.ndarray, "resamples seeds"]:
    """How often each index occurs in each resample or, if `trimmed`, in its middle half."""
    indices = _draw_indices(seed_count, stream)
    counts = np.zeros(indices.shape)
    rows = np.arange(RESAMPLE_COUNT)[:, None]
    np.add.at(counts, (rows, _trim_quartiles(indices) if trimmed else indices), 1)
    return counts


def _add_interval(
    value: Float[np.ndarray, "*T"],
    resampled: Float[np.ndarray, "*T resamples"],
    strata: Sequence[Scores],
) -> Estimate:
    if min(scores.shape[-1] for scores in strata) < 2:
        return Estimate(value, value * np.nan, value * np.nan)
    resampled.sort()
    tail_count = round(RESAMPLE_COUNT * (1 - CONFIDENCE) / 2)
    return Estimate(value, *(resampled.take(i, axis=-1) for i in (tail_count, -1 - tail_count)))

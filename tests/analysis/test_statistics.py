import itertools

import numpy as np
import pytest
from scipy import stats

from hsl_jax.analysis.statistics import estimate_improvement_probability, estimate_iqm


def test_iqm_trims_the_pooled_scores_of_all_strata():
    assert (
        estimate_iqm([np.array([-90.0, 1, 2, 3]), np.array([4.0, 10, 20, 900])]).value
        == (2 + 3 + 4 + 10) / 4
    )


@pytest.mark.parametrize("seed_count", [1, 2, 3, 5, 7, 32])
def test_iqm_matches_scipy_trim_mean(seed_count):
    scores = np.random.default_rng(seed_count).normal(size=(4, seed_count))
    estimate = estimate_iqm([scores])
    np.testing.assert_allclose(estimate.value, stats.trim_mean(scores, 0.25, axis=-1))
    assert np.isnan(estimate.low).all() == (seed_count == 1)


def test_interval_matches_exact_bootstrap_distribution():
    scores = np.array([0.0, 0.1, 0.5, 0.7, 1.0])
    all_resamples = stats.trim_mean(list(itertools.product(scores, repeat=5)), 0.25, axis=-1)
    _, low, high = estimate_iqm([scores])
    assert np.quantile(all_resamples, 0.015) <= low <= np.quantile(all_resamples, 0.035)
    assert np.quantile(all_resamples, 0.965) <= high <= np.quantile(all_resamples, 0.985)


def compute_pooled_iqm(*strata, axis):
    return stats.trim_mean(np.concatenate(strata, axis=axis), 0.25, axis=axis)


def compute_improvement(x_1, x_2, y_1, y_2, axis):
    pairs = (x_1, y_1), (x_2, y_2)
    return np.mean([(x[..., None] > y[..., None, :]).mean(axis=(-1, -2)) for x, y in pairs], axis=0)


@pytest.mark.parametrize(
    ("sizes", "estimate", "statistic"),
    [
        ([13], estimate_iqm, compute_pooled_iqm),
        ([9, 9, 5], estimate_iqm, compute_pooled_iqm),
        (
            [9, 9, 9, 7],
            lambda s: estimate_improvement_probability(s[:2], s[2:]),
            compute_improvement,
        ),
    ],
)
def test_intervals_match_scipy_bootstrap(sizes, estimate, statistic):
    rng = np.random.default_rng(0)
    strata = [rng.exponential(size=size) for size in sizes]
    result = stats.bootstrap(strata, statistic, method="percentile", axis=-1, rng=rng)
    low, high = result.confidence_interval
    expected = statistic(*strata, axis=-1), low, high
    np.testing.assert_allclose(estimate(strata), expected, atol=0.05 * (high - low))


def test_bootstrap_is_stratified_by_task():
    assert estimate_iqm([np.zeros(4), np.ones(4)]) == (0.5, 0.5, 0.5)


def test_interval_coverage_is_near_95_percent():
    _, low, high = estimate_iqm([np.random.default_rng(0).normal(size=(300, 32))])
    assert 0.9 <= np.mean((low < 0) & (high > 0)) <= 0.98


def test_improvement_probability_averages_tasks_and_halves_ties():
    first, second = np.array([1.0, 2, 3]), np.array([2.0, 0])
    assert estimate_improvement_probability([first], [second]).value == 4.5 / 6
    assert stats.mannwhitneyu(first, second).statistic == 4.5
    assert estimate_improvement_probability([first, second], [second, first + 9]).value == 0.375
    assert estimate_improvement_probability([first + 9], [second]) == (1, 1, 1)
    assert estimate_improvement_probability([np.ones(3)], [np.ones(5)]) == (0.5, 0.5, 0.5)

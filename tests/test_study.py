"""The study's metrics against known answers, and its command at a tiny size."""

import json
import shutil
import time
from pathlib import Path

import numpy as np
import pytest
from scipy import stats

from benchmarks.study import __main__ as study
from benchmarks.study.plan import CELLS, Cell, group_by_program
from benchmarks.study.scores import (
    compute_aucs,
    compute_steps_to_win_rate,
    estimate_mean,
    estimate_mean_difference,
)
from hsl_jax import UserError
from hsl_jax.analysis.output_files import validate_outputs
from hsl_jax.config.experiment_id import diff_configs, get_hyperparameters
from tests.support import SMALL_OVERRIDES

DOCS = Path(__file__).parents[1] / "docs"


def test_auc_and_steps_to_win_rate_handle_a_partial_last_interval():
    record = {"steps": 25, "interval": 10, "curves": [[0, 0, 100, 100], [0, 80, 80, 0], [0] * 4]}
    np.testing.assert_allclose(compute_aucs(record), [40, 56, 0])
    assert (
        compute_steps_to_win_rate(record, 80) == 20
        and compute_steps_to_win_rate(record, 90) == np.inf
    )


def test_mean_difference_matches_welch_interval():
    x, y = np.array([3.0, 9, 4, 7, 8]), np.array([1.0, 2, 4])
    interval = stats.ttest_ind(x, y, equal_var=False).confidence_interval()
    np.testing.assert_allclose(estimate_mean_difference([x], [y]), [6.2 - 7 / 3, *interval])
    pooled = estimate_mean_difference([x] * 400, [y] * 400)
    error = np.sqrt((x.var(ddof=1) / 5 + y.var(ddof=1) / 3) / 400)
    assert pooled.high - pooled.value == pytest.approx(1.96 * error, rel=2e-3)


def test_mean_matches_paired_t_interval():
    x, y = np.array([3.0, 9, 4, 7, 8]), np.array([1.0, 2, 4, 9, 3])
    interval = stats.ttest_rel(x, y).confidence_interval()
    np.testing.assert_allclose(estimate_mean(x - y), [2.4, *interval])


def test_cells_are_distinct_and_each_job_shares_a_program():
    cells = {}
    for job in group_by_program(CELLS.values()):
        configs = [cell.build_config(Path("runs")) for cell in job]
        assert all(
            diff_configs(configs[0], c).keys() <= get_hyperparameters(c).keys() for c in configs
        )
        for cell, config in zip(job, configs, strict=True):
            same_length = [
                other for other in cells.values() if other.total_steps == config.total_steps
            ]
            assert all(diff_configs(config, other) for other in same_length), cell.name
            cells[cell.name] = config


def test_failed_job_cancels_pending_jobs(tmp_path, monkeypatch):
    started = []

    def raise_error(function, **arguments):
        started.append(arguments)
        time.sleep(0.2)
        raise RuntimeError("out of memory")

    monkeypatch.setattr(study, "call_in_subprocess", raise_error)
    with pytest.raises(RuntimeError, match="out of memory"):
        study.main(["--stages", "train", "--match", "mmm2", "--runs", str(tmp_path)])
    assert len(started) < 7


def test_overrides_require_another_docs_directory(capsys):
    with pytest.raises(SystemExit):
        study.main(["lr=0.5"])
    assert "give another --docs" in capsys.readouterr().err


def test_results_page_matches_stored_records(tmp_path):
    for name in ("results.md", "results.jsonl"):
        shutil.copy(DOCS / name, tmp_path)
    study.main(["--stages", "draw", "--docs", str(tmp_path)])
    assert (tmp_path / "results.md").read_text() == (DOCS / "results.md").read_text()


def test_study_may_replace_the_published_outputs():
    images = [f"images/{path.name}" for path in DOCS.glob("images/results_*.png")]
    assert images
    validate_outputs(DOCS, ["results.jsonl", *images])


def test_study_rejects_a_records_file_that_it_did_not_write(tmp_path):
    (tmp_path / "results.jsonl").write_text("user file")
    with pytest.raises(UserError, match=r"cannot overwrite results\.jsonl"):
        study.main(["--stages", "record", "--docs", str(tmp_path)])


@pytest.mark.slow
def test_study_trains_records_and_draws(tmp_path, monkeypatch):
    # A subprocess would start with an empty compilation cache.
    monkeypatch.setattr(study, "call_in_subprocess", lambda function, **keys: function(**keys))
    for method in ("HSL", "QMIX"):
        cell = Cell("5m_vs_6m", method, f"env=tests.games.Noise algo={method.lower()}")
        monkeypatch.setitem(CELLS, cell.name, cell)
    (tmp_path / "results.md").write_text("<!-- table: qmix -->\nold<!-- end -->")
    directories = ["--runs", str(tmp_path / "runs"), "--docs", str(tmp_path)]
    study.main([*SMALL_OVERRIDES, "seeds=2", "--match", "5m_vs_6m", *directories])
    hsl, qmix = map(json.loads, (tmp_path / "results.jsonl").read_text().splitlines())
    assert np.shape(qmix["curves"]) == (2, 4) and np.shape(hsl["forced_win_rates"]) == (2, 3)
    page = (tmp_path / "results.md").read_text()
    assert "| Noise" in page and "Not run yet: `mmm2/hsl`" in page
    assert (tmp_path / "images/results_qmix.png").exists()
    with pytest.raises(UserError, match="another experiment"):
        study.main(
            [*SMALL_OVERRIDES, "seeds=2", "lr=0.5", "--match", "5m_vs_6m/qmix", *directories]
        )

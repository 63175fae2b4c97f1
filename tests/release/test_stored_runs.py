"""Run directories written by 0.1.0 still load, evaluate, report and resume. See record.py."""

import json

import pytest

from hsl_jax import RunFolder, write_report
from tests.release import recordings

RECORDED = recordings.read_recording("stored_runs")
# Another summation order moves a projection by under 1e-6, and corrupted state by over 1e-2.
WEIGHT_TOLERANCE = 2e-5


def mark_slow_except(*fast_names):
    return [
        pytest.param(name, marks=() if name in fast_names else pytest.mark.slow)
        for name in RECORDED
    ]


def assert_extension_matches(name, output_directory, *overrides):
    run_dir, expected = recordings.extract_run(name, output_directory), RECORDED[name]
    stored_rows = RunFolder(run_dir).metrics()
    rows = recordings.extend_run(run_dir, expected["extended_total_steps"], *overrides)

    assert RunFolder(run_dir).metrics()[: len(stored_rows)] == stored_rows
    assert RunFolder(run_dir).summary()["status"] == "finished"
    recordings.assert_rows_match(rows, expected["extended_rows"])
    assert recordings.compute_weight_signature(run_dir) == {
        shape: pytest.approx(projections, abs=WEIGHT_TOLERANCE)
        for shape, projections in expected["extended_weights"].items()
    }


@pytest.mark.parametrize("name", RECORDED)
def test_a_stored_policy_makes_the_recorded_decisions(name, tmp_path):
    run_dir = recordings.extract_run(name, tmp_path)
    expected = RECORDED[name]["decisions"]
    assert {seed: recordings.compute_decisions(run_dir, int(seed)) for seed in expected} == expected


@pytest.mark.parametrize("name", RECORDED)
def test_a_stored_run_evaluates_to_the_recorded_rows(name, tmp_path):
    run_dir = recordings.extract_run(name, tmp_path)
    rows = recordings.compute_evaluation(run_dir)
    recordings.assert_rows_match(rows, RECORDED[name]["evaluation"])
    assert (run_dir / "evaluation.json").is_file()


def test_a_report_ranks_every_stored_run(tmp_path):
    run_dirs = [str(recordings.extract_run(name, tmp_path / "runs")) for name in RECORDED]
    report = write_report(run_dirs, tmp_path / "report", metric="return")
    methods = {row["method"].split()[0].lower() for row in report.results if row["iqm"] is not None}
    assert methods == set(RECORDED)
    assert (report.folder / "report.md").is_file()
    assert isinstance(report.notes, list)


@pytest.mark.parametrize("name", mark_slow_except("hsl", "qmix"))
def test_a_stored_run_resumes_as_recorded(name, tmp_path):
    assert_extension_matches(name, tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["hsl", "qmix"])
def test_a_run_stored_on_two_devices_resumes_on_one(name, tmp_path):
    assert_extension_matches(name, tmp_path, "devices.count=1")


@pytest.mark.parametrize("name", RECORDED)
def test_an_archive_holds_a_run_written_by_the_first_release(name, tmp_path):
    summary = (recordings.extract_run(name, tmp_path) / "summary.json").read_text(encoding="utf-8")
    assert json.loads(summary)["versions"]["hsl_jax"] == "0.1.0"

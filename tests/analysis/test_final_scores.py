"""When a report uses the results of `evaluate`, and how it says so."""

import json

import pytest

from hsl_jax import UserError
from hsl_jax.analysis.marl_eval import build_marl_eval_record
from hsl_jax.analysis.summary_table import format_caption
from tests.analysis.support import compare_runs, compute_results

NAN = float("nan")


def write_evaluation(path, wins, name="evaluation.json", **updates):
    """Rows as release 0.1.0 wrote them, with `updates`. None in `wins` is a failed seed."""
    rows = [
        {"seed": seed, "step": 100, "episodes": 0 if score is None else 256, "win_rate": score}
        | {"return": score and 10 * score, "failed": score is None, **updates}
        for seed, score in enumerate(wins)
    ]
    (path / name).write_text(json.dumps(rows))


def test_fresh_episodes_decide_the_ranking_but_not_the_curves(write_run):
    write_evaluation(write_run("a", final=(1, 1)), (0.25, 0.5))
    write_evaluation(write_run("b", "algo=vdn", final=(0, 0)), (0.75, 0.75))
    write_run("live", "algo=iql", final=(0, 0), stop_step=50)
    assert compute_results("method", "iqm", "curve_mean", "scores", "episodes")[0] == [
        ("VDN", 0.75, 0, "last", 256),
        ("QMIX", 0.375, 0.5, "last", 256),
        ("IQL", 0, 0, "training", None),
    ]
    comparison, presentation, _ = compare_runs()
    assert "from 256 fresh episodes with the last policy" in format_caption(
        comparison, presentation
    )
    assert (comparison.improvements[0].method, comparison.improvements[0].probability[0]) == (
        "VDN",
        1,
    )
    record = build_marl_eval_record(comparison)["smax"]["2s3z"]["QMIX"]["run_2"]
    assert record["absolute_metrics"] == {"win_rate": [0.5], "return": [5]}
    assert compute_results("method", "iqm", scores="training")[0][0] == ("QMIX", 1)


@pytest.mark.parametrize(
    ("wins", "updates", "reason"),
    [
        ((0, 0), {"name": "evaluation-skill-0.json"}, "no result in b"),
        ((0, 0), {"step": 50}, "a result for step 50 instead of 100 in b"),
        ((0,), {}, "no result for seed 1 in b"),
    ],
)
def test_one_unusable_result_excludes_all_on_its_task(write_run, wins, updates, reason):
    write_evaluation(write_run("a", final=(1, 1)), (0, 0))
    write_evaluation(write_run("b", "algo=vdn", final=(0.5, 0.5)), wins, **updates)
    rows, notes = compute_results("iqm", "scores")
    assert rows == [(1, "training"), (0.5, "training")] and reason in notes
    with pytest.raises(UserError, match=f"checkpoint=last.*{reason}"):
        compare_runs(scores="last")


def test_result_after_the_comparison_step_is_not_used(write_run):
    write_evaluation(write_run("a", final=(1, 1)), (0, 0))
    rows, notes = compute_results("iqm", "scores", step=50)
    assert rows == [(0.5, "training")] and "step 100 instead of 50 in a" in notes


def test_best_policies_are_used_only_on_request_and_only_if_current(write_run):
    path = write_run("a", final=(0.5, 0.5))
    write_evaluation(path, (1, 1), "evaluation-best.json", step=50, run_step=100)
    assert compute_results("iqm", "scores") == ([(0.5, "training")], "")
    assert compute_results("iqm", "scores", scores="best")[0] == [(1, "best")]
    write_evaluation(path, (1, 1), "evaluation-best.json", step=50, run_step=50)
    with pytest.raises(UserError, match="step 50 instead of 100 in a"):
        compare_runs(scores="best")


def test_failed_seeds_get_the_worst_score_and_need_no_result(write_run):
    write_evaluation(write_run("a", wins=[[0.5, 0.5], [0.5, 1], [NAN, 1]]), (None, 0.25))
    write_run("b", "algo=vdn", wins=[[0.5], [NAN], [NAN]], stop_step=50)
    assert compute_results("iqm", "scores")[0] == [(0.125, "last"), (0, "last")]
    assert compute_results("iqm", metric="return")[0] == [(2.5,), (2.5,)]


def test_duplicate_seed_takes_the_result_of_the_run_that_supplies_it(write_run):
    write_evaluation(write_run("a", final=(1,)), (1,))
    write_evaluation(write_run("b", final=(1, 1)), (0, 0.5))
    assert compute_results("iqm", "scores")[0] == [(0.75, "last")]


def test_different_sources_and_episode_counts_are_stated(write_run):
    write_evaluation(write_run("a"), (1, 1))
    write_evaluation(write_run("b", "algo=vdn"), (1, 1), episodes=32)
    write_run("c", "env.map=3m")
    comparison, presentation, notes = compare_runs()
    assert "2s3z: evaluate used 32 to 256 episodes per seed" in notes
    assert "All tasks combines scores from evaluate with scores from training" in notes
    assert (
        "32 to 256 fresh episodes with the last policy (2s3z) or "
        "episodes of the evaluation during training (3m)"
    ) in format_caption(comparison, presentation)


def test_corrupt_result_is_rejected_unless_scores_are_from_training(write_run):
    (write_run("a", final=(1, 1)) / "evaluation.json").write_text('[{"seed": 0}]')
    with pytest.raises(UserError, match=r"evaluation\.json"):
        compare_runs()
    assert compute_results("iqm", scores="training")[0] == [(1,)]

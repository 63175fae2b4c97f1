"""Which runs are pooled, separated or excluded, and the notes on their differences."""

import json
import sys
from pathlib import Path

import pytest

from hsl_jax import UserError
from hsl_jax.analysis.runs import read_runs
from tests.analysis.support import compute_results

NAN = float("nan")


def test_distinct_seeds_are_pooled_and_duplicates_are_excluded(write_run):
    write_run("a", final=(0, 0.25))
    write_run("b", "seed=2", final=(0.75, 1))
    write_run("copy of a", final=(0, 0.25))
    rows, notes = compute_results("method", "seeds", "iqm", "curve_mean")
    assert rows == [("QMIX", 4, 0.5, 0.25)]
    assert notes == (
        "QMIX on 2s3z: seeds [0, 1] of copy of a duplicate those of a, and are excluded."
    )


def test_different_configs_are_not_pooled(write_run):
    write_run("a", "lr=0.1 seed=0", final=(1, 1))
    write_run("b", "lr=0.2 seed=2", final=(0.5, 0.5))
    write_run("c", "recipe=paper seed=4")
    write_run("d", "lr=0.1 env.won_battle_bonus=0 seed=6")
    assert compute_results("task", "method", "seeds")[0] == [
        ("2s3z env.won_battle_bonus=1", "QMIX (tuned) lr=0.1", 2),
        ("2s3z env.won_battle_bonus=1", "QMIX (tuned) lr=0.2", 2),
        ("2s3z env.won_battle_bonus=1", "QMIX (paper)", 2),
        ("2s3z env.won_battle_bonus=0", "QMIX (tuned) lr=0.1", 2),
        ("All tasks", "QMIX (tuned) lr=0.1", None),
    ]


def test_methods_are_ranked_at_the_shortest_finished_budget(write_run):
    write_run("short", final=(0.75, 0.75))
    write_run("long", "algo=vdn total_steps=200", final=(1, 1))
    live = write_run("live", "algo=iql", wins=[[0, 0], [1, 1], [1, 1]], stop_step=50)
    with (live / "metrics.jsonl").open("a") as file:
        file.write('{"seed": 0, "st')
    write_run("empty", "algo=qplex", stop_step=-1)
    rows, notes = compute_results("method", "rank", "step", "iqm", "status")
    assert rows == [
        ("QMIX", 1, 100, 0.75, "finished"),
        ("VDN", 2, 100, 0.5, "finished"),
        ("IQL", None, 50, 1, "unfinished"),
    ]
    assert "compared at step 100, where short ends" in notes
    assert "unfinished, at step 50 of 100 (live)" in notes
    assert "empty has no evaluation yet" in notes
    assert compute_results("method", "rank", step=50)[0] == [("IQL", 1), ("QMIX", 2), ("VDN", 3)]


@pytest.mark.parametrize(
    ("overrides", "keys", "reason"),
    [
        ("total_steps=10", {}, "ends at step 10"),
        ("total_steps=50", {"wins": [[NAN], [NAN]]}, "ends at step 50"),
        ("", {"stop_step": 0}, "is unfinished, at step 0"),
        ("", {"stop_step": 50}, "is unfinished, at step 50"),
        ("total_steps=160", {}, "has no evaluation at step 100"),
    ],
)
@pytest.mark.parametrize("seed", [0, 3])
def test_one_mismatched_run_does_not_change_the_result(write_run, overrides, keys, reason, seed):
    write_run("a", final=(1, 1, 1))
    write_run("b", "algo=vdn", final=(0.5, 0.5, 0.5))
    write_run("extra", f"seed={seed} {overrides}", final=(0,), **keys)
    rows, notes = compute_results("method", "rank", "step", "seeds", "iqm", "status")
    assert rows == [("QMIX", 1, 100, 3, 1, "finished"), ("VDN", 2, 100, 3, 0.5, "finished")]
    assert f"extra {reason}, and is excluded" in notes


def test_shorter_run_is_pooled_at_a_step_that_it_reached(write_run):
    write_run("a", final=(1, 1))
    write_run("b", "seed=2 total_steps=50", final=(1, 1))
    assert compute_results("seeds", "iqm", step=50)[0] == [(4, 0.75)]


def test_failed_seed_gets_the_worst_score(write_run):
    write_run("a", wins=[[0.5, 0.5], [0.25, 1], [NAN, 1]])
    # Training stops when every seed has failed.
    write_run("b", "algo=vdn", wins=[[0.5, 0.5], [NAN, NAN], [NAN, NAN]], stop_step=50)
    rows, notes = compute_results("iqm", "failed_seeds", "step")
    assert rows == [(0.5, 1, 100), (0, 2, 100)] and "seeds [0] failed" in notes
    assert compute_results("iqm", metric="return")[0] == [((2.5 + 10) / 2,), (2.5,)]


def test_run_that_stopped_on_failure_stays_in_its_pool(write_run):
    write_run("a", final=(1, 1))
    write_run("b", "seed=2", wins=[[0], [NAN], [NAN]], stop_step=50)
    assert compute_results("seeds", "failed_seeds", "step", "iqm")[0] == [(3, 1, 100, 2 / 3)]


def test_returns_are_normalised_over_tasks(write_run):
    write_run("a", final=(0.5, 0.5))
    write_run("b", "env.map=3m", wins=[[0.25, 0.25], [0.75, 0.75], [0.5, 0.5]])
    rows, notes = compute_results("metric", "iqm", "varying_keys", metric="return")
    assert rows[-1] == ("normalised_score", (1 + 0.5) / 2, "") and not notes


def test_all_tasks_names_the_settings_that_differ(write_run):
    write_run("a", "env.map=3m lr=0.25 network.hidden=8")
    write_run("b", "lr=0.5 network.hidden=4")
    rows, notes = compute_results("task", "method", "varying_keys")
    assert rows[-1] == ("All tasks", "QMIX", "lr, network.hidden")
    assert "lr=0.25 network.hidden=8 in a; lr=0.5 network.hidden=4 in b" in notes


def test_shared_settings_that_differ_between_algorithms_are_noted(write_run):
    write_run("a")
    write_run("b", "algo=vdn gamma=0.5")
    assert compute_results()[1] == "2s3z: methods differ in gamma. See settings.csv."


def test_different_environment_versions_are_rejected(write_run):
    write_run("old")
    write_run("new", "algo=vdn", summary={"environment": {"version": "2"}})
    with pytest.raises(UserError, match="version 2 in new and version 1 in old"):
        compute_results()


@pytest.mark.parametrize("other", ["seed=2", "algo=vdn"])
def test_different_protocols_and_package_versions_are_noted(write_run, other):
    versions = {"flax": "1", "jax": "1"}
    write_run("a", "eval.episodes=7 eval.interval=50", summary={"versions": versions})
    summary = {"versions": versions | {"jax": "2"}}
    write_run("b", f"{other} eval.episodes=9 eval.interval=25", summary=summary)
    assert compute_results()[1] == (
        "2s3z: runs differ in evaluation or software: "
        "eval.episodes=7 eval.interval=50 versions.jax=1 in a; "
        "eval.episodes=9 eval.interval=25 versions.jax=2 in b."
    )


def test_episode_count_that_changed_on_resume_is_noted(write_run):
    path = write_run("a") / "metrics.jsonl"
    rows = map(json.loads, path.read_text().splitlines())
    path.write_text("".join(json.dumps(r | {"episodes": 4 + r["step"]}) + "\n" for r in rows))
    assert "the number of evaluation episodes varies within a" in compute_results()[1]


def test_runs_are_pooled_by_resolved_precision(write_run):
    write_run("a", "precision=auto", summary={"precision": "float32"})
    write_run("b", "precision=float32 seed=2", summary={"precision": "float32"})
    device = "1 x NVIDIA H100, seeds vmapped, mixed precision"
    write_run("c", "precision=auto seed=4", summary={"format_version": 1, "device": device})
    assert compute_results("method", "seeds")[0] == [
        ("QMIX precision=float32", 4),
        ("QMIX precision=mixed", 2),
    ]


def write_outside_run(write_run, name, seed, algo_hash, env_hash):
    stored = {"algo": {"name": "mine.Algo"}, "env": {"name": "mine.Game"}}
    summary = {"source_hashes": {"mine.Algo": algo_hash * 64, "mine.Game": env_hash * 64}}
    write_run(name, f"seed={seed}", stored=stored, summary=summary if algo_hash else {})


def test_different_source_hashes_are_not_pooled(write_run):
    for seed, hashes in enumerate(["ae", "ae", "be", "af"]):
        write_outside_run(write_run, f"run{seed}", 2 * seed, *hashes)
    assert compute_results("task", "method", "seeds")[0][:3] == [
        ("Game env.source=eeeeeeee", "Algo source=aaaaaaaa", 4),
        ("Game env.source=eeeeeeee", "Algo source=bbbbbbbb", 2),
        ("Game env.source=ffffffff", "Algo source=aaaaaaaa", 2),
    ]


def test_missing_source_hash_is_noted(write_run):
    write_outside_run(write_run, "new", 0, "a", "e")
    write_outside_run(write_run, "old", 2, "", "")
    rows, notes = compute_results("task", "method", "seeds")
    assert rows == [("Game", "Algo", 4)]
    assert "Algo on Game: source is not recorded in old" in notes
    assert "Game: env.source is not recorded in old" in notes


@pytest.mark.parametrize("name", ["runs.theirs.note.X", "__main__.X", "missing_module.X"])
def test_class_named_by_a_run_is_not_imported(write_run, monkeypatch, name):
    path = write_run("runs/theirs", stored={"algo": {"name": name, "beta": 2}})
    (path / "note.py").write_text("open('imported', 'w').close()")
    monkeypatch.syspath_prepend(Path.cwd())
    assert compute_results("method", "rank")[0] == [("X", 1)]
    assert not Path("imported").exists() and "runs.theirs.note" not in sys.modules


def test_outside_simulator_uses_its_recorded_label_and_ignores_worker_count(write_run):
    env = {"name": "mine.Game", "timeout_s": 1, "max_failures": 1}
    summary = {"environment": {"label": "maze", "version": "1"}}
    write_run("a", stored={"env": env | {"workers": 1}}, summary=summary)
    write_run("b", "seed=2", stored={"env": env | {"workers": 2}}, summary=summary)
    assert compute_results("task", "seeds")[0] == [("maze", 4)]


def test_summary_without_environment_is_reported(write_run):
    write_run("a")
    (write_run("b", "seed=2") / "summary.json").write_text('{"format_version": 1}')
    rows, notes = compute_results("seeds")
    assert rows == [(4,)] and "env.version is not recorded in b" in notes


@pytest.mark.parametrize(
    "update", [{"step": -1}, {"step": 10**400}, {"win_rate": [1]}, {"return": "x"}]
)
def test_invalid_metrics_row_raises_user_error(write_run, update):
    path = write_run("a") / "metrics.jsonl"
    path.write_text(json.dumps(json.loads(path.read_text().splitlines()[0]) | update) + "\n")
    with pytest.raises(UserError, match=r"metrics\.jsonl"):
        compute_results()


def test_search_follows_symbolic_link_cycles_once_and_has_no_depth_limit(write_run):
    write_run("/".join("abcdefghijkl"))
    for index in range(20):
        Path(f"link{index}").symlink_to(".")
    assert len(read_runs(["."], None, [])) == 1

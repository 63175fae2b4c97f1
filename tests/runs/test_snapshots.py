"""`checkpoint=last|best|STEP`. `assert_runs_equal` checks snapshots after every interruption."""

import json
import shutil
import tempfile
import zipfile
from itertools import pairwise

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from hsl_jax import RunFolder, UserError, evaluate_run, load_policy, render_run, run_training
from hsl_jax.evaluate import main
from hsl_jax.runs.snapshots import SnapshotWriter, compute_snapshot_interval, select_excess_steps
from hsl_jax.storage.evaluations import read_evaluation
from hsl_jax.storage.policies import read_policies
from hsl_jax.storage.snapshots import Snapshots, restore_dtype
from tests.release.recordings import extract_run
from tests.runs.helpers import make_config, read_files

pytestmark = [pytest.mark.usefixtures("cached_trainer"), pytest.mark.xdist_group("runs")]


def read_checkpoint(path, checkpoint):
    return read_policies(RunFolder(path), RunFolder(path).config(), checkpoint)


def list_snapshot_names(path):
    return sorted(file.name for file in (path / "checkpoints/snapshots").iterdir())


def test_snapshot_equals_the_last_policy_of_a_shorter_run(uninterrupted_run, tmp_path):
    run_training(make_config(tmp_path, "total_steps=400", "checkpoint.snapshots=0"))
    assert list_snapshot_names(tmp_path) == ["best-400.npz"]
    actual = load_policy(uninterrupted_run, 2, checkpoint=400)
    expected = load_policy(tmp_path, 2, checkpoint=400)  # the step of the last checkpoint
    assert actual.training_step == expected.training_step == 400
    jax.tree.map(np.testing.assert_array_equal, actual.params, expected.params)


def test_best_policy_is_that_of_each_seeds_best_evaluation(uninterrupted_run):
    best, rows = read_checkpoint(uninterrupted_run, "best"), RunFolder(uninterrupted_run).metrics()
    for seed in range(3):
        *_, step = max((r["win_rate"], r["return"], r["step"]) for r in rows if r["seed"] == seed)
        assert best.steps[seed] == step
        for name, array in read_checkpoint(uninterrupted_run, step).arrays.items() if step else ():
            np.testing.assert_array_equal(best.arrays[name][seed], array[seed])
    assert len(set(best.steps)) > 1


SCORES = st.tuples(st.sampled_from([None, 0.0, 0.5]), st.sampled_from([-1.0, 2.0]))


@given(st.lists(st.tuples(SCORES, st.sampled_from(["none", "save", "kill"])), max_size=12))
def test_best_weights_follow_the_retained_evaluations(uninterrupted_run, events):
    """A kill loses the evaluations after the last checkpoint, even if their best was written."""
    config = make_config(None, "seeds=1", "eval.interval=1", "total_steps=12")
    base_summary, history, saved_count = RunFolder(uninterrupted_run).summary(), [], 0
    with tempfile.TemporaryDirectory() as directory:
        writer = SnapshotWriter(config, RunFolder(directory))
        for identifier, (score, event) in enumerate([*events, ((None, -1.0), "save")]):
            step = len(history)
            history.append((-1 if score[0] is None else score[0], score[1], step, identifier))
            row = {"step": step, "win_rate": score[0], "return": score[1]}
            summary = base_summary | {"evaluated_step": step, "results": [row]}
            writer.record_evaluation({"x": np.array([identifier], jnp.bfloat16)}, summary)
            if event != "none":
                writer.save_best(summary)
            if event == "save":
                writer.delete_previous_best()
                saved_count = len(history)
            elif event == "kill":
                del history[saved_count:]
                writer = SnapshotWriter(config, RunFolder(directory))
                writer.restore(saved_count - 1)
        best = Snapshots(RunFolder(directory), "best")
        assert best.list_steps() == [step]
        arrays, summary = best.read(step)
        assert Snapshots(RunFolder(directory), "step").list_steps() == [*range(2, step + 1, 2)]
    identifier = restore_dtype(arrays["x"], np.dtype(jnp.bfloat16)).item()
    assert (summary["best_results"][0]["step"], identifier) == max(history)[2:]


@given(st.lists(st.integers(1, 300), min_size=1, max_size=4), st.integers(1, 12))
def test_retained_steps_are_bounded_and_cover_an_extended_run(extensions, max_count):
    steps, total_steps = [], 0
    for extension in extensions:
        total_steps += extension
        interval = compute_snapshot_interval(total_steps, 1, max_count)
        for step in range(total_steps - extension + 1, total_steps + 1):
            if step % interval == 0:
                steps.append(step)
                steps = sorted({*steps} - {*select_excess_steps(steps, interval, max_count)})
                assert len(steps) <= max_count and steps[-1] == step
    assert max(end - start for start, end in pairwise([0, *steps, total_steps])) <= 3 * interval


def test_extension_deletes_and_overwrites_only_snapshots(run_copy, capsys):
    directory = run_copy / "checkpoints/snapshots"
    for name in ("step-1200.npz", "best-5.npz"):
        np.savez(directory / name, x=1)
    shutil.copy(directory / "step-200.npz", directory / "keep.npz")
    expected = {name: (directory / name).read_bytes() for name in ("step-1200.npz", "best-5.npz")}
    run_training(make_config(run_copy, "total_steps=1200", "checkpoint.snapshots=3"))
    assert "step-1200.npz exists and is not a snapshot" in capsys.readouterr().err
    assert {name: (directory / name).read_bytes() for name in expected} == expected
    assert {*list_snapshot_names(run_copy)} - {*expected} == {
        *("best-1200.npz", "keep.npz", "step-400.npz", "step-800.npz")
    }


def test_each_checkpoint_has_its_own_evaluation_file(run_copy, capsys):
    assert read_evaluation(RunFolder(run_copy), "best") is None
    for checkpoint in ("best", "2e2"):
        assert main([f"run_dir={run_copy}", "episodes=32", f"checkpoint={checkpoint}"]) == 0
    assert capsys.readouterr().out.split()[:3] == ["seed", "step", "episodes"]
    assert read_evaluation(RunFolder(run_copy)) is None
    best_rows = read_evaluation(RunFolder(run_copy), "best")
    assert [(row["step"], row["run_step"], row["episodes"]) for row in best_rows] == [
        (step, 600, 32) for step in read_checkpoint(run_copy, "best").steps
    ]
    step_rows = json.loads((run_copy / "evaluation-step-200.json").read_text())
    assert {(row["checkpoint"], row["step"]) for row in step_rows} == {(200, 200)}
    (run_copy / "evaluation.json").write_text('[{"seed": "0"}]')
    with pytest.raises(UserError, match=r"evaluation\.json is corrupt \(0\.seed"):
        read_evaluation(RunFolder(run_copy))


@pytest.mark.parametrize("function", [evaluate_run, load_policy, render_run])
def test_invalid_checkpoint_is_rejected(uninterrupted_run, function):
    with pytest.raises(UserError, match=r"no policy at step 300.*: 200, 400, 600, best, last"):
        function(uninterrupted_run, checkpoint=300)
    for checkpoint in ("bets", 1.5, True, None, float("inf")):
        with pytest.raises(UserError, match="expected last, best or a step"):
            function(uninterrupted_run, checkpoint=checkpoint)


def test_corrupt_snapshot_is_rejected(run_copy):
    path = run_copy / "checkpoints/snapshots/best-600.npz"
    content = path.read_bytes()
    offset = content.index(read_checkpoint(run_copy, "best").arrays.popitem()[1].tobytes())
    for corrupted in (content[:offset] + b"flip" + content[offset + 4 :], content[:-30], b""):
        path.write_bytes(corrupted)
        with pytest.raises(UserError, match=r"best-600\.npz cannot be read"):
            read_checkpoint(run_copy, "best")
    expected = read_files(run_copy)
    with pytest.raises(UserError, match=r"best-600\.npz cannot be read.* or delete it"):
        run_training(make_config(run_copy, "total_steps=800"))
    assert read_files(run_copy) == expected
    np.savez(path, x=np.array([print], object))
    with pytest.raises(UserError, match="allow_pickle=False"):
        read_checkpoint(run_copy, "best")
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("x.npy", bytes(1000))
    with pytest.raises(UserError, match="compressed member"):
        read_checkpoint(run_copy, "best")


def test_best_reports_better_evaluations_without_weights(run_copy, capsys):
    read_checkpoint(run_copy, "best")
    assert capsys.readouterr().err == ""
    shutil.rmtree(run_copy / "checkpoints/snapshots")  # as in a run that release 0.1.0 started
    run_training(make_config(run_copy, "total_steps=800"))
    assert read_checkpoint(run_copy, "best").steps == [800] * 3
    assert "whose weights were not saved" in capsys.readouterr().err


def test_run_of_format_1_offers_only_its_last_policy(tmp_path):
    path = extract_run("iql", tmp_path)
    step = RunFolder(path).summary()["step"]
    with pytest.raises(UserError, match=rf"0\.1\.0 saved none.*: last \(step {step}\)\.$"):
        load_policy(path, checkpoint="best")
    assert load_policy(path, checkpoint=step).training_step == step

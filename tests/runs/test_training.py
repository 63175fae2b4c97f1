"""Training, extending and resuming through `run_training` and the train command."""

import json
import os
import re
import shutil
import socket
from contextlib import ExitStack
from types import SimpleNamespace

import jax
import numpy as np
import psutil
import pytest

from hsl_jax import RunFolder, UserError, evaluate_run, load_config, load_policy, run_training
from hsl_jax.runs import training
from hsl_jax.runs.resources import estimate_resources, validate_resources
from hsl_jax.storage.checkpoints import get_state_checkpoints
from hsl_jax.train import main
from hsl_jax.training import devices
from tests.runs.helpers import (
    OVERRIDES,
    assert_runs_equal,
    get_cached_trainer,
    make_config,
    read_files,
    read_rows,
    start_training_process,
    wait_for_exit,
    wait_until,
)
from tests.support import make_env, make_trainer

pytestmark = [pytest.mark.usefixtures("cached_trainer"), pytest.mark.xdist_group("runs")]


def test_run_directory_has_documented_content(uninterrupted_run):
    rows, summary = RunFolder(uninterrupted_run).metrics(), RunFolder(uninterrupted_run).summary()
    assert [(row["step"], row["seed"]) for row in rows] == [
        (step, seed) for step in (0, 200, 400, 600) for seed in range(3)
    ]
    assert all(0 <= row["env_steps"] - row["step"] < 4 * 5 and row["episodes"] == 8 for row in rows)
    assert summary["status"] == "finished" and summary["format_version"] == 2
    assert summary["results"] == rows[-3:]
    assert summary["steps_per_s"] == sum(row["env_steps"] for row in rows[-3:]) / summary["train_s"]
    assert summary["win_rate"] == np.median([row["win_rate"] for row in rows[-3:]])
    assert summary["versions"]["jax"] == jax.__version__
    assert summary["precision"] == "float32"
    assert list(summary["source_hashes"]) == ["tests.games.Noise"]


def test_extended_run_equals_uninterrupted_run(uninterrupted_run, tmp_path):
    run_training(make_config(tmp_path, "total_steps=200"))
    run_training(load_config(run_dir=tmp_path, total_steps=600))
    assert_runs_equal(tmp_path, uninterrupted_run)
    assert len(list((tmp_path / "checkpoints/state").iterdir())) == 1


def test_finished_run_is_not_modified(run_copy):
    expected = read_files(run_copy)
    for total_steps in (600, 100):
        assert run_training(make_config(run_copy, f"total_steps={total_steps}"))["step"] == 600
    assert run_training(RunFolder(run_copy).config())["step"] == 600
    assert read_files(run_copy) == expected


def test_other_experiment_and_foreign_files_are_rejected(run_copy, tmp_path):
    expected = read_files(tmp_path)
    with pytest.raises(UserError, match=r"another experiment \(lr: 0.001 -> 0.5\)"):
        run_training(make_config(run_copy, "lr=0.5"))
    with pytest.raises(UserError, match="not empty and is not a run"):
        run_training(make_config(tmp_path))
    assert read_files(tmp_path) == expected


@pytest.mark.parametrize("names", [["config.yaml"], ["config.yaml", "metrics.jsonl"]])
def test_partial_copy_of_run_is_rejected(uninterrupted_run, tmp_path, names):
    for name in names:
        shutil.copy(uninterrupted_run / name, tmp_path)
    expected = read_files(tmp_path)
    with pytest.raises(UserError, match=r"neither summary\.json nor a checkpoint"):
        run_training(load_config(run_dir=tmp_path))
    assert read_files(tmp_path) == expected


def test_locked_run_is_rejected(run_copy):
    with RunFolder(run_copy).acquire_lock(), pytest.raises(UserError, match="locked by a running"):
        run_training(make_config(run_copy, "total_steps=800"))


@pytest.mark.parametrize("name", ["checkpoints", "checkpoints/policy", "tensorboard", "wandb"])
def test_training_does_not_write_through_symbolic_link(run_copy, tmp_path, name):
    (run_copy / name).mkdir(exist_ok=True)
    target = (run_copy / name).rename(tmp_path / "target")
    (run_copy / name).symlink_to(target)
    expected = read_files(target)
    with pytest.raises(UserError, match=f"{name} is a symbolic link"):
        run_training(make_config(run_copy, "total_steps=800"))
    assert read_files(target) == expected


def test_summary_without_environment_is_repaired_or_rejected(run_copy):
    summary = RunFolder(run_copy).summary()
    incomplete_text = json.dumps({key: summary[key] for key in summary.keys() - {"environment"}})
    (run_copy / "summary.json").write_text(incomplete_text)
    run_training(make_config(run_copy))
    assert RunFolder(run_copy).summary() == summary

    (run_copy / "summary.json").write_text(incomplete_text)
    shutil.rmtree(run_copy / "checkpoints")
    with pytest.raises(UserError, match=r"summary\.json is corrupt .*'environment' is missing"):
        run_training(make_config(run_copy))


def test_corrupt_state_or_newer_format_is_rejected(run_copy):
    files = read_files(run_copy / "checkpoints/state")
    max(files, key=lambda path: len(files[path])).write_bytes(b"junk")
    with pytest.raises(UserError, match=r"checkpoint .* cannot be read \(checksum mismatch"):
        run_training(make_config(run_copy, "total_steps=800"))
    (run_copy / "summary.json").write_text('{"format_version": 99}')
    with pytest.raises(UserError, match="format version 99"):
        evaluate_run(run_copy)


def test_keep_replay_false_keeps_only_the_policy(run_copy):
    run_training(make_config(run_copy, "total_steps=700", "checkpoint.keep_replay=false"))
    assert get_state_checkpoints(RunFolder(run_copy)).find_latest() is None
    assert [row["step"] for row in evaluate_run(run_copy, 8)] == [700] * 3
    with pytest.raises(UserError, match="cannot resume from step 700"):
        run_training(make_config(run_copy, "total_steps=800"))


def test_auto_precision_is_kept_on_other_hardware(run_copy, monkeypatch):
    config_path = run_copy / "config.yaml"
    config_path.write_text(config_path.read_text().replace("precision: float32", "precision: auto"))
    monkeypatch.setattr(devices, "_has_fast_bfloat16", lambda device: True)
    with pytest.raises(UserError, match="precision: auto -> mixed"):
        run_training(make_config(run_copy, "precision=mixed"))
    for precision, total_steps in (("float32", 610), ("auto", 620)):
        config = make_config(run_copy, f"precision={precision}", f"total_steps={total_steps}")
        summary = run_training(config)
        assert (summary["step"], summary["precision"]) == (total_steps, "float32")
        assert RunFolder(run_copy).config().precision == "auto"
    assert load_policy(run_copy).config.precision == "float32"


def test_run_resumes_in_directory_with_non_utf8_name(uninterrupted_run, tmp_path):
    run_directory = tmp_path / os.fsdecode(b"caf\xe9")
    for total_steps in (200, 600):
        config = make_config(tmp_path, f"total_steps={total_steps}")
        run_training(config.model_copy(update={"run_dir": str(run_directory)}))
    assert load_policy(run_directory).seed == 0
    assert_runs_equal(run_directory.rename(tmp_path / "run"), uninterrupted_run)


def test_failed_seeds_are_reported(tmp_path, capsys):
    assert main([*OVERRIDES, f"run_dir={tmp_path}", "lr=1e30"]) == 1
    assert "Seeds [0, 1, 2] failed" in capsys.readouterr().out
    last_row = RunFolder(tmp_path).metrics()[-1]
    assert last_row["failed"] and last_row["win_rate"] is None


def test_oversized_run_is_rejected_with_settings_that_fit(tmp_path):
    config = load_config(
        "config=smax_27m_vs_30m", "seeds=8192", "sequence_length=null", run_dir=tmp_path / "run"
    )
    with pytest.raises(UserError, match=r"needs 6,\d+\.\d+ GB of memory.*fit with seeds=\d+"):
        run_training(config)
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("memory_stats", [None, {}])
def test_device_without_memory_limit_is_accepted(tmp_path, monkeypatch, memory_stats):
    config = make_config(tmp_path)
    trainer = get_cached_trainer([config], make_env(config))
    device = SimpleNamespace(platform="gpu", memory_stats=lambda: memory_stats)
    monkeypatch.setattr(jax, "local_devices", lambda: [device])
    device_requirement, *_ = estimate_resources(trainer, tmp_path)
    assert device_requirement.resource == "memory on each device"
    validate_resources([device_requirement], 65_536, config.buffer_size)


def test_memory_estimate_counts_the_critics_gru(tmp_path):
    def estimate_bytes(algo):
        config = load_config("env=smax", "recipe=paper", "devices.count=1", algo=algo)
        return estimate_resources(make_trainer(config), tmp_path)[0].other_per_seed

    assert 1.6 < estimate_bytes("mappo") / estimate_bytes("ippo") < 2


def test_help_and_errors_have_no_traceback():
    with start_training_process("--help") as process:
        status, output = wait_for_exit(process)
    assert status == 0 and "smax_mmm2" in output and "eval.episodes" in output
    with start_training_process("algo=qmx") as process:
        assert wait_for_exit(process) == (2, "error: unknown algo 'qmx'. Did you mean 'qmix'?\n")


def test_dry_run_prints_loadable_config(tmp_path, capsys):
    run_training(make_config(tmp_path / "run", "dry_run=true"))
    (tmp_path / "printed.yaml").write_text(capsys.readouterr().out)
    assert load_config(config=str(tmp_path / "printed.yaml")) == load_config(*OVERRIDES)
    assert not (tmp_path / "run").exists()


@pytest.mark.slow
def test_run_resumes_inside_and_outside_a_grid(uninterrupted_run, tmp_path):
    run_training(make_config(tmp_path / "run", "total_steps=200"))
    training.train_together(
        [
            make_config(tmp_path / "first", "total_steps=400", "lr=0.01"),
            make_config(tmp_path / "run", "total_steps=400"),
            make_config(tmp_path / "last", "total_steps=400", "lr=0.01"),
        ]
    )
    assert read_rows(tmp_path / "first") == read_rows(tmp_path / "last")
    assert read_rows(tmp_path / "first") != read_rows(tmp_path / "run")
    run_training(make_config(tmp_path / "run"))
    assert_runs_equal(tmp_path / "run", uninterrupted_run)


@pytest.mark.slow
def test_grid_on_many_devices_stays_within_memory_estimate(tmp_path, monkeypatch):
    monkeypatch.setenv("JAX_NUM_CPU_DEVICES", "8")
    overrides = "env.map=3m", "algo=vdn", "seeds=8", "lr=1e-3,2e-3", "eval.episodes=2"
    resident_bytes = []

    def sample_until_exit():
        resident_bytes.append(psutil.Process(process.pid).memory_info().rss)
        return process.poll() is not None

    for total_steps in (100, 200):
        arguments = *overrides, f"total_steps={total_steps}", f"run_dir={tmp_path}"
        with start_training_process(*arguments) as process:
            wait_until(sample_until_exit)
            status, output = wait_for_exit(process)
        assert status == 0 and "Device: 8 x cpu" in output, output
        assert max(resident_bytes) / 1e9 < float(re.search(r"Needs ([\d.]+) GB", output)[1])


@pytest.mark.slow
@pytest.mark.parametrize(("grid", "cell"), [([], ""), (["gamma=0.99,0.5"], "gamma=0.99")])
def test_run_resumes_across_device_and_host_counts(uninterrupted_run, tmp_path, grid, cell):
    run_training(make_config(tmp_path / cell, "total_steps=200", "devices.count=1"))
    with socket.create_server(("127.0.0.1", 0)) as server:
        address = f"127.0.0.1:{server.getsockname()[1]}"
    overrides = [*OVERRIDES, *grid, f"run_dir={tmp_path}", "total_steps=400"]
    overrides += [f"devices.coordinator={address}", "devices.processes=2"]
    with ExitStack() as stack:
        processes = [
            stack.enter_context(start_training_process(*overrides, f"devices.process_id={rank}"))
            for rank in (0, 1)
        ]
        for status, output in map(wait_for_exit, processes):
            assert status == 0 and "Device: 4 x cpu" in output, output
    run_training(make_config(tmp_path / cell))
    assert_runs_equal(tmp_path / cell, uninterrupted_run)

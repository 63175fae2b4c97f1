"""Sweep expansion, vmapped grids and launchers."""

import os
import signal
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import pytest

from hsl_jax import RunFolder, UserError, load_config, run_sweep, run_training, write_report
from hsl_jax.config.experiment_id import get_run_directory
from hsl_jax.config.load import format_yaml
from hsl_jax.runs import resources
from hsl_jax.sweeps import grid
from hsl_jax.sweeps.launch import launch_jobs
from hsl_jax.sweeps.sweep import is_sweep, parse_sweep
from hsl_jax.train import main
from tests.support import get_small_overrides, make_trainer

OVERRIDES = get_small_overrides(
    "Roles", "algo=vdn", "seeds=2", "sequence_length=6", "target.tau=0.04"
)


def read_metrics(directory):
    return [row | {"wall_s": None} for row in RunFolder(directory).metrics()]


@contextmanager
def start_training(directory, *overrides):
    """Runs the train command in `directory`, and kills its process tree on exit."""
    process = psutil.Popen(
        [sys.executable, "-m", "hsl_jax.train", *OVERRIDES, *overrides],
        cwd=directory,
        env=os.environ | {"PYTHONPATH": str(Path(__file__).parents[2])},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    try:
        yield process
    finally:
        with suppress(psutil.NoSuchProcess):
            for child in [*process.children(recursive=True), process]:
                child.kill()


def wait_for_training(directory, process):
    deadline = time.monotonic() + 300
    while len(RunFolder(directory).metrics()) <= 2:
        assert process.poll() is None and time.monotonic() < deadline
        time.sleep(0.01)


def test_paper_grid_is_one_job_of_343_cells():
    keys = (f"algo.{key}=-1,-0.1,-0.01,0.01,0.1,1,2" for key in ("beta_m", "alpha_1", "alpha_2"))
    sweep = parse_sweep(["config=smax_mmm2", *keys, "run_dir=un été, 2"])
    cells = sweep.build_cells(())
    assert not sweep.jobs and len({cell.run_dir for cell in cells}) == 343
    directory = "un été, 2/algo.beta_m=-1+algo.alpha_1=-1+algo.alpha_2=-0.1"
    equivalent = "config=smax_mmm2", "algo.beta_m=-1", "algo.alpha_1=-1", "algo.alpha_2=-0.1"
    assert cells[1] == load_config(*equivalent, run_dir=directory)


def test_static_keys_create_jobs_with_their_own_presets():
    overrides = "-m", "config=smax_mmm2,smax_corridor", "algo.skills=range(2,4)", "lr=0.1,0.2"
    sweep = parse_sweep(overrides)
    assert sweep.jobs == {"config": ["smax_mmm2", "smax_corridor"], "algo.skills": ["2", "3"]}
    cell = sweep.build_cells(["++config=smax_corridor", "++algo.skills=3"])[1]
    assert get_run_directory(cell) == get_run_directory(
        load_config("config=smax_corridor", "algo.skills=3", "lr=0.2")
    )
    assert not is_sweep(["env.allies={marine:1,zealot:2}", "run_dir=a,b"])


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("algo=qmix,vdn", "'algo=qmix,vdn' needs separate jobs: add --multirun"),
        ("lr=0.1,-1", "lr=-1: should be greater"),
        ("lr=0.1,fast", "lr=fast: should be a valid number"),
        ("lr=0.1,0.1", "two cells would share"),
        ("lr=interval(0,1)", "is unsupported"),
        ("lr=range(0,1e9)", "limit of 10,000 cells"),
        ("lr=range(1,200) gamma=range(0,1,0.01)", "limit of 10,000 cells"),
        ("lr=shuffle(range(0,1000000000000))", "is unsupported"),
        ("lr=range(0,1,0)", "range is empty"),
        ("lr=0,001", "comma is ambiguous"),
        ("total_steps=1,000,000", "comma is ambiguous"),
        ("priority_exponent=null,0.6", "add --multirun"),
        ("-m algo=qmix,qmx", "Did you mean 'qmix'"),
        ("-m algo=hsl,qmix algo.beta_m=0,1", "unknown key 'beta_m'"),
    ],
)
def test_invalid_sweep_is_rejected_before_training(overrides, message, tmp_path):
    with pytest.raises(UserError, match=message):
        run_sweep(*overrides.split(), "dry_run=true", f"run_dir={tmp_path}")
    assert not any(tmp_path.iterdir())


def test_range_uses_decimal_arithmetic():
    assert parse_sweep(["lr=range(0.1,0.45,0.1)"]).grid == {"lr": ["0.1", "0.2", "0.3", "0.4"]}


def test_run_dir_in_yaml_file_is_the_sweep_parent(tmp_path):
    (tmp_path / "mine.yaml").write_text("algo: vdn\nrun_dir: 1.10")
    cells = parse_sweep([f"config={tmp_path}/mine.yaml", "lr=1e-3,2e-3"]).build_cells(())
    assert [cell.run_dir for cell in cells] == ["1.10/lr=0.001", "1.10/lr=0.002"]


def test_long_cell_names_are_shortened_and_distinct():
    sweep = parse_sweep(["-m", f"log.project={'é' * 200}a,{'é' * 200}b", "run_dir=parent"])
    jobs = ([f"log.project={value}"] for value in sweep.jobs["log.project"])
    names = {Path(sweep.build_cells(job)[0].run_dir).name for job in jobs}
    assert len(names) == 2 and all(len(name.encode()) <= 255 for name in names)


def store_cells(*overrides):
    for cell in parse_sweep(overrides).build_cells(()):
        Path(cell.run_dir).mkdir()
        Path(cell.run_dir, "config.yaml").write_text(format_yaml(cell))


@pytest.mark.parametrize("stored_mode", [[], ["sequence_length=null"]])
def test_stored_cells_are_matched_after_adding_a_key(tmp_path, stored_mode):
    overrides = "config=smax_mmm2", "lr=0.0001,0.0002", f"run_dir={tmp_path}"
    store_cells(*overrides, *stored_mode)
    cells = parse_sweep([*overrides, "gamma=0.99,0.9"]).build_cells(())
    names = ["lr=0.0001", "lr=0.0001+gamma=0.9", "lr=0.0002", "lr=0.0002+gamma=0.9"]
    assert [Path(cell.run_dir).name for cell in cells] == names
    assert {cell.sequence_length for cell in cells} == {None if stored_mode else 16}


def test_run_that_is_not_a_cell_is_not_matched(tmp_path):
    overrides = "config=smax_mmm2", "lr=0.1,0.2", f"run_dir={tmp_path}"
    store_cells(*overrides)
    (tmp_path / "lr=0.1").rename(tmp_path / "baseline")
    assert parse_sweep(overrides).build_cells(())[0].run_dir == str(tmp_path / "lr=0.1")


def test_stored_cell_matches_only_one_value_of_an_operational_key(tmp_path):
    overrides = "config=smax_mmm2", "lr=0.1,0.2", f"run_dir={tmp_path}"
    store_cells(*overrides, "total_steps=100")
    sweep = parse_sweep(["-m", *overrides, "total_steps=100,200"])
    names = [Path(sweep.build_cells([f"total_steps={n}"])[0].run_dir).name for n in (100, 200)]
    assert names == ["lr=0.1", "total_steps=200+lr=0.1"]


def test_hydra_launcher_passes_jobs_verbatim_and_overwrites_only_its_own_file(tmp_path):
    jobs, launched = [("log.project=a${b",), ("log.project=é 1.10",)], []
    for _ in range(2):
        launch_jobs(launched.append, jobs, [f"hydra.sweep.dir={tmp_path}"])
    assert launched == jobs * 2
    (tmp_path / "multirun.yaml").write_text("user content")
    with pytest.raises(UserError, match="would be overwritten"):
        launch_jobs(launched.append, jobs, [f"hydra.sweep.dir={tmp_path}"])
    assert (tmp_path / "multirun.yaml").read_text() == "user content"


@pytest.mark.parametrize("override", ["hydra/launcher=missing", "hydra.missing=1", "hydra.a=[1"])
def test_invalid_hydra_override_raises_user_error(override):
    with pytest.raises(UserError, match=r"^Hydra's launcher failed[^\n]*$"):
        launch_jobs(print, [()], [override])


def test_grid_rejects_different_static_keys():
    with pytest.raises(UserError, match=r"several values of network\.hidden"):
        grid.train_grid([load_config(), load_config("network.hidden=8", "lr=0.5")])


@pytest.mark.parametrize("seeds", ["vmap", pytest.param("loop", marks=pytest.mark.slow)])
def test_grid_compiles_once_and_skips_finished_cells(seeds, tmp_path, capsys):
    axes = "lr=0,0.01", "priority_exponent=0,0.3"
    overrides = [
        *OVERRIDES,
        *axes,
        f"devices.seeds={seeds}",
        "total_steps=1600",
        f"run_dir={tmp_path}",
    ]
    assert main(overrides) == 0
    assert capsys.readouterr().err.count("Compiling") == 1
    uniform, prioritized = (tmp_path / f"lr=0.01+priority_exponent={value}" for value in (0, 0.3))
    assert read_metrics(uniform)[0] == read_metrics(prioritized)[0]
    assert read_metrics(uniform)[-1] != read_metrics(prioritized)[-1]

    summary = RunFolder(uniform).summary()
    assert main([*overrides, "gamma=choice(0.99)"]) == 0
    assert "4 cell(s) in 1 job(s), 4 already finished" in capsys.readouterr().err
    assert RunFolder(uniform).summary() == summary

    results = write_report(tmp_path, tmp_path / "report").results
    assert [("lr=0.01" in row["method"], row["iqm"]) for row in results] == [(True, 1)] * 2 + [
        (False, 0)
    ] * 2


@pytest.mark.slow
def test_batched_grid_matches_single_run(tmp_path, monkeypatch, capsys):
    single_run = load_config(*OVERRIDES, "lr=0.004", run_dir=tmp_path / "single_run")
    run_training(single_run)
    requirement = resources.estimate_resources(make_trainer(single_run, single_run), tmp_path)[0]
    available_bytes = (
        requirement.fixed
        + 1.02 * (requirement.compute_total(4) - requirement.fixed) / grid.USABLE_FRACTION
    )
    monkeypatch.setattr(resources, "_read_host_memory", lambda: available_bytes)
    summaries = run_sweep(*OVERRIDES, "lr=0.001,0.002,0.003,0.004", f"run_dir={tmp_path}")
    assert [summary["status"] for summary in summaries] == ["finished"] * 4
    assert "Batch 2 of" in capsys.readouterr().err
    assert read_metrics(tmp_path / "lr=0.004") == read_metrics(single_run.run_dir)


@pytest.mark.slow
def test_sigterm_checkpoints_job_and_stops_multirun(tmp_path):
    with start_training(tmp_path, "-m", "seed=0,2", "total_steps=1e9", "run_dir=un été") as process:
        wait_for_training(tmp_path / "un été/seed=0", process)
        process.terminate()
        output = process.communicate(timeout=300)[0]
    assert process.returncode == 128 + signal.SIGTERM and "Traceback" not in output
    assert RunFolder(tmp_path / "un été/seed=0").summary()["status"] == "interrupted"
    assert not (tmp_path / "un été/seed=2").exists()


@pytest.mark.slow
def test_multirun_skips_finished_cell_and_continues_after_error(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    run_training(load_config(*OVERRIDES, "seed=2", run_dir="all/seed=2"))
    before = RunFolder("all/seed=2").summary()
    with RunFolder("all/seed=0").acquire_lock():
        assert main([*OVERRIDES, "--multirun", "seed=0,2,4", "run_dir=all"]) == 1
    output = capsys.readouterr()
    assert "locked by a running process" in output.err and "all/seed=0: not started" in output.out
    assert RunFolder("all/seed=2").summary() == before
    assert RunFolder("all/seed=4").summary()["status"] == "finished"


@pytest.mark.slow
def test_preempted_submitit_job_is_requeued_and_resumes(tmp_path):
    long_run = "total_steps=20000", "eval.interval=1000"
    run_training(load_config(*OVERRIDES, *long_run, run_dir=tmp_path / "uninterrupted"))
    overrides = "-m", "hydra/launcher=submitit_local", "seed=range(1)", *long_run, "run_dir=un été"
    with start_training(tmp_path, *overrides) as process:
        wait_for_training(tmp_path / "un été/seed=0", process)
        descendants = process.children(recursive=True)
        (job,) = (child for child in descendants if "submitit.core._submit" in child.cmdline())
        job.send_signal(signal.SIGTERM)
        job.send_signal(signal.SIGUSR2)
        output = process.communicate(timeout=300)[0]
    logs = "".join(path.read_text() for path in tmp_path.glob("multirun/*/*/.submitit/*/*_log.*"))
    assert process.returncode == 0, output + logs
    assert "Requeued job" in logs and "resuming at step" in logs
    assert read_metrics(tmp_path / "un été/seed=0") == read_metrics(tmp_path / "uninterrupted")

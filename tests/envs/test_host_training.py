"""Whole runs through the bridge and the adapters."""

import json
import os
import signal
import sys

import psutil
import pytest

from hsl_jax import UserError, load_config, run_training
from tests.envs.helpers import (
    TIMEOUT_S,
    TOY,
    get_event_pids,
    is_running,
    needs_gobigger,
    needs_grf,
    wait_until,
)

pytestmark = pytest.mark.slow

SMALL_RUN = (
    *("num_envs=2", "batch_size=2", "buffer_size=8", "replay_ratio=1", "network.hidden=8"),
    *("seeds=2", "eval.interval=100", "eval.episodes=3", "total_steps=200"),
)


def read_metrics(run_directory):
    rows = [json.loads(line) for line in (run_directory / "metrics.jsonl").read_text().splitlines()]
    return [{key: value for key, value in row.items() if key != "wall_s"} for row in rows]


def train_and_read_metrics(run_directory, *overrides):
    run_training(load_config(*SMALL_RUN, *overrides, f"run_dir={run_directory}"))
    return read_metrics(run_directory)


@pytest.mark.parametrize(
    "overrides",
    [
        pytest.param("config=grf_3_vs_1_with_keeper env.max_steps=25 algo=qmix", marks=needs_grf),
        pytest.param("config=gobigger_3v3_thorn env.match_time_s=4 algo=iql", marks=needs_gobigger),
        "config=smac_5m_vs_6m algo=hsl",
    ],
)
def test_preset_trains_and_closes_its_workers(tmp_path, smac_double, overrides):
    before = set(psutil.Process().children())
    last = train_and_read_metrics(tmp_path / "run", *overrides.split())[-2:]
    assert [(row["seed"], row["step"], row["episodes"]) for row in last] == [
        (0, 200, 3),
        (1, 200, 3),
    ]
    assert all(row["updates"] > 0 and row["dropped_episodes"] == 0 for row in last)
    assert set(psutil.Process().children()) == before


def test_max_failures_writes_checkpoint_and_resume_counts_dropped_episodes(tmp_path):
    overrides = (
        f"env={TOY}",
        f"env.log_directory={tmp_path}",
        "env.fault=die",
        "algo=vdn",
        "env.workers=1",
    )
    overrides += ("env.fault_free_resets=10",)  # The first evaluation, and one collection.
    for index in range(5):
        (tmp_path / f"trigger{index}").touch()
    with pytest.raises(UserError, match=r"(?s)failed 5 times.*injected crash"):
        train_and_read_metrics(tmp_path / "run", *overrides)
    for row in train_and_read_metrics(tmp_path / "run", *overrides)[-2:]:
        assert (row["step"], row["dropped_episodes"]) == (200, 5 * 2)
        assert row["train_episode_length"] >= 8, "no fragment, 7 steps long, was counted"


def test_sigterm_to_all_processes_resumes_exactly(tmp_path):
    overrides = (f"env={TOY}", f"env.log_directory={tmp_path}", "algo=vdn")
    command = [sys.executable, "-m", "hsl_jax.train", *SMALL_RUN, *overrides, "total_steps=1e6"]
    stopped = tmp_path / "stopped"
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    trainer = psutil.Popen([*command, f"run_dir={stopped}"], env=environment)
    try:
        wait_until(
            lambda: len(get_event_pids(tmp_path, "step")) > 300 or trainer.poll() is not None
        )
        descendants = trainer.children(recursive=True)
        for process in (*descendants, trainer):
            process.send_signal(signal.SIGTERM)
        assert trainer.wait(TIMEOUT_S) == 128 + signal.SIGTERM
    finally:
        if is_running(trainer):
            trainer.kill()
    assert descendants and not any(map(is_running, descendants))

    total = f"total_steps={read_metrics(stopped)[-1]['step'] + 200}"
    resumed = train_and_read_metrics(stopped, *overrides, total, "env.workers=2")
    assert resumed == train_and_read_metrics(
        tmp_path / "uninterrupted", *overrides, total, "env.workers=1"
    )
    assert resumed[-1]["dropped_episodes"] == 0

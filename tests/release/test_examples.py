"""Programs written against 0.1.0 still run. Do not update examples/ when the docs change.

custom_mixer.py, recurrent.py and hierarchical.py follow the table of hooks in docs/extending.md.
The other files are copies of the code blocks in 0.1.0's docs.
"""

import math
import os
import runpy
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import hsl_jax
from tests.release import recordings
from tests.release.recordings import EXAMPLES_DIRECTORY, TINY_OVERRIDES

RECORDED = recordings.read_recording("example_runs")


@pytest.fixture(autouse=True)
def import_examples(monkeypatch, tmp_path):
    """Make examples/ importable here and in subprocesses, and work in `tmp_path`."""
    package_parent = Path(hsl_jax.__file__).parents[1]
    monkeypatch.setenv("PYTHONPATH", f"{EXAMPLES_DIRECTORY}{os.pathsep}{package_parent}")
    monkeypatch.syspath_prepend(EXAMPLES_DIRECTORY)
    monkeypatch.chdir(tmp_path)
    yield
    # Other tests import modules of the same names from the current docs.
    for path in EXAMPLES_DIRECTORY.glob("*.py"):
        sys.modules.pop(path.stem, None)


@pytest.mark.parametrize("name", RECORDED)
def test_an_external_algorithm_trains_under_the_default_recipe(name, tmp_path):
    rows = recordings.train_example(tmp_path / "run", RECORDED[name]["overrides"])
    expected_keys = {key for key in RECORDED[name]["rows"][-1] if key.startswith("loss_")}
    losses = {key: value for row in rows for key, value in row.items() if value is not None}
    assert rows[-1]["updates"] > 0
    assert not rows[-1]["failed"]
    assert {key for key in expected_keys if 0 < losses[key] < math.inf} == expected_keys

    policy = hsl_jax.load_policy(tmp_path / "run")
    obs = np.zeros((policy.spec.num_agents, policy.spec.obs_size))
    skill = [1, 0, 1] if policy.num_skills else None
    _, decision = policy.step(policy.start(), obs, skill=skill)
    assert decision.action.shape == (policy.spec.num_agents,)
    np.testing.assert_array_equal(decision.skill, skill)


@pytest.mark.slow
@pytest.mark.parametrize("name", RECORDED)
def test_an_external_algorithm_trains_as_recorded_under_the_paper_recipe(name, tmp_path):
    rows = recordings.train_example(tmp_path / "run", RECORDED[name]["arguments"])
    recordings.assert_rows_match(rows, RECORDED[name]["rows"])


@pytest.mark.parametrize("env", ["meet.Meet", "guess.Guess"])
def test_an_example_environment_passes_the_check_command(env):
    command = [sys.executable, "-m", "hsl_jax.envs.check", f"env={env}"]
    result = subprocess.run(command, capture_output=True, text=True, timeout=300, check=False)
    assert result.returncode == 0, result.stdout + result.stderr
    assert "follows the protocol" in result.stdout


@pytest.mark.slow
def test_the_example_simulator_trains(tmp_path):
    rows = recordings.train_example(tmp_path / "run", "env=guess.Guess algo=vdn recipe=tuned")
    assert (rows[-1]["env_steps"], rows[-1]["episode_length"]) == (200, 5)
    assert rows[-1]["loss_td"] > 0


def test_the_example_config_file_loads():
    config = hsl_jax.load_config(f"config={EXAMPLES_DIRECTORY / 'mine.yaml'}")
    assert (config.env.map, config.algo.name) == ("MMM2", "qmix")
    assert (config.lr, config.eval.episodes) == (3e-4, 256)


@pytest.mark.slow
def test_the_api_examples_train_report_and_step_a_policy(monkeypatch):
    load_config = hsl_jax.load_config

    def load_tiny_config(*overrides, **keys):
        return load_config(*overrides, *TINY_OVERRIDES, "env.map=3m", **keys)

    monkeypatch.setattr(hsl_jax, "load_config", load_tiny_config)
    training = runpy.run_path(str(EXAMPLES_DIRECTORY / "api_training.py"))
    assert training["summary"]["status"] == "finished"
    assert {row["seed"] for row in training["rows"]} == {0, 1, 2}
    assert Path("qmix_report/curves.csv").is_file()

    stepping = runpy.run_path(str(EXAMPLES_DIRECTORY / "api_policy.py"))
    assert (stepping["policy"].seed, stepping["policy"].config.seeds) == (1, 3)
    assert stepping["decision"].action.shape == (3,)
    assert stepping["decision"].skill is None

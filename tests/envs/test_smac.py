"""The adapter on a test double, and on oxwhirl's unmodified client with a fake game process."""

import importlib.util
import sys
from pathlib import Path

import jax
import numpy as np
import pytest

from hsl_jax.envs.check import check_environment
from hsl_jax.errors import UserError
from tests.envs.helpers import compile_random_play, make_keys

STOP, FIRST_ATTACK = 1, 6
ACTIVE = np.ones(1, bool)


@pytest.fixture(params=["double", pytest.param("client", marks=pytest.mark.slow)])
def game_directory(request, starcraft_directory):
    if request.param == "double":
        return request.getfixturevalue("smac_double")
    if not (importlib.util.find_spec("smac") and importlib.util.find_spec("pysc2")):
        pytest.skip("oxwhirl's smac client is not installed: see docs/simulators.md")
    executable = starcraft_directory / "Versions/Base75689/SC2_x64"
    executable.parent.mkdir()
    script = Path(__file__).with_name("fake_starcraft.py")
    executable.write_text(f'#!/bin/sh\nexec "{sys.executable}" "{script}" "$@"\n')
    executable.chmod(0o755)
    return starcraft_directory


def get_events(game_directory, name):
    return [
        line for line in (game_directory / "log").read_text().splitlines() if line.startswith(name)
    ]


def test_win_returns_20_with_one_launch_per_game_and_one_reset_per_episode(
    make_env, game_directory
):
    env = make_env("smac", map="5m_vs_6m")
    jax.eval_shape(env.reset, make_keys(2), np.ones(2, bool))
    assert not (game_directory / "log").exists()
    collect = compile_random_play(env, 2)
    for play in (collect(0), collect(1)):
        np.testing.assert_allclose(play.compute_total(play.outcomes.reward), 20, rtol=1e-5)
        assert play.compute_total(play.outcomes.won & play.outcomes.terminated).tolist() == [1, 1]
    env.close()
    seeds = env.derive_seeds(make_keys(2)).tolist()
    assert sorted(get_events(game_directory, "launch")) == sorted(
        f"launch {seed}" for seed in seeds
    )
    assert len(get_events(game_directory, "reset")) == 4
    assert len(get_events(game_directory, "close")) == 2


def test_episode_times_out_and_saves_a_replay(make_env, game_directory, tmp_path):
    env = make_env("smac", map="5m_vs_6m")
    state, frame = env.reset(make_keys(1), ACTIVE)
    step = jax.jit(env.step)
    for time in range(1, 71):
        actions = np.where(frame["alive"], STOP, 0)
        state, frame, outcome = step(state, actions, make_keys(1), ACTIVE)
        assert (outcome.timed_out[0], outcome.terminated[0]) == (time == 70, False)
    observation = env.observe(frame)
    assert observation.alive.tolist() == [[False, True, True, True, True]]
    assert observation.available[0, 0].tolist() == [True] + [False] * 11
    assert observation.available[0, 1].tolist() == [False] + [True] * 11
    assert not observation.obs[0, 0].any()
    replay = env.save_replay(state[0], tmp_path / "replays")
    assert (replay.parent, replay.read_bytes()) == (tmp_path / "replays", b"replay")


def test_crash_drops_first_episode_and_preserves_reward_scale(make_env, game_directory):
    (game_directory / "crash").touch()
    collect = compile_random_play(make_env("smac", map="5m_vs_6m"), 1)
    crashed, after = collect(), collect()
    assert crashed.compute_total(crashed.outcomes.dropped).tolist() == [1]
    assert not crashed.outcomes.terminated.any()
    np.testing.assert_allclose(after.compute_total(after.outcomes.reward), 20, rtol=1e-5)


def test_conformance_and_sizes(make_env, game_directory):
    env = make_env("smac", map="5m_vs_6m")
    spec = env.spec
    assert (spec.num_agents, spec.num_actions, spec.max_steps) == (5, 12, 70)
    assert (spec.obs_size, spec.state_size, spec.ally_state_size) == (55, 98, 4)
    assert check_environment(env) == []


def test_features_match_the_client(make_env, smac_double):
    env = make_env("smac", map="5m_vs_6m")
    state, _ = env.reset(make_keys(1), ACTIVE)
    _, frame, _ = env.step(state, np.full((1, 5), FIRST_ATTACK + 2), make_keys(1), ACTIVE)
    observation = env.observe(frame)
    np.testing.assert_allclose(observation.state[0], np.linspace(-1, 5 / 6, 98), rtol=1e-3)
    np.testing.assert_allclose(observation.obs, 1 / 400, rtol=1e-3)
    assert observation.available[0, 0, FIRST_ATTACK:].tolist() == [1, 1, 0, 1, 1, 1]


@pytest.mark.parametrize(
    ("name", "message"), [("mmm3", "Did you mean 'MMM2'"), ("3m", "3m.SC2Map is missing")]
)
def test_unknown_map_is_rejected(make_env, smac_double, name, message):
    with pytest.raises(UserError, match=message):
        _ = make_env("smac", map=name).spec


def test_missing_game_is_rejected(make_env, smac_double):
    (smac_double / "Versions").rmdir()
    with pytest.raises(UserError, match="set SC2PATH"):
        _ = make_env("smac").spec


def test_smac3_package_is_rejected(make_env, tmp_path, monkeypatch):
    (tmp_path / "smac").mkdir()
    (tmp_path / "smac/__init__.py").write_text("raise AssertionError('never imported')")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(UserError, match=r"SMAC3.*pip uninstall smac"):
        make_env("smac")

"""Football's features and rules, against the engine's own values."""

import itertools

import numpy as np
import pytest

from hsl_jax.envs.host.simulators.grf import GrfSimulator
from tests.envs.helpers import compile_random_play, make_keys, make_settings, needs_grf

pytestmark = needs_grf

RIGHT, LEFT, SHOT = 5, 1, 12
# Agents, opponents, features, and the first agent's and the last opponent's starting x.
TASKS = {
    "3_vs_1_with_keeper": (3, 2, 26, 0.6, 0.75),
    "counterattack_hard": (4, 3, 34, 0.5, 0.4),
    "corner": (10, 11, 90, 1.0, 0.2),
}


def make_simulator(**settings):
    return GrfSimulator(make_settings("grf", **settings))


def finish_episode(simulator, policy):
    """The remaining steps of the episode."""
    steps = []
    while len(steps) < 150 and not (steps and steps[-1].terminated):
        steps.append(simulator.step(policy(len(steps))))
    return steps


@pytest.mark.parametrize("scenario", TASKS)
def test_features_match_the_engine_and_player_assignment_is_fixed(make_env, scenario):
    agents, opponents, size, first_x, last_x = TASKS[scenario]
    env, simulator = make_env("grf", scenario=scenario), make_simulator(scenario=scenario)
    assert (env.spec.num_agents, env.spec.obs_size, env.spec.num_actions) == (agents, size, 19)
    simulator.reset(seed=5)
    raw = simulator.game.observation()
    assert (len(raw["left_team"]), len(raw["right_team"])) == (agents + 1, opponents)
    np.testing.assert_allclose(
        [raw["left_team"][1, 0], raw["right_team"][-1, 0]], [first_x, last_x], atol=0.02
    )
    rng = np.random.default_rng(0)
    for _ in range(40):
        step = simulator.step(rng.integers(19, size=agents).tolist())
        raw = simulator.game.observation()
        assert sorted(raw["left_agent_controlled_player"]) == list(range(1, agents + 1))
        if step.terminated:
            break

    observation = env.observe({"state": np.float32(step.view["state"])[None]})
    positions = np.vstack([raw["left_team"][1:], raw["right_team"]])
    directions = 50 * np.vstack([raw["left_team_direction"][1:], raw["right_team_direction"]])
    ball_direction = raw["ball_direction"] * [50, 50, 1]
    assert np.abs(directions).max() > 0.1
    state = [*itertools.chain(*itertools.chain(*zip(positions, directions, strict=True)))]
    np.testing.assert_allclose(
        observation.state[0], [*state, *raw["ball"], *ball_direction], atol=1e-5
    )
    for agent in range(agents):
        expected = [*positions[agent], *directions[agent]]
        for other in range(len(positions)):
            if other != agent:
                expected += [*(positions[other] - positions[agent]), *directions[other]]
        expected += [*(raw["ball"][:2] - positions[agent]), raw["ball"][2], *ball_direction]
        np.testing.assert_allclose(observation.obs[0, agent], expected, atol=1e-5)


def test_each_action_moves_its_own_player():
    simulator = make_simulator()
    simulator.reset(seed=0)
    for _ in range(10):
        simulator.step([0, LEFT, RIGHT])
    directions = simulator.game.observation()["left_team_direction"]
    assert directions[2, 0] < -0.003 < 0.003 < directions[3, 0]


def test_only_a_goal_is_rewarded():
    simulator, results = make_simulator(), set()
    for seed in range(40):
        simulator.reset(seed)
        steps = finish_episode(simulator, lambda time: [RIGHT if time < 6 else SHOT] * 3)
        scored = simulator.game.observation()["score"] == [1, 0]
        assert [step.reward for step in steps] == [0] * (len(steps) - 1) + [100 * scored]
        assert steps[-1].won == scored
        results.add(scored)
        if len(results) == 2:
            break
    assert results == {True, False}


def test_entering_own_half_terminates_the_episode():
    simulator = make_simulator(scenario="counterattack_hard", miss_reward=-1)
    simulator.reset(seed=0)
    steps = finish_episode(simulator, lambda time: [LEFT] * 4)
    raw = simulator.game.observation()
    assert -0.03 < min(raw["ball"][0], *raw["left_team"][1:, 0]) < 0
    assert (steps[-1].terminated, steps[-1].reward) == (True, -1)


def test_reused_engine_matches_a_new_engine(make_env):
    env = make_env("grf", workers=1, max_steps=30)
    collect = compile_random_play(env, 1)
    other, play = collect(1), collect(0)
    assert not np.array_equal(other.frames["state"], play.frames["state"])
    simulator = make_simulator()
    simulator.reset(int(env.derive_seeds(make_keys(1))[0]))
    for time in range(play.played.sum()):
        state = simulator.step(play.actions[time, 0].tolist()).view["state"]
        np.testing.assert_array_equal(play.frames["state"][time, 0], np.float32(state))


@pytest.mark.slow
def test_render_returns_rgb_and_preserves_the_trajectory(make_env):
    env, active = make_env("grf", workers=1, max_steps=8), np.ones(1, bool)
    play = compile_random_play(env, 1)()
    state, _ = env.reset(make_keys(1), active)
    images = []
    for time in range(8):
        state, frame, _ = env.step(state, play.actions[time], make_keys(1), active)
        np.testing.assert_array_equal(frame["state"], play.frames["state"][time])
        if time in (2, 7):
            images.append(env.render(state[0]))
    assert images[0].shape == (360, 640, 3)
    red, green, blue = images[0].mean(axis=(0, 1))
    assert green > red > blue
    assert (images[0] != images[1]).any()

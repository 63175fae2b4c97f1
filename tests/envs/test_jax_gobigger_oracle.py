"""The JAX engine against the real GoBigger, from the same states and uniform numbers."""

import functools
import json

import jax
import numpy as np
import pytest

from hsl_jax import evaluate, train
from hsl_jax.envs.gobigger.actions import decode_actions
from hsl_jax.envs.gobigger.bot import select_bot_commands
from hsl_jax.envs.gobigger.frame import encode_frame, take_snapshot
from hsl_jax.envs.gobigger.observation import compute_observations
from tests.envs.gobigger_oracle import Oracle, find_mismatches, stack_batch
from tests.envs.helpers import build_environment, make_settings, needs_gobigger
from tests.support import SMALL_OVERRIDES

pytestmark = [needs_gobigger, pytest.mark.slow, pytest.mark.xdist_group("gobigger_oracle")]

UP, DOWN, RIGHT, LEFT, EJECT, SPLIT, STOP = 0, 1, 2, 3, 4, 8, 12
BATCH_SIZE = 16
DISTANT_PLAYERS = {
    1: (20, 20, 9),
    2: (20, 480, 9),
    3: (480, 20, 9),
    4: (480, 480, 9),
    5: (250, 10, 9),
}


@functools.cache
def compile_step(thorn_count):
    env = build_environment("jax_gobigger", thorns=thorn_count)
    return jax.jit(
        lambda state, actions, noise: env.step_with_noise(state, decode_actions(actions.T), noise)
    )


def map_batches(function, *inputs):
    """Applies a function of B-last trees in batches of BATCH_SIZE, so that it compiles once."""
    count = jax.tree.leaves(inputs)[0].shape[-1]
    indices = np.resize(np.arange(count), (-(-count // BATCH_SIZE), BATCH_SIZE))
    outputs = [function(*jax.tree.map(lambda x, i=index: x[..., i], inputs)) for index in indices]
    return jax.tree.map(lambda *leaves: np.concatenate(leaves, -1)[..., :count], *outputs)


def compare_steps(transitions, thorn_count=4):
    """The fields that differ after each transition, the reward and the win included."""
    state, outcome = map_batches(
        lambda *inputs: compile_step(thorn_count)(*inputs)[::2],
        *transitions[:3],
    )
    mismatches = find_mismatches(state, transitions.next_state)
    differs = (np.abs(outcome.reward - transitions.reward) > 0.01) | (
        outcome.won != transitions.won
    )
    return {int(index): ["outcome"] for index in np.flatnonzero(differs)} | mismatches


def run_scenario(players, actions, thorns=(), **settings):
    """Agent 0 takes `actions` while its teammates stop. Positions are (x, y, size or radius)."""
    oracle = Oracle(0, thorns=4, **settings)
    for index, values in (DISTANT_PLAYERS | players).items():
        oracle.place_player(index, *values)
    for index, values in enumerate([*thorns, *[(15, 130, 12)] * (4 - len(thorns))]):
        oracle.place_thorn(index, *values)
    return stack_batch([oracle.record_step([action, STOP, STOP]) for action in actions])


def count_balls(state, player=0):
    return (state.balls.size[:, player] > 0).sum(0)


def get_size(state, player):
    return state.balls.size[:, player].sum(0)


SCENARIOS = {
    # Each has the arguments of `run_scenario`, and a condition that shows the rule applying.
    "walls_and_braking": (
        ({0: (440, 250, 400)}, [RIGHT] * 18 + [LEFT] * 3 + [STOP] * 12 + [LEFT, STOP, DOWN, STOP]),
        lambda s: s.balls.position[0, 0, 0].max() > 478 and not s.balls.velocity[:, 0, 0, 32].any(),
    ),
    "splitting_to_the_limit": (
        ({0: (250, 300, 5000)}, [SPLIT + RIGHT, SPLIT + UP, SPLIT + LEFT] * 2 + [DOWN] * 6),
        lambda s: count_balls(s)[:6].tolist() == [2, 4, 8, 16, 16, 16],
    ),
    "splitting_into_a_wall": (
        ({0: (470, 250, 700)}, [SPLIT + RIGHT] * 2 + [UP] * 8),
        lambda s: count_balls(s)[-1] == 4,
    ),
    "gathering_and_merging": (
        ({0: (200, 300, 900)}, [SPLIT + RIGHT, SPLIT + UP] + [LEFT, RIGHT] * 45 + [STOP] * 80),
        lambda s: count_balls(s)[98] == 4 and count_balls(s)[-1] == 1,
    ),
    "ejecting_and_eating_spores": (
        ({0: (420, 250, 130)}, [EJECT + RIGHT] * 7 + [RIGHT] * 15),
        lambda s: (s.spores.size > 0).sum(0).max() >= 4 and not s.spores.size[:, -1].any(),
    ),
    "feeding_a_thorn": (
        ({0: (190, 250, 200)}, [EJECT + RIGHT] * 6 + [STOP] * 8, [(250, 250, 19)]),
        lambda s: s.thorns.size[0, -1] == 400 and s.thorns.position[0, 0, -1] > 255,
    ),
    "bursting_twice_and_refilling_thorns": (
        ({0: (150, 300, 6000)}, [RIGHT] * 40, [(235, 300, 15), (300, 300, 12)]),
        lambda s: {1, 11, 16} <= set(count_balls(s)) and s.thorns.size[:, -1].all(),
    ),
    "passing_under_a_thorn": (
        ({0: (220, 250, 100)}, [RIGHT] * 12, [(250, 250, 18)]),
        lambda s: s.balls.position[0, 0, 0, -1] > 260 and count_balls(s).max() == 1,
    ),
    "eating_an_opponent_that_respawns": (
        ({0: (440, 440, 1600), 4: (455, 455, 100)}, [RIGHT, DOWN] * 3),
        lambda s: get_size(s, 4).min() == 9,
    ),
    "sparing_a_teammates_last_ball": (
        ({0: (230, 250, 150), 1: (280, 250, 1600)}, [SPLIT + RIGHT] + [RIGHT] * 12),
        lambda s: (
            count_balls(s)[0] == 1 and get_size(s, 1)[-1] > 1670 and get_size(s, 0).min() > 70
        ),
    ),
    "bot_gathering_plan": (
        ({0: (20, 300, 9), 3: (300, 250, 3500)}, [STOP] * 18, [(310, 250, 12)]),
        lambda s: s.bot_plan_steps[0].max() == 14 and s.balls.size[10, 3].min() < 300,
    ),
}


@pytest.mark.parametrize("name", SCENARIOS)
def test_rule_matches_the_game_at_every_step(name):
    arguments, has_applied = SCENARIOS[name]
    transitions = run_scenario(*arguments)
    assert compare_steps(transitions) == {}
    assert has_applied(transitions.next_state)


@pytest.mark.parametrize("level", [1, 2])
def test_lower_bot_level_matches_the_game(level):
    players = {0: (20, 300, 9), 3: (250, 250, 300)}
    steps = run_scenario(players, [STOP] * 20, [(300, 300, 14)], bot_level=level, vision=40)
    settings = make_settings("jax_gobigger", thorns=4, bot_level=level, vision=40)
    commands, plan_steps = jax.jit(functools.partial(select_bot_commands, settings))(
        steps.state, steps.noise.bot_stop, steps.noise.bot_direction
    )
    direction = np.where(
        commands.direction.any(0), commands.direction, steps.state.direction[:, 3:]
    )
    np.testing.assert_allclose(direction, steps.next_state.direction[:, 3:], atol=1e-4)
    np.testing.assert_array_equal(plan_steps, steps.next_state.bot_plan_steps)


@pytest.fixture(scope="module", params=[0, 4])
def recorded_matches(request):
    """Three matches in which agents start at different sizes and repeat random actions."""
    transitions = []
    for seed, size in enumerate((9, 300, 1000)):
        oracle, actions = Oracle(seed, thorns=request.param), np.zeros(3, int)
        for agent in range(3):
            oracle.place_player(agent, *oracle.rng.uniform(0, 500, 2), size + agent)
        for _ in range(300):
            sampled = oracle.rng.choice(13, 3, p=np.array([8] * 4 + [1] * 8 + [4]) / 44)
            actions = np.where(oracle.rng.random(3) < 0.3, sampled, actions)
            transitions.append(oracle.record_step(actions))
    return request.param, stack_batch(transitions)


def test_match_steps_agree_except_for_coincident_events(recorded_matches):
    thorn_count, transitions = recorded_matches
    mismatches = compare_steps(transitions, thorn_count)
    assert len(mismatches) <= 0.006 * len(transitions.reward), mismatches
    assert transitions.won.any() or thorn_count


def test_observations_and_state_match_the_bridge(recorded_matches):
    thorn_count, transitions = recorded_matches
    env = build_environment("jax_gobigger", thorns=thorn_count)

    @jax.jit
    def observe(state):
        snapshot = take_snapshot(state)
        return compute_observations(snapshot, 50), env.observe(encode_frame(snapshot))

    exact_obs, decoded = jax.device_get(observe(transitions.next_state))
    expected_obs = transitions.obs.transpose(2, 0, 1)
    np.testing.assert_allclose(decoded.state, transitions.global_state.T, atol=3e-4)
    # Rounding can move food across a cell's edge, or a view's integer corner by one.
    assert np.mean((np.abs(exact_obs - expected_obs) > 1e-4).any(-1)) < 0.002
    assert np.mean(np.abs(decoded.obs - expected_obs) > 1e-3) < 0.002


@pytest.mark.parametrize("thorn_count", [0, 4])
def test_mean_returns_of_random_and_bot_teams_agree(thorn_count):
    """Each pair of matches shares its start and uniform numbers, and is never synchronised."""
    first_states, last_states, inputs = [], [], []
    for seed in range(BATCH_SIZE):
        oracle, match_inputs = Oracle(seed, thorns=thorn_count), []
        first_states.append(oracle.export_state())
        for actions in oracle.rng.integers(13, size=(300, 3), dtype=np.int32):
            oracle.step_with_noise(actions)
            match_inputs.append((actions, oracle.noise))
        last_states.append(oracle.export_state())
        inputs.append(match_inputs)
    state = stack_batch(first_states)
    for step_inputs in zip(*inputs, strict=True):
        state = compile_step(thorn_count)(state, *stack_batch(step_inputs))[0]

    actual, expected = (
        np.sum(x.balls.size, 0).reshape(2, 3, -1).sum(1) - 27
        for x in (jax.device_get(state), stack_batch(last_states))
    )
    np.testing.assert_allclose(actual.mean(1), expected.mean(1), rtol=0.05)


def test_policy_trained_in_jax_is_evaluated_on_the_real_game(tmp_path):
    task = ["config=jax_gobigger_3v3_thorn", "env.match_time_s=4", "algo=iql"]
    assert train.main([*task, *SMALL_OVERRIDES, "total_steps=200", f"run_dir={tmp_path}"]) == 0
    real_task = ["config=gobigger_3v3_thorn", "env.match_time_s=4", "env.workers=1"]
    assert evaluate.main([f"run_dir={tmp_path}", "episodes=2", *real_task]) == 0
    (path,) = tmp_path.glob("evaluation-gobigger_3v3_thorn-*.json")
    assert json.loads(path.read_text())[0]["episode_length"] == 20

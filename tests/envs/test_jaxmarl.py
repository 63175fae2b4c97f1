import jax
import jax.numpy as jnp
import numpy as np
import pytest

from hsl_jax.errors import UserError
from tests.envs.helpers import compile_random_play

slow = pytest.mark.slow
BATTLE = {"task": "HeuristicEnemySMAX", "options": {"scenario": "3m"}}
GAMES = "tests.envs.jaxmarl_games"
SCENARIO = {"unit_types": [0, 2, 3], "num_allies": 2, "num_enemies": 1}


def select_variant(variant, **options):
    return {"task": f"{GAMES}.Counter", "options": {"variant": variant, **options}}


def select_battle(**options):
    return BATTLE | {"options": BATTLE["options"] | options}


def run_episode(env):
    """The observations and outcomes of three steps in which the agents take actions 0 and 2."""
    state, _ = env.reset_one(key := jax.random.key(0))
    results = []
    for _ in range(3):
        state, *result = env.step_one(state, jnp.array([0, 2]), key)
        results.append(result)
    return jax.tree.map(lambda *leaves: np.stack(leaves), *results)


@pytest.mark.parametrize(
    ("factory", "version", "reward"),
    [("make_scaled_game", 2, 10), ("make_logged_game", 2, 10), ("make_scaled_game", 1, 1)],
)
def test_wrappers_apply_from_version_2(make_env, factory, version, reward):
    env = make_env("jaxmarl", task=f"{GAMES}.{factory}", version=version)
    observations, outcomes = run_episode(env)
    assert env.spec.version == str(version)
    assert outcomes.reward.tolist() == [reward] * 3
    assert observations.obs[:, 0, 0].tolist() == [1, 2, 3]
    assert observations.available[:, 0, 1].tolist() == [False, True, True]
    assert outcomes.timed_out.tolist() == [False, False, True]


def test_episode_without_final_observation_is_terminal(make_env):
    _, outcomes = run_episode(make_env("jaxmarl", task=f"{GAMES}.AutoResetCounter"))
    assert outcomes.terminated.tolist() == [False, False, True]


def test_dictionary_observation_is_flattened_without_its_mask(make_env):
    observations, _ = run_episode(make_env("jaxmarl", **select_variant("dict_obs")))
    assert observations.obs[0].tolist() == [[7, 7, 1]] * 2
    assert observations.available[0].tolist() == [[False, True, True]] * 2


def test_state_that_step_promotes_to_float_is_not_truncated(make_env):
    observations, _ = run_episode(make_env("jaxmarl", **select_variant("promotes_state")))
    assert observations.obs[:, 0, 0].tolist() == [0.5, 1, 1.5]


@pytest.mark.parametrize(("version", "action_count"), [(2, 3), (1, 2)])
def test_stub_mask_is_ignored_from_version_2(make_env, version, action_count):
    env = make_env(
        "jaxmarl", **select_variant("stub_mask", names=["enemy_0", "b"]), version=version
    )
    assert env.spec.num_actions == action_count


@slow
def test_jaxnav_has_all_discrete_actions(make_env):
    options = {"act_type": "Discrete", "num_agents": 1, "max_steps": 2}
    assert make_env("jaxmarl", task="jaxnav", options=options).spec.num_actions == 15


@slow
def test_shared_rewards_option_makes_coin_game_cooperative(make_env):
    env = make_env("jaxmarl", task="coin_game", options={"shared_rewards": True}, max_steps=10)
    assert (env.spec.num_agents, env.spec.num_actions) == (2, 5)


def test_smax_accepts_list_options_and_a_scenario_mapping(make_env):
    sight_ranges = [6, 10, 10, 9, 8, 9]
    env = make_env(
        "jaxmarl", **select_battle(scenario=SCENARIO, unit_type_sight_ranges=sight_ranges)
    )
    assert (env.spec.num_agents, env.spec.num_actions) == (2, 6)
    assert env.game.env.unit_type_sight_ranges.tolist() == sight_ranges
    assert env.settings.label == "jaxmarl_heuristicenemysmax"


def test_wrapped_smax_reports_wins(make_env):
    env, key = make_env("jaxmarl", task=f"{GAMES}.make_logged_battle"), jax.random.key(0)
    assert env.spec.has_wins
    state, _ = jax.eval_shape(env.reset_one, key)
    _, observation, _ = jax.eval_shape(env.step_one, state, jnp.zeros(3, int), key)
    assert observation.available.shape == (3, 8)


@pytest.mark.parametrize(
    "settings",
    [
        {"task": "MPE_simple_spread_v3"},
        pytest.param({"task": "MPE_simple_speaker_listener_v4"}, marks=slow),
        pytest.param({"task": "overcooked", "options": {"layout": "coord_ring"}}, marks=slow),
        pytest.param({"task": "hanabi"}, marks=slow),
        pytest.param(BATTLE, marks=slow),
    ],
    ids=lambda settings: settings["task"],
)
def test_features_match_direct_calls(make_env, settings):
    env, key = make_env("jaxmarl", **settings), jax.random.key(3)
    game = env.game.env
    adapter_state, observation = env.reset_one(key)
    _, state = game.reset(key)
    for _ in range(3):
        actions = env.spec.num_actions - 1 - observation.available[:, ::-1].argmax(axis=1)
        adapter_state, observation, outcome = env.step_one(adapter_state, actions, key)
        obs, state, rewards, *_ = game.step_env(
            key, state, dict(zip(game.agents, actions, strict=True))
        )
    for row, agent in enumerate(game.agents):
        features, padding = np.split(observation.obs[row], [obs[agent].size])
        np.testing.assert_array_equal(features, obs[agent].ravel())
        assert not padding.any()
        if settings["task"] == "hanabi":
            legal = game.get_legal_moves(state)[agent]
        elif settings == BATTLE:
            legal = game.get_avail_actions(state)[agent]
        else:
            legal = np.arange(env.spec.num_actions) < game.action_space(agent).n
        np.testing.assert_array_equal(observation.available[row], legal)
    np.testing.assert_array_equal(
        observation.state, obs.get("world_state", observation.obs.ravel())
    )
    assert outcome.reward == pytest.approx(np.mean([rewards[agent] for agent in game.agents]))


@pytest.mark.parametrize(
    ("settings", "length"),
    [
        ({"task": "MPE_simple_spread_v3"}, 26),
        pytest.param({"task": "MPE_simple_spread_v3", "max_steps": 9}, 9, marks=slow),
        pytest.param({"task": "overcooked", "options": {"max_steps": 20}}, 20, marks=slow),
    ],
)
def test_step_limit_is_a_timeout(make_env, settings, length):
    play = compile_random_play(make_env("jaxmarl", **settings), 2)()
    assert play.compute_total(play.played).tolist() == [length] * 2
    assert play.outcomes.timed_out[length - 1].all()
    assert not play.compute_total(play.outcomes.terminated).any()


@slow
def test_battle_outcome_follows_surviving_units(make_env):
    env, key = make_env("jaxmarl", **BATTLE), jax.random.key(0)
    initial, observation = env.reset_one(key)
    assert np.abs(observation.state * env.state_scale).max() <= 1
    for allies, enemies, won in ((45, 0, True), (0, 45, False), (0, 0, False)):
        health = jnp.float32([allies] * 3 + [enemies] * 3)
        units = initial.game.state.replace(unit_health=health, unit_alive=health > 0)
        state = initial._replace(game=initial.game.replace(state=units))
        _, observation, outcome = env.step_one(state, jnp.full(3, 4), key)
        assert (outcome.terminated, outcome.timed_out, outcome.won) == (True, False, won)
        assert observation.alive.tolist() == [allies > 0] * 3


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"options": {"action_type": "Continuous"}}, "'MPE_simple_spread_v3' has continuous"),
        pytest.param({"task": "MPE_simple_tag_v3"}, "is not cooperative", marks=slow),
        pytest.param({"task": "jaxmarl.environments.CoinGame"}, "is not cooperative", marks=slow),
        pytest.param({"task": "storm_2p"}, "payoff_matrix differs between the agents", marks=slow),
        ({"max_steps": 50}, "max_steps=50 exceeds the 26-step limit"),
        (select_variant("opposed"), "'a' and 'b' have correlation -1.00"),
        (select_variant("wrong_mask"), "action mask whose size differs"),
        (select_variant("vector_reward"), "cannot run .*reshape"),
        (select_battle(unit_type_attacks=[9, 9]), "unit_type_attacks needs 6 values, not 2"),
        (select_battle(scenario=SCENARIO | {"num_allies": 9}), "unit_types needs 10 integers"),
        (select_battle(scenario={"marine": 3}), "unexpected keyword argument 'marine'"),
        ({"task": "SMAX"}, "Use HeuristicEnemySMAX"),
        ({"task": "hanabbi"}, "Did you mean 'hanabi'"),
        ({"task": "overcooked", "options": {"layout": "cramped"}}, "Did you mean 'cramped_room'"),
        ({"task": "overcooked", "options": {"colour": 1}}, "cannot make .*colour"),
    ],
)
def test_unsupported_task_is_rejected_in_one_line(make_env, settings, message):
    with pytest.raises(UserError, match=message) as error:
        _ = make_env("jaxmarl", **settings).spec
    assert "\n" not in str(error.value)

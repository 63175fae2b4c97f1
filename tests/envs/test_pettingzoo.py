import numpy as np
import pytest

from hsl_jax import load_config
from hsl_jax.envs.host.simulators.pettingzoo import PettingZooSimulator
from hsl_jax.errors import UserError
from tests.envs.helpers import compile_random_play, make_keys, make_settings, needs_pettingzoo

pytestmark = needs_pettingzoo

RELAY = "tests.envs.parallel_games.Relay"
CONFIGURABLE = "tests.envs.parallel_games.Configurable"


def make_simulator(**settings):
    simulator = PettingZooSimulator(make_settings("pettingzoo", **settings))
    simulator.check()
    return simulator


def select_variant(variant, **options):
    return {"task": CONFIGURABLE, "options": {"variant": variant, **options}}


def run_episode(simulator, actions):
    simulator.reset(seed=0)
    return [simulator.step(actions) for _ in range(4)]


def test_bridged_environment_matches_direct_calls(make_env):
    from mpe2 import simple_spread_v4

    env = make_env("pettingzoo", workers=1, options={"N": 2, "max_cycles": 6})
    play = compile_random_play(env, 1)()
    reference = simple_spread_v4.parallel_env(N=2, max_cycles=6)
    reference.reset(seed=int(env.derive_seeds(make_keys(1))[0]))
    for time in range(6):
        actions = dict(zip(reference.agents, play.actions[time, 0], strict=True))
        obs, rewards, *_ = reference.step(actions)
        np.testing.assert_array_equal(play.frames["obs"][time, 0], list(obs.values()))
        np.testing.assert_array_equal(play.frames["state"][time, 0], reference.state())
        assert play.outcomes.reward[time, 0] == pytest.approx(np.mean(list(rewards.values())))
    assert play.outcomes.timed_out[:, 0].tolist() == [False] * 5 + [True]
    assert not play.outcomes.terminated.any()
    assert play.frames["alive"].all()


def test_heterogeneous_agents_are_padded_masked_and_removed():
    simulator = make_simulator(task=RELAY, max_steps=9)
    arrays = simulator.reset(seed=0)
    assert arrays["obs"].tolist() == [[1, 0, 0, 0, 0], [0, 7, 0, 0, 0]]
    assert arrays["state"].tolist() == arrays["obs"].ravel().tolist()
    assert arrays["available"].tolist() == [[0, 1, 0], [0, 1, 1]]
    steps = run_episode(simulator, [1, 2])
    assert [step.reward for step in steps] == [6.5, 6.5, 1, 1]
    assert [step.terminated for step in steps] == [False, False, False, True]
    for step in steps[1:3]:
        assert step.view["alive"] == [False, True]
        assert step.view["available"][0].tolist() == [1, 0, 0]
        assert not step.view["obs"][0].any()


@pytest.mark.parametrize(("version", "return_if_leaving"), [(2, 2), (1, 3.5)])
def test_reward_denominator_is_fixed_from_version_2(version, return_if_leaving):
    simulator = make_simulator(task=CONFIGURABLE, version=version)
    returns = [sum(step.reward for step in run_episode(simulator, [0, b])) for b in (0, 1)]
    assert returns == pytest.approx([2.4, return_if_leaving])
    assert simulator.spec.version == str(version)


def test_truncation_bootstraps_by_default():
    assert load_config("env=pettingzoo").bootstrap_timeouts


@pytest.mark.parametrize("variant", ["", "keeps_agents"])
def test_truncation_keeps_only_truncated_agents_alive(variant):
    simulator = make_simulator(**select_variant(variant))
    simulator.reset(seed=0)
    steps = [simulator.step([0, int(time == 3)]) for time in range(4)]
    assert [step.timed_out for step in steps] == [False, False, False, True]
    assert (steps[-1].terminated, steps[-1].view["alive"]) == (False, [True, False])


def test_dictionary_state_keeps_its_layout_when_an_agent_leaves():
    simulator = make_simulator(**select_variant("dict_state"))
    assert simulator.reset(seed=0)["state"].tolist() == [1, 1, 1, 1, 0]
    assert simulator.step([0, 1]).view["state"].tolist() == [1, 1, 0, 0, 1]


@pytest.mark.parametrize("variant", ["undeclared_mask", "integer_space", "state_attribute"])
def test_observation_values_are_unchanged(variant):
    arrays = make_simulator(**select_variant(variant)).reset(seed=0)
    assert (arrays["obs"].tolist(), arrays["state"].tolist()) == ([[0.5], [0.5]], [0.5, 0.5])
    assert arrays["available"].tolist() == [[True, variant != "undeclared_mask"]] * 2


def test_agent_names_do_not_decide_cooperation():
    assert make_simulator(**select_variant("", names=["blue_0", "enemy_0"])).spec.num_agents == 2


def test_inner_max_cycles_is_the_step_limit():
    task = "pettingzoo.butterfly.cooperative_pong_v6"
    settings = make_settings("pettingzoo", task=task, options={"max_cycles": 10})
    assert PettingZooSimulator(settings).spec.max_steps == 10


def test_render_requires_render_mode():
    settings = {"task": "mpe2.simple_v3", "max_steps": 2}
    with pytest.raises(UserError, match="render_mode"):
        make_simulator(**settings).render()
    assert make_simulator(**settings, options={"render_mode": "rgb_array"}).render().shape[-1] == 3


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"options": {"continuous_actions": True}}, "simple_spread_v4' has continuous actions"),
        ({"task": "mpe2.simple_push_v3"}, "simple_push_v3' is not cooperative"),
        ({"max_steps": 50}, "max_steps=50 exceeds the 25-step limit"),
        (select_variant("zero_sum"), "rewards sum to zero"),
        (select_variant("opposed"), "'a' and 'b' have correlation -1.00"),
        (select_variant("nan_reward"), "reward that is not finite"),
        (select_variant("raises"), "cannot run .*KeyError"),
        (select_variant("unknown_agent"), "not in possible_agents"),
        (select_variant("wrong_size"), "has size 2; its space has 1"),
        (select_variant("wrong_mask"), "action_mask has size 1; the action space has 2"),
        (select_variant("no_final_observation"), "no observations for the truncated agents"),
        ({"task": RELAY}, "Set env.max_steps"),
        ({"task": "mpe2.simple_spread_v4.env"}, "not a PettingZoo parallel environment"),
        ({"task": "mpe2.no_such_game"}, "cannot import .*no_such_game"),
        ({"options": {"colour": 1}}, "colour"),
    ],
)
def test_unsupported_task_is_rejected_in_one_line(settings, message):
    with pytest.raises(UserError, match=message) as error:
        make_simulator(**settings)
    assert "\n" not in str(error.value)

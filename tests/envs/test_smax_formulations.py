"""The accelerator formulations, run on the CPU, against the CPU formulations."""

import jax
import numpy as np
import pytest

from tests.envs.smax_helpers import (
    make_smax,
    sample_initial_states,
    select_random_actions,
    use_accelerator_formulations,
)

EPISODE_COUNT = 16
SCENARIOS = [
    {"map": "MMM2"},
    pytest.param({"map": "corridor"}, marks=pytest.mark.slow),
    pytest.param({"map": "smacv2_5_units"}, marks=pytest.mark.slow),
    pytest.param({"map": "27m_vs_30m"}, marks=pytest.mark.slow),
    pytest.param({"allies": {"marine": 1}, "enemies": {"zealot": 1}}, marks=pytest.mark.slow),
]


def compile_transition(env, state, keys):
    def compute_transition(state, keys):
        active = np.ones(EPISODE_COUNT, bool)
        observation = env.observe(state.to_frame())
        actions = select_random_actions(env, state, observation.available, keys[0])
        state, _, outcome = env.step(state, actions, keys, active)
        return state, outcome, observation, env.reset(keys, active)[0]

    return jax.jit(compute_transition).lower(state, keys).compile()


@pytest.mark.parametrize("settings", SCENARIOS, ids=str)
def test_transitions_match_the_cpu_formulation(settings):
    env = make_smax(**settings)
    state = initial = sample_initial_states(env, EPISODE_COUNT)
    keys = jax.random.split(jax.random.key(1), (30, EPISODE_COUNT))
    cpu_transition = compile_transition(env, state, keys[0])
    with use_accelerator_formulations():
        accelerator_transition = compile_transition(env, state, keys[0])
    assert " scatter(" in cpu_transition.as_text()
    assert " scatter(" not in accelerator_transition.as_text()

    for step_keys in keys:
        expected = jax.device_get(cpu_transition(state, step_keys))
        actual = jax.device_get(accelerator_transition(state, step_keys))
        state = expected[0]
        # Collisions in a crowd amplify rounding errors in the positions.
        error = np.hypot(actual[0].x - state.x, actual[0].y - state.y)
        assert error.max() < 0.05 and np.quantile(error, 0.95) < 1e-4
        actual = actual[0]._replace(x=state.x, y=state.y), *actual[1:]
        for pair in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
            np.testing.assert_allclose(*(np.float64(leaf) for leaf in pair), atol=1e-4, rtol=0)
    assert (state.health < initial.health).any()


def test_step_lowers_for_cuda_without_control_flow_or_scatters_under_vmap():
    env = make_smax(map="MMM2")
    keys = jax.random.split(jax.random.key(0), (2, 3))
    active = np.ones((2, 3), bool)
    state = jax.eval_shape(jax.vmap(env.reset), keys, active)[0]
    actions = np.zeros((2, 3, env.spec.num_agents), np.int32)
    traced = jax.jit(jax.vmap(env.step)).trace(state, actions, keys, active)
    text = traced.lower(lowering_platforms=("cuda",)).as_text()
    assert "stablehlo.while" not in text and "stablehlo.scatter" not in text


def test_visibility_spans_several_words():
    env = make_smax(map="27m_vs_30m")
    state, ally_count = sample_initial_states(env, 2), env.map.num_allies
    x, y, health = np.random.default_rng(0).uniform(0, 20, (3, *state.x.shape)).astype(np.float32)
    health *= health > 4
    frame = state._replace(x=x, y=y, health=health).to_frame()
    obs = np.asarray(jax.jit(env.observe)(frame).obs)
    for agent in range(ally_count):
        visible = (np.hypot(x - x[agent], y - y[agent]) < 9) & (health > 0) & (health[agent] > 0)
        expected = np.delete(visible * (x - x[agent]) / 9, agent, axis=0).T
        np.testing.assert_allclose(obs[:, agent, 1:-10:13], expected, atol=1e-6)

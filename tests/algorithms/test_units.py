"""Agents that read units as sets."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from hsl_jax import UserError, load_config
from hsl_jax.networks.agent import QAgent
from hsl_jax.registry import ALGORITHMS
from hsl_jax.steps import first_inputs
from tests.algorithms.reference import apply_linear, relu, unroll_trunk
from tests.support import SMALL_OVERRIDES, make_algorithm, make_small_config

# Healers have more target slots than there are enemies.
OVERRIDES = ("env.allies={marine:2,medivac:2}", "env.enemies={zealot:3}", "network.unit_embed=6")
AGENT_COUNT, ENEMY_COUNT, UNIT_SIZE, FIRST_TARGET = 4, 3, 14, 5


@pytest.fixture(scope="module")
def qmix_setup():
    return make_algorithm(load_config("algo=qmix", *SMALL_OVERRIDES, *OVERRIDES))


def test_q_values_match_reference(qmix_setup):
    env, algorithm, model = qmix_setup
    obs = np.random.default_rng(0).normal(size=(AGENT_COUNT, env.spec.obs_size)).astype(np.float32)
    weights = model.params["main"]["agent"]
    inputs = first_inputs(env.spec)._replace(obs=obs[None])
    _, q = jax.jit(QAgent(algorithm.units).apply)(weights, algorithm.init_hidden(1), inputs)

    net = jax.device_get(weights["params"])
    pools, scorer = net["trunk"]["units"], net["targets"]["features"]
    for agent, observation in enumerate(obs):
        blocks = list(
            observation[: (AGENT_COUNT - 1 + ENEMY_COUNT) * UNIT_SIZE].reshape(-1, UNIT_SIZE)
        )
        allies, enemies = blocks[: AGENT_COUNT - 1], blocks[AGENT_COUNT - 1 :]
        x = [
            sum(relu(apply_linear(pools["allies"], unit)) for unit in allies),
            sum(relu(apply_linear(pools["enemies"], unit)) for unit in enemies),
            observation[len(blocks) * UNIT_SIZE :],
            np.zeros(env.spec.num_actions),
            np.eye(AGENT_COUNT)[agent],
        ]
        history = unroll_trunk(net["trunk"], np.concatenate(x)[None, None])[0, 0]
        expected = apply_linear(net["head"], history)
        empty_slot = np.zeros(UNIT_SIZE)
        targets = (
            [*allies[:agent], empty_slot, *allies[agent:]] if agent >= 2 else [*enemies, empty_slot]
        )
        for slot, unit in enumerate(targets):
            joint = relu(apply_linear(scorer["query"], history) + apply_linear(scorer["key"], unit))
            expected[FIRST_TARGET + slot] += joint @ net["targets"]["weights"]
        np.testing.assert_allclose(q[0, agent], expected, atol=1e-5)


def test_targets_match_engine_attack_and_heal_targets(qmix_setup):
    env, algorithm, _ = qmix_setup
    state, _ = env.reset(jax.random.split(jax.random.key(0), 1), jnp.ones(1, bool))
    # All units share one position, and each unit's health encodes its index.
    units, centre = np.arange(AGENT_COUNT + ENEMY_COUNT)[:, None], 0 * state.x + 16
    state = state._replace(x=centre, y=centre, health=state.health * (units + 1) / 10)
    inputs = first_inputs(env.spec)._replace(obs=env.observe(state.to_frame()).obs)
    targets = np.round(10 * algorithm.units.get_targets(inputs)[0, :, :, 0]) - 1
    assert targets.tolist() == [[4, 5, 6, -1], [4, 5, 6, -1], [0, 1, -1, 3], [0, 1, 2, -1]]


def test_unit_embed_without_unit_layout_is_rejected():
    with pytest.raises(UserError, match=r"Set network\.unit_embed=0"):
        make_algorithm(make_small_config("Noise", "network.unit_embed=8"))


@pytest.mark.parametrize("name", ALGORITHMS)
def test_tuned_recipe_uses_unit_sets_and_paper_recipe_does_not(name):
    def format_parameter_paths(recipe):
        config = load_config("config=smax_3s5z_vs_3s6z", f"algo={name}", f"recipe={recipe}")
        paths = jax.tree.leaves_with_path(make_algorithm(config)[2].params)
        return "".join(jax.tree_util.keystr(path) for path, _ in paths)

    tuned, paper = format_parameter_paths("tuned"), format_parameter_paths("paper")
    for layer in ("'allies'", "'enemies'", "'query'"):
        assert layer in tuned and layer not in paper

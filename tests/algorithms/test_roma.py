import itertools
from statistics import NormalDist

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from hsl_jax import load_config
from hsl_jax.algorithms.roma.networks import Gaussian, RoleTerms
from hsl_jax.algorithms.roma.regularisers import (
    compute_identifiability_loss,
    compute_specialisation_loss,
)
from hsl_jax.steps import first_inputs
from tests.algorithms import reference
from tests.support import make_algorithm, make_small_config

pytestmark = pytest.mark.usefixtures("hash_prng")


@pytest.fixture(scope="module")
def roma_setup():
    overrides = ("algo=roma", "recipe=paper", "algo.kl_scale=0.3", "algo.entropy_scale=0.1")
    return make_algorithm(make_small_config("Noise", *overrides))


def apply_block(weights, x):
    x = reference.apply_linear(weights["hidden"], x)
    x = (x - x.mean(axis=-1, keepdims=True)) / np.sqrt(x.var(axis=-1, keepdims=True) + 1e-5)
    x = x * weights["norm"]["scale"] + weights["norm"]["bias"]
    x = np.where(x > 0, x, 0.01 * x)
    return reference.apply_linear(weights["output"], x) if "output" in weights else x


def predict_gaussian(weights, x):
    """The mean and the standard deviation."""
    output = apply_block(weights, x)
    return output[..., :3], np.sqrt(np.maximum(np.exp(output[..., 3:]), 0.002))


def apply_agent(agent, inputs, noise):
    history = reference.unroll_trunk(agent["trunk"], inputs)
    p = predict_gaussian(agent["encoder"], inputs)
    q = predict_gaussian(
        agent["posterior"], np.concatenate([reference.shift_history(history), inputs], axis=-1)
    )
    role = p[0] + p[1] * noise
    code = np.concatenate(
        [apply_block(agent["decoder"], role), np.ones((len(role), 3, 1))], axis=-1
    )
    kernel = np.einsum("tng,hga->tnha", code, agent["head"]["kernel"].reshape(-1, 17, 4))
    bias = code @ agent["head"]["bias"].reshape(17, 4)
    return np.einsum("tnh,tnha->tna", history, kernel) + bias, role, p, q


def compute_regularisers(agent, role, p_mean, p_std, q_mean, q_std):
    entropy = np.log(p_std * np.sqrt(2 * np.pi * np.e))
    kl = np.log(q_std / p_std) + (p_std**2 + (p_mean - q_mean) ** 2) / (2 * q_std**2) - 0.5
    m, d = np.zeros((2, 3, 3))
    for i, j in itertools.product(range(3), repeat=2):
        densities = [NormalDist(q_mean[i, k], q_std[i, k]).pdf(role[j, k]) for k in range(3)]
        m[i, j] = np.mean(np.maximum(np.log(densities) + 13.9, -13.9))
        d[i, j] = abs(apply_block(agent["dissimilarity"], np.append(role[i], role[j]))[0])
    m, d = ((x - x.min()) / np.ptp(x) for x in (m, d))
    identifiable = np.log1p(np.exp((0.1 * entropy.sum() + 0.3 * kl.sum()) / 3))
    return identifiable, 1e-3 * np.mean(d - np.minimum(m + d, 1))


def test_losses_match_reference(roma_setup):
    env, roma, model = roma_setup
    stored, episodes = reference.make_random_episodes(env.spec)
    keys = jax.vmap(jax.random.fold_in, (None, 0))(jax.random.key(0), np.arange(8 * len(episodes)))
    noises = np.reshape(jax.vmap(lambda key: jax.random.normal(key, (3, 3)))(keys), (-1, 8, 3, 3))
    agents, mixers = (reference.get_weights(model, "main", name) for name in ("agent", "mixer"))
    assert len(mixers[0]["w_1"]) == len(mixers[0]["w_2"]) == 1

    errors, regularisers = [], []
    for e, noise in zip(episodes, noises, strict=True):
        (values, role, p, q), (target_values, *_) = (
            apply_agent(agent, e.build_inputs(), noise[: e.length + 1]) for agent in agents
        )
        errors += reference.compute_qmix_errors(
            e, mixers, values, target_values, e.action, e.available
        )
        steps = list(zip(role, *p, *q, strict=True))[:-1]
        regularisers += [compute_regularisers(agents[0], *step) for step in steps]

    identifiable, specialised = np.mean(regularisers, axis=0)
    expected = {
        "td": reference.compute_mean_square(errors),
        "identifiability": identifiable,
        "specialisation": specialised,
    }
    terms = reference.compute_losses(roma.losses, roma, env, model, stored).terms
    assert terms == pytest.approx(expected, rel=1e-3)


def test_regularisers_at_extreme_inputs():
    near, far = (Gaussian(np.full((2, 1), x), np.full((2, 1), 0.002)) for x in (0.0, 1e3))
    assert jax.jit(compute_identifiability_loss)(near, near, 0, 1) == pytest.approx(np.log(2))
    assert jax.jit(compute_identifiability_loss)(near, far, 0, 1) == 2000

    def compute_loss(role, dissimilarity):
        posterior = Gaussian(role, jnp.full(role.shape, 0.002))
        return compute_specialisation_loss(RoleTerms(role, posterior, posterior, dissimilarity))

    # Two distant roles give m = I. The loss is -0.5 if d = 1 - m, and 0 if d = m.
    compute_loss_and_gradients = jax.jit(jax.value_and_grad(compute_loss, (0, 1)))
    assert compute_loss_and_gradients(np.array([[0.0], [9.0]]), 1 - np.eye(2))[0] == pytest.approx(
        -0.5
    )
    assert compute_loss_and_gradients(np.array([[0.0], [9.0]]), np.eye(2))[0] == pytest.approx(0)
    single_agent = compute_loss_and_gradients(np.ones((1, 1)), np.ones((1, 1)))
    assert all(np.isfinite(x).all() for x in jax.tree.leaves(single_agent))


def test_greedy_actions_are_stochastic_and_independent_across_episodes(roma_setup):
    env, roma, model = roma_setup
    model = model._replace(params=jax.tree.map(lambda x: 3 * np.asarray(x), model.params))
    inputs, keys = first_inputs(env.spec, 200), jax.random.split(jax.random.key(0), 200)

    @jax.jit
    def act(obs):
        return roma.act(model, roma.init_hidden(200), inputs._replace(obs=obs), keys, 0.0)[1].action

    obs = np.ones((200, 3, 5))
    actions = np.asarray(act(obs))
    assert len(np.unique(actions, axis=0)) > 1
    obs[100:] = -50
    np.testing.assert_array_equal(np.asarray(act(obs))[:100], actions[:100])


def test_paper_recipe_matches_authors_settings():
    config = load_config(config="smac_mmm2", algo="roma")
    algo = config.algo
    assert (config.num_envs, config.batch_size / config.replay_ratio) == (8, 8)
    assert (algo.kl_scale, algo.entropy_scale, algo.specialisation_scale) == (1e-4, 1e-4, 1e-3)
    assert (algo.role_size, config.epsilon.anneal_steps) == (3, 50_000)

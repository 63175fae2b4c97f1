"""QMIX against an independent NumPy implementation, and against known values."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from hsl_jax.data.packing import Tiling
from hsl_jax.steps import first_inputs
from hsl_jax.training.flat_params import flatten_model, unflatten_model
from hsl_jax.training.loop import TrainingLoop, make_collector
from hsl_jax.training.metrics import MetricAccumulator
from tests.support import (
    collect_test_episodes,
    make_algorithm,
    make_replay,
    make_small_config,
    make_trainer,
    select_seed,
)

pytestmark = pytest.mark.usefixtures("hash_prng")


# The reference is analytic in its weights, so a complex step gives its exact derivatives.
def relu(x):
    return np.where(x.real > 0, x, 0)


def absolute(x):
    return np.where(x.real > 0, x, -x)


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def apply_linear(layer, x):
    kernel = np.concatenate([layer[name] for name in sorted(layer) if name != "bias"])
    return x @ kernel + layer["bias"]


def apply_two_layers(layers, x):
    return apply_linear(layers["layer_1"], relu(apply_linear(layers["layer_0"], x)))


def compute_q_values(weights, obs, actions):
    trunk, gru = weights["trunk"], weights["trunk"]["gru"]
    h, last, result = np.zeros((3, 4)), np.zeros((3, 4)), []
    for t, observation in enumerate(obs):
        x = relu(
            apply_linear(trunk["encoder"], np.concatenate([observation, last, np.eye(3)], axis=1))
        )
        i, j = apply_linear(gru["input"], x), h @ gru["hidden_kernel"] + gru["hidden_bias"]
        r, z = sigmoid(i[:, :4] + j[:, :4]), sigmoid(i[:, 4:8] + j[:, 4:8])
        h = (1 - z) * np.tanh(i[:, 8:] + r * j[:, 8:]) + z * h
        result.append(apply_linear(weights["head"], h))
        last = np.eye(4)[actions[min(t, len(actions) - 1)]]
    return result


def apply_mixer(weights, q, state):
    w_1 = absolute(apply_two_layers(weights["w_1"], state)).reshape(3, -1)
    hidden = q @ w_1 + apply_linear(weights["b_1"], state)
    hidden = np.where(hidden.real > 0, hidden, np.exp(hidden) - 1)
    return (
        hidden @ absolute(apply_two_layers(weights["w_2"], state))
        + apply_two_layers(weights["value"], state)[0]
    )


def compute_reference_loss(online, target, episodes, reward_scale):
    errors, agents, frames = [], np.arange(3), episodes.frames
    for e, length in enumerate(episodes.length):
        obs, actions = frames.obs[e, : length + 1], episodes.decisions.action[e]
        q = compute_q_values(online["agent"]["params"], obs, actions)
        target_q = compute_q_values(target["agent"]["params"], obs, actions)
        for t in range(length):
            best = np.where(frames.available[e, t + 1], q[t + 1].real, -np.inf).argmax(axis=1)
            next_value = apply_mixer(
                target["mixer"]["params"], target_q[t + 1][agents, best], frames.state[e, t + 1]
            )
            bootstraps = t + 1 < length or episodes.timed_out[e]
            y = reward_scale * episodes.reward[e, t] + 0.99 * bootstraps * next_value
            errors.append(
                apply_mixer(online["mixer"]["params"], q[t][agents, actions[t]], frames.state[e, t])
                - y
            )
    return np.mean(np.array(errors) ** 2)


def test_one_update_matches_reference():
    sizes = "network.hidden=4 network.mixer_embed=2 network.hypernet=3 batch_size=6 buffer_size=6"
    config = make_small_config(
        "Noise", "algo=qmix", "recipe=paper", "reward_scale=10", *sizes.split()
    )
    env, algorithm, model = make_algorithm(config)
    episodes, _ = collect_test_episodes(env, algorithm, model, 6)
    episodes = episodes._replace(timed_out=episodes.length == env.spec.max_steps)
    assert episodes.timed_out.any() and not episodes.timed_out.all()

    loop = TrainingLoop(
        make_collector(env, algorithm, Tiling(2, 4, 8)), jnp.int32(0), MetricAccumulator()
    )

    @jax.jit
    def apply_update(model):
        state = loop.init()
        state = state._replace(
            model=flatten_model(model), learner=state.learner._replace(stored_count=6)
        )
        state = loop.learner.update(state, make_replay(episodes))
        return state._replace(model=unflatten_model(state.model))

    after = jax.device_get(apply_update(model))

    online, target = jax.tree.map(np.float64, (model.params["main"], model.target["main"]))
    leaves, structure = jax.tree.flatten(online)
    flat, ends = np.concatenate([x.ravel() for x in leaves]), np.cumsum([x.size for x in leaves])

    def compute_loss(vector):
        parts = [
            p.reshape(x.shape) for p, x in zip(np.split(vector, ends[:-1]), leaves, strict=True)
        ]
        return compute_reference_loss(jax.tree.unflatten(structure, parts), target, episodes, 10)

    gradient = np.array(
        [compute_loss(flat + 1e-20j * unit).imag / 1e-20 for unit in np.eye(len(flat))]
    )
    assert np.linalg.norm(gradient) > 10
    gradient *= 10 / np.linalg.norm(gradient)
    step = -5e-4 * gradient / (np.sqrt(0.01 * gradient**2) + 1e-5)

    actual = np.concatenate([x.ravel() for x in jax.tree.leaves(after.model.params)])
    (mean_square,) = jax.tree.leaves(after.optimizers)
    assert loop.metrics.compute_means(after.totals)["loss_td"] == pytest.approx(
        compute_loss(flat), rel=1e-5
    )
    np.testing.assert_allclose(mean_square, 0.01 * gradient**2, rtol=1e-3, atol=1e-12)
    np.testing.assert_allclose(actual - flat, step, rtol=1e-3, atol=1e-6)
    jax.tree.map(np.testing.assert_array_equal, after.model.target, model.target)


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        (["algo=vdn"], [0.9, 1.0]),
        (["algo=iql", "env.endless=true"], [10, 10]),
        (["algo=iql", "env.endless=true", "bootstrap_timeouts=false"], [4.0951, 3.439]),
    ],
    ids=["termination", "bootstrapped_timeout", "terminal_timeout"],
)
@pytest.mark.parametrize("sequence_length", [None, 3])
def test_values_converge_to_known_answer(overrides, expected, sequence_length):
    overrides = ("gamma=0.9", "lr=3e-3", "target.tau=0.2", "devices.count=1", *overrides)
    config = make_small_config("Chain", *overrides, sequence_length=sequence_length)
    trainer = make_trainer(config)
    state = trainer.train(trainer.init(), 15_000)
    _, algorithm, _ = make_algorithm(config)
    weights = select_seed(state.seeds.model.params["main"]["agent"], 0)
    first = first_inputs(algorithm.spec)._replace(obs=jnp.array([[[1.0, 0.0]]]))
    second = first._replace(
        obs=first.obs if config.env.endless else first.obs[..., ::-1],
        last_action=first.last_action + 1,
        time=first.time + 1,
    )
    apply = jax.jit(algorithm.agent.apply)
    hidden, q_0 = apply(weights, algorithm.init_hidden(1), first)
    _, q_1 = apply(weights, hidden, second)
    assert [q_0.item(), q_1.item()] == pytest.approx(expected, rel=0.02)

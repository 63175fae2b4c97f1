import dataclasses
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from hsl_jax import load_config
from hsl_jax.algorithms.qplex import QPLEX
from hsl_jax.algorithms.qplex.networks import DuelingInputs
from hsl_jax.envs.base import EnvSpec, SingleEnvironment
from tests.algorithms import reference
from tests.games import Noise, make_outcome, make_shared_observation
from tests.support import make_algorithm, make_episode_config, make_small_config, make_trainer

PAYOFF = np.array([[8, -12, -12], [-12, 6, 0], [-12, 0, 6]])


class Matrix(SingleEnvironment):
    """The optimal joint action is (0, 0), but action 0 is the worst with a random partner."""

    spec = EnvSpec(2, 3, obs_size=1, state_size=1, max_steps=1)

    def reset_one(self, key):
        return (), make_shared_observation(self.spec, jnp.ones(1))

    def step_one(self, state, actions, key):
        reward = jnp.asarray(PAYOFF)[actions[0], actions[1]]
        return *self.reset_one(key), make_outcome(reward, terminated=True)


class Blocks(Noise):
    spec = dataclasses.replace(Noise.spec, ally_state_size=2)


def apply_mixer(mixer, q, available, action, state):
    """Q_tot, and the sum over heads of the mean squared logit."""
    attention, chosen = mixer["weights"], reference.gather(q, action)
    keys = reference.apply_linear(attention["key"], np.column_stack([state.reshape(3, 2), chosen]))
    hidden = reference.relu(reference.apply_linear(attention["query_hidden"]["first"], state))
    head_weights = np.abs(reference.apply_mlp(attention["head_weight"], state))
    w, penalty = 0, 0
    for head, (key, h) in enumerate(zip(np.split(keys, 4, 1), np.split(hidden, 4), strict=True)):
        logits = key @ reference.apply_linear(attention[f"query_{head}"], h)
        w = w + head_weights[head] * reference.softmax(logits / np.sqrt(8))
        penalty += np.mean(logits**2)

    joint = np.concatenate([state, np.eye(4)[action].ravel()])
    f, g, u = (
        reference.apply_linear(mixer[name]["first"], x).reshape(4, -1)
        for name, x in (("f", state), ("g", state), ("u", joint))
    )
    importance = np.sum(np.abs(f) * reference.sigmoid(g) * reference.sigmoid(u), axis=0)
    max_q = reference.gather(q, reference.masked_argmax(q, available))
    value = w @ max_q + reference.apply_mlp(attention["value"], state)[0]
    return value + importance @ (w * (chosen - max_q)), penalty


def test_losses_match_reference():
    overrides = ("algo=qplex", "td_lambda=0", "algo.weighted_heads=true", "algo.q_in_keys=true")
    env, qplex, model = make_algorithm(
        make_small_config("Noise", f"env={__name__}.Blocks", *overrides)
    )
    stored, episodes = reference.make_random_episodes(env.spec)
    mixer, target_mixer = reference.get_weights(model, "main", "mixer")

    def compute_step_losses(e):
        q, target_q = (
            reference.compute_q_values(w, e.build_inputs())
            for w in reference.get_weights(model, "main", "agent")
        )
        best = reference.masked_argmax(q, e.available)
        online = [
            apply_mixer(mixer, q[t], e.available[t], e.action[t], e.state[t])
            for t in range(e.length)
        ]
        errors = e.compute_td_errors(
            lambda t: online[t][0],
            lambda t: apply_mixer(target_mixer, target_q[t], e.available[t], best[t], e.state[t])[
                0
            ],
        )
        return np.column_stack([np.square(errors), [0.001 * penalty for _, penalty in online]])

    td, attention = np.concatenate([compute_step_losses(e) for e in episodes]).mean(axis=0)
    terms = reference.compute_losses(qplex.losses, qplex, env, model, stored).terms
    assert terms == pytest.approx({"td": td, "attention": attention}, rel=1e-4)


@pytest.mark.parametrize(
    ("spec", "overrides"),
    [
        (Blocks.spec, ["algo.weighted_heads=true"]),
        (Noise.spec, []),
        (Noise.spec, ["algo.attention=false", "algo.kernel_layers=3", "algo.kernels=2"]),
    ],
    ids=["attention", "no_blocks", "mlp"],
)
def test_joint_argmax_equals_individual_argmaxes(spec, overrides):
    qplex = QPLEX(make_small_config("Noise", "algo=qplex", *overrides), spec)
    rng, shapes = np.random.default_rng(0), jax.eval_shape(qplex.init_mixer, jax.random.key(0))
    joint = np.array(list(itertools.product(range(4), repeat=3)))

    @jax.jit
    def compute_values_and_gradients(mixer, chosen, advantage, states):
        def compute_values(chosen, advantage):
            return qplex.mixer.apply(mixer, DuelingInputs(chosen, advantage, 1.0 * joint), states)[
                :, 0
            ]

        result, pullback = jax.vjp(compute_values, chosen, advantage)
        return result, *pullback(jnp.ones_like(result))

    for _ in range(20):
        mixer = jax.tree.map(lambda x: rng.uniform(-0.5, 0.5, x.shape), shapes)
        q, states = rng.normal(size=(3, 4)), np.tile(rng.normal(size=6), (len(joint), 1))
        chosen = q[np.arange(3), joint]
        values, q_gradient, advantage_gradient = jax.device_get(
            compute_values_and_gradients(mixer, chosen, chosen - q.max(axis=1), states)
        )
        assert list(joint[values.argmax()]) == list(q.argmax(axis=1))
        assert (q_gradient > 0).all() and not advantage_gradient.any()


@pytest.mark.parametrize(
    ("preset", "weighted_heads", "q_in_keys"),
    [
        ("smac_mmm2", True, True),
        ("smac_3s5z_vs_3s6z", True, False),
        ("smac_corridor", False, False),
    ],
)
def test_paper_recipe_matches_authors_settings(preset, weighted_heads, q_in_keys):
    config = load_config(config=preset, algo="qplex")
    algo = config.algo
    assert (algo.weighted_heads, algo.q_in_keys) == (weighted_heads, q_in_keys)
    assert (algo.attention, algo.heads, algo.kernels, algo.kernel_layers) == (True, 4, 4, 1)
    assert (config.replay_ratio / config.batch_size, config.learning_starts) == (2, 100)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("algo", "solves"),
    [("qplex algo.attention=false algo.kernel_layers=3 algo.kernels=2", True), ("qmix", False)],
    ids=["qplex", "qmix"],
)
def test_only_qplex_solves_non_monotonic_game(algo, solves):
    """QPLEX leaves the local optimum only as lambda grows, over thousands of updates."""
    overrides = f"""env={__name__}.Matrix algo={algo} seeds=2 epsilon.end=1 optimizer=rmsprop
        lr=6e-3 network.hypernet=32 num_envs=32 batch_size=32 buffer_size=5000 replay_ratio=16"""
    trainer = make_trainer(make_episode_config("Noise", *overrides.split()))
    model = trainer.train(trainer.init(), 16_000).seeds.model
    totals, _ = trainer.evaluate(model, 0, 0, 1)
    assert [payoff == 8 for payoff in totals.total_reward.tolist()] == [solves] * 2


@pytest.mark.parametrize(
    ("algo", "preset"),
    [("qplex", "smac_mmm2"), ("cds", "smac_mmm2"), ("cds", "grf_corner"), ("qmix", "smac_mmm2")],
)
def test_paper_recipe_copies_target_every_200_updates(algo, preset):
    config = load_config(config=preset, algo=algo, recipe="paper")
    assert config.target.interval * config.replay_ratio / config.batch_size == 200

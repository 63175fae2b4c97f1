import jax
import jax.numpy as jnp
import numpy as np
import pytest

from hsl_jax import load_config
from hsl_jax.algorithms.base import Progress
from hsl_jax.algorithms.cds.algorithm import compute_action_diversity
from tests.algorithms import reference
from tests.support import make_algorithm, make_episode_batch, make_small_config, make_trainer

pytestmark = pytest.mark.usefixtures("hash_prng")

OVERRIDES = ["algo=cds", "algo.mixer=qmix", "algo.predictor_hidden=8", "td_lambda=0"]


def apply_all_heads(agent, episode):
    """The histories, the shared head's values, and [t, i, j]: head j on history i."""
    history = reference.unroll_trunk(agent["trunk"], episode.build_inputs(agent_ids=False))
    heads = np.einsum("tih,jha->tija", history, agent["kernels"]) + agent["biases"]
    return history, reference.apply_linear(agent["shared"], history), heads


def compute_prediction_error(layers, informed, history, e):
    x = np.concatenate(
        [reference.shift_history(history)[:-1], e.obs[:-1], np.eye(4)[e.action]], axis=-1
    )
    for name in ("layer_0", "layer_1"):
        if informed:
            x = np.concatenate([x, np.tile(np.eye(3), (e.length, 1, 1))], axis=-1)
        x = reference.relu(reference.apply_linear(layers[name], x))
    return np.sum((reference.apply_linear(layers["layer_2"], x) - e.obs[1:]) ** 2, axis=-1)


def test_losses_reward_and_priorities_match_reference():
    overrides = ("algo.beta=0.2", "algo.beta_1=0.5", "algo.beta_2=3", "algo.predictor_stride=1")
    env, cds, model = make_algorithm(make_small_config("Noise", *OVERRIDES, *overrides))
    stored, episodes = reference.make_random_episodes(env.spec)
    agents, mixers = (reference.get_weights(model, "main", name) for name in ("agent", "mixer"))

    per_step, priorities = [], []
    for e in episodes:
        (history, shared, heads), (_, target_shared, target_heads) = (
            apply_all_heads(agent, e) for agent in agents
        )
        own = np.einsum("tiia->tia", heads)
        q, target_q = shared + own, target_shared + np.einsum("tiia->tia", target_heads)
        blind, target_blind, informed, target_informed = (
            compute_prediction_error(layers, name == "informed", history, e)
            for name in ("blind", "informed")
            for layers in reference.get_weights(model, f"{name}_predictor")
        )
        policy, marginal = (
            reference.softmax(0.5 * q),
            reference.softmax(shared[:, :, None] + heads).mean(2),
        )
        kl = np.sum(policy * np.log(policy / marginal), axis=-1)[:-1]
        bonus = 0.1 * np.mean(target_blind - 0.5 * target_informed + 3 * kl, axis=-1)
        errors = reference.compute_qmix_errors(
            e, mixers, q, target_q, e.action, e.available, reward=e.reward + bonus
        )
        l1 = 0.1 * np.abs(own[:-1]).mean(axis=(1, 2))
        per_step.append([np.square(errors), l1, blind.mean(1), informed.mean(1), bonus])
        priorities.append(reference.compute_mean_square(errors))

    half_decayed = model._replace(extras=jnp.float32(0.5))
    losses = reference.compute_losses(cds.losses, cds, env, half_decayed, stored)
    *terms, bonus = np.concatenate(per_step, axis=1).mean(axis=1)
    expected = dict(zip(("td", "l1", "blind_predictor", "informed_predictor"), terms, strict=True))
    assert losses.terms == pytest.approx(expected, rel=1e-4)
    assert losses.metrics["reward_diversity"] == pytest.approx(bonus, rel=1e-4)
    assert losses.episode_errors == pytest.approx(priorities, rel=1e-4)


def test_action_diversity_equals_mutual_information_with_identity():
    distinct, identical = 50 * np.eye(3), np.tile([1.0, 2.0, 3.0], (3, 1))
    for q, information in ((distinct, np.log(3)), (identical, 0)):
        result = jax.jit(compute_action_diversity)(q, np.tile(q, (3, 1, 1)), 1.0)
        np.testing.assert_allclose(result, information, atol=1e-6)


def test_reward_decays_only_after_fade_start():
    def compute_multipliers(*overrides):
        _, cds, model = make_algorithm(make_small_config("Noise", *OVERRIDES, *overrides))
        progress = (Progress(jnp.int32(steps), 0, 0) for steps in (9e5, 1.05e6, 3e6))
        return [float(cds.after_updates(model, now, now, None).extras) for now in progress]

    assert compute_multipliers() == [1, 1, 1]
    assert compute_multipliers("algo.fade_start=1e6") == pytest.approx([1, 0.75, 0])


@pytest.mark.parametrize(
    ("preset", "betas", "anneal", "fade_start"),
    [
        ("smac_mmm2", (0.07, 2, 1), 500_000, None),
        ("smac_3s5z_vs_3s6z", (0.03, 2, 1), 500_000, None),
        ("smac_6h_vs_8z", (0.1, 2, 1), 500_000, None),
        ("smac_corridor", (0.1, 0.5, 0.5), 50_000, 1_000_000),
        ("smac_5m_vs_6m", (0.01, 2, 1), 50_000, None),
        ("grf_counterattack_hard", (0.05, 0.5, 1), 50_000, None),
    ],
)
def test_paper_recipe_matches_authors_settings(preset, betas, anneal, fade_start):
    config = load_config(config=preset, algo="cds")
    algo = config.algo
    assert (algo.beta, algo.beta_1, algo.beta_2) == betas
    assert not algo.weighted_heads and not algo.q_in_keys
    assert (config.epsilon.anneal_steps, algo.fade_start) == (anneal, fade_start)
    schedule = (config.batch_size, config.replay_ratio, config.learning_starts)
    assert (algo.mixer, config.priority_exponent, algo.predictor_lr, *schedule) == {
        "smac": ("qplex", None, 1e-3, 32, 64, 100),
        "grf": ("qmix", 0.3, 3e-4, 8, 8, 32),
    }[config.env.name]


@pytest.mark.parametrize("task", ["config=smax_6h_vs_8z", "config=smax_mmm2", "env=smax"])
def test_tuned_smax_beta_overrides_per_map_value(task):
    assert load_config(task, "algo=cds").algo.beta == 0.003


@pytest.mark.slow
def test_predictors_and_q_learner_share_no_gradient():
    env, cds, model = make_algorithm(
        make_small_config("Noise", *OVERRIDES, "algo.predictor_stride=2")
    )
    stored, _ = reference.make_random_episodes(env.spec)

    @jax.jit
    @jax.grad
    def compute_gradients(params, term):
        batch = make_episode_batch(cds.config, env, stored)
        terms = cds.losses(model._replace(params=params), batch, jax.random.key(0)).terms
        return jnp.array([terms["td"], terms["blind_predictor"], terms["informed_predictor"]])[term]

    for term, group in enumerate(("main", "blind_predictor", "informed_predictor")):
        gradients = jax.device_get(compute_gradients(model.params, term))
        assert [
            name for name in gradients if any(map(np.any, jax.tree.leaves(gradients[name])))
        ] == [group]


@pytest.mark.slow
def test_replayed_episodes_get_priorities_and_new_ones_start_at_one():
    trainer = make_trainer(
        make_small_config(
            "Noise", *OVERRIDES, "priority_exponent=0.3", "replay_ratio=0.5", "devices.count=1"
        )
    )
    state, snapshots = trainer.init(), []
    while len(snapshots) < 8:
        state = trainer.train(state, np.asarray(state.seeds.progress.env_steps) + 1)
        snapshots.append(
            (int(state.seeds.progress.updates[0]), np.array(state.seeds.learner.priorities[0]))
        )

    first = next(priorities for updates, priorities in snapshots if updates == 1)
    assert np.sum(first != 1) == 4 and (first > 0).all()
    # The last two rollouts overwrite the oldest slots, and one of them triggers no update.
    no_update_index = next(
        index for index in (6, 7) if snapshots[index][0] == snapshots[index - 1][0]
    )
    expected = snapshots[no_update_index - 1][1].copy()
    slots = np.arange(4 * no_update_index, 4 * no_update_index + 4) % 23
    assert (expected[slots] != 1).any()
    expected[slots] = 1
    np.testing.assert_array_equal(snapshots[no_update_index][1], expected)

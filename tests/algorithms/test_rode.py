import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from hsl_jax import UserError, load_config
from hsl_jax.algorithms.rode.algorithm import RODE, Roles
from hsl_jax.algorithms.rode.clustering import build_action_spaces, fit_k_means
from hsl_jax.config.experiment_id import get_run_directory, replace_fields
from hsl_jax.envs.base import EnvSpec, SingleEnvironment
from hsl_jax.steps import first_inputs
from tests.algorithms import reference
from tests.games import make_outcome, make_shared_observation
from tests.support import make_algorithm, make_small_config, make_trainer, select_seed

pytestmark = pytest.mark.usefixtures("hash_prng")

ROLES = Roles(
    actions=np.random.default_rng(1).normal(size=(4, 20)).astype(np.float32),
    spaces=np.array([[1, 0, 1, 0], [1, 1, 1, 1], [0, 1, 0, 1]], bool),
    in_use=np.array([True, False, True]),
)
EFFECT = np.array([0, 1, 2, 0, 1, 2, 0])


class ActionEffects(SingleEnvironment):
    """Seven actions have three effects. Each agent observes its last action's effect."""

    spec = EnvSpec(2, 7, obs_size=3, state_size=3, max_steps=4)

    def reset_one(self, key):
        return (), make_shared_observation(self.spec, jnp.zeros(3))

    def step_one(self, state, actions, key):
        effects = jax.nn.one_hot(jnp.asarray(EFFECT)[actions], 3)
        return (), self.reset_one(key)[1]._replace(obs=effects), make_outcome(effects[:, 0].mean())


@pytest.fixture(scope="module")
def rode_setup():
    overrides = ("algo=rode", "algo.clusters=3", "algo.interval=3", "td_lambda=0")
    env, rode, model = make_algorithm(make_small_config("Noise", *overrides))
    return env, rode, model._replace(extras=jax.tree.map(jnp.asarray, ROLES))


def list_role_actions(spaces, in_use):
    return sorted(
        np.flatnonzero(space).tolist() for space in np.asarray(spaces)[np.asarray(in_use)]
    )


def test_k_means_minimises_inertia():
    def compute_inertia(points, labels):
        return sum(points[labels == k].var(axis=0).sum() * np.sum(labels == k) for k in set(labels))

    cluster = jax.jit(lambda points: fit_k_means(jax.random.key(0), points, 3))
    rng = np.random.default_rng(0)
    for _ in range(3):
        points = rng.normal(size=(6, 2)) + 3 * np.eye(3, 2)[rng.permutation(6) % 3]
        min_inertia = min(
            compute_inertia(points, np.array(x)) for x in itertools.product(range(3), repeat=6)
        )
        assert compute_inertia(points, np.asarray(cluster(points))) == pytest.approx(min_inertia)
    assert len(set(cluster(np.ones((6, 2))).tolist())) == 1


@pytest.mark.parametrize(
    ("cluster", "basic", "expected"),
    [
        # SMAC's order: pairs of moves stay pairs, and attacks gain the moves.
        (
            [0, 3, 1, 1, 2, 2, 3, 3, 3],
            range(6),
            [[0, 1, 2, 3, 4, 5, 6, 7, 8], [0, 2, 3], [0, 4, 5]],
        ),
        ([0, 0, 1, 1, 1, 2, 2], (5, 6), [[0, 1, 5, 6], [2, 3, 4, 5, 6], [5, 6]]),
        ([0, 1, 0, 1, 2], (), [[0, 2, 4], [1, 3, 4]]),
        ([3, 2, 1], (), [[0, 1, 2]]),
    ],
    ids=["smac", "basics_last", "no_basics", "all_singletons"],
)
def test_action_spaces_follow_cluster_sizes(cluster, basic, expected):
    assert (
        list_role_actions(
            *jax.jit(lambda c: build_action_spaces(c, 4, basic, ()))(np.array(cluster))
        )
        == expected
    )


@pytest.mark.parametrize(
    ("preset", "cluster", "expected"),
    [
        # No-op and stop form no role.
        ("smac_mmm2", [0, 0, 1, 1, 2, 2, 3, 3], [[0, 1, 2, 3], [0, 1, 4, 5], [*range(8)]]),
        # Stop and two moves are a pair of moves.
        ("smac_mmm2", [0, 1, 1, 1, 2, 2, 3, 3], [[0, 1, 2, 3], [0, 4, 5], [*range(8)]]),
        # Stop and one move form no role.
        ("smax_mmm2", [0, 1, 1, 2, 0, 2, 2], [[0, 1, 2, 4], [*range(7)]]),
    ],
)
def test_cluster_size_excludes_idle_actions(preset, cluster, expected):
    idle = load_config(config=preset, algo="rode").algo.idle_actions
    roles = build_action_spaces(np.array(cluster), 4, range(len(cluster) - 2), idle)
    assert list_role_actions(*roles) == sorted(expected)


def test_idle_action_out_of_range_is_rejected():
    with pytest.raises(UserError, match=r"idle_actions=\[4\] must be less than .* 4"):
        make_algorithm(make_small_config("Noise", "algo=rode", "algo.idle_actions=[4]"))


def test_empty_idle_actions_keep_the_first_release_run_name():
    overrides = "config=smax_mmm2 algo=rode recipe=paper algo.idle_actions=[]"
    assert get_run_directory(load_config(*overrides.split())).name == "MMM2-rode-paper-797626ff"


def test_greedy_actions_stay_in_role_and_random_actions_do_not(rode_setup):
    env, rode, model = rode_setup
    rng, count = np.random.default_rng(0), 500
    available = rng.random((count, 3, 4)) < 0.5
    available[..., 3] |= ~available.any(axis=-1)
    inputs = first_inputs(env.spec, count)._replace(
        obs=5 * rng.normal(size=(count, 3, 5)), available=available, time=np.arange(count) % 6
    )
    current_role = 2 * rng.integers(2, size=(count, 3))
    memory = rode.initial_memory(count)._replace(skill=current_role)
    keys = jax.random.split(jax.random.key(0), count)
    act = jax.jit(lambda epsilon: rode.act(model, memory, inputs, keys, epsilon)[1])

    for epsilon in (0.0, 1.0):
        action, role = jax.device_get(act(epsilon))
        assert reference.gather(available, action).all() and ROLES.in_use[role].all()
        assert set(inputs.time[(role != current_role).any(axis=-1)]) == {0, 3}
        has_role_action = (available & ROLES.spaces[role]).any(axis=-1)
        assert not has_role_action.all()
        assert ROLES.spaces[role, action][has_role_action].all() == (epsilon == 0)


@pytest.mark.parametrize(
    ("space", "available", "strict", "with_fallback"),
    [
        # Actions 0 and 1 are basic. The role's target, 2, is available, and then it is not.
        ("1110", "1011", "1010", "1010"),
        ("1110", "1001", "1000", "1001"),
        # A role of only basic actions always applies, unless none of them is available.
        ("1100", "1011", "1000", "1000"),
        ("1100", "0011", "0011", "0011"),
    ],
)
def test_role_fallback_applies_without_an_available_target(space, available, strict, with_fallback):
    def parse_mask(text):
        return np.array([digit == "1" for digit in text])

    spec = EnvSpec(3, 4, obs_size=5, state_size=6, max_steps=7, basic_actions=(0, 1))
    for fallback, expected in ((False, strict), (True, with_fallback)):
        rode = RODE(make_small_config("Noise", "algo=rode", f"algo.role_fallback={fallback}"), spec)
        allowed = rode._get_allowed_actions(parse_mask(space), parse_mask(available))
        np.testing.assert_array_equal(allowed, parse_mask(expected))


@pytest.mark.parametrize("restrict_targets", [False, True])
def test_td_losses_match_reference(rode_setup, restrict_targets):
    env, rode, model = rode_setup
    rode = RODE(replace_fields(rode.config, {"algo.restrict_targets": restrict_targets}), env.spec)
    stored, episodes = reference.make_random_episodes(env.spec, num_skills=3, interval=3)
    vectors = np.array([ROLES.actions[space].mean(axis=0) for space in ROLES.spaces])

    def compute_values(agent, e):
        selector_query = reference.apply_mlp(
            agent["selector"], reference.unroll_trunk(agent["selector_trunk"], e.build_inputs())
        )
        policy_queries = reference.apply_linear(
            agent["policy"], reference.unroll_trunk(agent["policy_trunk"], e.build_inputs())
        )
        role_query = np.einsum(
            "tnk,tnke->tne", np.eye(3)[e.get_skills()], policy_queries.reshape(-1, 3, 3, 20)
        )
        return role_query @ ROLES.actions.T, selector_query @ vectors.T

    policy, selector = [], []
    for e in episodes:
        q, role_q = zip(
            *(compute_values(w, e) for w in reference.get_weights(model, "main", "agent")),
            strict=True,
        )
        mixers = reference.get_weights(model, "main", "policy_mixer")
        in_role = e.available & ROLES.spaces[e.get_skills()]
        is_restricted = restrict_targets & in_role.any(axis=-1, keepdims=True)
        allowed = np.where(is_restricted, in_role, e.available)
        policy += reference.compute_qmix_errors(e, mixers, *q, e.action, allowed)
        mixers = reference.get_weights(model, "main", "selector_mixer")
        selector += reference.compute_qmix_errors(
            e, mixers, *role_q, e.skill, [ROLES.in_use] * 8, interval=3
        )

    expected = {
        "policy": reference.compute_mean_square(policy),
        "selector": reference.compute_mean_square(selector),
    }
    terms = reference.compute_losses(rode.losses, rode, env, model, stored).terms
    assert terms == pytest.approx(expected, rel=1e-4)


def test_encoder_losses_match_reference(rode_setup):
    env, rode, model = rode_setup
    stored, episodes = reference.make_random_episodes(env.spec, num_skills=3)
    weights, _ = reference.get_weights(model, "encoder")
    errors = []
    for e in episodes:
        for t, agent in itertools.product(range(e.length), range(3)):
            others = np.eye(4)[e.action[t]]
            embedding = reference.apply_mlp(weights["encoder"], others[agent])
            others[agent] = 0
            context = reference.apply_mlp(weights["context"], np.append(e.obs[t, agent], others))
            obs, reward = (
                reference.apply_mlp(weights[name], np.append(context, embedding))
                for name in ("obs_decoder", "reward_decoder")
            )
            errors.append(
                (np.linalg.norm(obs - e.obs[t + 1, agent]), 10 * (reward[0] - e.reward[t]) ** 2)
            )
    terms = reference.compute_losses(rode.compute_encoder_losses, rode, env, model, stored).terms
    expected = pytest.approx(np.mean(errors, axis=0), rel=1e-4)
    assert [terms["obs_decoder"], terms["reward_decoder"]] == expected


def test_epsilon_anneal_starts_after_encoder_steps():
    _, rode, _ = make_algorithm(
        make_small_config("Noise", "algo=rode", "epsilon.anneal_steps=5e5", "epsilon.end=0.05")
    )
    steps = jnp.array([0, 35_000, 50_001, 300_000, 550_000])
    np.testing.assert_allclose(rode.epsilon(steps), [1, 1, 1, 0.525, 0.05], atol=1e-5)


@pytest.mark.parametrize(
    ("preset", "clusters", "anneal"),
    [("smac_mmm2", 5, 70_000), ("smac_corridor", 3, 70_000), ("smac_27m_vs_30m", 3, 500_000)],
)
def test_paper_recipe_matches_authors_settings(preset, clusters, anneal):
    config = load_config(config=preset, algo="rode")
    assert (config.algo.clusters, config.epsilon.anneal_steps) == (clusters, anneal)
    assert (config.algo.interval, config.algo.encoder_steps) == (5, 50_000)


@pytest.mark.slow
def test_each_seed_clusters_actions_by_effect_after_encoder_steps():
    overrides = "algo=rode algo.clusters=3 algo.encoder_steps=3000 seeds=2 devices.count=1"
    trainer = make_trainer(
        make_small_config(
            "Noise", f"env={__name__}.ActionEffects", "devices.seeds=vmap", *overrides.split()
        )
    )
    state = trainer.train(trainer.init(), np.array([3001, 2900]))
    clustered, unclustered = (select_seed(state.seeds.model, seed) for seed in range(2))
    assert unclustered.extras.spaces.all() and not clustered.extras.spaces.all()
    np.testing.assert_equal(clustered.target, clustered.params)

    model = trainer.train(state, 3500).seeds.model
    for seed in range(2):
        assert list_role_actions(*select_seed(model.extras, seed)[1:]) == [
            [0, 3, 6],
            [1, 4],
            [2, 5],
        ]
    final = select_seed(model, 0)
    np.testing.assert_equal(final.extras, clustered.extras)
    np.testing.assert_equal(final.params["encoder"], clustered.params["encoder"])

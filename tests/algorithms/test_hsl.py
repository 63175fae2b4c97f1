import flax.linen as nn
import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from hsl_jax import RunFolder, UserError, load_config, run_training
from hsl_jax.algorithms.hsl import HSL
from hsl_jax.algorithms.hsl.entropy import compute_entropies
from hsl_jax.config.experiment_id import get_experiment_fields
from hsl_jax.steps import first_inputs
from hsl_jax.storage.checkpoints import Checkpoints, find_latest_policy
from tests.support import (
    collect_test_episodes,
    make_algorithm,
    make_env,
    make_small_config,
    make_trainer,
    select_seed,
)

pytestmark = pytest.mark.usefixtures("hash_prng")


def compute_marginal_entropy(joint, *kept_axes):
    p = joint.sum(axis=tuple(axis for axis in range(3) if axis not in kept_axes))
    return -np.sum(p[p > 0] * np.log(p[p > 0]))


@given(st.integers(0, 2**32 - 1), st.floats(0.1, 8))
def test_appendix_bound_is_an_identity(seed, logit_scale):
    """I(z;s) + I(a;z|s) + H[a|s,z] = H[p(z)] + E H[p(a|z,s)] - E H[p(z|a,s)]."""
    rng = np.random.default_rng(seed)
    p_state = rng.dirichlet(np.ones(4))
    skill_logits, action_logits = (logit_scale * rng.normal(size=s) for s in ((4, 3), (4, 3, 5)))
    available = (rng.random((4, 5)) < 0.6) | (np.arange(5) == 0)
    p_skill, p_action = np.exp(skill_logits), np.exp(action_logits) * available[:, None]
    p_skill, p_action = (p / p.sum(axis=-1, keepdims=True) for p in (p_skill, p_action))
    joint = p_state[:, None, None] * p_skill[..., None] * p_action

    s, z, a = 0, 1, 2
    h = {
        axes: compute_marginal_entropy(joint, *axes)
        for axes in [(s,), (z,), (s, z), (s, a), (s, z, a)]
    }
    skill_state_information = h[z,] + h[s,] - h[s, z]
    action_given_both = h[s, z, a] - h[s, z]
    action_skill_information = h[s, a] - h[s,] - action_given_both

    actual = jax.jit(compute_entropies)(p_state, skill_logits, action_logits, available)
    expected = [h[z,], h[s, z] - h[s,], action_given_both, h[s, z, a] - h[s, a]]
    np.testing.assert_allclose(actual, expected, atol=2e-5)
    assert actual.skill + actual.action - actual.posterior == pytest.approx(
        skill_state_information + action_skill_information + action_given_both, abs=5e-5
    )


def test_skills_change_only_at_multiples_of_interval():
    env, algorithm, model = make_algorithm(make_small_config("Noise", "algo.interval=3"))
    episodes, _ = collect_test_episodes(env, algorithm, model, 8)
    change_times = {
        time
        for skills, length in zip(episodes.decisions.skill, episodes.length, strict=True)
        for time in range(1, length)
        if (skills[time] != skills[time - 1]).any()
    }
    assert change_times == {3, 6}


@pytest.mark.parametrize(("scale", "differ"), [(0, False), (0.1, True)])
def test_skills_share_one_policy_only_at_scale_zero(scale, differ):
    config = load_config("env.map=3m", "network.unit_embed=8", f"algo.skill_scale={scale}")
    env, algorithm, model = make_algorithm(config)
    skills, inputs = algorithm.compute_embeddings(model.params["encoder"]), first_inputs(env.spec)
    weights, hidden = model.params["main"]["agent"], algorithm.init_hidden(1)
    _, q = jax.jit(algorithm.agent.apply)(weights, hidden, inputs, skills)
    assert (np.ptp(q.policy, axis=-2).max() > 1e-5) == differ


def test_only_the_dot_selector_changes_the_experiment_id():
    assert "algo.selector" not in get_experiment_fields(load_config("algo.selector=mlp"))
    assert get_experiment_fields(load_config("algo.selector=dot"))["algo.selector"] == "dot"


def test_selector_with_wrong_shape_is_rejected():
    class ScalarSelector(nn.Module):
        def __call__(self, history, skills):
            return history[..., :1]

    class Variant(HSL):
        def make_selector(self):
            return ScalarSelector()

    config = make_small_config("Noise")
    with pytest.raises(UserError, match=r"ScalarSelector: .* \(1, 3, 3\), found \(1, 3, 1\)"):
        jax.eval_shape(Variant(config, make_env(config).spec).init, jax.random.key(0))


def test_random_skill_is_uniform_at_epsilon_zero():
    env, algorithm, model = make_algorithm(make_small_config("Roles", "algo.random_skill=1"))
    _, results = collect_test_episodes(env, algorithm, model, 600, epsilon=0.0)
    np.testing.assert_allclose(results.skill_steps.mean(axis=0) / 6, 1 / 3, atol=0.06)


@pytest.mark.slow
def test_agent_bonus_gives_each_agent_its_own_skill(tmp_path):
    overrides = ("algo.selector_bonus=agent", "algo.beta_s=10")
    overrides += ("epsilon.anneal_steps=2000", "sequence_length=5", "lr=1e-2", "total_steps=6000")
    config = make_small_config("Roles", *overrides, "eval.interval=6000", run_dir=tmp_path)
    fractions = np.array(run_training(config)["results"][0]["skill_share"])
    assert fractions.max(axis=0).min() > 0.9


@pytest.mark.slow
def test_agents_that_differ_only_by_id_learn_different_actions(tmp_path):
    overrides = ("lr=3e-3", "algo.encoder_steps=3000", "eval.interval=2000", "algo.cosine_scale=10")
    config = make_small_config("Roles", *overrides, "devices.count=1", run_dir=tmp_path)
    trainer, encoders = make_trainer(config), []
    for total_steps in (4000, 8000):
        summary = run_training(config.model_copy(update={"total_steps": total_steps}))
        shapes = trainer.shapes.seeds.model._replace(target=None)
        model = Checkpoints.load(find_latest_policy(RunFolder(tmp_path)), shapes)
        encoders.append(select_seed(model.params["encoder"], 0))

    assert summary["win_rate"] == 1
    fractions = np.array(summary["results"][0]["skill_share"])
    assert fractions.shape == (3, 3)
    np.testing.assert_allclose(fractions.sum(axis=1), 1, atol=1e-3)

    jax.tree.map(np.testing.assert_array_equal, *encoders)  # frozen
    rows = RunFolder(tmp_path).metrics()
    assert [row["loss_cosine"] is not None for row in rows] == [False, True, True, False, False]
    assert rows[2]["loss_obs_decoder"] < rows[1]["loss_obs_decoder"]
    skills = np.asarray(HSL(config, trainer.env.spec).compute_embeddings(encoders[0]))
    cosines = (skills @ skills.T)[np.triu_indices(3, 1)]
    np.testing.assert_allclose(cosines, -1 / 2, atol=0.1)  # the optimum is -1 / (K - 1)

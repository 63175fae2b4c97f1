"""`load_policy`, `evaluate_run` and the evaluate command."""

import json

import jax
import numpy as np
import pytest

from hsl_jax import RunFolder, UserError, evaluate_run, load_config, load_policy
from hsl_jax.evaluate import main
from hsl_jax.registry import ALGORITHMS
from hsl_jax.settings import EnvSettings
from hsl_jax.storage.evaluations import get_evaluation_path
from hsl_jax.training.evaluation import evaluate_policy
from hsl_jax.training.rng import derive_holdout_key
from tests.saved_runs import save_untrained
from tests.support import collect_test_episodes, make_env, make_small_config, select_seed

ALGORITHM_NAMES = [
    name if name == "hsl" else pytest.param(name, marks=pytest.mark.slow) for name in ALGORITHMS
]


@pytest.mark.parametrize("algo", ALGORITHM_NAMES)
def test_loaded_policy_matches_training_rollout(algo, tmp_path):
    config = make_small_config(
        "Noise", f"algo={algo}", "seed=5", "seeds=3", run_dir=tmp_path / "un été"
    )
    algorithm, models = save_untrained(config)
    episodes, _ = collect_test_episodes(
        make_env(config), algorithm, select_seed(models, 1), 6, epsilon=None
    )
    longest_episode = select_seed(episodes, episodes.length.argmax())
    policy = load_policy(config.run_dir, seed=6)
    state, decisions = policy.start(), []
    for time in range(longest_episode.length):
        observation = select_seed(longest_episode.frames, time)
        arguments = state, observation.obs, observation.available, observation.alive
        state, decision = policy.step(*arguments)
        q_values = policy.compute_q_values(*arguments)
        # RODE's untrained roles allow every action.
        masked_q = np.where(observation.available, q_values["action"], -np.inf)
        np.testing.assert_array_equal(masked_q.argmax(axis=-1), decision.action)
        if policy.num_skills and time == 0:
            np.testing.assert_array_equal(q_values["skill"].argmax(axis=-1), decision.skill)
        assert observation.available[range(3), decision.action].all()
        decisions.append(decision)
    assert longest_episode.length == 7
    jax.tree.map(np.testing.assert_array_equal, policy.params, select_seed(models.params, 1))
    if algo in ("hsl", "rode"):  # RODE's embeddings start as ones
        norms = np.linalg.norm(policy.compute_skill_embeddings(), axis=-1)
        expected_norm = 1 if algo == "hsl" else config.algo.action_embed**0.5
        assert norms == pytest.approx([expected_norm] * policy.num_skills, rel=1e-5)
    if policy.num_skills:
        _, unforced = policy.step(policy.start(), observation.obs)
        forced_skills = (unforced.skill + 1) % policy.num_skills
        _, forced = policy.step(policy.start(), observation.obs, skill=forced_skills.at[0].set(-1))
        assert forced.skill.tolist() == [unforced.skill[0], *forced_skills[1:]]
    with pytest.raises(UserError, match=f"there are {policy.num_skills} skills"):
        policy.step(state, observation.obs, skill=[policy.num_skills] * 3)
    if algo != "roma":  # ROMA samples its roles, and the two use different keys
        actual = jax.tree.map(lambda *steps: np.stack(steps), *decisions)
        jax.tree.map(np.testing.assert_array_equal, actual, longest_episode.decisions)


def test_step_accepts_lists_arrays_and_tracers(tmp_path):
    save_untrained(make_small_config("Noise", "algo=iql", run_dir=tmp_path))
    policy = load_policy(tmp_path)
    obs = np.random.default_rng(0).normal(size=(3, 5))
    available = np.eye(policy.spec.num_actions, dtype=int)[[1, 0, 2]]
    for step in (policy.step, jax.jit(policy.step)):
        for convert in (np.ndarray.tolist, np.asarray, jax.numpy.asarray):
            assert step(policy.start(), convert(obs), convert(available))[1].action.tolist() == [
                1,
                0,
                2,
            ]


def test_invalid_seed_and_shape_are_rejected(tmp_path):
    save_untrained(
        make_small_config("Noise", "algo=iql", "seeds=2", run_dir=tmp_path), failed_seeds=[0]
    )
    with pytest.raises(UserError, match=r"no seed 2\. Choose from 0 to 1"):
        load_policy(tmp_path, 2)
    with pytest.raises(UserError, match=r"seed 0 of .* failed"):
        load_policy(tmp_path, 0)
    policy = load_policy(tmp_path)
    assert policy.seed == 1
    with pytest.raises(UserError, match=r"obs has shape \(5,\), and this policy expects \(3, 5\)"):
        policy.step(policy.start(), np.zeros(5))


def test_evaluation_on_other_environment_uses_separate_file(tmp_path, capsys):
    save_untrained(make_small_config("Chain", "algo=iql", "seeds=2", run_dir=tmp_path))
    assert main([f"run_dir={tmp_path}", "episodes=4", "env.endless=true"]) == 0
    (path,) = tmp_path.glob("evaluation*.json")
    assert path.name.startswith("evaluation-Chain-") and str(path) in capsys.readouterr().out
    rows = json.loads(path.read_text())
    assert [(row["return"], row["env"]["endless"]) for row in rows] == [(5, True)] * 2
    assert [row["return"] for row in evaluate_run(tmp_path, 4)] == [1, 1]
    assert (tmp_path / "evaluation.json").exists()
    with pytest.raises(
        UserError, match="cannot be evaluated on Noise, which has num_agents 3, not 1"
    ):
        main([f"run_dir={tmp_path}", "env=tests.games.Noise"])


def test_repeated_evaluation_keeps_every_result(tmp_path, capsys):
    save_untrained(make_small_config("Chain", "algo=iql", "seeds=2", run_dir=tmp_path))
    (tmp_path / "evaluation.json").write_text('"written by the user"')
    first_rows = evaluate_run(tmp_path, 70)
    assert main([f"run_dir={tmp_path}", "episodes=33"]) == 0
    results = {path.name: json.loads(path.read_text()) for path in tmp_path.glob("evaluation*")}
    rows = results.pop("evaluation.json")
    assert results == {"evaluation.1.json": "written by the user", "evaluation.2.json": first_rows}
    assert [(row["seed"], row["episodes"]) for row in rows] == [(0, 33), (1, 33)]
    header, _, _, second_line, _ = capsys.readouterr().out.splitlines()
    assert header.split() == ["seed", "episodes", "win_rate", "return", "episode_length"]
    assert second_line.split()[:4] == ["1", "33", "-", f"{rows[1]['return']:.3f}"]


def test_batched_evaluation_equals_single_call(tmp_path):
    config = make_small_config("Noise", "algo=iql", run_dir=tmp_path)
    algorithm, models = save_untrained(config)
    env, model = make_env(config), select_seed(models, 0)
    evaluate = jax.jit(lambda m: evaluate_policy(env, algorithm, m, derive_holdout_key(0), 70, 32))
    totals = evaluate(model)
    (row,) = evaluate_run(tmp_path, 70)
    assert (row["episodes"], row["episode_length"]) == (70, int(totals.steps) / 70)
    assert row["return"] == pytest.approx(float(totals.total_reward) / 70)


def test_evaluation_path_stays_inside_run_directory(tmp_path):
    RunFolder(tmp_path).prepare_for_training(load_config("env=smax"), -1)
    env = EnvSettings(name="module.a/b")
    assert get_evaluation_path(RunFolder(tmp_path), env).parent == tmp_path


@pytest.mark.slow
def test_smax_policy_has_similar_results_on_jaxmarl(tmp_path):
    save_untrained(load_config("env.map=3m", "algo=qmix", "precision=float32", run_dir=tmp_path))
    (smax_row,) = evaluate_run(tmp_path, 256)
    assert main([f"run_dir={tmp_path}", "env=jaxmarl"]) == 0
    (jaxmarl_row,) = json.loads(next(tmp_path.glob("evaluation-jaxmarl_*_3m-*.json")).read_text())
    assert jaxmarl_row["episode_length"] == pytest.approx(smax_row["episode_length"], rel=0.15)
    assert jaxmarl_row["return"] == pytest.approx(smax_row["return"], abs=0.05)

"""Forced skills, the skill analysis and episode arrays, against known answers."""

import json

import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

from hsl_jax import (
    UserError,
    analyze_skills,
    evaluate_run,
    load_config,
    load_policy,
    roll_out_episodes,
)
from hsl_jax.algorithms.base import Algorithm
from hsl_jax.evaluate import main
from hsl_jax.rendering.recording import RecordedEpisode
from hsl_jax.rendering.scene import Scene
from hsl_jax.rendering.skill_effects import count_skill_effects
from hsl_jax.skills.analysis import summarize_effects
from hsl_jax.steps import Decision
from tests.envs.helpers import TOY
from tests.games import Roles
from tests.saved_runs import save_untrained
from tests.support import make_small_config


class Scripted(Algorithm):
    """Agent i chooses skill i. Skills 0 and 1 take action 0, and skill 2 takes action 2."""

    num_skills = 3

    def init(self, key):
        return {"main": jnp.zeros(1)}

    def act(self, model, memory, inputs, keys, epsilon):
        skill = inputs.unless_forced(
            jnp.full_like(inputs.last_action, jnp.arange(self.spec.num_agents))
        )
        return memory, Decision(skill // 2 * 2, skill)

    def losses(self, model, batch, key):
        raise NotImplementedError


class IgnoresForcedSkill(Scripted):
    def act(self, model, memory, inputs, keys, epsilon):
        return super().act(model, memory, inputs._replace(forced_skill=None), keys, epsilon)


def save_scripted_run(path, name="Scripted", failed_seeds=()):
    config = make_small_config("Roles", f"algo={__name__}.{name}", "seeds=2", run_dir=path)
    save_untrained(config, failed_seeds)


def test_forced_skill_has_its_own_evaluation_file(tmp_path):
    save_scripted_run(tmp_path)
    assert main([f"run_dir={tmp_path}", "episodes=3", "skill=1"]) == 0
    (path,) = tmp_path.glob("evaluation*")
    row = json.loads(path.read_text())[0]
    assert (path.name, row["skill"]) == ("evaluation-skill-1.json", 1)
    assert (row["return"], row["skill_share"]) == (pytest.approx(2), [[0, 1, 0]] * 3)


def test_analysis_of_scripted_skills_has_known_values(tmp_path, capsys):
    save_scripted_run(tmp_path, failed_seeds=[0])
    assert main([f"run_dir={tmp_path}", "episodes=3", "skill=all"]) == 1
    assert not any(tmp_path.glob("evaluation*"))
    failed_row, row = json.loads((tmp_path / "skills.json").read_text())
    assert failed_row["failed"] and row["return"] == pytest.approx(4)
    assert row["forced_returns"] == pytest.approx([2, 2, 2])
    assert (row["skills_in_use"], row["type_information"]) == pytest.approx((3, 1))
    assert row["changed_actions"] == pytest.approx((1 / 2 + 1 / 2 + 1) / 3)
    assert row["unit_types"]["agent 1"] == {
        "steps": 18,
        "skill_share": [0, 1, 0],
        "behaviours": {"action 0": [1, 1, 0], "action 1": [0, 0, 0], "action 2": [0, 0, 1]},
    }
    lines = [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]
    assert lines[3] == "median 3.00 100% 66.7% 0.0% 0.0% 0.0%"
    assert "agent 1 2 0.0% 0.0% 100.0%" in lines


def test_effects_separate_a_skill_from_the_unit_type():
    """Each type takes its own action under any skill, and mostly selects its own skill."""
    scene = Scene(Roles(None))
    scene.get_unit_types = lambda episode: ["marine", "medivac", "marine"]
    action = np.tile([0, 1, 0], (4, 1))
    skill = np.array([[0, 1, 0], [0, 1, 0], [1, 1, 0], [0, 0, 1]])
    alive = np.array([[True] * 3] * 3 + [[True, True, False]])
    skill_actions = np.stack([action, np.where(alive, action, 2)], axis=-1)
    episode = RecordedEpisode(None, alive, action, skill, np.zeros(4), False, skill_actions)
    result = summarize_effects(count_skill_effects(scene, [episode] * 2))
    assert result["changed_actions"] == 0
    for unit_type, behaviour in (("marine", "action 0"), ("medivac", "action 1")):
        assert result["unit_types"][unit_type]["behaviours"][behaviour] == [1, 1]
    conditional_entropy = (7 * stats.entropy([6, 1]) + 4 * stats.entropy([1, 3])) / 11
    expected = 1 - conditional_entropy / stats.entropy([7, 4])
    assert result["type_information"] == pytest.approx(expected)


def test_invalid_skill_is_rejected(tmp_path):
    save_scripted_run(tmp_path, "IgnoresForcedSkill")
    with pytest.raises(UserError, match="has skills 0 to 2"):
        evaluate_run(tmp_path, skill=3)
    for skill in ("-1", "true", "any", "0.5"):
        with pytest.raises(UserError, match="expected a skill's index or all"):
            main([f"run_dir={tmp_path}", f"skill={skill}"])
    with pytest.raises(UserError, match="ignores skill=0"):
        evaluate_run(tmp_path, 3, skill=0)
    with pytest.raises(UserError, match="does not define compute_q_values"):
        (policy := load_policy(tmp_path)).compute_q_values(policy.start(), np.zeros((3, 6)))
    save_untrained(make_small_config("Roles", "algo=iql", run_dir=tmp_path / "iql"))
    with pytest.raises(UserError, match="algo=iql has no skills"):
        analyze_skills(tmp_path / "iql")
    assert not any(tmp_path.rglob("evaluation*"))


def test_episode_arrays_match_evaluation_and_policy_steps(tmp_path):
    save_untrained(make_small_config("Noise", "seeds=2", run_dir=tmp_path))
    policy, skill = load_policy(tmp_path, 1), [2, -1, -1]
    episodes, (_, row) = roll_out_episodes(policy, 40), evaluate_run(tmp_path, 40)
    assert episodes.obs.shape == (40, 7, 3, 5) and episodes.state.shape == (40, 7, 6)
    means = episodes.reward.sum() / 40, episodes.won.mean(), episodes.valid.sum() / 40
    assert means == pytest.approx((row["return"], row["win_rate"], row["episode_length"]))
    assert (episodes.length[episodes.timed_out] == 7).all() and episodes.timed_out.any()
    assert not any(array[~episodes.valid].any() for array in episodes[:7])

    episodes = roll_out_episodes(policy, 8, skill)
    state, index = policy.start(), episodes.length.argmax()
    for time in range(episodes.length[index]):
        obs, _, available, alive, *expected = (array[index, time] for array in episodes[:6])
        state, decision = policy.step(state, obs, available, alive, skill)
        np.testing.assert_array_equal(decision, expected)
        assert decision.skill[0] == 2


def test_episode_arrays_replace_dropped_episodes(tmp_path):
    for probability in (0.5, 1):
        overrides = "algo=iql", f"env.drop_probability={probability}"
        save_untrained(make_small_config("Coin", *overrides, run_dir=tmp_path / str(probability)))
    episodes = roll_out_episodes(load_policy(tmp_path / "0.5"), 20)
    assert len(episodes.length) == 20 and set(episodes.length) == {5, 100}
    assert episodes.skill is None
    with pytest.raises(UserError, match="repeatedly dropped"):
        roll_out_episodes(load_policy(tmp_path / "1"), 20)


@pytest.mark.slow
def test_analysis_and_episode_arrays_on_a_host_simulator(tmp_path):
    """The reward is the sum of the actions, which is 4 under skill 2 and otherwise 0."""
    overrides = f"env={TOY}", f"algo={__name__}.Scripted", "num_envs=2", "seeds=2"
    save_untrained(load_config(*overrides, run_dir=tmp_path))
    _, row = analyze_skills(tmp_path, 3)
    assert row["forced_returns"] == pytest.approx([0, 0, 4 * row["episode_length"]])
    episodes = roll_out_episodes(load_policy(tmp_path, 1), 3, skill=2)
    np.testing.assert_array_equal(episodes.reward, 4 * episodes.valid)
    assert episodes.length.mean() == pytest.approx(row["episode_length"])

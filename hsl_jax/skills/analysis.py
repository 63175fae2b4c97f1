"""The skill analysis of `python -m hsl_jax.evaluate skill=all`."""

from operator import itemgetter
from pathlib import Path

import jax
import numpy as np
from jaxtyping import Shaped

from hsl_jax.config.load import validate_settings
from hsl_jax.config.schema import CheckpointName
from hsl_jax.data.trajectories import Episodes
from hsl_jax.inference.evaluation import open_evaluator
from hsl_jax.inference.rollouts import EpisodeRecorder
from hsl_jax.inference.settings import EvaluateSettings
from hsl_jax.rendering.recording import RecordedEpisode
from hsl_jax.rendering.render import make_scene
from hsl_jax.rendering.skill_effects import SkillEffects, count_skill_effects
from hsl_jax.runtime.progress import log_message
from hsl_jax.settings import EnvSettings
from hsl_jax.storage.evaluations import get_evaluation_path, write_evaluation
from hsl_jax.storage.files import Record


def analyze_skills(
    run_dir: str | Path,
    episodes: int = 256,
    env: EnvSettings | None = None,
    checkpoint: CheckpointName = "last",
) -> list[Record]:
    """`evaluate_run`'s row for each seed, with its skill statistics. Also writes skills.json."""
    keys = {"run_dir": run_dir, "episodes": episodes, "checkpoint": checkpoint, "skill": "all"}
    settings = validate_settings(EvaluateSettings, keys)
    with open_evaluator(settings, env) as evaluator:
        policies, environment = evaluator.policies, evaluator.env
        skill_count = policies.algorithm.num_skills
        log_message(f"Evaluating the selector and each of {skill_count} skills alone...")
        rows, *rows_by_skill = map(evaluator.evaluate_seeds, [None, *range(skill_count)])
        scene = make_scene(environment)
        recorder = EpisodeRecorder(environment, policies.algorithm, policies.config.precision)
        log_message("Comparing the skills' actions...")
        for seed_index, row in enumerate(rows):
            if row["failed"]:
                continue
            model = jax.device_put(jax.tree.map(itemgetter(seed_index), policies.models))
            recorded = recorder.iterate_episodes(model, row["seed"], settings.episodes)
            trimmed = (_trim_episode(episode, bool(metrics.won)) for episode, metrics in recorded)
            row["skills_in_use"] = float(np.exp(compute_entropy(np.mean(row["skill_share"], 0))))
            for key in ("win_rate", "return"):
                row[f"forced_{key}s"] = [forced[seed_index][key] for forced in rows_by_skill]
            row |= summarize_effects(count_skill_effects(scene, trimmed))
    path = get_evaluation_path(policies.run_directory, env, settings.checkpoint, prefix="skills")
    write_evaluation(path, rows)
    return rows


def summarize_effects(effects: SkillEffects) -> Record:
    """`type_information` is I(skill; group) / H(skill), and None if only one skill is used."""
    counts = np.array(list(effects.skill_counts.values()))
    skill_entropy = compute_entropy(counts.sum(axis=0))
    information = skill_entropy + compute_entropy(counts.sum(axis=1)) - compute_entropy(counts)
    pair_count = int(counts.sum()) * (counts.shape[1] - 1)
    return {
        "changed_actions": effects.changed_action_count / max(pair_count, 1),
        "type_information": max(information / skill_entropy, 0.0) if skill_entropy else None,
        "unit_types": {
            group: {
                "steps": int(skill_counts.sum()),
                "skill_share": _compute_fractions(skill_counts),
                "behaviours": dict(
                    zip(
                        effects.behaviours,
                        np.transpose(_compute_fractions(effects.behaviour_counts[group])).tolist(),
                        strict=True,
                    )
                ),
            }
            for group, skill_counts in effects.skill_counts.items()
        },
    }


def compute_entropy(weights: Shaped[np.ndarray, "..."]) -> float:
    """H = -sum p log p, with p proportional to `weights`."""
    probabilities = weights[weights > 0] / weights.sum()
    return float(-np.sum(probabilities * np.log(probabilities)))


def _compute_fractions(counts: np.ndarray) -> list:
    return np.round(counts / np.maximum(counts.sum(axis=-1, keepdims=True), 1), 4).tolist()


def _trim_episode(episode: Episodes, won: bool) -> RecordedEpisode:
    length = int(episode.length)
    frames = jax.tree.map(lambda x: x[: length + 1], episode.frames)
    (action, skill), reward, (alive, skill_actions) = jax.tree.map(
        lambda x: x[:length], (episode.decisions, episode.reward, episode.extras)
    )
    return RecordedEpisode(frames, alive, action, skill, reward, won, skill_actions)

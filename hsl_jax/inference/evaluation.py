"""Evaluates a run's stored policies. `python -m hsl_jax.evaluate` is a thin wrapper around it."""

from collections import deque
from collections.abc import Iterator
from contextlib import closing, contextmanager
from operator import itemgetter
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jaxtyping import Array, Int

from hsl_jax.algorithms.base import Model
from hsl_jax.config.load import validate_settings
from hsl_jax.config.schema import CheckpointName, Config, DeviceSettings
from hsl_jax.envs.base import Environment
from hsl_jax.errors import UserError
from hsl_jax.inference.batching import EpisodeCounts, iterate_evaluation_batches
from hsl_jax.inference.policy import SavedPolicies
from hsl_jax.inference.settings import EvaluateSettings
from hsl_jax.inference.skill_probe import UNFORCED, SkillProbe
from hsl_jax.registry import get_environment_class
from hsl_jax.settings import EnvSettings
from hsl_jax.storage.evaluations import (
    get_evaluation_path,
    is_training_environment,
    validate_writable,
    write_evaluation,
)
from hsl_jax.storage.files import Record
from hsl_jax.storage.run_directory import check_env_version, reject_changed_sources
from hsl_jax.training.devices import choose_layout, start_jax
from hsl_jax.training.evaluation import DROPPED_EPISODES_MESSAGE, EvaluationTotals, evaluate_policy
from hsl_jax.training.layout import DeviceLayout
from hsl_jax.training.rng import derive_holdout_key


def evaluate_run(
    run_dir: str | Path,
    episodes: int = 256,
    env: EnvSettings | None = None,
    checkpoint: CheckpointName = "last",
    skill: int | None = None,
) -> list[Record]:
    """One row of results for each seed, also written to the path from `get_evaluation_path`.

    `env` is another environment with the same agents, observations and actions. `skill` forces
    every agent to use that skill.
    """
    keys = {"run_dir": run_dir, "episodes": episodes, "checkpoint": checkpoint, "skill": skill}
    settings = validate_settings(EvaluateSettings, keys)
    if settings.skill == "all":
        raise UserError("evaluate_run takes one skill. For skill=all, call analyze_skills.")
    with open_evaluator(settings, env) as evaluator:
        rows = evaluator.evaluate_seeds(settings.skill)
    run_directory = evaluator.policies.run_directory
    path = get_evaluation_path(run_directory, env, settings.checkpoint, settings.skill)
    write_evaluation(path, rows)
    return rows


class Evaluator:
    """Scores all seeds on episodes that training never used, with one compiled program.

    It uses no Trainer, whose mixer and replay buffer would have to match `env`'s state size.
    """

    def __init__(
        self, policies: SavedPolicies, env: Environment, settings: EvaluateSettings
    ) -> None:
        self.policies, self.env, self._settings = policies, env, settings
        self.layout = layout = choose_inference_layout(policies.config, env)
        self._batch_size = min(layout.eval_width, settings.episodes)
        self._models = layout.shard_to_devices(policies.models)
        self._evaluate = jax.jit(
            layout.map_over_seeds(self._evaluate_seed),
            compiler_options=layout.get_compiler_options(),
        )

    def evaluate_seeds(self, skill: int | None) -> list[Record]:
        """One row for each seed. `skill` requires `settings.skill` not to be None."""
        policies, seeds = self.policies, self.policies.config.seed_numbers
        failed = [seed in policies.summary["failed_seeds"] for seed in seeds]
        totals = self._compute_totals(np.where(failed, 0, self._settings.episodes), skill)
        if skill is not None and np.delete(totals.skill_steps, skill, axis=-1).any():
            raise UserError(
                f"algo={policies.config.algo.label} ignores skill={skill}. "
                "Its `act` must call `inputs.unless_forced`."
            )
        env_settings = self.env.settings
        is_training_env = is_training_environment(policies.run_directory, env_settings)
        return [
            {
                "seed": seed,
                "step": policies.steps[seed_index],
                **jax.tree.map(itemgetter(seed_index), totals).compute_means(self.env.spec),
                "failed": failed[seed_index],
                "checkpoint": self._settings.checkpoint,
                "run_step": policies.summary["step"],
                "skill": skill,
                **({} if is_training_env else {"env": env_settings.model_dump(mode="json")}),
            }
            for seed_index, seed in enumerate(seeds)
        ]

    def _compute_totals(self, episode_counts: EpisodeCounts, skill: int | None) -> EvaluationTotals:
        seeds, layout = self.policies.config.seed_numbers, self.layout
        skills = [UNFORCED if skill is None else skill] * len(seeds)

        def evaluate_batch(
            counts: EpisodeCounts, first_episodes: EpisodeCounts
        ) -> EvaluationTotals:
            inputs = [np.array(x, np.int32) for x in (seeds, counts, first_episodes, skills)]
            return layout.gather_to_host(
                self._evaluate(self._models, *layout.shard_to_devices(inputs))
            )

        batches = iterate_evaluation_batches(evaluate_batch, episode_counts, self._batch_size)
        (totals,) = deque(batches, 1)
        if np.any(totals.episodes < episode_counts):
            raise UserError(self.env.failure or DROPPED_EPISODES_MESSAGE)
        return totals

    def _evaluate_seed(
        self,
        model: Model,
        seed: Int[Array, ""],
        episode_count: Int[Array, ""],
        first_episode: Int[Array, ""],
        skill: Int[Array, ""],
    ) -> EvaluationTotals:
        algorithm: Any = self.policies.algorithm
        if self._settings.skill is not None:
            algorithm = SkillProbe(algorithm, skill)
        key = derive_holdout_key(seed)
        return evaluate_policy(
            self.env, algorithm, model, key, episode_count, self._batch_size, first_episode
        )


@contextmanager
def open_evaluator(settings: EvaluateSettings, env: EnvSettings | None) -> Iterator[Evaluator]:
    """Validates the run against `settings` and `env`, by default its training environment."""
    start_jax(DeviceSettings())
    policies = SavedPolicies(settings.run_dir, settings.checkpoint)
    config, run_directory = policies.config, policies.run_directory
    validate_writable(run_directory)
    skill, skill_count = settings.skill, policies.algorithm.num_skills
    if skill is not None and (0 if skill == "all" else skill) >= skill_count:
        skills = f"skills 0 to {skill_count - 1}" if skill_count else "no skills"
        raise UserError(f"skill={skill} is invalid: algo={config.algo.label} has {skills}.")
    env = env or config.env
    is_training_env = is_training_environment(run_directory, env)
    reject_changed_sources(
        [name for name in policies.changed_sources if is_training_env or name == config.algo.name],
        run_directory,
    )
    with closing(get_environment_class(env.name)(env)) as environment:
        if is_training_env:
            check_env_version(policies.summary, environment.spec, run_directory)
        _validate_compatible(policies, environment)
        yield Evaluator(policies, environment, settings)


def choose_inference_layout(config: Config, env: Environment) -> DeviceLayout:
    """Ignores the stored `devices.*` keys, which describe the machine that trained the run."""
    config = config.model_copy(update={"devices": DeviceSettings(gru_kernel=False)})
    return choose_layout(config, env, config.seeds)


def _validate_compatible(policies: SavedPolicies, env: Environment) -> None:
    sizes = {
        name: (getattr(policies.algorithm.spec, name), getattr(env.spec, name))
        for name in ("num_agents", "num_actions", "obs_size")
    }
    mismatches = [f"{name} {new}, not {old}" for name, (old, new) in sizes.items() if old != new]
    if mismatches:
        raise UserError(
            f"a policy trained on {policies.config.env.label} cannot be evaluated on "
            f"{env.settings.label}, which has {'; '.join(mismatches)}."
        )

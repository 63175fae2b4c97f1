"""Rolls out a stored policy, and returns its episodes as arrays."""

from collections.abc import Iterator
from contextlib import closing
from functools import partial
from operator import itemgetter
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, Int, Shaped

from hsl_jax.algorithms.base import Algorithm, Model
from hsl_jax.config.experiment_id import replace_fields
from hsl_jax.config.load import validate_settings
from hsl_jax.config.schema import EvalSettings
from hsl_jax.data.trajectories import Episodes
from hsl_jax.envs.base import Environment, Observation
from hsl_jax.errors import UserError
from hsl_jax.inference.evaluation import choose_inference_layout
from hsl_jax.inference.policy import Policy
from hsl_jax.inference.skill_probe import UNFORCED, SkillProbe
from hsl_jax.ops.precision import use_precision
from hsl_jax.registry import get_environment_class
from hsl_jax.steps import observe_steps
from hsl_jax.storage.run_directory import RunFolder, check_env_version
from hsl_jax.training.episode_collector import EpisodeMetrics, collect_episodes
from hsl_jax.training.evaluation import DROPPED_EPISODES_MESSAGE
from hsl_jax.training.rng import derive_holdout_key


class EpisodeArrays(NamedTuple):
    """E episodes, padded with zeros to the length T of the longest."""

    obs: Float[np.ndarray, "E T N O"]
    state: Float[np.ndarray, "E T S"]
    """Multiplied by the environment's `state_scale`, as in training."""
    available: Bool[np.ndarray, "E T N A"]
    alive: Bool[np.ndarray, "E T N"]
    action: Int[np.ndarray, "E T N"]
    skill: Int[np.ndarray, "E T N"] | None
    reward: Float[np.ndarray, "E T"]
    valid: Bool[np.ndarray, "E T"]
    """False in the padding."""
    length: Int[np.ndarray, " E"]
    won: Bool[np.ndarray, " E"]
    timed_out: Bool[np.ndarray, " E"]


class EpisodeRecorder:
    """Records the episodes that `evaluate_run` scores. All seeds share one compiled program."""

    def __init__(self, env: Environment, algorithm: Algorithm, precision: str) -> None:
        self._env, self._algorithm = env, algorithm
        self._layout = choose_inference_layout(
            replace_fields(algorithm.config, {"precision": precision}), env
        )
        self._batch_size = self._layout.eval_width
        options = self._layout.get_compiler_options()
        self._collect = jax.jit(self._collect_batch, compiler_options=options)
        self._observe = jax.jit(partial(observe_steps, env), compiler_options=options)

    def iterate_episodes(
        self, model: Model, seed: int, episode_count: int, skill: Int[ArrayLike, "#N"] = UNFORCED
    ) -> Iterator[tuple[Episodes, EpisodeMetrics]]:
        """Yields each episode, with `ProbeExtras`, on the host. Dropped episodes are replaced."""
        started_count = completed_count = 0
        while completed_count < episode_count:
            dropped_count = started_count - completed_count
            if self._env.failure or dropped_count >= episode_count + 4 * self._batch_size:
                raise UserError(self._env.failure or DROPPED_EPISODES_MESSAGE)
            count = min(self._batch_size, episode_count - completed_count)
            batch = jax.device_get(self._collect(model, seed, started_count, count, skill))
            started_count += count
            for index in np.flatnonzero(batch[1].complete):
                completed_count += 1
                yield jax.tree.map(itemgetter(index), batch)

    def observe_episode(self, episode: Episodes) -> Observation:
        """Decodes the padding too, so that all episodes share one compiled program."""
        times = np.arange(self._env.spec.max_steps + 1)
        return jax.device_get(self._observe(episode.frames, times))

    def _collect_batch(
        self, model: Model, seed: Array, first_episode: Array, count: Array, skill: Array
    ) -> tuple[Episodes, EpisodeMetrics]:
        indices = jnp.arange(self._batch_size)
        keys = jax.vmap(partial(jax.random.fold_in, derive_holdout_key(seed)))(
            first_episode + indices
        )
        probe: Any = SkillProbe(self._algorithm, skill)
        with use_precision(self._layout.mixed_precision):
            return collect_episodes(self._env, probe, model, keys, indices < count, 0.0)


def roll_out_episodes(
    policy: Policy, episodes: int = 32, skill: Int[ArrayLike, "#N"] | None = None
) -> EpisodeArrays:
    """Greedy episodes in the run's environment. `skill` is as in `Policy.step`."""
    episodes = validate_settings(EvalSettings, {"interval": 1, "episodes": episodes}).episodes
    forced_skill = UNFORCED if skill is None else policy.convert_skill(skill)
    config = policy.config
    with closing(get_environment_class(config.env.name)(config.env)) as env:
        summary = {"environment": {"version": policy.spec.version}}
        check_env_version(summary, env.spec, RunFolder(str(config.run_dir)))
        recorder = EpisodeRecorder(env, policy.algorithm, "float32")
        recorded = recorder.iterate_episodes(policy.model, policy.seed, episodes, forced_skill)
        sequences, outcomes = [], []
        for episode, metrics in recorded:
            observation, valid = (
                recorder.observe_episode(episode),
                np.ones_like(episode.reward, bool),
            )
            padded = (*observation, *episode.decisions, episode.reward, valid)
            sequences.append(
                jax.tree.map(partial(np.take, indices=range(episode.length), axis=0), padded)
            )
            outcomes.append((episode.length, metrics.won, episode.timed_out))
    arrays = jax.tree.map(_stack_padded, *sequences)
    return EpisodeArrays._make((*arrays, *map(np.array, zip(*outcomes, strict=True))))


def _stack_padded(*sequences: Shaped[np.ndarray, "_ *item"]) -> Shaped[np.ndarray, "E T *item"]:
    shape = (len(sequences), max(map(len, sequences)), *sequences[0].shape[1:])
    result = np.zeros(shape, sequences[0].dtype)
    for row, sequence in zip(result, sequences, strict=True):
        row[: len(sequence)] = sequence
    return result

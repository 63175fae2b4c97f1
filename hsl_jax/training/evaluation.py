"""Greedy evaluation of one seed."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, Key

from hsl_jax.algorithms.base import Algorithm, Model
from hsl_jax.envs.base import Environment, EnvSpec
from hsl_jax.ops.control_flow import max_over_seeds
from hsl_jax.training.episode_collector import collect_episodes

DROPPED_EPISODES_MESSAGE = "the environment repeatedly dropped its episodes before they ended."


class EvaluationTotals(NamedTuple):
    """Sums over the completed episodes."""

    episodes: Int[Array, ""]
    wins: Int[Array, ""]
    total_reward: Float[Array, ""]
    steps: Int[Array, ""]
    skill_steps: Int[Array, "N K"]
    started_episodes: Int[Array, ""]
    """Includes the dropped episodes."""

    def compute_means(self, spec: EnvSpec) -> dict[str, Any]:
        """The results by their names in metrics.jsonl and evaluation.json."""
        count = int(self.episodes)
        results: dict[str, Any] = {
            "episodes": count,
            "win_rate": int(self.wins) / count if count and spec.has_wins else None,
            "return": float(self.total_reward) / count if count else None,
            "episode_length": int(self.steps) / count if count else None,
        }
        if self.skill_steps.size:
            alive_steps = np.maximum(self.skill_steps.sum(axis=-1, keepdims=True), 1)
            results["skill_share"] = np.round(self.skill_steps / alive_steps, 4).tolist()
        return results


def evaluate_policy(
    env: Environment,
    algorithm: Algorithm,
    model: Model,
    key: Key[Array, ""],
    episodes: Int[Array, ""],
    width: int,
    first_episode: Int[Array, ""] | int = 0,
) -> EvaluationTotals:
    """Completes `episodes` episodes, `width` at a time, and replaces any that are dropped.

    Episode i has the key `fold_in(key, first_episode + i)`.
    """

    def is_incomplete(totals: EvaluationTotals) -> Array:
        # The bound on dropped episodes ends the loop if a simulator always fails.
        dropped_count = totals.started_episodes - totals.episodes
        return (totals.episodes < episodes) & (dropped_count < episodes + 4 * width)

    def evaluate_batch(totals: EvaluationTotals) -> EvaluationTotals:
        active = is_incomplete(totals) & (jnp.arange(width) < episodes - totals.episodes)
        indices = first_episode + totals.started_episodes + jnp.arange(width)
        keys = jax.vmap(jax.random.fold_in, (None, 0))(key, indices)
        _, metrics = collect_episodes(env, algorithm, model, keys, active, None)
        complete = metrics.complete
        batch_totals = EvaluationTotals(
            episodes=complete.sum(),
            wins=jnp.sum(metrics.won & complete),
            total_reward=metrics.total_reward.sum(where=complete),
            steps=metrics.length.sum(where=complete),
            skill_steps=metrics.skill_steps.sum(axis=0, where=complete[:, None, None]),
            started_episodes=active.sum(),
        )
        return jax.tree.map(jnp.add, totals, batch_totals)

    zero = jnp.int32(0)
    skill_steps = jnp.zeros((env.spec.num_agents, algorithm.num_skills), jnp.int32)
    initial = EvaluationTotals(zero, zero, jnp.float32(0), zero, skill_steps, zero)
    return jax.lax.while_loop(
        lambda totals: max_over_seeds(is_incomplete(totals)), evaluate_batch, initial
    )

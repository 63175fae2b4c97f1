"""How the living agents' skills are distributed, for the selector's entropy bonus."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from hsl_jax.steps import Steps


def compute_agent_weights(alive: Bool[Array, "*B N"]) -> Float[Array, "*B N"]:
    """The uniform distribution over the living agents."""
    return alive / jnp.maximum(alive.sum(axis=-1, keepdims=True), 1)


def compute_team_distribution(steps: Steps, skill_count: int) -> Float[Array, "*B K"]:
    """The fraction of the living agents that has each skill."""
    assert steps.decision.skill is not None
    one_hot_skill = jax.nn.one_hot(steps.decision.skill, skill_count)
    return jnp.sum(compute_agent_weights(steps.inputs.alive)[..., None] * one_hot_skill, axis=-2)


def compute_agent_bonus_error(steps: Steps, bonus: Float[Array, "*B N K"]) -> Float[Array, "*B"]:
    """mean_{i,z} (`bonus` + log(1 + the number of other living agents with skill z))^2.

    Up to a constant, that logarithm is agent i's term of the team's entropy, had it chosen z.
    """
    assert steps.decision.skill is not None
    alive = steps.inputs.alive
    has_skill = jax.nn.one_hot(steps.decision.skill, bonus.shape[-1]) * alive[..., None]
    other_count = has_skill.sum(axis=-2, keepdims=True) - has_skill
    error = jnp.mean((bonus + jnp.log1p(other_count)) ** 2, axis=-1)
    return jnp.sum(compute_agent_weights(alive) * error, axis=-1)

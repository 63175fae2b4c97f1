"""What the two-level algorithms share: a selector picks a skill, and a policy acts under it."""

from functools import partial
from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, PyTree

from hsl_jax.algorithms.base import Losses, Model
from hsl_jax.algorithms.td import QLearner, Utilities, td_loss
from hsl_jax.data.batch import Batch


class Memory(NamedTuple):
    """The recurrent state and each agent's current skill."""

    hidden: PyTree
    skill: Int[Array, "B N"]

    @classmethod
    def from_hidden(cls, hidden: PyTree) -> Memory:
        return cls(hidden, jnp.zeros(jax.tree.leaves(hidden)[0].shape[:2], jnp.int32))


class Level(NamedTuple):
    """The inputs of one level's `td_loss`."""

    utilities: Utilities
    reward: Float[Array, "T B"] | Float[Array, "T B N"]
    mixer: nn.Module
    mixer_name: str | None
    """The key of the mixer's weights in the group `main`, or None if it has no weights."""
    interval: int = 1
    discount_within: bool = True


def compute_two_level_losses(
    algorithm: QLearner, model: Model, batch: Batch, policy: Level, selector: Level
) -> Losses:
    """Each level's TD loss, mixer penalties and mean value, and the policy's episode errors."""
    terms, metrics, errors = {}, {}, {}
    for name, level in (("policy", policy), ("selector", selector)):
        td = td_loss(
            batch,
            level.mixer,
            model.params["main"][level.mixer_name] if level.mixer_name else {},
            model.target["main"][level.mixer_name] if level.mixer_name else {},
            level.utilities,
            level.reward,
            algorithm.config.gamma,
            algorithm.config.td_lambda,
            level.interval,
            level.discount_within,
            partial(algorithm.compute_td_weights, model, batch),
        )
        terms[name], metrics[f"q_{name}"], errors[name] = td.loss, td.mean_value, td.episode_errors
        terms |= {f"{name}_{key}": penalty for key, penalty in td.penalties.items()}
    return Losses(terms, metrics, errors["policy"])

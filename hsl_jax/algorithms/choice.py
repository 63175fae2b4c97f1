"""Action and skill selection, and indexing of Q-values."""

from typing import Annotated

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, Key
from pydantic import Field

from hsl_jax.ops.argmin import argmin

SkillCount = Annotated[int, Field(gt=0, le=256)]
Interval = Annotated[int, Field(gt=0, le=1_000_000)]


def masked_argmax(
    q: Float[Array, "*B A"], allowed: Bool[Array, "*B A"] | bool = True
) -> Int[Array, "*B"]:
    """The first index of the maximum among the `allowed` entries."""
    return argmin(-q, -1, allowed)


def apply_exploration(
    keys: Key[Array, " B"],
    choice: Int[Array, "B N"],
    allowed: Bool[Array, "B N A"],
    epsilon: Float[Array, ""] | float,
) -> Int[Array, "B N"]:
    """Each agent's `choice` or, with probability `epsilon`, a uniform sample from `allowed`."""
    if isinstance(epsilon, float) and epsilon == 0:
        return choice
    explore_sample, choice_sample = jax.vmap(
        lambda key: jax.random.uniform(key, (2, choice.shape[1])), out_axes=1
    )(keys)
    ranks = jnp.cumsum(allowed, axis=-1)
    rank = jnp.minimum((choice_sample * ranks[..., -1]).astype(jnp.int32), ranks[..., -1] - 1)
    random_choice = jnp.sum(ranks <= rank[..., None], axis=-1)
    return jnp.where(explore_sample < epsilon, random_choice, choice)


def epsilon_greedy(
    keys: Key[Array, " B"],
    q: Float[Array, "B N A"],
    allowed: Bool[Array, "B N A"],
    epsilon: Float[Array, ""] | float,
) -> Int[Array, "B N"]:
    """The argmax of `q` or, with probability `epsilon`, a uniform sample; both among `allowed`."""
    return apply_exploration(keys, masked_argmax(q, allowed), allowed, epsilon)


def sample_softmax(
    keys: Key[Array, " B"], logits: Float[Array, "B N A"], allowed: Bool[Array, "B N A"]
) -> Int[Array, "B N"]:
    """A sample from the softmax of the `allowed` logits, by the Gumbel-max method."""
    noise = jax.vmap(lambda key: jax.random.gumbel(key, logits.shape[1:]))(keys)
    return masked_argmax(logits + noise, allowed)


def choose_every(
    interval: int,
    time: Int[Array, " B"],
    current_skill: Int[Array, "B N"],
    keys: Key[Array, " B"],
    q: Float[Array, "B N K"],
    epsilon: Float[Array, ""] | float,
    allowed: Bool[Array, " K"] | bool = True,
) -> Int[Array, "B N"]:
    """Epsilon-greedy where `time` is a multiple of `interval`, and `current_skill` elsewhere."""
    new_skill = epsilon_greedy(keys, q, jnp.broadcast_to(allowed, q.shape), epsilon)
    return jnp.where((time % interval == 0)[:, None], new_skill, current_skill)


def split_keys(keys: Key[Array, " B"], count: int = 2) -> Key[Array, "count B"]:
    """`count` independent keys for each episode."""
    return jax.vmap(lambda key: jax.random.split(key, count), out_axes=1)(keys)


def select_by_index(values: Float[Array, "..."], choice: Int[Array, "*B"]) -> Float[Array, "..."]:
    """[*B, A, *rest] to [*B, *rest], as a masked sum, whose gradient needs no scatter."""
    axis = choice.ndim
    is_selected = choice[..., None] == jnp.arange(values.shape[axis])
    return jnp.where(jnp.expand_dims(is_selected, range(axis + 1, values.ndim)), values, 0).sum(
        axis
    )

"""The entropies in HSL's intrinsic rewards, in nats."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float


class Entropies(NamedTuple):
    skill: Float[Array, "*B"]
    """H[p(z)]"""
    selector: Float[Array, "*B"]
    """E_s H[p(z|s)]"""
    action: Float[Array, "*B"]
    """E_{z,s} H[p(a|z,s)]"""
    posterior: Float[Array, "*B"]
    """E_{a,s} H[p(z|a,s)]"""


def compute_entropy(p: Float[Array, "*B K"]) -> Float[Array, "*B"]:
    """-sum p log p over the last axis."""
    return -jnp.sum(p * jnp.log(jnp.maximum(p, 1e-30)), axis=-1)


def compute_entropies(
    p_state: Float[Array, "*B N"],
    skill_logits: Float[Array, "*B N K"],
    action_logits: Float[Array, "*B N K A"],
    available: Bool[Array, "*B N A"],
) -> Entropies:
    """The exact entropies of p(s, z, a) = p(s) softmax(skill logits) softmax(action logits).

    By Bayes' rule, H[z|a,s] = H[z|s] + H[a|z,s] - H[a|s].
    """
    p_skill = jax.nn.softmax(skill_logits)
    logits = jnp.where(available[..., None, :], action_logits, -1e30)
    logits -= logits.max(axis=-1, keepdims=True)
    weights = jnp.exp(logits)
    total = weights.sum(axis=-1)
    action_given_skill = jnp.log(total) - jnp.sum(weights * logits, axis=-1) / total

    selector = compute_entropy(p_skill)
    action = jnp.sum(p_skill * action_given_skill, axis=-1)
    action_marginal = compute_entropy(jnp.sum((p_skill / total)[..., None] * weights, axis=-2))
    return Entropies(
        skill=compute_entropy(jnp.sum(p_state[..., None] * p_skill, axis=-2)),
        selector=jnp.sum(p_state * selector, axis=-1),
        action=jnp.sum(p_state * action, axis=-1),
        posterior=jnp.sum(p_state * (selector + action - action_marginal), axis=-1),
    )

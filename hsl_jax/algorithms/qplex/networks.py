"""QPLEX's duplex dueling mixer (Wang et al., 2021)."""

from collections.abc import Sequence
from typing import NamedTuple

import flax.linen as nn
import jax.numpy as jnp
from jax.lax import stop_gradient
from jaxtyping import Array, Float

from hsl_jax.networks.layers import MLP, Linear

MIN_WEIGHT = 1e-10  # keeps every weight strictly positive


class DuelingInputs(NamedTuple):
    """The mixer's inputs for one joint action."""

    q: Float[Array, "*B N"]
    advantage: Float[Array, "*B N"]
    """Q_i(a_i) - max_a Q_i(a)."""
    action: Float[Array, "*B N"]
    """a_i, as a float because `Batch.unroll` returns only floats."""


class ParallelMLPs(nn.Module):
    """`count` independent MLPs on one input. Their first layers are one matrix multiplication."""

    count: int
    widths: Sequence[int]

    @nn.compact
    def __call__(self, *inputs: Float[Array, "B _"]) -> Float[Array, "B count out"]:
        first = Linear(self.count * self.widths[0], name="first")(*inputs)
        first = first.reshape(len(first), self.count, -1)
        if len(self.widths) == 1:
            return first
        rest = (MLP(self.widths[1:], name=f"rest_{head}") for head in range(self.count))
        return jnp.stack([mlp(nn.relu(first[:, head])) for head, mlp in enumerate(rest)], axis=1)


class MLPWeights(nn.Module):
    """w = |MLP(s)|, and sum_i b_i with b = MLP(s)."""

    hypernet: int

    @nn.compact
    def __call__(
        self, q: Float[Array, "B N"], state: Float[Array, "B S"]
    ) -> tuple[Float[Array, "B N"], Float[Array, " B"], None]:
        outputs = ParallelMLPs(2, (self.hypernet, q.shape[-1]), name="both")(state)
        return jnp.abs(outputs[:, 0]), outputs[:, 1].sum(axis=-1), None


class AttentionWeights(nn.Module):
    """w_i = sum_heads softmax_i(query(s) . key_i / sqrt(embed)), and sum_i b_i = V(s).

    key_i is a linear map of agent i's block of the state. Where the state has no such blocks, each
    agent has its own map of the whole state. Also returns sum_heads mean_i (query . key_i)^2.
    """

    heads: int
    embed: int
    hypernet: int
    block_size: int
    weighted_heads: bool
    """Multiply each head by an entry of |MLP(s)|."""
    q_in_keys: bool

    @nn.compact
    def __call__(
        self, q: Float[Array, "B N"], state: Float[Array, "B S"]
    ) -> tuple[Float[Array, "B N"], Float[Array, " B"], Float[Array, " B"]]:
        width = self.heads * self.embed
        extra = [q[..., None]] if self.q_in_keys else []
        if self.block_size:
            blocks = state[:, : q.shape[-1] * self.block_size].reshape(*q.shape, -1)
            keys = Linear(width, use_bias=False, name="key")(blocks, *extra)
        else:
            keys = Linear(q.shape[-1] * width, use_bias=False, name="key")(state)
            keys = keys.reshape(*q.shape, width)
            if extra:
                keys += Linear(width, use_bias=False, name="q_key")(*extra)

        hidden = nn.relu(ParallelMLPs(self.heads, (self.hypernet,), name="query_hidden")(state))
        queries = [
            Linear(self.embed, use_bias=False, name=f"query_{head}")(hidden[:, head])
            for head in range(self.heads)
        ]
        products = keys * jnp.concatenate(queries, axis=-1)[:, None]
        logits = products.reshape(*q.shape, self.heads, self.embed).sum(axis=-1)
        attention = nn.softmax(logits * self.embed**-0.5, axis=1)
        if self.weighted_heads:
            attention *= jnp.abs(MLP((self.hypernet, self.heads), name="head_weight")(state))[
                :, None
            ]
        value = MLP((self.embed, 1), name="value")(state)[:, 0]
        return attention.sum(axis=-1), value, jnp.mean(logits**2, axis=1).sum(axis=-1)


class DuplexMixer(nn.Module):
    """Q_tot = sum_i (w_i Q_i + b_i) + sum_i (lambda_i - 1) stop_gradient(w_i A_i), with

    lambda_i = sum_k |f_k(s)| sigmoid(g_k(s))_i sigmoid(u_k(s, joint action))_i > 0.

    So Q_tot = V_tot + sum_i lambda_i w_i A_i, which is maximal exactly where every A_i is 0.
    """

    weights: MLPWeights | AttentionWeights
    num_actions: int
    kernels: int
    kernel_hidden: tuple[int, ...]
    """Hidden widths of f, g and u."""
    attention_penalty: Float[Array, ""] | float

    @nn.compact
    def __call__(self, inputs: DuelingInputs, state: Float[Array, "B S"]) -> Float[Array, "B 1"]:
        weight, bias, squared_logits = self.weights(inputs.q, state)
        if squared_logits is not None and not self.is_initializing():
            self.sow("penalties", "attention", self.attention_penalty * squared_logits)
        weight += MIN_WEIGHT

        def apply_kernels(name: str, outputs: int, *parts: Array) -> Float[Array, "B K outputs"]:
            return ParallelMLPs(self.kernels, (*self.kernel_hidden, outputs), name=name)(*parts)

        step_count, agent_count = inputs.q.shape
        joint_action = nn.one_hot(inputs.action.astype(jnp.int32), self.num_actions).reshape(
            step_count, -1
        )
        importance = jnp.sum(
            (jnp.abs(apply_kernels("f", 1, state)) + MIN_WEIGHT)
            * nn.sigmoid(apply_kernels("g", agent_count, state))
            * nn.sigmoid(apply_kernels("u", agent_count, state, joint_action)),
            axis=1,
        )
        per_agent = weight * inputs.q + (importance - 1) * stop_gradient(weight * inputs.advantage)
        return (per_agent.sum(axis=-1) + bias)[:, None]

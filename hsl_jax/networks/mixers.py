"""Mixers turn the agents' utilities into the values that TD learning trains.

The last axis of the result holds one value for the team, or one per agent.
"""

import flax.linen as nn
import jax.numpy as jnp
from jaxtyping import Array, Float

from hsl_jax.networks.layers import MLP, Linear


class QMixer(nn.Module):
    """Q_tot = ELU(q |W_1(s)| + b_1(s)) . |w_2(s)| + V(s)  (Rashid et al., 2018)."""

    embed: int
    hypernet: tuple[int, ...]
    """Hidden widths of the networks that give W_1 and w_2."""

    @nn.compact
    def __call__(self, q: Float[Array, "B N"], state: Float[Array, "B S"]) -> Float[Array, "B 1"]:
        w_1, w_2 = (
            jnp.abs(MLP((*self.hypernet, size), is_hidden=True, name=name)(state))
            for name, size in (("w_1", q.shape[-1] * self.embed), ("w_2", self.embed))
        )
        mixed = jnp.sum(q[..., None] * w_1.reshape(*q.shape, self.embed), axis=-2)
        hidden = nn.elu(mixed + Linear(self.embed, is_hidden=True, name="b_1")(state))
        value = MLP((self.embed, 1), name="value")(state)
        return jnp.sum(hidden * w_2, axis=-1, keepdims=True) + value


class SumMixer(nn.Module):
    """Q_tot = sum_i q_i  (Sunehag et al., 2018)."""

    def __call__(self, q: Float[Array, "B N"], state: Float[Array, "B S"]) -> Float[Array, "B 1"]:
        return jnp.sum(q, axis=-1, keepdims=True)


class NoMixer(nn.Module):
    """Each agent's Q-value is trained independently on the team's return (Tan, 1993)."""

    def __call__(self, q: Float[Array, "B N"], state: Float[Array, "B S"]) -> Float[Array, "B N"]:
        return q

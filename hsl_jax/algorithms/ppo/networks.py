"""PPO's actor and critics."""

import math

import flax.linen as nn
from jaxtyping import Array, Float, Int

from hsl_jax.algorithms.on_policy import AgentInputs
from hsl_jax.algorithms.ppo.settings import PPOSettings
from hsl_jax.networks.agent import Hidden, make_agent_ids
from hsl_jax.networks.layers import GRU, Linear
from hsl_jax.networks.units import TargetScores, UnitSets
from hsl_jax.steps import Inputs


def make_linear(width: int, gain: float, name: str, is_hidden: bool = True) -> Linear:
    """A layer whose weights have variance gain^2 / fan_in, like an orthogonal matrix's."""
    return Linear(width, init_scale=gain * math.sqrt(3), is_hidden=is_hidden, name=name)


class Head(nn.Module):
    """ReLU layers of the input's width, then a linear output."""

    hidden_layers: int
    output_count: int
    output_gain: float

    @nn.compact
    def __call__(self, x: Float[Array, "*B H"]) -> Float[Array, "*B outputs"]:
        for index in range(self.hidden_layers):
            x = nn.relu(make_linear(x.shape[-1], 2, f"layer_{index}")(x))
        return make_linear(self.output_count, self.output_gain, "output", is_hidden=False)(x)


class Actor(nn.Module):
    """h_i' = GRU(ReLU(Linear(x_i)), h_i). Returns the last h, every h, and the logits Head(h)."""

    units: UnitSets | None
    settings: PPOSettings

    @nn.compact
    def __call__(
        self, hidden: Hidden, inputs: Inputs
    ) -> tuple[Hidden, Float[Array, "*T B N H"], Float[Array, "*T B N A"]]:
        settings = self.settings
        parts = AgentInputs(self.units, settings.last_action, settings.agent_ids, name="inputs")(
            inputs
        )
        x = make_linear(hidden.shape[-1], math.sqrt(2), "encoder")(*parts)
        hidden, history = GRU(name="gru")(hidden, x, inputs.time == 0)
        logits = Head(settings.head_layers, inputs.available.shape[-1], 0.01, name="head")(history)
        return hidden, history, logits + TargetScores(self.units, name="targets")(history, inputs)


class CentralCritic(nn.Module):
    """V_i = Head(GRU(ReLU(Linear([s, onehot(i)])), h_i)), for each of the C rows of h."""

    head_layers: int

    @nn.compact
    def __call__(
        self, hidden: Float[Array, "B C H"], state: Float[Array, "*T B S"], time: Int[Array, "*T B"]
    ) -> tuple[Float[Array, "B C H"], Float[Array, "*T B C"]]:
        _, row_count, width = hidden.shape
        ids = make_agent_ids(row_count)
        x = make_linear(width, math.sqrt(2), "encoder")(state[..., None, :], ids)
        hidden, history = GRU(name="gru")(hidden, x, time == 0)
        return hidden, Head(self.head_layers, 1, 1, name="head")(history)[..., 0]

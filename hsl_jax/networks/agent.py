"""The recurrent network that all agents share."""

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from hsl_jax.networks.layers import GRU, Linear
from hsl_jax.networks.units import PooledUnits, TargetScores, UnitSets
from hsl_jax.steps import Inputs

type Hidden = Float[Array, "B N H"]


def features(inputs: Inputs, agent_ids: bool = True) -> list[Float[Array, "... N _"]]:
    """x_i = [o_i, onehot(last action), onehot(i)], in the parts that `Linear` takes."""
    *_, num_agents, num_actions = inputs.available.shape
    parts = [inputs.obs, nn.one_hot(inputs.last_action, num_actions)]
    return [*parts, make_agent_ids(num_agents)] if agent_ids else parts


def make_agent_ids(num_agents: int) -> Float[Array, "N N"]:
    # With a constant, unlike `jnp.eye`, the online and target networks' inputs are computed once.
    return jnp.asarray(np.eye(num_agents, dtype=np.float32))


def get_previous_history(
    hidden: Hidden, history: Float[Array, "T B N H"], inputs: Inputs
) -> Float[Array, "T B N H"]:
    """h_{t-1} for each h_t that a trunk computed from `hidden`. It is 0 where `time` is 0."""
    shifted = jnp.concatenate([hidden[None].astype(history.dtype), history[:-1]])
    return jnp.where(inputs.time[..., None, None] == 0, 0, shifted)


class Trunk(nn.Module):
    """h_i' = GRU(ReLU(Linear([x_i, extra_inputs])), h_i).

    With `units`, pooled embeddings of the units replace o_i.
    """

    units: UnitSets | None = None
    agent_ids: bool = True

    @nn.compact
    def __call__(
        self, hidden: Hidden, inputs: Inputs, *extra_inputs: Float[Array, "*T B N _"]
    ) -> tuple[Hidden, Float[Array, "*T B N H"]]:
        obs, *others = features(inputs, self.agent_ids)
        parts = [obs] if self.units is None else PooledUnits(self.units, name="units")(obs)
        x = Linear(hidden.shape[-1], is_hidden=True, name="encoder")(*parts, *others, *extra_inputs)
        return GRU(name="gru")(hidden, x, inputs.time == 0)


class QAgent(nn.Module):
    """Q_i = Linear(h_i), plus each target's score if the outputs are action values."""

    units: UnitSets | None = None
    output_count: int | None = None
    """Q-values per agent; one for each action by default."""

    @nn.compact
    def __call__(
        self, hidden: Hidden, inputs: Inputs, *extra_inputs: Float[Array, "*T B N _"]
    ) -> tuple[Hidden, Float[Array, "*T B N A"]]:
        hidden, history = Trunk(self.units, name="trunk")(hidden, inputs, *extra_inputs)
        q = Linear(self.output_count or inputs.available.shape[-1], name="head")(history)
        if self.output_count is None:
            q += TargetScores(self.units, name="targets")(history, inputs)
        return hidden, q

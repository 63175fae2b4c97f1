"""CDS's networks: Q-value heads and predictors that depend on the agent's identity."""

from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from hsl_jax.networks.agent import Hidden, Trunk, get_previous_history
from hsl_jax.networks.layers import Linear, make_uniform_initializer
from hsl_jax.networks.units import TargetScores, UnitSets
from hsl_jax.ops.affine import apply_affine
from hsl_jax.ops.precision import get_activation_dtype, matmul
from hsl_jax.steps import Inputs


class HeadValues(NamedTuple):
    q: Float[Array, "T B N A"]
    individual_q: Float[Array, "T B N A"]
    """The part of Q_i that comes from agent i's own head."""
    cross_agent_q: Float[Array, "T B N N A"]
    """[..., i, j, :] is Q on agent i's history with agent j's head."""
    previous_history: Float[Array, "T B N H"]
    """h_{t-1}."""


class IndividualAgent(nn.Module):
    """Q_i = Linear(h_i) + Linear_i(h_i). The trunk's input has no agent id."""

    num_agents: int
    num_actions: int
    width: int
    units: UnitSets | None = None

    def setup(self) -> None:
        init, agent_count, action_count = (
            make_uniform_initializer(self.width),
            self.num_agents,
            self.num_actions,
        )
        self.trunk = Trunk(self.units, agent_ids=False)
        self.targets = TargetScores(self.units)
        self.shared = Linear(action_count)
        self.kernels = self.param("kernels", init, (agent_count, self.width, action_count))
        self.biases = self.param("biases", init, (agent_count, action_count))

    def __call__(self, hidden: Hidden, inputs: Inputs) -> tuple[Hidden, Float[Array, "*T B N A"]]:
        hidden, history = self.trunk(hidden, inputs)
        return hidden, self._apply_shared_head(history, inputs) + self._apply_individual_heads(
            history
        )

    def compute_head_values(self, hidden: Hidden, inputs: Inputs) -> tuple[Hidden, HeadValues]:
        """Like `__call__` for a sequence of steps, with the extra values that the losses read."""
        next_hidden, history = self.trunk(hidden, inputs)
        shared, individual = (
            self._apply_shared_head(history, inputs),
            self._apply_individual_heads(history),
        )
        all_heads = matmul(history, self.kernels.swapaxes(0, 1).reshape(self.width, -1))
        all_heads = all_heads.reshape(*history.shape[:-1], *self.biases.shape) + self.biases
        previous_history = get_previous_history(hidden, history, inputs)
        return next_hidden, HeadValues(
            shared + individual, individual, shared[..., None, :] + all_heads, previous_history
        )

    def _apply_shared_head(
        self, history: Float[Array, "*B N H"], inputs: Inputs
    ) -> Float[Array, "*B N A"]:
        return self.shared(history) + self.targets(history, inputs)

    def _apply_individual_heads(self, history: Float[Array, "*B N H"]) -> Float[Array, "*B N A"]:
        return jax.vmap(matmul, in_axes=(-2, 0), out_axes=-2)(history, self.kernels) + self.biases


class XavierLinear(nn.Module):
    """x W + b, from Xavier-uniform weights and zero biases; with a row of W for each identity."""

    features: int
    use_agent_ids: bool = False
    is_hidden: bool = False

    @nn.compact
    def __call__(self, x: Float[Array, "*B N I"]) -> Float[Array, "*B N features"]:
        agent_count, size = x.shape[-2:]
        shape = (size + agent_count * self.use_agent_ids, self.features)
        kernel = self.param("kernel", nn.initializers.xavier_uniform(), shape)
        bias = self.param("bias", nn.initializers.zeros, (self.features,))
        bias = bias + kernel[size:] if self.use_agent_ids else bias
        dtype = get_activation_dtype() if self.is_hidden else jnp.float32
        return apply_affine([x], [kernel[:size]], bias, dtype)


class Predictor(nn.Module):
    """o_i' = MLP([h_{t-1}, o_i, onehot a_i]). `use_agent_ids` adds onehot(i) to layers 0, 1."""

    use_agent_ids: bool
    width: int

    @nn.compact
    def __call__(
        self,
        previous_history: Float[Array, "*B N H"],
        obs: Float[Array, "*B N O"],
        action: Float[Array, "*B N A"],
    ) -> Float[Array, "*B N O"]:
        x = jnp.concatenate([previous_history, obs, action], axis=-1)
        for index in range(2):
            x = nn.relu(
                XavierLinear(self.width, self.use_agent_ids, True, name=f"layer_{index}")(x)
            )
        return XavierLinear(obs.shape[-1], name="layer_2")(x)

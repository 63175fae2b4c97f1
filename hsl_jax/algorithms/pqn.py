"""PQN-VDN (Gallici et al., 2024). See docs/on_policy.md."""

from typing import Annotated, cast

import flax.linen as nn
import jax.numpy as jnp
from jax.lax import stop_gradient
from jaxtyping import Array, Float, Key, PyTree
from pydantic import Field, PositiveFloat

from hsl_jax.algorithms.base import Losses, Model, Params
from hsl_jax.algorithms.choice import epsilon_greedy, masked_argmax, select_by_index
from hsl_jax.algorithms.on_policy import AgentInputs, OnPolicyAlgorithm
from hsl_jax.algorithms.td import Utilities, td_loss
from hsl_jax.config.schema import Config
from hsl_jax.data.batch import Batch
from hsl_jax.envs.base import EnvSpec
from hsl_jax.networks.agent import Hidden
from hsl_jax.networks.layers import GRU, Linear
from hsl_jax.networks.mixers import SumMixer
from hsl_jax.networks.units import TargetScores, UnitSets
from hsl_jax.ops.control_flow import mask_leaves
from hsl_jax.settings import OnPolicySettings
from hsl_jax.steps import Decision, Inputs, Steps, first_inputs


class PQNSettings(OnPolicySettings):
    layers: Annotated[int, Field(gt=0, le=16)] = 2
    """Normalised dense layers before the GRU."""
    advantage_scale: PositiveFloat | None = None
    """With a value c, the head is dueling: Q = V + c (A - mean A). Null is one linear layer."""
    stored_targets: bool = False
    """Bootstrap from the Q-values stored while acting, instead of each update's own."""


class NormalisedQAgent(nn.Module):
    """Q_i = Linear(GRU(x_i, h_i)), where x_i has passed through ReLU(LayerNorm(Linear)) layers."""

    units: UnitSets | None
    settings: PQNSettings

    @nn.compact
    def __call__(self, hidden: Hidden, inputs: Inputs) -> tuple[Hidden, Float[Array, "*T B N A"]]:
        settings = self.settings
        parts = AgentInputs(self.units, settings.last_action, settings.agent_ids, name="inputs")(
            inputs
        )
        for index in range(settings.layers):
            x = Linear(hidden.shape[-1], is_hidden=True, name=f"layer_{index}")(*parts)
            x = nn.LayerNorm(dtype=x.dtype, name=f"norm_{index}")(x)
            parts = [nn.relu(x)]
        hidden, history = GRU(name="gru")(hidden, x, inputs.time == 0)
        q = Linear(inputs.available.shape[-1], name="head")(history)
        q += TargetScores(self.units, name="targets")(history, inputs)
        if settings.advantage_scale is None:
            return hidden, q
        action_count = jnp.maximum(inputs.available.sum(axis=-1, keepdims=True), 1)
        advantage = q - q.sum(axis=-1, keepdims=True, where=inputs.available) / action_count
        return hidden, Linear(1, name="value")(history) + settings.advantage_scale * advantage


class PQNVDN(OnPolicyAlgorithm):
    """L = mean (sum_i Q_i(a_i) - G)^2 over the living agents i, with no target network.

    G is the Q(lambda) return of sum_i max_a Q_i(a).
    """

    settings_class = PQNSettings
    reads_next_obs = False

    def __init__(self, config: Config, spec: EnvSpec) -> None:
        super().__init__(config, spec)
        self.settings = cast(PQNSettings, config.algo)
        self.agent: nn.Module = NormalisedQAgent(self.units, self.settings)

    def init(self, key: Key[Array, ""]) -> Params:
        agent = self.agent.init(key, self.init_hidden(1), first_inputs(self.spec))
        return {"main": {"agent": agent}}

    def act(
        self,
        model: Model,
        memory: Hidden,
        inputs: Inputs,
        keys: Key[Array, " B"],
        epsilon: Float[Array, ""] | float,
    ) -> tuple[Hidden, Decision]:
        return self.act_for_training(model, memory, inputs, keys, epsilon)[:2]

    def act_for_training(
        self,
        model: Model,
        memory: Hidden,
        inputs: Inputs,
        keys: Key[Array, " B"],
        epsilon: Float[Array, ""] | float,
    ) -> tuple[Hidden, Decision, Float[Array, "B N"] | None]:
        memory, q = self._apply_agent(model.params["main"], memory, inputs)
        decision = Decision(epsilon_greedy(keys, q, inputs.available, epsilon))
        best = _select_best(q, inputs) if self.settings.stored_targets else None
        return memory, decision, best

    def allocate_step_extras(self, episode_count: int) -> Float[Array, "B N"] | None:
        shape = (episode_count, self.spec.num_agents)
        return jnp.zeros(shape) if self.settings.stored_targets else None

    def compute_q_values(
        self, model: Model, memory: Hidden, inputs: Inputs, keys: Key[Array, " B"]
    ) -> dict[str, Array]:
        return {"action": self._apply_agent(model.params["main"], memory, inputs)[1]}

    def losses(self, model: Model, batch: Batch, key: Key[Array, ""]) -> Losses:
        def step(weights: PyTree, hidden: Hidden, steps: Steps) -> tuple[Hidden, Utilities]:
            hidden, q = self._apply_agent(weights, hidden, steps.inputs)
            best = steps.extras if self.settings.stored_targets else _select_best(q, steps.inputs)
            utilities = Utilities(select_by_index(q, steps.decision.action), stop_gradient(best))
            return hidden, mask_leaves(steps.inputs.alive, utilities)

        utilities = batch.unroll(step, model.params["main"], batch.memory)
        gamma, td_lambda = self.config.gamma, self.config.td_lambda
        td = td_loss(batch, SumMixer(), {}, {}, utilities, batch.reward, gamma, td_lambda)
        return Losses({"td": td.loss}, {"q_value": td.mean_value})

    def _apply_agent(
        self, weights: PyTree, hidden: Hidden, inputs: Inputs
    ) -> tuple[Hidden, Float[Array, "*T B N A"]]:
        return cast(tuple[Hidden, Array], self.agent.apply(weights["agent"], hidden, inputs))


def _select_best(q: Float[Array, "*B N A"], inputs: Inputs) -> Float[Array, "*B N"]:
    return select_by_index(q, masked_argmax(q, inputs.available))

"""QMIX, VDN and IQL: one recurrent Q-learner with three mixers."""

from functools import partial
from typing import cast

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Key, PyTree

from hsl_jax.algorithms.base import Losses, Model, Params
from hsl_jax.algorithms.choice import epsilon_greedy
from hsl_jax.algorithms.td import (
    QLearner,
    TDResult,
    Utilities,
    WeightFunction,
    double_q,
    td_loss,
    unroll_with_target,
)
from hsl_jax.config.schema import Config
from hsl_jax.data.batch import Batch
from hsl_jax.envs.base import EnvSpec
from hsl_jax.networks.agent import Hidden, QAgent
from hsl_jax.networks.mixers import NoMixer, QMixer, SumMixer
from hsl_jax.steps import Decision, Inputs, Steps, first_inputs


def make_qmix_mixer(config: Config) -> QMixer:
    """QMIX's mixer at the configured sizes."""
    return QMixer(config.network.mixer_embed, (config.network.hypernet,))


def init_mixer(mixer: nn.Module, key: Key[Array, ""], spec: EnvSpec) -> PyTree:
    return mixer.init(key, jnp.zeros((1, spec.num_agents)), jnp.zeros((1, spec.state_size)))


class QMIX(QLearner):
    """L = mean (Mixer(Q_i(a_i), s) - G)^2, with double-Q TD(lambda) targets G."""

    supports_sequences, reads_next_obs = True, False

    def __init__(self, config: Config, spec: EnvSpec) -> None:
        super().__init__(config, spec)
        self.agent: nn.Module = QAgent(self.units)

    @property
    def mixer(self) -> nn.Module:
        return make_qmix_mixer(self.config)

    def init(self, key: Key[Array, ""]) -> Params:
        agent_key, mixer_key = jax.random.split(key)
        agent = self.agent.init(agent_key, self.init_hidden(1), first_inputs(self.spec))
        return {"main": {"agent": agent, "mixer": self.init_mixer(mixer_key)}}

    def init_mixer(self, key: Key[Array, ""]) -> PyTree:
        return init_mixer(self.mixer, key, self.spec)

    def act(
        self,
        model: Model,
        memory: Hidden,
        inputs: Inputs,
        keys: Key[Array, " B"],
        epsilon: Float[Array, ""] | float,
    ) -> tuple[Hidden, Decision]:
        weights = model.params["main"]["agent"]
        memory, q = cast(tuple[Hidden, Array], self.agent.apply(weights, memory, inputs))
        return memory, Decision(epsilon_greedy(keys, q, inputs.available, epsilon))

    def compute_q_values(
        self, model: Model, memory: Hidden, inputs: Inputs, keys: Key[Array, " B"]
    ) -> dict[str, Array]:
        """The values that `act` maximises, for `Policy.compute_q_values`."""
        _, q = self.agent.apply(model.params["main"]["agent"], memory, inputs)
        return {"action": cast(Array, q)}

    def losses(self, model: Model, batch: Batch, key: Key[Array, ""]) -> Losses:
        params, target = model.params["main"], model.target["main"]
        utilities = unroll_with_target(
            batch,
            lambda weights, hidden, steps: self.agent.apply(weights, hidden, steps.inputs),
            params["agent"],
            target["agent"],
            batch.memory,
            self.compute_utilities,
        )
        td = self.compute_td(model, batch, utilities, batch.reward)
        return Losses(
            {"td": td.loss, **td.penalties}, {"q_value": td.mean_value}, td.episode_errors
        )

    def compute_utilities(
        self, steps: Steps, q: Float[Array, "*B N A"], target_q: Float[Array, "*B N A"]
    ) -> Utilities:
        """The online and target mixers' inputs, from the agents' Q-values."""
        return double_q(q, target_q, steps.decision.action, steps.inputs.available)

    def compute_td(
        self,
        model: Model,
        batch: Batch,
        utilities: Utilities,
        reward: Float[Array, "T B"],
        returns: Float[Array, "T B V"] | None = None,
        compute_weights: WeightFunction | None = None,
    ) -> TDResult:
        """The TD loss through this learner's mixer. The last two arguments replace its own."""
        return td_loss(
            batch,
            self.mixer,
            model.params["main"]["mixer"],
            model.target["main"]["mixer"],
            utilities,
            reward,
            self.config.gamma,
            self.config.td_lambda,
            compute_weights=compute_weights or partial(self.compute_td_weights, model, batch),
            returns=returns,
        )


class VDN(QMIX):
    """The team's value is the sum of the agents'."""

    supports_sequences, reads_next_obs = True, False

    @property
    def mixer(self) -> nn.Module:
        return SumMixer()


class IQL(QMIX):
    """Independent Q-learning, with weights shared by all agents."""

    supports_sequences, reads_next_obs = True, False

    @property
    def mixer(self) -> nn.Module:
        return NoMixer()

"""A recurrent VDN written with the hooks of 0.1.0's docs/extending.md."""

import flax.linen as nn
import jax.numpy as jnp

from hsl_jax.algorithms.base import Algorithm, Losses
from hsl_jax.algorithms.choice import epsilon_greedy
from hsl_jax.algorithms.td import double_q, td_loss, unroll_with_target
from hsl_jax.networks.agent import Trunk
from hsl_jax.networks.layers import Linear
from hsl_jax.networks.mixers import SumMixer
from hsl_jax.networks.units import TargetScores
from hsl_jax.steps import Decision, first_inputs


class RecurrentAgent(nn.Module):
    units: object

    @nn.compact
    def __call__(self, hidden, inputs):
        hidden, history = Trunk(self.units)(hidden, inputs)
        q = Linear(inputs.available.shape[-1])(history)
        return hidden, q + TargetScores(self.units)(history, inputs)


class Recurrent(Algorithm):
    def __init__(self, config, spec):
        super().__init__(config, spec)
        self.agent = RecurrentAgent(self.units)

    def initial_memory(self, episodes):
        # The width differs from network.hidden, so the base class's memory cannot replace it.
        return jnp.zeros((episodes, self.spec.num_agents, self.config.network.hidden + 3))

    def init(self, key):
        return {"main": self.agent.init(key, self.initial_memory(1), first_inputs(self.spec))}

    def act(self, model, memory, inputs, keys, epsilon):
        memory, q = self.agent.apply(model.params["main"], memory, inputs)
        return memory, Decision(epsilon_greedy(keys, q, inputs.available, epsilon))

    def losses(self, model, batch, key):
        def apply_agent(weights, memory, steps):
            return self.agent.apply(weights, memory, steps.inputs)

        def select_values(steps, q, target_q):
            return double_q(q, target_q, steps.decision.action, steps.inputs.available)

        weights, config = (model.params["main"], model.target["main"]), self.config
        q = unroll_with_target(batch, apply_agent, *weights, self.initial_memory, select_values)
        td = td_loss(batch, SumMixer(), {}, {}, q, batch.reward, config.gamma, config.td_lambda)
        return Losses({"td": td.loss}, episode_errors=td.episode_errors)

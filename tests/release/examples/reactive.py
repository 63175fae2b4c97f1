import jax.numpy as jnp
from pydantic import NonNegativeFloat

from hsl_jax.algorithms.base import Algorithm, Losses
from hsl_jax.algorithms.choice import epsilon_greedy
from hsl_jax.algorithms.td import double_q, td_loss
from hsl_jax.networks.agent import features
from hsl_jax.networks.layers import MLP
from hsl_jax.networks.mixers import SumMixer
from hsl_jax.settings import AlgoSettings
from hsl_jax.steps import Decision, first_inputs


class ReactiveSettings(AlgoSettings):
    shrink: NonNegativeFloat = 0.0
    """Weight of the loss on the squared Q-values."""


class Reactive(Algorithm):
    settings_class = ReactiveSettings

    def __init__(self, config, spec):
        super().__init__(config, spec)
        self.network = MLP((config.network.hidden, spec.num_actions))

    def init(self, key):
        return {"main": self.network.init(key, *features(first_inputs(self.spec)))}

    def act(self, model, memory, inputs, keys, epsilon):
        q = self.network.apply(model.params["main"], *features(inputs))
        return memory, Decision(epsilon_greedy(keys, q, inputs.available, epsilon))

    def losses(self, model, batch, key):
        def values(weights, steps, _):
            x = features(steps.inputs)
            q, target_q = (self.network.apply(w, *x) for w in (weights, model.target["main"]))
            return double_q(q, target_q, steps.decision.action, steps.inputs.available)

        config = self.config
        q = batch.map(values, model.params["main"], batch.valid | batch.cut)
        td = td_loss(batch, SumMixer(), {}, {}, q, batch.reward, config.gamma, config.td_lambda)
        size = batch.mean(jnp.mean(q.taken**2, axis=-1))
        return Losses({"td": td.loss, "shrink": config.algo.shrink * size})

"""A two-level algorithm that uses the remaining hooks of 0.1.0's docs/extending.md."""

import flax.linen as nn
import jax
import jax.numpy as jnp

from hsl_jax.algorithms.base import Algorithm, Losses, Objective
from hsl_jax.algorithms.choice import choose_every, epsilon_greedy
from hsl_jax.algorithms.td import double_q, td_loss
from hsl_jax.networks.agent import Trunk
from hsl_jax.networks.layers import Linear
from hsl_jax.networks.mixers import SumMixer
from hsl_jax.networks.precision import matmul
from hsl_jax.steps import Decision, first_inputs

INTERVAL = 2
PREDICTOR_STEPS = 100


class TwoHeadAgent(nn.Module):
    @nn.compact
    def __call__(self, hidden, inputs):
        hidden, history = Trunk()(hidden, inputs)
        return hidden, (Linear(inputs.available.shape[-1])(history), Linear(2)(history))


class Hierarchical(Algorithm):
    num_skills = 2
    agent = TwoHeadAgent()

    def init(self, key):
        hidden, _ = self.initial_memory(1)
        main = self.agent.init(key, hidden, first_inputs(self.spec))
        return {"main": main, "predictor": jnp.zeros((self.spec.obs_size, self.spec.obs_size))}

    def init_extras(self):
        return {"collection_count": jnp.float32(0)}

    def initial_memory(self, episodes):
        agents = (episodes, self.spec.num_agents)
        return jnp.zeros((*agents, self.config.network.hidden)), jnp.zeros(agents, jnp.int32)

    def epsilon(self, env_steps):
        return jnp.where(env_steps < PREDICTOR_STEPS, 1.0, 0.25)

    def act(self, model, memory, inputs, keys, epsilon):
        hidden, (q, skill_q) = self.agent.apply(model.params["main"], memory[0], inputs)
        skill_keys = jax.vmap(lambda key: jax.random.fold_in(key, 1))(keys)
        skill = choose_every(INTERVAL, inputs.time, memory[1], skill_keys, skill_q, epsilon)
        skill = inputs.unless_forced(skill)
        return (hidden, skill), Decision(epsilon_greedy(keys, q, inputs.available, epsilon), skill)

    def objectives(self):
        predictor = Objective(
            self.compute_predictor_losses,
            {"predictor": self.optimizer()},
            active=lambda progress: progress.env_steps <= PREDICTOR_STEPS,
        )
        return [predictor, *super().objectives()]

    def after_updates(self, model, before, now, key):
        return model._replace(extras={"collection_count": model.extras["collection_count"] + 1})

    def compute_predictor_losses(self, model, batch, key):
        """The error of predicting each observation from the first one of its episode."""

        def compute_error(kernel, steps, _):
            first = batch.steps_at(steps.episode, jnp.zeros_like(steps.inputs.time))
            error = matmul(first.inputs.obs, kernel) - steps.inputs.obs
            return jnp.mean(error**2, axis=(-2, -1))

        errors = batch.map(compute_error, model.params["predictor"], batch.valid)
        return Losses({"predictor": batch.mean(errors)})

    def losses(self, model, batch, key):
        def compute_values(weights, hidden, steps):
            hidden, (q, skill_q) = self.agent.apply(weights, hidden, steps.inputs)
            action, skill = steps.decision
            policy = double_q(q, q, action, steps.inputs.available)
            return hidden, (policy, double_q(skill_q, skill_q, skill))

        policy, selector = batch.unroll(
            compute_values, model.params["main"], lambda rows: self.initial_memory(rows)[0]
        )
        shared = (batch.reward, self.config.gamma, self.config.td_lambda)
        terms = {
            "policy": td_loss(batch, SumMixer(), {}, {}, policy, *shared).loss,
            "selector": td_loss(
                batch, SumMixer(), {}, {}, selector, *shared, interval=INTERVAL
            ).loss,
        }
        return Losses(terms, model.extras)

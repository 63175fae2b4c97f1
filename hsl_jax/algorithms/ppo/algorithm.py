"""IPPO and MAPPO: one clipped policy gradient with two critics."""

from typing import NamedTuple, cast

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, Key, PyTree

from hsl_jax.algorithms.base import Losses, Model, Objective, Params
from hsl_jax.algorithms.choice import masked_argmax, sample_softmax, select_by_index
from hsl_jax.algorithms.on_policy import OnPolicyAlgorithm
from hsl_jax.algorithms.ppo.networks import Actor, CentralCritic, Head
from hsl_jax.algorithms.ppo.settings import MAPPOSettings, PPOSettings
from hsl_jax.algorithms.td import compute_lambda_returns
from hsl_jax.config.schema import Config
from hsl_jax.data.batch import Batch
from hsl_jax.envs.base import EnvSpec
from hsl_jax.networks.agent import Hidden
from hsl_jax.steps import Decision, Inputs, Steps, first_inputs

UNAVAILABLE_LOGIT = -1e10  # finite, so that the entropy and the gradients are too


class Memory(NamedTuple):
    actor: Hidden
    critic: Float[Array, "B C H"] | None


class Predictions(NamedTuple):
    """C, the number of values in a step, is N or, with one critic for the team, 1."""

    log_probability: Float[Array, "*B N"]
    """Of the action that was taken."""
    value: Float[Array, "*B C"]


class IPPO(OnPolicyAlgorithm):
    """L = policy loss - entropy_weight entropy + value_weight value loss.

    Each agent's value is a second head on its GRU. Dead agents enter only the value loss: the
    team's rewards continue, so their earlier advantages bootstrap from those values.
    """

    settings_class = PPOSettings
    reads_next_obs, adam_epsilon = False, 1e-5

    def __init__(self, config: Config, spec: EnvSpec) -> None:
        super().__init__(config, spec)
        self.settings = cast(PPOSettings, config.algo)
        self.actor: nn.Module = Actor(self.units, self.settings)
        self.critic: nn.Module = Head(self.settings.head_layers, 1, 1)
        self.value_count = spec.num_agents

    def init(self, key: Key[Array, ""]) -> Params:
        actor_key, critic_key = jax.random.split(key)
        actor = self.actor.init(actor_key, self.init_hidden(1), first_inputs(self.spec))
        return self.init_critic({"actor": actor}, critic_key)

    def init_critic(self, main: PyTree, key: Key[Array, ""]) -> Params:
        """All groups of weights, given the group `main` with only the actor's."""
        return {"main": main | {"critic": self.critic.init(key, self.init_hidden(1))}}

    def initial_memory(self, episode_count: int) -> Memory:
        return Memory(self.init_hidden(episode_count), None)

    def allocate_step_extras(self, episode_count: int) -> Predictions:
        counts = (self.spec.num_agents, self.value_count)
        return Predictions(*(jnp.zeros((episode_count, count)) for count in counts))

    def epsilon(self, env_steps: Int[Array, ""]) -> Float[Array, ""]:
        return jnp.float32(0)

    def act(
        self,
        model: Model,
        memory: Memory,
        inputs: Inputs,
        keys: Key[Array, " B"],
        epsilon: Float[Array, ""] | float,
    ) -> tuple[Memory, Decision]:
        hidden, _, logits = self._apply_actor(model.params, memory.actor, inputs)
        return memory._replace(actor=hidden), Decision(masked_argmax(logits, inputs.available))

    def act_for_training(
        self,
        model: Model,
        memory: Memory,
        inputs: Inputs,
        keys: Key[Array, " B"],
        epsilon: Float[Array, ""] | float,
    ) -> tuple[Memory, Decision, Predictions]:
        memory, log_policy, value = self._apply_networks(model.params, memory, inputs)
        action = sample_softmax(keys, log_policy, inputs.available)
        return memory, Decision(action), Predictions(select_by_index(log_policy, action), value)

    def compute_q_values(
        self, model: Model, memory: Memory, inputs: Inputs, keys: Key[Array, " B"]
    ) -> dict[str, Array]:
        """The logits, which rank the actions as Q-values do."""
        return {"action": self._apply_actor(model.params, memory.actor, inputs)[2]}

    def losses(self, model: Model, batch: Batch, key: Key[Array, ""]) -> Losses:
        def step(params: Params, memory: Memory, steps: Steps) -> tuple[Memory, PyTree]:
            inputs = steps.inputs._replace(state=steps.state)
            memory, log_policy, value = self._apply_networks(params, memory, inputs)
            current = Predictions(select_by_index(log_policy, steps.decision.action), value)
            entropy = -jnp.sum(jnp.exp(log_policy) * log_policy, axis=-1)
            return memory, (current, steps.extras, entropy, inputs.alive.astype(jnp.float32))

        current, *outputs = batch.unroll(step, model.params, batch.memory)
        stored, entropy, alive = outputs
        stored, alive = jax.lax.stop_gradient(stored), (alive > 0) & batch.valid[..., None]
        alive_count = jnp.maximum(batch.mean(alive.sum(axis=-1)), 1e-6)

        def average_living(values: Float[Array, "T B #N"]) -> Float[Array, ""]:
            return batch.mean(jnp.where(alive, values, 0).sum(axis=-1)) / alive_count

        returns = self.compute_returns(batch, stored.value)
        advantage = jnp.where(alive, returns - stored.value, 0)
        advantage -= average_living(advantage)
        advantage /= jnp.sqrt(average_living(advantage**2)) + 1e-8
        log_ratio = jnp.where(alive, current.log_probability - stored.log_probability, 0)
        ratio, entropy = jnp.exp(log_ratio), average_living(entropy)
        value_loss = self.compute_value_loss(current.value, stored.value, returns)
        terms = {
            "policy": average_living(self.compute_policy_loss(ratio, advantage)),
            "value": self.settings.value_weight * batch.mean(value_loss.mean(axis=-1)),
            "entropy": -self.settings.entropy_weight * entropy,
        }
        metrics = {
            "entropy": entropy,
            "approximate_kl": average_living(ratio - 1 - log_ratio),
            "clip_fraction": average_living(1.0 * (jnp.abs(ratio - 1) > self.settings.clip)),
        }
        return Losses(terms, metrics)

    def compute_returns(self, batch: Batch, value: Float[Array, "T B C"]) -> Float[Array, "T B C"]:
        """G_t = r_t + gamma ((1 - lambda) V_{t+1} + lambda G_{t+1}), so that G - V is the GAE."""
        next_cut = jnp.roll(batch.cut, -1, axis=0)
        return compute_lambda_returns(
            reward=batch.reward[..., None],
            discount=jnp.where(batch.valid & ~batch.terminal, self.config.gamma, 0)[..., None],
            trace=jnp.where(next_cut, 0, self.config.td_lambda)[..., None],
            next_value=jnp.roll(value, -1, axis=0),
        )

    def compute_policy_loss(
        self, ratio: Float[Array, "T B N"], advantage: Float[Array, "T B N"]
    ) -> Float[Array, "T B N"]:
        """-min(r A, clip(r, 1 - clip, 1 + clip) A), for the standardised advantage A."""
        clipped = jnp.clip(ratio, 1 - self.settings.clip, 1 + self.settings.clip)
        return -jnp.minimum(ratio * advantage, clipped * advantage)

    def compute_value_loss(
        self,
        value: Float[Array, "T B C"],
        stored_value: Float[Array, "T B C"],
        returns: Float[Array, "T B C"],
    ) -> Float[Array, "T B C"]:
        """max((V - G)^2, (V' - G)^2) / 2, where V' is V clipped to near its stored value."""
        loss, limit = (value - returns) ** 2 / 2, self.settings.value_clip
        if limit is None:
            return loss
        clipped = jnp.clip(value, stored_value - limit, stored_value + limit)
        return jnp.maximum(loss, (clipped - returns) ** 2 / 2)

    def apply_critic(
        self, params: Params, hidden: PyTree, history: Float[Array, "*T B N H"], inputs: Inputs
    ) -> tuple[PyTree, Float[Array, "*T B C"]]:
        """The critic's next memory and its values, given the actor's GRU states."""
        return hidden, cast(Array, self.critic.apply(params["main"]["critic"], history))[..., 0]

    def _apply_actor(self, params: Params, hidden: Hidden, inputs: Inputs) -> tuple[Array, ...]:
        outputs = self.actor.apply(params["main"]["actor"], hidden, inputs._replace(state=None))
        return cast(tuple[Array, ...], outputs)

    def _apply_networks(
        self, params: Params, memory: Memory, inputs: Inputs
    ) -> tuple[Memory, Float[Array, "*T B N A"], Float[Array, "*T B C"]]:
        actor_hidden, history, logits = self._apply_actor(params, memory.actor, inputs)
        critic_hidden, value = self.apply_critic(params, memory.critic, history, inputs)
        log_policy = jax.nn.log_softmax(jnp.where(inputs.available, logits, UNAVAILABLE_LOGIT))
        return Memory(actor_hidden, critic_hidden), log_policy, value


class MAPPO(IPPO):
    """IPPO whose critic reads the global state, and has its own GRU and optimiser."""

    settings_class = MAPPOSettings
    reads_next_obs = False

    def __init__(self, config: Config, spec: EnvSpec) -> None:
        super().__init__(config, spec)
        self.critic = CentralCritic(self.settings.head_layers)
        if not cast(MAPPOSettings, config.algo).critic_per_agent:
            self.value_count = 1

    def init_critic(self, main: PyTree, key: Key[Array, ""]) -> Params:
        state, time = jnp.zeros((1, self.spec.state_size)), jnp.zeros(1, jnp.int32)
        critic = self.critic.init(key, self.initial_memory(1).critic, state, time)
        return {"main": main, "critic": critic}

    def initial_memory(self, episode_count: int) -> Memory:
        hidden = self.init_hidden(episode_count)
        return Memory(hidden, hidden[:, : self.value_count])

    def objectives(self) -> list[Objective]:
        return [Objective(self.losses, dict.fromkeys(("main", "critic"), self.optimizer()))]

    def apply_critic(
        self, params: Params, hidden: PyTree, history: Float[Array, "*T B N H"], inputs: Inputs
    ) -> tuple[PyTree, Float[Array, "*T B C"]]:
        outputs = self.critic.apply(params["critic"], hidden, inputs.state, inputs.time)
        return cast(tuple[Array, Array], outputs)

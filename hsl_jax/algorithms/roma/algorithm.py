"""ROMA's settings, action selection and losses."""

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Key, PyTree
from pydantic import NonNegativeFloat

from hsl_jax.algorithms.base import Losses, Model, Params
from hsl_jax.algorithms.choice import epsilon_greedy, split_keys
from hsl_jax.algorithms.qmix import QMIX
from hsl_jax.algorithms.roma.networks import LatentRoleAgent
from hsl_jax.algorithms.roma.regularisers import (
    compute_identifiability_loss,
    compute_specialisation_loss,
)
from hsl_jax.algorithms.td import unroll_with_target
from hsl_jax.config.schema import Config, Width
from hsl_jax.data.batch import Batch
from hsl_jax.envs.base import EnvSpec
from hsl_jax.networks.agent import Hidden
from hsl_jax.networks.mixers import QMixer
from hsl_jax.settings import AlgoSettings
from hsl_jax.steps import Decision, Inputs, Steps, first_inputs


class ROMASettings(AlgoSettings):
    role_size: Width = 3
    """Dimensions of a role."""
    kl_scale: NonNegativeFloat = 1e-4
    """Weight of the divergence that makes a role identifiable from its history."""
    entropy_scale: float = 1e-4
    """Weight of the roles' entropy in that loss. Positive values lower the entropy."""
    specialisation_scale: NonNegativeFloat = 1e-3
    """Weight of the loss that makes two agents' roles either similar or distant."""
    linear_hypernet: bool = False
    """The mixer's hypernetworks are single linear layers."""


class ROMA(QMIX):
    """QMIX whose agents sample a role at every step.  L = L_TD + L_I + specialisation_scale L_D."""

    settings_class = ROMASettings
    supports_sequences, reads_next_obs = True, False

    def __init__(self, config: Config, spec: EnvSpec) -> None:
        super().__init__(config, spec)
        assert isinstance(config.algo, ROMASettings)
        self.settings = config.algo
        self.agent = LatentRoleAgent(self.units)
        self.role_shape = (spec.num_agents, self.settings.role_size)

    @property
    def mixer(self) -> nn.Module:
        linear = QMixer(self.config.network.mixer_embed, hypernet=())
        return linear if self.settings.linear_hypernet else super().mixer

    def init(self, key: Key[Array, ""]) -> Params:
        agent_key, mixer_key = jax.random.split(key)
        sequence = jax.tree.map(lambda x: x[None], first_inputs(self.spec))
        noise = jnp.zeros((1, 1, *self.role_shape))
        agent = self.agent.init(agent_key, self.init_hidden(1), sequence, noise)
        return {"main": {"agent": agent, "mixer": self.init_mixer(mixer_key)}}

    def act(
        self,
        model: Model,
        memory: Hidden,
        inputs: Inputs,
        keys: Key[Array, " B"],
        epsilon: Float[Array, ""] | float,
    ) -> tuple[Hidden, Decision]:
        role_keys, action_keys = split_keys(keys)
        noise = self._sample_noise(role_keys)
        memory, (q, _) = self.agent.apply(model.params["main"]["agent"], memory, inputs, noise)
        return memory, Decision(
            epsilon_greedy(action_keys, jnp.asarray(q), inputs.available, epsilon)
        )

    def compute_q_values(
        self, model: Model, memory: Hidden, inputs: Inputs, keys: Key[Array, " B"]
    ) -> dict[str, Array]:
        noise = self._sample_noise(split_keys(keys)[0])
        _, (q, _) = self.agent.apply(model.params["main"]["agent"], memory, inputs, noise)
        return {"action": jnp.asarray(q)}

    def losses(self, model: Model, batch: Batch, key: Key[Array, ""]) -> Losses:
        settings = self.settings

        def forward(weights: PyTree, hidden: Hidden, steps: Steps) -> tuple[Hidden, PyTree]:
            # Keyed by episode and time, so that the noise does not depend on the packing.
            step_index = steps.episode * (self.spec.max_steps + 1) + steps.inputs.time
            noise = self._sample_noise(
                jax.vmap(jax.random.fold_in, (None, 0))(key, step_index.ravel())
            )
            noise = noise.reshape(*step_index.shape, *self.role_shape)
            return self.agent.apply(weights, hidden, steps.inputs, noise)

        def summarise_steps(steps: Steps, online: PyTree, target_output: PyTree) -> PyTree:
            q, terms = online
            return self.compute_utilities(steps, q, target_output[0]), {
                "identifiability": compute_identifiability_loss(
                    terms.encoder, terms.posterior, settings.entropy_scale, settings.kl_scale
                ),
                "specialisation": settings.specialisation_scale
                * compute_specialisation_loss(terms),
            }

        params, target = model.params["main"]["agent"], model.target["main"]["agent"]
        utilities, regularisers = unroll_with_target(
            batch, forward, params, target, batch.memory, summarise_steps
        )
        td = self.compute_td(model, batch, utilities, batch.reward)
        terms = {name: batch.mean(values) for name, values in regularisers.items()}
        terms |= td.penalties
        return Losses({"td": td.loss, **terms}, {"q_value": td.mean_value}, td.episode_errors)

    def _sample_noise(self, keys: Key[Array, " B"]) -> Float[Array, "B N E"]:
        return jax.vmap(lambda key: jax.random.normal(key, self.role_shape))(keys)

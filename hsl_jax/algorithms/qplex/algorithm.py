"""QPLEX's settings and mixer inputs."""

from typing import Annotated

import flax.linen as nn
import jax.numpy as jnp
from jax.lax import stop_gradient
from jaxtyping import Array, Float, Int, Key, PyTree
from pydantic import Field, NonNegativeFloat

from hsl_jax.algorithms.choice import masked_argmax, select_by_index
from hsl_jax.algorithms.qmix import QMIX
from hsl_jax.algorithms.qplex.networks import (
    AttentionWeights,
    DuelingInputs,
    DuplexMixer,
    MLPWeights,
)
from hsl_jax.algorithms.td import Utilities
from hsl_jax.settings import AlgoSettings
from hsl_jax.steps import Steps

HeadCount = Annotated[int, Field(gt=0, le=64)]


class QPLEXSettings(AlgoSettings):
    attention: bool = True
    """Compute the agents' weights by attention over their blocks of the state; else by an MLP."""
    heads: HeadCount = 4
    """Number of attention heads."""
    weighted_heads: bool = False
    """Give each attention head a learnt weight."""
    q_in_keys: bool = False
    """Include an agent's Q-value in the input of its attention key."""
    attention_penalty: NonNegativeFloat = 0.001
    """Weight of the loss on the squared attention logits."""
    kernels: HeadCount = 4
    """Number of terms in each advantage's weight, lambda."""
    kernel_layers: Annotated[int, Field(gt=0, le=8)] = 1
    """Number of linear layers in each network that computes such a term."""


class QPLEX(QMIX):
    """QMIX's agents, with a mixer that can represent every Q_tot that satisfies IGM."""

    settings_class = QPLEXSettings
    supports_sequences, reads_next_obs = True, False

    @property
    def mixer(self) -> nn.Module:
        settings, sizes = self.config.algo, self.config.network
        assert isinstance(settings, QPLEXSettings)
        attention = AttentionWeights(
            settings.heads,
            sizes.mixer_embed,
            sizes.hypernet,
            self.spec.ally_state_size,
            settings.weighted_heads,
            settings.q_in_keys,
        )
        return DuplexMixer(
            attention if settings.attention else MLPWeights(sizes.hypernet),
            self.spec.num_actions,
            settings.kernels,
            (sizes.hypernet,) * (settings.kernel_layers - 1),
            settings.attention_penalty,
        )

    def init_mixer(self, key: Key[Array, ""]) -> PyTree:
        zeros = jnp.zeros((1, self.spec.num_agents))
        return self.mixer.init(
            key, DuelingInputs(zeros, zeros, zeros), jnp.zeros((1, self.spec.state_size))
        )

    def compute_utilities(
        self, steps: Steps, q: Float[Array, "*B N A"], target_q: Float[Array, "*B N A"]
    ) -> Utilities:
        """The target's advantage is Q_target(online argmax) - max Q_target."""
        available = steps.inputs.available

        def make_inputs(
            values: Float[Array, "*B N A"], action: Int[Array, "*B N"]
        ) -> DuelingInputs:
            chosen = select_by_index(values, action)
            max_q = values.max(axis=-1, where=available, initial=-jnp.inf)
            advantage = jnp.where(available.any(axis=-1), chosen - max_q, 0)
            return DuelingInputs(chosen, stop_gradient(advantage), action.astype(jnp.float32))

        return Utilities(
            make_inputs(q, steps.decision.action),
            make_inputs(target_q, masked_argmax(q, available)),
        )

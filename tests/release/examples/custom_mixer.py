"""A QMIX subclass that overrides `mixer` and sows a penalty, as 0.1.0's docs describe."""

import flax.linen as nn
import jax.numpy as jnp

from hsl_jax.algorithms.qmix import QMIX
from hsl_jax.networks.layers import Linear


class WeightedSumMixer(nn.Module):
    @nn.compact
    def __call__(self, q, state):
        weights = nn.softplus(Linear(q.shape[-1])(state))
        # In 0.1.0, a value sown during init is stored with the weights and trained as one.
        if not self.is_initializing():
            self.sow("penalties", "mixer_weights", 0.01 * jnp.mean(weights**2, axis=-1))
        return jnp.sum(weights * q, axis=-1, keepdims=True)


class WeightedSum(QMIX):
    @property
    def mixer(self):
        return WeightedSumMixer()

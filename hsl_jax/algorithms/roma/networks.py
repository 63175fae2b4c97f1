"""ROMA's agent: a stochastic role generates the weights of the Q-value head."""

from typing import NamedTuple

import flax.linen as nn
import jax.numpy as jnp
from jax.lax import stop_gradient
from jaxtyping import Array, Float

from hsl_jax.networks.agent import Hidden, Trunk, features, get_previous_history
from hsl_jax.networks.layers import Linear, make_uniform_initializer
from hsl_jax.networks.units import TargetScores, UnitSets
from hsl_jax.ops.precision import matmul
from hsl_jax.steps import Inputs

WIDTH = 16
VARIANCE_FLOOR = 0.002


class Gaussian(NamedTuple):
    mean: Float[Array, "*B N E"]
    variance: Float[Array, "*B N E"]


class RoleTerms(NamedTuple):
    """The inputs of ROMA's regularisers."""

    role: Float[Array, "*B N E"]
    encoder: Gaussian
    """p(role | x_i), from which the role was sampled."""
    posterior: Gaussian
    """q(role | history, x_i)."""
    dissimilarity: Float[Array, "*B N N"]


class Block(nn.Module):
    """LeakyReLU(LayerNorm(Linear(x))), then a linear layer if `outputs` is given."""

    outputs: int | None = None

    @nn.compact
    def __call__(self, *inputs: Float[Array, "... _"]) -> Float[Array, "... out"]:
        x = nn.LayerNorm(epsilon=1e-5, name="norm")(Linear(WIDTH, name="hidden")(*inputs))
        x = nn.leaky_relu(x, 0.01)
        return x if self.outputs is None else Linear(self.outputs, name="output")(x)


class GeneratedHead(nn.Module):
    """Q = h W(g) + b(g), where W and b are affine in g.

    It is computed as sum_k [g, 1]_k (h W_k + b_k), which never builds a matrix for each agent.
    """

    num_actions: int

    @nn.compact
    def __call__(
        self, history: Float[Array, "*B H"], role_features: Float[Array, "*B G"]
    ) -> Float[Array, "*B A"]:
        init, size = (
            make_uniform_initializer(role_features.shape[-1]),
            (role_features.shape[-1] + 1) * self.num_actions,
        )
        kernel = self.param("kernel", init, (history.shape[-1], size))
        bases = matmul(history, kernel) + self.param("bias", init, (size,))
        bases = bases.reshape(*role_features.shape[:-1], -1, self.num_actions)
        role_features = jnp.concatenate(
            [role_features, jnp.ones_like(role_features[..., :1])], axis=-1
        )
        return jnp.einsum("...g,...ga->...a", role_features, bases)


class LatentRoleAgent(nn.Module):
    """role_i = mean(x_i) + deviation(x_i) noise_i;  Q_i = h_i W(role_i) + b(role_i).

    Given a sequence of steps, it also returns the `RoleTerms`.
    """

    units: UnitSets | None = None

    @nn.compact
    def __call__(
        self, hidden: Hidden, inputs: Inputs, noise: Float[Array, "*T B N E"]
    ) -> tuple[Hidden, tuple[Float[Array, "*T B N A"], RoleTerms | None]]:
        def predict_gaussian(name: str, *parts: Array) -> Gaussian:
            mean, log_variance = jnp.split(Block(2 * noise.shape[-1], name=name)(*parts), 2, -1)
            return Gaussian(mean, jnp.maximum(jnp.exp(log_variance), VARIANCE_FLOOR))

        x = features(inputs)
        next_hidden, history = Trunk(self.units, name="trunk")(hidden, inputs)
        encoder = predict_gaussian("encoder", *x)
        role = encoder.mean + jnp.sqrt(encoder.variance) * noise
        role_features = Block(name="decoder")(role)
        q = GeneratedHead(inputs.available.shape[-1], name="head")(history, role_features)
        q += TargetScores(self.units, name="targets")(history, inputs)
        if inputs.time.ndim == 1:
            return next_hidden, (q, None)

        previous_history = stop_gradient(get_previous_history(hidden, history, inputs))
        pairs = Block(1, name="dissimilarity")(role[..., :, None, :], role[..., None, :, :])
        terms = RoleTerms(
            role,
            encoder,
            predict_gaussian("posterior", previous_history, *x),
            jnp.abs(pairs[..., 0]),
        )
        return next_hidden, (q, terms)

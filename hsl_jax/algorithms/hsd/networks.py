"""HSD's decoder, which predicts the skill from a segment of a trajectory."""

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from hsl_jax.networks.layers import Linear, LinearWeights, make_uniform_initializer
from hsl_jax.ops.precision import matmul


class LSTM(nn.Module):
    """c' = sigmoid(f) c + sigmoid(i) tanh(g);  h' = sigmoid(o) tanh(c'), from h = c = 0."""

    reverse: bool

    @nn.compact
    def __call__(self, x: Float[Array, "T *B H"]) -> Float[Array, "T *B H"]:
        width = x.shape[-1]
        init, gates = make_uniform_initializer(width), "ifgo"
        input_kernels, biases = zip(
            *(LinearWeights(width, name=f"input_{gate}")(width) for gate in gates), strict=True
        )
        hidden_kernels = [self.param(f"hidden_{gate}", init, (width, width)) for gate in gates]
        kernels = [jnp.concatenate(parts, axis=1) for parts in (input_kernels, hidden_kernels)]
        kernel, bias = jnp.concatenate(kernels), jnp.concatenate(biases)

        @jax.checkpoint  # recomputing the gates is cheaper than storing them
        def step(state: tuple[Array, Array], x: Array) -> tuple[tuple[Array, Array], Array]:
            h, c = state
            inputs = jnp.concatenate([x, h.astype(x.dtype)], axis=-1)
            i, f, g, o = jnp.split(matmul(inputs, kernel, x.dtype) + bias, 4, axis=-1)
            c = nn.sigmoid(f) * c + nn.sigmoid(i) * jnp.tanh(g)
            h = nn.sigmoid(o) * jnp.tanh(c)
            return (h, c), h

        zeros = jnp.zeros(x.shape[1:])
        return jax.lax.scan(step, (zeros, zeros), x, reverse=self.reverse)[1]


class SegmentDecoder(nn.Module):
    """log p(z | segment) = log_softmax(Linear(mean_t BiLSTM(ReLU(Linear(x_{t+1} - x_t)))))."""

    skill_count: int
    width: int

    @nn.compact
    def __call__(self, *parts: Float[Array, "T *B _"]) -> Float[Array, "*B K"]:
        differences = (jnp.diff(part, axis=0) for part in parts)
        x = nn.relu(Linear(self.width, is_hidden=True, name="encoder")(*differences))
        pooled = [
            LSTM(reverse, name=name)(x).mean(axis=0)
            for name, reverse in (("forward", False), ("backward", True))
        ]
        return nn.log_softmax(Linear(self.skill_count, name="head")(*pooled))

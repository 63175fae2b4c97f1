"""Layers with PyTorch's initialisation, which the published hyper-parameters assume."""

from collections.abc import Sequence

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float, Key

from hsl_jax.ops.affine import apply_affine
from hsl_jax.ops.gru import step_gru, unroll_gru
from hsl_jax.ops.gru_cell import GruWeights
from hsl_jax.ops.precision import get_activation_dtype


def make_uniform_initializer(fan_in: int, scale: float = 1.0) -> nn.initializers.Initializer:
    """U(-scale / sqrt(fan_in), scale / sqrt(fan_in))."""
    bound = scale * fan_in**-0.5

    def init(key: Key[Array, ""], shape: Sequence[int], dtype: DTypeLike = jnp.float32) -> Array:
        return jax.random.uniform(key, shape, dtype, -bound, bound)

    return init  # type: ignore[return-value]


class Linear(nn.Module):
    """[x_1, x_2, ...] W + b, as one matrix multiplication. The inputs broadcast."""

    features: int
    use_bias: bool = True
    init_scale: float = 1.0
    is_hidden: bool = False
    """The output is an activation, so bfloat16 under mixed precision. Otherwise it is float32."""

    @nn.compact
    def __call__(self, *inputs: Float[Array, "... _"]) -> Float[Array, "... features"]:
        init = make_uniform_initializer(sum(x.shape[-1] for x in inputs), self.init_scale)
        bias = self.param("bias", init, (self.features,)) if self.use_bias else None
        kernels = [
            self.param(f"kernel_{index}", init, (x.shape[-1], self.features))
            for index, x in enumerate(inputs)
        ]
        dtype = get_activation_dtype() if self.is_hidden else jnp.float32
        return apply_affine(inputs, kernels, bias, dtype)


class LinearWeights(nn.Module):
    """The W and b of a `Linear` with one input, for a layer that multiplies by them itself."""

    features: int

    @nn.compact
    def __call__(self, size: int) -> tuple[Float[Array, "I features"], Float[Array, " features"]]:
        bias = self.param("bias", make_uniform_initializer(size), (self.features,))
        return self.param("kernel_0", make_uniform_initializer(size), (size, self.features)), bias


class MLP(nn.Module):
    """Linear layers of the given widths, with ReLU between them and none at the end."""

    widths: Sequence[int]
    is_hidden: bool = False
    """As for `Linear`, of the last layer."""

    @nn.compact
    def __call__(self, *inputs: Float[Array, "... _"]) -> Float[Array, "... out"]:
        for index, width in enumerate(self.widths):
            is_hidden = self.is_hidden or index + 1 < len(self.widths)
            x = Linear(width, is_hidden=is_hidden, name=f"layer_{index}")(*inputs)
            inputs = (nn.relu(x),)
        return x


class GRU(nn.Module):
    """h' = GRU(ReLU(x), h): PyTorch's GRU, restarted from h = 0 wherever `first` is set.

    It takes one step if `first` has no time axis. Returns the last state, and every state.
    """

    @nn.compact
    def __call__(
        self,
        hidden: Float[Array, "B N H"],
        x: Float[Array, "*T B N H"],
        first: Bool[Array, "*T B"],
    ) -> tuple[Float[Array, "B N H"], Float[Array, "*T B N H"]]:
        width = hidden.shape[-1]
        init = make_uniform_initializer(width)
        input_kernel, input_bias = LinearWeights(3 * width, name="input")(width)
        hidden_kernel = self.param("hidden_kernel", init, (width, 3 * width))
        hidden_bias = self.param("hidden_bias", init, (3 * width,))
        b_i, b_h = input_bias.reshape(3, width), hidden_bias.reshape(3, width)
        bias = jnp.concatenate([b_i[:2] + b_h[:2], b_i[2:], b_h[2:]])

        steps = first.shape[:-1]
        keep = jnp.broadcast_to(1.0 - first[..., None], x.shape[:-1]).reshape(*steps, -1)
        history = (unroll_gru if steps else step_gru)(
            GruWeights(input_kernel, hidden_kernel, bias),
            hidden.reshape(-1, width),
            x.astype(get_activation_dtype()).reshape(*steps, -1, width),
            keep,
        ).reshape(x.shape)
        return (history[-1] if steps else history).astype(jnp.float32), history

"""An auto-encoder that embeds skills or actions by the transitions that they cause."""

import flax.linen as nn
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from hsl_jax.networks.layers import MLP
from hsl_jax.ops.precision import matmul


class ForwardModel(nn.Module):
    """e_j = MLP(onehot j);  c_i = MLP([o_i, the other agents' choices]).

    Two decoders on [c_i, e of agent i's choice] predict its next observation and the reward.
    """

    num_choices: int
    embed: int
    obs_size: int

    def setup(self) -> None:
        self.encoder = MLP((64, self.embed))
        self.context = MLP((64, 32))
        self.obs_decoder = MLP((32, self.obs_size))
        self.reward_decoder = MLP((32, 1))

    def compute_embeddings(self) -> Float[Array, "K E"]:
        return self.encoder(jnp.eye(self.num_choices))

    def __call__(
        self, obs: Float[Array, "B N O"], choice: Int[Array, "B N"]
    ) -> tuple[Float[Array, "B N O"], Float[Array, "B N"]]:
        one_hot_choice = nn.one_hot(choice, self.num_choices)
        other_choices = one_hot_choice[:, None] * (1 - jnp.eye(choice.shape[-1]))[..., None]
        context = self.context(obs, other_choices.reshape(*choice.shape, -1))
        embedding = matmul(one_hot_choice, self.compute_embeddings())
        return self.obs_decoder(context, embedding), self.reward_decoder(context, embedding)[..., 0]

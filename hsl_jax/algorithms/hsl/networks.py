"""HSL's agent: a skill selector and a skill-conditioned policy on one GRU."""

from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from hsl_jax.errors import UserError
from hsl_jax.networks.agent import Hidden, Trunk, make_agent_ids
from hsl_jax.networks.layers import MLP, Linear, make_uniform_initializer
from hsl_jax.networks.units import TargetFeatures, UnitSets, pad_to_actions
from hsl_jax.ops.affine import apply_affine
from hsl_jax.steps import Inputs


class SkillValues(NamedTuple):
    selector: Float[Array, "*T B N K"]
    """Q^s_i(z), the value of choosing each skill."""
    policy: Float[Array, "*T B N K A"]
    """Q_i(a | z), the value of each action under each skill."""
    bonus: Float[Array, "*T B N K"] | None = None
    """B_i(z), the agent's predicted entropy bonus for choosing each skill."""


class SkillSelector(nn.Module):
    """Q^s_i(z) = MLP([u_i, e_z]), with u_i = ReLU(Linear(h_i))."""

    embed: int

    @nn.compact
    def __call__(
        self, history: Float[Array, "*B H"], skills: Float[Array, "K E"]
    ) -> Float[Array, "*B K"]:
        encoding = nn.relu(Linear(self.embed, is_hidden=True, name="encoding")(history))
        joint = Linear(self.embed, is_hidden=True, name="joint")(encoding[..., None, :], skills)
        return Linear(1, name="value")(nn.relu(joint))[..., 0]


class DotProductSelector(nn.Module):
    """Q^s_i(z) = Linear(u_i) . e_z, the lighter selector that the paper's appendix F suggests."""

    embed: int

    @nn.compact
    def __call__(
        self, history: Float[Array, "*B H"], skills: Float[Array, "K E"]
    ) -> Float[Array, "*B K"]:
        return MLP((self.embed, skills.shape[-1]), name="query")(history) @ skills.T


class SkillHead(nn.Module):
    """y_z = x (W + D e_z) + b + d e_z, for every skill z.

    D and d start small, so the skills begin as one policy that learns from all the data.
    """

    features: int

    @nn.compact
    def __call__(
        self, x: Float[Array, "*B I"], skills: Float[Array, "K E"]
    ) -> Float[Array, "*B K features"]:
        width = x.shape[-1]

        def make_skill_weights(name: str, *shape: int) -> Float[Array, "K ..."]:
            shared = self.param(name, make_uniform_initializer(width), shape)
            offset = self.param(
                f"{name}_offset", make_uniform_initializer(width, 0.1), (skills.shape[1], *shape)
            )
            return shared + jnp.tensordot(skills, offset, 1)

        kernel = (
            make_skill_weights("kernel", width, self.features).swapaxes(0, 1).reshape(width, -1)
        )
        bias = make_skill_weights("bias", self.features)
        return apply_affine([x], [kernel], bias.ravel()).reshape(*x.shape[:-1], *bias.shape)


class SkillAgent(nn.Module):
    """Both levels read one GRU state. Only the policy's gradient trains the trunk."""

    selector: nn.Module
    """Maps (histories, skill embeddings) to Q^s_i(z)."""
    skill_scale: float
    """Norm of e_z. Adam's step size is the same for D and W, so this scales D's effective rate."""
    units: UnitSets | None = None
    predicts_bonus: bool = False
    """Also output B_i = Linear([h_i, onehot i])."""

    @nn.compact
    def __call__(
        self, hidden: Hidden, inputs: Inputs, skills: Float[Array, "K E"]
    ) -> tuple[Hidden, SkillValues]:
        hidden, history = Trunk(self.units, name="trunk")(hidden, inputs)
        scaled = self.skill_scale * skills
        policy = SkillHead(inputs.available.shape[-1], name="policy")(history, scaled)
        if self.units is not None:
            features = TargetFeatures(self.units, name="target_features")(history, inputs)
            scores = SkillHead(1, name="target_scores")(features, scaled)[..., 0]
            policy += pad_to_actions(scores.swapaxes(-1, -2), self.units)
        history = jax.lax.stop_gradient(history)
        values = self.selector(history, skills)
        if values.shape != policy.shape[:-1]:
            raise UserError(
                f"{type(self.selector).__name__}: expected one value per agent and skill, "
                f"shape {policy.shape[:-1]}, found {values.shape}."
            )
        bonus = None
        if self.predicts_bonus:
            bonus = Linear(len(skills), name="bonus")(history, make_agent_ids(history.shape[-2]))
        return hidden, SkillValues(values, policy, bonus)

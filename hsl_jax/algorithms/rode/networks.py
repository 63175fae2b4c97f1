"""RODE's agent: a role selector and role policies that score embeddings of actions."""

from typing import NamedTuple

import flax.linen as nn
from jaxtyping import Array, Float

from hsl_jax.networks.agent import Hidden, Trunk
from hsl_jax.networks.layers import MLP, Linear
from hsl_jax.networks.units import TargetScores, UnitSets
from hsl_jax.steps import Inputs


class RoleQueries(NamedTuple):
    """Vectors whose dot products with embeddings are Q-values."""

    selector: Float[Array, "*T B N E"]
    policy: Float[Array, "*T B N K E"]
    target_scores: Float[Array, "*T B N A"]
    """The score of each action's target unit, which is added under every role."""


class RoleAgent(nn.Module):
    """Each level has its own trunk. The policy has one linear head for each role."""

    role_count: int
    embed: int
    units: UnitSets | None = None

    @nn.compact
    def __call__(
        self, hidden: tuple[Hidden, Hidden], inputs: Inputs
    ) -> tuple[tuple[Hidden, Hidden], RoleQueries]:
        (selector_hidden, selector_history), (policy_hidden, policy_history) = (
            Trunk(self.units, name=f"{level}_trunk")(level_hidden, inputs)
            for level, level_hidden in zip(("selector", "policy"), hidden, strict=True)
        )
        policy = Linear(self.role_count * self.embed, name="policy")(policy_history)
        return (selector_hidden, policy_hidden), RoleQueries(
            MLP((128, self.embed), name="selector")(selector_history),
            policy.reshape(*policy.shape[:-1], self.role_count, self.embed),
            TargetScores(self.units, name="targets")(policy_history, inputs),
        )

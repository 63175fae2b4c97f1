"""What the on-policy algorithms share: their learner, and the inputs of their agents."""

from typing import Any

import flax.linen as nn
from jaxtyping import Array, Float

from hsl_jax.algorithms.base import Algorithm
from hsl_jax.networks.agent import features
from hsl_jax.networks.units import PooledUnits, UnitSets
from hsl_jax.settings import OnPolicySettings
from hsl_jax.steps import Inputs


class OnPolicyAlgorithm(Algorithm):
    """Its losses see minibatches of the last rollout, and `model.target` is never updated."""

    settings_class = OnPolicySettings
    learner_class = "hsl_jax.training.on_policy.OnPolicyLearner"
    supports_sequences = True

    def __init_subclass__(cls, **options: Any) -> None:
        # Inherited, unlike in `Algorithm`, so that a variant has the rollouts of its baseline.
        supports_sequences = cls.supports_sequences
        super().__init_subclass__(**options)
        cls.supports_sequences = supports_sequences


class AgentInputs(nn.Module):
    """[o_i, onehot(last action), onehot(i)], each one-hot part only if its flag is set."""

    units: UnitSets | None
    last_action: bool
    agent_ids: bool

    @nn.compact
    def __call__(self, inputs: Inputs) -> list[Float[Array, "... N _"]]:
        obs, last_action, ids = features(inputs)
        parts = [obs] if self.units is None else PooledUnits(self.units, name="units")(obs)
        return parts + [last_action] * self.last_action + [ids] * self.agent_ids

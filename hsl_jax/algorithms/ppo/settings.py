"""The `algo.*` keys of IPPO and MAPPO."""

from typing import Annotated

from pydantic import Field, NonNegativeFloat, PositiveFloat

from hsl_jax.settings import OPTIONAL_KEYS, OnPolicySettings


class PPOSettings(OnPolicySettings):
    unused_keys = OPTIONAL_KEYS

    clip: PositiveFloat = 0.2
    """The probability ratio is clipped to 1 plus or minus this."""
    value_clip: PositiveFloat | None = None
    """A value is clipped to within this of its stored one; null is no clipping."""
    entropy_weight: NonNegativeFloat = 0.01
    """Weight of the entropy bonus."""
    value_weight: NonNegativeFloat = 0.5
    """Weight of the value loss."""
    head_layers: Annotated[int, Field(ge=0, le=16)] = 1
    """Hidden layers between a GRU and its logits or value."""


class MAPPOSettings(PPOSettings):
    critic_per_agent: bool = True
    """The critic reads each agent's index. If false, it runs once for the whole team."""

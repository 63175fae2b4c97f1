"""HSL's settings."""

from typing import ClassVar, Literal

from pydantic import NonNegativeFloat, PositiveFloat

from hsl_jax.algorithms.choice import Interval, SkillCount
from hsl_jax.algorithms.encoder import EncoderSettings
from hsl_jax.config.schema import Width
from hsl_jax.settings import Fraction


class HSLSettings(EncoderSettings):
    stored_defaults: ClassVar = {"selector": "mlp"}

    skills: SkillCount = 3
    """The number of skills."""
    interval: Interval = 5
    """Steps between the selector's decisions."""
    selector: Literal["mlp", "dot"] = "mlp"
    """A skill's value is an MLP of the history's encoding and its embedding, or a dot product."""
    random_skill: Fraction = 0.0
    """Minimum probability of a random skill, in evaluation too. 1 ablates the selector."""
    beta_s: float = 0.01
    """Weight of the selector's entropy bonus."""
    selector_bonus: Literal["policy", "team", "agent"] = "policy"
    """The entropy of each agent's softmax or of the team's skills, or each agent's term of that."""
    beta_m: float = 0.1
    """Weight of the policy's mutual-information reward."""
    alpha_1: float = 1.0
    """Weight of H[p(a|z,s)] in that reward."""
    alpha_2: float = -0.1
    """Weight of -H[p(z|a,s)] in that reward."""
    centre: bool = True
    """Subtract each bonus's batch mean. Uncentred bonuses reward longer episodes."""
    temperature: PositiveFloat = 1.0
    """Temperature of the softmaxes that turn Q-values into probabilities."""
    cosine_scale: NonNegativeFloat = 1.0
    """Weight of the loss on the mean cosine between the skills' embeddings."""
    skill_scale: NonNegativeFloat = 1.0
    """Norm of a skill's embedding in the policy. Larger values make skills diverge faster."""
    skill_embed: Width = 20
    """Size of a skill's embedding."""
    selector_embed: Width = 32
    """Width of the selector's encoding of an agent's history."""

"""ROMA's two regularisers on the roles."""

import flax.linen as nn
import jax.numpy as jnp
from jaxtyping import Array, Float

from hsl_jax.algorithms.choice import select_by_index
from hsl_jax.algorithms.roma.networks import Gaussian, RoleTerms

LOG_DENSITY_RANGE = 13.9
MAX_IDENTIFIABILITY = 2000
MIN_RANGE = 1e-6  # values closer than this differ only by rounding


def compute_identifiability_loss(
    p: Gaussian,
    q: Gaussian,
    entropy_scale: Float[Array, ""] | float,
    kl_scale: Float[Array, ""] | float,
) -> Float[Array, "*B"]:
    """L_I = softplus(min(mean_i (entropy_scale H[p_i] + kl_scale KL(p_i || q_i)), 2000))."""
    entropy = 0.5 * jnp.log(2 * jnp.pi * jnp.e * p.variance)
    ratio = p.variance / q.variance
    kl = 0.5 * (ratio + (p.mean - q.mean) ** 2 / q.variance - 1 - jnp.log(ratio))
    weighted = jnp.sum(entropy_scale * entropy + kl_scale * kl, axis=-1).mean(axis=-1)
    return nn.softplus(jnp.minimum(weighted, MAX_IDENTIFIABILITY))


def compute_specialisation_loss(terms: RoleTerms) -> Float[Array, "*B"]:
    """L_D = mean_ij (d_ij - min(m_ij + d_ij, 1)), with m and d scaled to [0, 1] over the pairs.

    m_ij is the log-density of role j under agent i's posterior, floored in each dimension.
    """
    mean, variance = (x[..., :, None, :] for x in terms.posterior)
    squared_distance = (terms.role[..., None, :, :] - mean) ** 2
    log_density = -0.5 * (squared_distance / variance + jnp.log(2 * jnp.pi * variance))
    information = jnp.maximum(log_density + LOG_DENSITY_RANGE, -LOG_DENSITY_RANGE).mean(axis=-1)
    m, d = _min_max_scale(information), _min_max_scale(terms.dissimilarity)
    return jnp.mean(d - jnp.minimum(m + d, 1), axis=-1)


def _min_max_scale(pairs: Float[Array, "*B N N"]) -> Float[Array, "*B NN"]:
    flat = pairs.reshape(*pairs.shape[:-2], -1)
    # The gradient of `max` is 0/0 if the compiler recomputes its input with different rounding.
    low, high = (
        select_by_index(flat, index)[..., None] for index in (flat.argmin(-1), flat.argmax(-1))
    )
    return jnp.where(high - low > MIN_RANGE, (flat - low) / jnp.maximum(high - low, MIN_RANGE), 0)

"""Vectors, walls and players' views."""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from hsl_jax.envs.gobigger.state import FOOD_RADIUS
from hsl_jax.envs.gobigger.task import MAP_SIZE

type Vectors = Float[Array, "2 *S"]

VIEW_SCALE = 1.5
TINY = 1e-12


def compute_squared_norm(vectors: Vectors) -> Float[Array, "*S"]:
    return vectors[0] ** 2 + vectors[1] ** 2


def normalize_vectors(vectors: Vectors) -> Vectors:
    """Unit vectors. A zero vector stays zero."""
    return vectors / jnp.maximum(jnp.sqrt(compute_squared_norm(vectors)), TINY)


def clip_norm(vectors: Vectors, limit: Float[Array, "*S"] | float) -> Vectors:
    return vectors * (limit / jnp.maximum(jnp.sqrt(compute_squared_norm(vectors)), limit))


def clip_to_map(
    position: Vectors, radius: Float[Array, "*S"] | float
) -> tuple[Vectors, Bool[Array, "2 *S"]]:
    """The nearest position at which the ball is inside the map, and the components that changed."""
    is_blocked = (position < radius) | (position > MAP_SIZE - radius)
    return jnp.clip(position, radius, MAP_SIZE - radius), is_blocked


def compute_centroid(
    position: Float[Array, "2 K P B"], size: Float[Array, "K P B"]
) -> Float[Array, "2 P B"]:
    # Relative to the first ball, so that a single ball's centroid is exact.
    moment = ((position - position[:, :1]) * size).sum(1)
    return position[:, 0] + moment / jnp.maximum(size.sum(0), TINY)


class Views(NamedTuple):
    """The rectangle that each of V players sees."""

    centroid: Float[Array, "2 V B"]
    low: Float[Array, "2 V B"]
    high: Float[Array, "2 V B"]

    def contain_balls(
        self, position: Float[Array, "2 M B"], size: Float[Array, "M B"]
    ) -> Bool[Array, "M V B"]:
        """Whether each disc intersects each rectangle."""
        size = size[:, None]
        return (size > 0) & (compute_squared_norm(self._compute_gaps(position)) <= size)

    def contain_food(self, food: Float[Array, "2 F B"]) -> Bool[Array, "F V B"]:
        """Whether each food ball's bounding box intersects each rectangle."""
        gaps = self._compute_gaps(food)
        return (food[0, :, None] > 0) & (jnp.maximum(gaps[0], gaps[1]) <= FOOD_RADIUS)

    def _compute_gaps(self, position: Float[Array, "2 M B"]) -> Float[Array, "2 M V B"]:
        position, low, high = position[:, :, None], self.low[:, None], self.high[:, None]
        return jnp.maximum(jnp.maximum(low - position, position - high), 0)


def compute_views(
    position: Float[Array, "2 K V B"], size: Float[Array, "K V B"], vision: int
) -> Views:
    """Squares with integer corners around the players' balls, shifted to lie inside the map."""
    centroid = compute_centroid(position, size)
    extents = jnp.where(size > 0, jnp.abs(position - centroid[:, None]) + jnp.sqrt(size), 0)
    half_side = VIEW_SCALE * jnp.maximum(extents.max((0, 1)), float(vision))
    low = jnp.floor(jnp.maximum(jnp.minimum(centroid - half_side, MAP_SIZE - 2 * half_side), 0))
    return Views(centroid, low, jnp.minimum(low + jnp.floor(2 * half_side), MAP_SIZE))

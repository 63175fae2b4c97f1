"""Action indices: four moves, stop, then one action per target."""

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

NORTH, EAST, SOUTH, WEST, STOP, FIRST_TARGET = range(6)

MOVES = np.array([(0, 1), (1, 0), (0, -1), (-1, 0)])
"""The (x, y) direction of each move."""


def get_direction(action: Int[Array, "*U"]) -> tuple[Float[Array, "*U"], Float[Array, "*U"]]:
    """The x and y of an action's direction. Both are zero unless it is a move."""

    def get_component(forward: int, backward: int) -> Array:
        return (action == forward).astype(jnp.float32) - (action == backward)

    return get_component(EAST, WEST), get_component(NORTH, SOUTH)

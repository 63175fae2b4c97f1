"""The task that `env=gobigger` and `env=jax_gobigger` share. It must not load JAX."""

from typing import Any

import numpy as np
from jaxtyping import Float

from hsl_jax.envs.spec import EnvSpec

MAP_SIZE = 500
NUM_FOOD = 300
STEPS_PER_SECOND = 5
NUM_AGENTS, NUM_PLAYERS = 3, 6
MAX_BALLS = 16
"""The game's own limit for a player."""

MOVE, EJECT, SPLIT, STOP = -1, 0, 1, 2
DIRECTIONS = ((0, -1), (0, 1), (1, 0), (-1, 0))  # Up, down, right, left: y points down.
ACTIONS: list[tuple[int | None, ...]] = [
    *[(x, y, kind) for kind in (MOVE, EJECT, SPLIT) for x, y in DIRECTIONS],
    (None, None, STOP),
]

GRID_SIZE = 7
"""The food grid has this many cells along each side."""
OBSERVED_BALLS, OBSERVED_SPORES, STATE_SPORES = 4, 4, 16
OFFSET_UNIT, RADIUS_UNIT, DENSITY_AREA = 75, 20, 400
FOOD_STRIP_WIDTH = 30
"""The state lists food by vertical strip and then by y, so a slot covers about one region."""
FOOD_STATE_SCALE = 0.1


def make_spec(thorn_count: int, match_time_s: int) -> EnvSpec:
    return EnvSpec(
        num_agents=NUM_AGENTS,
        num_actions=len(ACTIONS),
        obs_size=4
        + 3 * (GRID_SIZE**2 + thorn_count)
        + 2 * OBSERVED_SPORES
        + 5 * OBSERVED_BALLS * NUM_PLAYERS,
        state_size=3 * (MAX_BALLS * NUM_PLAYERS + thorn_count) + 2 * (STATE_SPORES + NUM_FOOD),
        max_steps=match_time_s * STEPS_PER_SECOND,
        has_wins=True,
        basic_actions=(*range(len(DIRECTIONS)), len(ACTIONS) - 1),
        ally_state_size=3 * MAX_BALLS,
    )


def make_state_scale(spec: EnvSpec) -> Float[np.ndarray, " S"]:
    """Scales down the 600 food coordinates, which would dominate the player features."""
    scale = np.ones(spec.state_size, np.float32)
    scale[-2 * NUM_FOOD :] = FOOD_STATE_SCALE
    return scale


def normalize_coordinate(coordinate: Any) -> Any:
    return coordinate * (2 / MAP_SIZE) - 1

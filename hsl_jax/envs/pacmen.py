"""Pac-Men (Li et al., 2021): four agents with the same view must split up between four rooms.

A cell is an index into the flattened square grid.
"""

from itertools import combinations, permutations
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, Key

from hsl_jax.envs.base import EnvSpec, Observation, Outcome, SingleEnvironment
from hsl_jax.settings import EnvSettings

AGENT_COUNT, DOTS_PER_ROOM, ROOM_DEPTH, VIEW_RADIUS, MAX_STEPS = 4, 3, 5, 2, 100
UP, DOWN, RIGHT, LEFT, EAT = range(5)
CORRIDOR_LENGTHS = {UP: 3, DOWN: 1, RIGHT: 2, LEFT: 2}  # in multiples of the size's scale
SCALES = {"tiny": 1, "small": 2, "large": 4}
STEP_REWARD = -0.025
WALL, EMPTY, DOT, AGENT = -1.0, 0.0, 1.0, 0.1
EATEN = 0  # a corner, which no agent can see


class PacMenSettings(EnvSettings):
    size: Literal["tiny", "small", "large"] = "tiny"
    """The shortest corridor has 1, 2 or 4 cells."""

    @property
    def label(self) -> str:
        return f"pacmen_{self.size}"


class PacMenState(NamedTuple):
    """Also the frame that the replay buffer stores: 32 bytes."""

    agents: Int[Array, "*B N"]
    dots: Int[Array, "*B 12"]


class PacMen(SingleEnvironment):
    """Each agent earns -0.025 per step, or 1 / k for a dot that k agents eat at once."""

    settings_class = PacMenSettings

    def __init__(self, settings: PacMenSettings) -> None:
        super().__init__(settings)
        scale = SCALES[settings.size]
        self.width = width = 3 + 2 * (2 * scale + ROOM_DEPTH + VIEW_RADIUS)
        self._moves = np.array([-width, width, 1, -1, 0], np.int16)

        def list_offsets(radius: int) -> Int[np.ndarray, " cells"]:
            steps = np.arange(-radius, radius + 1)
            return (width * steps[:, None] + steps).ravel()

        center = (VIEW_RADIUS + ROOM_DEPTH + 3 * scale + 1) * width + width // 2
        start_cells, dot_cells = center + list_offsets(1), []
        self.is_open: Bool[np.ndarray, " cells"] = np.isin(np.arange(width**2), start_cells)
        for direction, length in CORRIDOR_LENGTHS.items():
            path = center + self._moves[direction] * np.arange(2, 2 + length * scale + ROOM_DEPTH)
            sideways = self._moves[RIGHT if direction in (UP, DOWN) else DOWN]
            room = path[-ROOM_DEPTH:, None] + sideways * np.arange(-1, 2)
            self.is_open[path] = self.is_open[room] = True
            dot_cells.append(room[1:].ravel())

        # Indexing a table of all arrangements is faster than sampling without replacement.
        self._starts = np.array(list(permutations(start_cells, AGENT_COUNT)), np.int16)
        self._dots = np.array([list(combinations(x, DOTS_PER_ROOM)) for x in dot_cells], np.int16)
        self._window = list_offsets(VIEW_RADIUS)
        self.spec = EnvSpec(
            num_agents=AGENT_COUNT,
            num_actions=len(self._moves),
            obs_size=len(self._window),
            state_size=int(self.is_open.sum()),
            max_steps=MAX_STEPS,
        )

    def reset_one(self, key: Key[Array, ""]) -> tuple[PacMenState, PacMenState]:
        agent_key, dot_key = jax.random.split(key)
        state = PacMenState(jax.random.choice(agent_key, self._starts), self._draw_dots(dot_key))
        return state, state

    def step_one(
        self, state: PacMenState, actions: Int[Array, " N"], key: Key[Array, ""]
    ) -> tuple[PacMenState, PacMenState, Outcome]:
        targets = state.agents + jnp.take(self._moves, actions)
        agents = jnp.where(jnp.take(self.is_open, targets), targets, state.agents)
        eats = (actions == EAT)[:, None] & (agents[:, None] == state.dots)
        reward = eats.any(axis=0).sum() + STEP_REWARD * (~eats.any(axis=1)).sum()
        dots = jnp.where(eats.any(axis=0), EATEN, state.dots)
        state = PacMenState(agents, jnp.where((dots == EATEN).all(), self._draw_dots(key), dots))
        false = jnp.bool(False)  # the trainer ends the episode at `max_steps`
        return state, state, Outcome(jnp.float32(reward), false, false, false, false)

    def observe(self, frame: PacMenState) -> Observation:
        agents, dots = frame
        others = jnp.where(np.eye(AGENT_COUNT, dtype=bool), EATEN, agents[..., None, :])
        return Observation(
            obs=self._read_cells(agents[..., None] + self._window, others, dots[..., None, :]),
            state=self._read_cells(jnp.asarray(np.flatnonzero(self.is_open)), agents, dots),
            available=jnp.ones((*agents.shape, self.spec.num_actions), bool),
            alive=jnp.ones(agents.shape, bool),
        )

    def _draw_dots(self, key: Key[Array, ""]) -> Int[Array, " 12"]:
        room_count, arrangement_count, _ = self._dots.shape
        choices = jax.random.randint(key, (room_count,), 0, arrangement_count)
        return jnp.asarray(self._dots)[np.arange(room_count), choices].ravel()

    def _read_cells(
        self, cells: Int[Array, "*#B C"], agents: Int[Array, "*#B N"], dots: Int[Array, "*#B 12"]
    ) -> Float[Array, "*B C"]:
        """An agent hides a dot in its cell."""
        values = jnp.where(jnp.take(self.is_open, cells), EMPTY, WALL)
        for occupied, value in ((dots, DOT), (agents, AGENT)):
            for index in range(occupied.shape[-1]):  # unrolled, so that it fuses into one loop
                values = jnp.where(cells == occupied[..., index, None], value, values)
        return values.astype(jnp.float32)

"""Walkable cells, and shortest paths between them."""

from collections.abc import Mapping
from functools import cached_property

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, UInt8

from hsl_jax.envs.smax.actions import MOVES

MAP_SIZE = 32

type Coordinate = Float[Array, "*U"]


class Terrain:
    """A connected set of open cells, clear of the map's edge. A unit's centre stays inside it."""

    def __init__(self, open_rows: Mapping[int, tuple[int, int]]) -> None:
        """`open_rows` gives the first and last open x of each row y."""
        self.walkable = np.zeros((MAP_SIZE, MAP_SIZE), bool)
        """Indexed [y, x], with y pointing north."""
        for y, (first, last) in open_rows.items():
            self.walkable[y, first : last + 1] = True

    def is_open(self, x: Coordinate, y: Coordinate) -> Bool[Array, "*U"]:
        """Whether a unit may stand at each point."""
        # Each row is a word of bits. Selecting one vectorises, where a look-up would not.
        words = (self.walkable @ (1 << np.arange(MAP_SIZE))).astype(np.uint32)
        word = jnp.zeros(x.shape, jnp.uint32)
        for row in np.flatnonzero(np.diff(words)) + 1:
            word = jax.lax.select(y >= float(row), jnp.full_like(word, words[row]), word)
        return (word >> jnp.clip(x, 0, MAP_SIZE - 1).astype(jnp.uint32)) & 1 == 1

    def get_open_moves(self, x: Coordinate, y: Coordinate) -> Bool[Array, "*U 4"]:
        """Whether the point one cell ahead is open, for each move."""
        ahead = np.stack([_shift_grid(self.walkable, move) for move in MOVES], axis=-1)
        return _gather(ahead.reshape(-1, len(MOVES)), _get_cell_index(x, y))

    def constrain_move(
        self, x: Coordinate, y: Coordinate, to_x: Coordinate, to_y: Coordinate
    ) -> tuple[Coordinate, Coordinate]:
        """Move along x, then along y, dropping either part if it would end in a wall."""
        to_x, to_y = jax.lax.optimization_barrier((to_x, to_y))
        x = jnp.where(self.is_open(to_x, y), to_x, x)
        return x, jnp.where(self.is_open(x, to_y), to_y, y)

    def get_shortest_path_moves(
        self, x: Coordinate, y: Coordinate, goal_x: Coordinate, goal_y: Coordinate
    ) -> list[Bool[Array, "*U"]]:
        """For each move, whether it starts a shortest path. In the goal's cell, all do."""
        rank = np.maximum(np.cumsum(self.walkable.ravel(), dtype=np.int32) - 1, 0)
        start, goal = (
            _gather(rank, _get_cell_index(x, y)),
            _gather(rank, _get_cell_index(goal_x, goal_y)),
        )
        moves = _gather(self._shortest_moves.ravel(), goal * len(self._shortest_moves) + start)
        return [(moves >> move) & 1 == 1 for move in range(len(MOVES))]

    @cached_property
    def _shortest_moves(self) -> UInt8[np.ndarray, "goal start"]:
        """One bit per move for every pair of open cells, by a flood fill from all goals at once."""
        ys, xs = np.nonzero(self.walkable)
        moves = np.zeros((len(ys), MAP_SIZE, MAP_SIZE), np.uint8)
        moves[np.arange(len(ys)), ys, xs] = 0b1111
        frontier = moves > 0
        while frontier.any():
            unreached = self.walkable & (moves == 0)
            for bit, move in enumerate(MOVES):
                moves |= (unreached & _shift_grid(frontier, move)) * np.uint8(1 << bit)
            frontier = unreached & (moves > 0)
        return moves[:, ys, xs]


def _shift_grid(
    grid: Bool[np.ndarray, "*G Y X"], move: Int[np.ndarray, " 2"]
) -> Bool[np.ndarray, "*G Y X"]:
    """For each cell, the grid's value in the cell that the move leads to."""
    return np.roll(grid, (-move[0], -move[1]), axis=(-1, -2))


def _get_cell_index(x: Coordinate, y: Coordinate) -> Int[Array, "*U"]:
    column, row = (jnp.clip(value, 0, MAP_SIZE - 1).astype(jnp.int32) for value in (x, y))
    return row * MAP_SIZE + column


def _gather(table: np.ndarray, index: Int[Array, "*U"]) -> Array:
    return jnp.take(table, index, axis=0, mode="clip")


CORRIDOR = Terrain(
    {1: (2, 13), 2: (1, 13)}
    | dict.fromkeys(range(3, 11), (1, 12))
    | {11: (1, 13), 12: (2, 14), 13: (11, 25), 14: (12, 26), 15: (13, 27), 16: (13, 28)}
    | {17: (12, 29)}
    | dict.fromkeys(range(18, 22), (11, 30))
    | {y: (y - 10, 30) for y in range(22, 30)}
    | {30: (20, 29)}
)
"""SMAC's two rooms, joined by a diagonal neck near (13, 13), in SMAClite's cells."""

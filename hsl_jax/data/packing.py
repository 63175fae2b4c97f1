"""Packs sampled episodes end to end into a few rows, which minimises padding."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int, PyTree


class Tiling(NamedTuple):
    """The block sizes of a batch of episodes. They change the learner's speed, not its result."""

    rows: int
    """The number of rows that the episodes are packed into."""
    block: int
    """Time steps of all rows that a recurrent network processes at once."""
    flat_block: int
    """Steps that a feed-forward network processes at once."""


class Packing(NamedTuple):
    """The step at each position of the rows. Padding refers to a real episode's first step."""

    episode: Int[Array, "T B"]
    time: Int[Array, "T B"]
    filled: Bool[Array, "T B"]


def pack_episodes(lengths: Int[Array, " episodes"], max_length: int, tiling: Tiling) -> Packing:
    """Assigns each episode, longest first, to the currently shortest row.

    No row can then exceed ceil(episodes / rows) * max_length, which determines T.
    """
    rows = jnp.arange(tiling.rows)

    def assign_row(ends: Array, length: Array) -> tuple[Array, PyTree]:
        row = jnp.argmin(ends)
        return ends + length * (rows == row), (row, ends.min())

    order = jnp.argsort(-lengths)
    first, others = jnp.split(lengths[order], [tiling.rows])  # each of `first` starts a row
    initial_ends = jnp.pad(first, (0, len(rows) - len(first)))
    ends, (row, start) = jax.lax.scan(assign_row, initial_ends, others)
    row, start = jnp.append(rows[: len(first)], row), jnp.pad(start, (len(first), 0))

    episodes_per_row = -(-len(lengths) // tiling.rows)
    block_count = -(-episodes_per_row * max_length // tiling.block)
    position = jnp.arange(block_count * tiling.block)[:, None]
    # Within a row, later episodes have higher ranks, so a cumulative maximum forward-fills them.
    starts = jnp.zeros((len(position), tiling.rows), jnp.int32)
    rank = jax.lax.cummax(starts.at[start, row].set(jnp.arange(len(order))))
    filled = position < ends
    return Packing(order[rank], jnp.where(filled, position - start[rank], 0), filled)

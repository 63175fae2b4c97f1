"""The two kinds of trajectory that collectors produce and replay stores."""

from typing import NamedTuple

from jaxtyping import Array, Bool, Float, Int, PyTree

from hsl_jax.envs.base import Frame
from hsl_jax.steps import Decision


class Episodes(NamedTuple):
    """Whole episodes, zero past their ends. L is the environment's step limit."""

    frames: Frame
    """Leaves of shape [B, L + 1, ...]: the frame after the last step is kept too."""
    decisions: Decision
    """Leaves of shape [B, L, N], in the smallest integer type."""
    reward: Float[Array, "B L"]
    length: Int[Array, " B"]
    timed_out: Bool[Array, " B"]
    extras: PyTree = None
    """From `Algorithm.act_for_training`, with leaves of shape [B, L, ...]."""
    final_extras: PyTree = None
    """The extras of the frame after the last step, if time-outs bootstrap from it."""


class Positions(NamedTuple):
    """Consecutive observations of one environment, across resets, and what followed each."""

    frames: Frame
    decisions: Decision
    last_action: Int[Array, "*B N"]
    """Undefined where `time` is 0."""
    time: Int[Array, "*B"]
    reward: Float[Array, "*B"]
    is_step: Bool[Array, "*B"]
    """False for an episode's final observation, and for a step that the environment dropped."""
    terminal: Bool[Array, "*B"]
    """No value follows this step."""
    extras: PyTree


class Sequences(NamedTuple):
    """Fixed-length sequences, each with the recurrent state at its first step."""

    positions: Positions
    """Leaves of shape [B, P + L + 1, ...]: `Algorithm.lookback` earlier positions, the
    `sequence_length` that train, and the next sequence's first, to bootstrap from."""
    memory: PyTree
    """Leaves of shape [B, ...]."""


type Trajectories = Episodes | Sequences

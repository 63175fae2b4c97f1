"""The static description of a task. Simulator workers import this, so it must not load JAX."""

from dataclasses import dataclass


@dataclass(frozen=True)
class UnitLayout:
    """An observation that starts with one block per other agent, then one per enemy."""

    enemies: int
    size: int
    """Features in a block. All are 0 for a unit that is out of sight."""
    first_target: int
    """Action `first_target + j` targets enemy j. All later actions are of this type."""
    healers: tuple[int, ...] = ()
    """Agents for whom that action targets agent j instead."""


@dataclass(frozen=True)
class EnvSpec:
    """The sizes and properties that are fixed for a task."""

    num_agents: int
    num_actions: int
    obs_size: int
    state_size: int
    max_steps: int
    """No episode is longer: the trainer treats reaching it as a time-out."""
    version: str = "1"
    """Changes whenever the rules do. Results from different versions are never pooled."""
    has_wins: bool = False
    basic_actions: tuple[int, ...] = ()
    """Actions that every agent needs, such as stopping and moving."""
    ally_state_size: int = 0
    """If the state starts with one equal block of features per agent, the size of a block."""
    units: UnitLayout | None = None
    """If given, agents can read their observations as sets of units."""

"""The interface between the trainer and an environment.

Axes: B environments, N agents, A actions, O observation features, S state features.
"""

from abc import ABC, abstractmethod
from typing import Any, ClassVar, NamedTuple

import jax
from jaxtyping import Array, ArrayLike, Bool, Float, Int, Key, PyTree

from hsl_jax.envs.spec import EnvSpec
from hsl_jax.settings import EnvSettings

type EnvState = PyTree
"""The state of a batch of episodes, in any layout."""

type Frame = PyTree
"""One step as the replay buffer stores it, with leading axis B. `observe` decodes it."""


class Observation(NamedTuple):
    """The inputs of the agents and the mixer at one step."""

    obs: Float[Array, "*B N O"]
    state: Float[Array, "*B S"]
    available: Bool[Array, "*B N A"]
    """Every agent, dead or alive, has at least one available action."""
    alive: Bool[Array, "*B N"]


class Outcome(NamedTuple):
    """The result of one step. An episode ends when it terminates, times out or is dropped."""

    reward: Float[Array, "*B"]
    """The team's reward, unscaled."""
    terminated: Bool[Array, "*B"]
    """The episode reached a terminal state. This takes precedence over `timed_out`."""
    timed_out: Bool[Array, "*B"]
    won: Bool[Array, "*B"]
    dropped: Bool[Array, "*B"]
    """The simulator failed, so the episode is excluded from replay and from all metrics."""


class Environment(ABC):
    """A batch of cooperative episodes with discrete actions, as pure functions.

    There is no automatic reset. Where `active` is false the results are ignored, so an environment
    may skip the work. An episode depends only on its own keys and actions, never on B.
    Constructing an environment is cheap and starts nothing.
    """

    settings_class: ClassVar[type[EnvSettings]] = EnvSettings
    on_host: ClassVar[bool] = False
    """Steps go through a host callback: seeds are always vmapped and B never exceeds num_envs."""

    spec: EnvSpec
    state_scale: ArrayLike = 1.0
    """The trainer multiplies the state by this, to bring its features near [-1, 1]."""
    failure: str | None = None
    """A host simulator's fatal error. The trainer writes a checkpoint and exits with it."""

    def __init__(self, settings: Any) -> None:
        self.settings = settings

    @abstractmethod
    def reset(self, keys: Key[Array, " B"], active: Bool[Array, " B"]) -> tuple[EnvState, Frame]:
        """Start B episodes."""

    @abstractmethod
    def step(
        self,
        state: EnvState,
        actions: Int[Array, "B N"],
        keys: Key[Array, " B"],
        active: Bool[Array, " B"],
    ) -> tuple[EnvState, Frame, Outcome]:
        """Advance every episode by one step. The frame shows the state after it."""

    def observe(self, frame: Frame) -> Observation:
        """Rebuild B steps from their frames, on the device. By default a frame is the result."""
        return frame

    def close(self) -> None:  # noqa: B027 (optional to override)
        """Release the environment's resources, such as worker processes."""


class SingleEnvironment(Environment):
    """An environment written for one episode. `vmap` supplies the batch."""

    @abstractmethod
    def reset_one(self, key: Key[Array, ""]) -> tuple[EnvState, Frame]:
        """Start one episode. The frame is an `Observation`, unless `observe` is overridden."""

    @abstractmethod
    def step_one(
        self, state: EnvState, actions: Int[Array, " N"], key: Key[Array, ""]
    ) -> tuple[EnvState, Frame, Outcome]:
        """Advance one episode by one step."""

    def reset(self, keys: Key[Array, " B"], active: Bool[Array, " B"]) -> tuple[EnvState, Frame]:
        return jax.vmap(self.reset_one)(keys)

    def step(
        self,
        state: EnvState,
        actions: Int[Array, "B N"],
        keys: Key[Array, " B"],
        active: Bool[Array, " B"],
    ) -> tuple[EnvState, Frame, Outcome]:
        return jax.vmap(self.step_one)(state, actions, keys)

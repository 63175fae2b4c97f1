"""One step of a batch of episodes, shared by collection, random play and rendering."""

from collections.abc import Callable
from typing import NamedTuple

import jax
from jaxtyping import Array, Bool, Int, Key, PyTree

from hsl_jax.envs.base import Environment, EnvState, Frame, Observation, Outcome

type PolicyFunction = Callable[[Observation], tuple[Int[Array, "B N"], PyTree]]
"""Maps an observation to the actions, and to any other outputs of the policy."""


class EpisodeState(NamedTuple):
    env_state: EnvState
    frame: Frame
    running: Bool[Array, " B"]
    """False once the episode has terminated, timed out or been dropped."""


def reset_episodes(
    env: Environment, keys: Key[Array, " B"], active: Bool[Array, " B"]
) -> EpisodeState:
    # Environments compute in exact float32, whatever precision the networks use.
    with jax.default_matmul_precision("highest"):
        return EpisodeState(*env.reset(keys, active), active)


def step_episodes(
    env: Environment, state: EpisodeState, policy: PolicyFunction, keys: Key[Array, " B"]
) -> tuple[EpisodeState, Outcome, PyTree]:
    """Observes, acts and steps. Returns the next state, the outcome and the policy's outputs."""
    with jax.default_matmul_precision("highest"):
        observation = env.observe(state.frame)
    actions, outputs = policy(observation)
    with jax.default_matmul_precision("highest"):
        env_state, frame, outcome = env.step(state.env_state, actions, keys, state.running)
    ended = outcome.terminated | outcome.timed_out | outcome.dropped
    return EpisodeState(env_state, frame, state.running & ~ended), outcome, outputs

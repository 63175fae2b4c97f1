"""Whole episodes under uniformly random available actions, for checks and baselines."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, Key

from hsl_jax.envs.base import Environment, Frame, Observation, Outcome
from hsl_jax.envs.rollout import EpisodeState, reset_episodes, step_episodes


class RandomEpisodes(NamedTuple):
    """T is `spec.max_steps`. Entries are undefined where `played` is false."""

    first: Frame
    frames: Frame
    """The frame after each step, with leading axes T and B."""
    actions: Int[Array, "T B N"]
    outcomes: Outcome
    played: Bool[Array, "T B"]

    def compute_total(self, values: Float[Array, "T B"] | Bool[Array, "T B"]) -> Float[Array, " B"]:
        """Each episode's sum: of `outcomes.reward` for its return, of `played` for its length."""
        return jnp.where(self.played, values, 0).sum(axis=-2)


def play_randomly(
    env: Environment, keys: Key[Array, " B"], active: Bool[Array, " B"]
) -> RandomEpisodes:
    """One episode for each active key. The reset, step and action keys all derive from it."""

    def derive_keys(index: Int[Array, ""]) -> Key[Array, " B"]:
        # Folding in a small integer gives the same key as `split`, which a reset may call.
        return jax.vmap(jax.random.fold_in, (0, None))(keys, index + 2**30)

    def run_step(state: EpisodeState, time: Int[Array, ""]) -> tuple[EpisodeState, tuple]:
        def sample_actions(observation: Observation) -> tuple[Array, Array]:
            logits = jnp.where(observation.available, 0.0, -jnp.inf)
            actions = jax.vmap(jax.random.categorical)(derive_keys(2 * time), logits)
            return actions, actions

        step_keys = derive_keys(2 * time + 1)
        next_state, outcome, actions = step_episodes(env, state, sample_actions, step_keys)
        return next_state, (next_state.frame, actions, outcome, state.running)

    initial = reset_episodes(env, keys, active)
    _, steps = jax.lax.scan(run_step, initial, jnp.arange(env.spec.max_steps))
    return RandomEpisodes(initial.frame, *steps)

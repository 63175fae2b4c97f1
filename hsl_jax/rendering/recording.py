"""Records episodes step by step from the host, so that a simulator can render each state."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, Key, PyTree

from hsl_jax.envs.base import Environment, EnvState, Frame, Observation
from hsl_jax.envs.rollout import EpisodeState, reset_episodes, step_episodes
from hsl_jax.errors import UserError
from hsl_jax.inference.policy import Policy, PolicyState

# These programs run for milliseconds, so compilation time dominates.
COMPILER_OPTIONS = {"xla_backend_optimization_level": 0}


class RecordedEpisode(NamedTuple):
    """One whole episode of T steps."""

    frames: Frame
    """Leaves have the leading axis T + 1, which includes the frame after the last step."""
    alive: Bool[np.ndarray, "T N"]
    action: Int[np.ndarray, "T N"]
    skill: Int[np.ndarray, "T N"]
    """Zero for an algorithm without skills."""
    reward: Float[np.ndarray, " T"]
    won: bool
    skill_actions: Int[np.ndarray, "T N K"] | None = None
    """The action that each skill would take at each step, if there are skills."""

    @property
    def length(self) -> int:
        return len(self.reward)


class _RecordingCarry(NamedTuple):
    episodes: EpisodeState
    policy_state: PolicyState
    keys: Key[Array, " B"]


def record_episodes(
    env: Environment, policy: Policy, episode_seeds: range, on_state: Callable[[EnvState], None]
) -> list[RecordedEpisode]:
    """One greedy episode per seed. Calls `on_state` with each state until the first one ends."""

    def reset(seeds: Int[Array, " B"]) -> _RecordingCarry:
        keys = jax.vmap(lambda seed: jax.random.split(jax.random.key(seed), 3))(seeds)
        episodes = reset_episodes(env, keys[:, 0], jnp.ones(len(keys), bool))
        return _RecordingCarry(episodes, jax.vmap(policy.start)(keys[:, 1]), keys[:, 2])

    def step(carry: _RecordingCarry) -> tuple[_RecordingCarry, PyTree]:
        def act(observation: Observation) -> tuple[Int[Array, "B N"], PyTree]:
            inputs = carry.policy_state, observation.obs, observation.available, observation.alive

            def compute_action(skill: Int[Array, ""]) -> Int[Array, "B N"]:
                return jax.vmap(partial(policy.step, skill=skill))(*inputs)[1].action

            policy_state, (action, skill) = jax.vmap(policy.step)(*inputs)
            skills = jnp.arange(policy.num_skills)
            skill_actions = jax.vmap(compute_action, out_axes=-1)(skills) if len(skills) else None
            skill = jnp.zeros_like(action) if skill is None else skill
            return action, (policy_state, (observation.alive, action, skill, skill_actions))

        keys = jax.vmap(jax.random.fold_in)(carry.keys, carry.policy_state.time)
        episodes, outcome, (policy_state, choices) = step_episodes(env, carry.episodes, act, keys)
        return _RecordingCarry(episodes, policy_state, carry.keys), (choices, outcome)

    carry = jax.jit(reset, compiler_options=COMPILER_OPTIONS)(np.array(episode_seeds, np.int32))
    compiled_step = jax.jit(step, compiler_options=COMPILER_OPTIONS)
    lengths = np.zeros(len(episode_seeds), int)
    frames, steps = [jax.device_get(carry.episodes.frame)], list[PyTree]()
    on_state(carry.episodes.env_state)
    while (running := np.asarray(carry.episodes.running)).any() and len(steps) < env.spec.max_steps:
        carry, outputs = compiled_step(carry)
        frame, (choices, outcome) = jax.device_get((carry.episodes.frame, outputs))
        if np.any(running & outcome.dropped):
            raise UserError(env.failure or f"the simulator failed at step {len(steps)}. Try again.")
        if running[0]:
            on_state(carry.episodes.env_state)
        frames.append(frame)
        steps.append((*choices, outcome.reward, outcome.won))
        lengths += running

    episodes = []
    for index, length in enumerate(lengths):
        alive, action, skill, skill_actions, reward, won = _stack_episode(steps[:length], index)
        episode_frames = _stack_episode(frames[: length + 1], index)
        episodes.append(
            RecordedEpisode(
                episode_frames, alive, action, skill, reward, bool(won[-1]), skill_actions
            )
        )
    return episodes


def _stack_episode(batches: Sequence[PyTree], index: int) -> PyTree:
    """Stacks row `index` of each step's batch along a new time axis."""
    return jax.tree.map(lambda *leaves: np.stack([leaf[index] for leaf in leaves]), *batches)

"""The simulator for cooperative PettingZoo parallel environments with discrete actions."""

import itertools
import math
import time
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from jaxtyping import Bool, Float, UInt8

from hsl_jax.envs.cooperation import PairedRewards, validate_cooperative
from hsl_jax.envs.host.simulators.base import Simulator, Step, StepArrays
from hsl_jax.envs.spec import EnvSpec
from hsl_jax.envs.validation import (
    convert_errors,
    resolve_factory,
    validate_discrete_actions,
    validate_max_steps,
)
from hsl_jax.errors import UserError

MASK_KEY = "action_mask"
MAX_PROBE_PAIRS, PROBE_BATCH_PAIRS = 256, 8
PROBE_CPU_TIME_S = 10
"""A slow environment is validated on the episodes that fit in this, and in half its timeout."""


class PettingZooSimulator(Simulator):
    """Smaller observations are padded with zeros, and smaller action sets are masked.

    Version 1 averages the reward over the remaining agents only, and validates nothing.
    """

    def __init__(self, settings: Any) -> None:
        from gymnasium.spaces import flatdim

        super().__init__(settings)
        self._is_version_1 = settings.version == 1
        with convert_errors(f"cannot make the PettingZoo environment '{settings.task}'"):
            self.game = _make_game(settings.task, settings.options)
            self._agents = list(self.game.possible_agents)
            self._action_spaces = [self.game.action_space(agent) for agent in self._agents]
            validate_discrete_actions(settings.task, self._action_spaces)
            self._obs_spaces = [_remove_mask(self.game.observation_space(a)) for a in self._agents]
            obs_size = max(map(flatdim, self._obs_spaces))
            self.game.reset(seed=0)  # Many environments have no state before the first reset.
            self._state_sizes = {key: part.size for key, part in self._get_state_parts().items()}
        self._max_cycles = _get_max_cycles(self.game) or settings.options.get("max_cycles")
        self._rewards = np.zeros(len(self._agents))
        self.spec = EnvSpec(
            num_agents=len(self._agents),
            num_actions=max(int(space.n) for space in self._action_spaces),
            obs_size=obs_size,
            state_size=sum(self._state_sizes.values()) or len(self._agents) * obs_size,
            # Without either limit, `check` rejects the task after it has validated the rewards.
            max_steps=int(settings.max_steps or self._max_cycles or 100),
            version=str(settings.version),
        )

    def check(self) -> None:
        task, max_steps = self.settings.task, self.settings.max_steps
        if not self._is_version_1:
            if self._max_cycles:
                validate_max_steps(task, max_steps, self._max_cycles, "max_cycles")
            with convert_errors(f"cannot run the PettingZoo environment '{task}'"):
                validate_cooperative(task, self._agents, self._sample_rewards())
        if not (max_steps or self._max_cycles):
            raise UserError(f"'{task}' declares no episode length. Set env.max_steps.")

    def reset(self, seed: int) -> StepArrays:
        observations, infos = self.game.reset(seed=seed)
        self._active = list(self.game.agents)
        return self._get_arrays(observations, infos, self._active)

    def step(self, actions: list[int]) -> Step:
        joint_action = {
            agent: action + int(space.start)
            for agent, action, space in zip(self._agents, actions, self._action_spaces, strict=True)
            if agent in self.game.agents
        }
        observations, rewards, terminations, truncations, infos = self.game.step(joint_action)
        if unknown := {*rewards, *self.game.agents} - {*self._agents, "__all__"}:
            raise ValueError(f"agent {unknown.pop()!r} is not in possible_agents.")
        self._rewards = np.array(
            [np.asarray(rewards.get(a, 0)).item() for a in self._agents], float
        )

        previous, self._active = self._active, list(self.game.agents)
        if not self._is_version_1:  # Some environments leave finished agents in `agents`.
            self._active = [
                a for a in self._active if not (terminations.get(a) or truncations.get(a))
            ]
        ended = not self._active
        truncated_agents = [agent for agent in previous if not terminations.get(agent)]
        terminated = ended and not truncated_agents
        # A fixed denominator, so that no agent can raise the mean by leaving.
        reward = math.fsum(self._rewards) / len(rewards if self._is_version_1 else self._agents)
        # The value of a time-out's last step is bootstrapped, so truncated agents are still alive.
        alive = self._active or (list(observations) if self._is_version_1 else truncated_agents)
        if ended and alive and not observations:
            raise ValueError("step returned no observations for the truncated agents.")
        return Step(self._get_arrays(observations, infos, alive), reward, terminated, ended)

    def render(self) -> UInt8[np.ndarray, "height width 3"]:
        if getattr(self.game, "render_mode", None) != "rgb_array":
            raise UserError("rendering requires env.options.render_mode=rgb_array.")
        return self.game.render()

    def close(self) -> None:
        self.game.close()

    def _sample_rewards(self) -> Iterator[PairedRewards]:
        """Batches of random episodes, until the timeout. The episodes of a pair share a seed."""
        rng = np.random.default_rng(0)
        deadline = time.monotonic() + self.settings.timeout_s / 2
        cpu_deadline = time.process_time() + PROBE_CPU_TIME_S

        def is_past_deadline() -> bool:
            return time.monotonic() > deadline or time.process_time() > cpu_deadline

        def run_episode(seed: int) -> Float[np.ndarray, "T N"]:
            arrays, rewards = self.reset(seed), []
            for _ in range(self.spec.max_steps):
                masks = np.asarray(arrays["available"])
                step = self.step((masks * (1 + rng.random(masks.shape))).argmax(1).tolist())
                arrays = step.view
                rewards.append(self._rewards)
                if not all(np.isfinite(np.asarray(array)).all() for array in arrays.values()):
                    raise ValueError("an observation or the state is not finite.")
                if step.terminated or step.timed_out or is_past_deadline():
                    break
            return np.array(rewards)

        for seeds in itertools.batched(range(MAX_PROBE_PAIRS), PROBE_BATCH_PAIRS, strict=True):
            episodes = []
            for seed in seeds:
                episodes += [run_episode(seed), run_episode(seed)]
                if is_past_deadline():  # The last pair is incomplete.
                    length = min(map(len, episodes[-2:]))
                    episodes[-2:] = (episode[:length] for episode in episodes[-2:])
                    break
            length = max(map(len, episodes))
            padded = [np.pad(episode, ((0, length - len(episode)), (0, 0))) for episode in episodes]
            yield np.reshape(padded, (-1, 2, length, len(self._agents)))
            if is_past_deadline():
                return

    def _get_arrays(
        self, observations: Mapping[Any, Any], infos: Mapping[Any, Any], alive: list[Any]
    ) -> StepArrays:
        spec = self.spec
        obs = np.zeros((spec.num_agents, spec.obs_size), np.float32)
        available = np.zeros((spec.num_agents, spec.num_actions), bool)
        for index, agent in enumerate(self._agents):
            observation = observations.get(agent)
            if observation is not None and (agent in alive or self._is_version_1):
                features = self._flatten(self._obs_spaces[index], observation)
                obs[index, : features.size] = features
                action_count = int(self._action_spaces[index].n)
                source = observation if _has_mask(observation) else infos.get(agent) or {}
                available[index, :action_count] = _get_mask(source, action_count)
        available[:, 0] |= ~available.any(axis=1)
        return {
            "obs": obs,
            "state": self._get_state() if self._state_sizes else obs.ravel(),
            "available": available,
            "alive": [agent in alive for agent in self._agents],
        }

    def _flatten(self, space: Any, value: Any) -> Float[np.ndarray, " features"]:
        """Like `spaces.flatten`, but checks sizes and does not cast to the space's dtype."""
        from gymnasium import spaces

        if isinstance(space, spaces.Dict):
            return np.concatenate([self._flatten(space[key], value[key]) for key in space.spaces])
        if isinstance(value, Mapping):  # The declared space omits the dictionary with the mask.
            value = value["observation"]
        if self._is_version_1:
            return np.asarray(spaces.flatten(space, value))
        if isinstance(space, spaces.Discrete) and not space.start <= value < space.start + space.n:
            raise ValueError(f"observation {value} is outside its space, {space}.")
        is_box = isinstance(space, spaces.Box)
        features = np.ravel(value if is_box else spaces.flatten(space, value))
        if features.size != (expected := spaces.flatdim(space)):
            raise ValueError(f"an observation has size {features.size}; its space has {expected}.")
        return features

    def _get_state_parts(self) -> dict[str, np.ndarray]:
        if not callable(
            getattr(self.game.unwrapped, "state", None)
        ):  # An attribute shadows the method.
            return {}
        try:
            return dict(_iterate_leaves(self.game.state()))
        except NotImplementedError, AttributeError:  # The default `state` reads `metadata`.
            return {}

    def _get_state(self) -> Float[np.ndarray, " S"]:
        """The state in its initial layout. A missing part, such as a removed agent's, is zero."""
        parts = dict(_iterate_leaves(self.game.state()))
        for key, part in parts.items():
            if part.size != (expected := self._state_sizes.get(key, 0)):
                raise ValueError(f"state(){key} changed from size {expected} to {part.size}.")
        return np.concatenate(
            [parts[key] if key in parts else np.zeros(n) for key, n in self._state_sizes.items()]
        )


def _iterate_leaves(value: Any, path: str = "") -> Iterator[tuple[str, np.ndarray]]:
    """The flattened arrays of nested mappings and sequences, with their paths."""
    if isinstance(value, Mapping):
        for key in sorted(value, key=str):
            yield from _iterate_leaves(value[key], f"{path}[{key!r}]")
    elif isinstance(value, tuple | list) and not all(map(np.isscalar, value)):
        for index, item in enumerate(value):
            yield from _iterate_leaves(item, f"{path}[{index}]")
    elif value is not None:
        yield path, np.ravel(np.asarray(value, np.float32))


def _has_mask(value: Any) -> bool:
    return isinstance(value, Mapping) and MASK_KEY in list(value)  # On a space, `in` tests samples.


def _remove_mask(space: Any) -> Any:
    from gymnasium import spaces

    if not _has_mask(space):
        return space
    return spaces.Dict({key: part for key, part in space.items() if key != MASK_KEY})


def _get_mask(source: Mapping[str, Any], action_count: int) -> Bool[np.ndarray, " actions"]:
    if source.get(MASK_KEY) is None:
        return np.ones(action_count, bool)
    mask = np.ravel(source[MASK_KEY])
    if mask.size != action_count:
        raise ValueError(f"{MASK_KEY} has size {mask.size}; the action space has {action_count}.")
    return mask.astype(bool)


def _get_max_cycles(game: Any) -> int | None:
    """Pursuit and cooperative pong keep `max_cycles` in an inner object, `unwrapped.env`."""
    for layer in (game.unwrapped, game, getattr(game.unwrapped, "env", None)):
        if (max_cycles := getattr(layer, "max_cycles", None)) and math.isfinite(max_cycles):
            return int(max_cycles)
    return None


def _make_game(task: str, options: dict[str, Any]) -> Any:
    from pettingzoo import ParallelEnv

    game = resolve_factory(task, "PettingZoo")(**options)
    if not isinstance(game, ParallelEnv):
        raise UserError(f"'{task}' is not a PettingZoo parallel environment.")
    return game

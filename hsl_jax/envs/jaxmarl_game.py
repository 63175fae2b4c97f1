"""Calls a JaxMARL environment through its wrappers, and returns arrays with an agent axis."""

from collections.abc import Mapping
from typing import Any, NamedTuple
from unittest import mock

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, Key, PyTree

from hsl_jax.envs.base import Observation

MASK_KEY = "action_mask"


class Transition(NamedTuple):
    obs: PyTree
    state: PyTree
    rewards: Float[Array, " N"]
    agent_dones: Bool[Array, " N"]
    done: Bool[Array, ""]


class JaxMarlGame:
    """With `version=1`, it bypasses wrappers' `step` and does not check masks or dtypes."""

    def __init__(self, env: Any, version: int) -> None:
        from jaxmarl.environments import MultiAgentEnv

        self.env, self.agents, self._version = env, list(env.agents), version
        self._base_class = MultiAgentEnv
        self.action_counts = [int(env.action_space(agent).n) for agent in self.agents]
        self.is_battle = hasattr(env, "enemy_agents") and hasattr(env, "own_features")
        overrides_step = getattr(type(env), "step", MultiAgentEnv.step) is not MultiAgentEnv.step
        self._calls_step_env = version == 1 or (
            hasattr(type(env), "step_env") and not overrides_step
        )
        self.has_final_observation = self._calls_step_env
        """False if the environment's own `step` may return the next episode's first observation."""

        key, actions = jax.random.key(0), jnp.zeros(len(self.agents), jnp.int32)
        _, self._state_shapes = jax.eval_shape(env.reset, key)
        # A compiled loop needs fixed dtypes, but some environments promote a field in `step`.
        self._state_shapes = jax.eval_shape(self._cast_state, self._state_shapes)
        next_shapes = jax.eval_shape(self._call_step, self._state_shapes, actions, key)[1]
        if version > 1:
            self._state_shapes = jax.tree.map(_promote_dtype, self._state_shapes, next_shapes)

    def reset(self, key: Key[Array, ""]) -> tuple[PyTree, PyTree]:
        obs, state = self.env.reset(key)
        return obs, self._cast_state(state)

    def step(self, state: PyTree, actions: Int[Array, " N"], key: Key[Array, ""]) -> Transition:
        obs, state, rewards, dones, _ = self._call_step(state, actions, key)
        done = jnp.reshape(dones["__all__"], ()).astype(bool)
        return Transition(
            obs=obs,
            state=self._cast_state(state),
            rewards=jnp.array([jnp.reshape(rewards[a], ()) for a in self.agents], jnp.float32),
            agent_dones=jnp.array([jnp.reshape(dones.get(a, done), ()) for a in self.agents], bool),
            done=done,
        )

    def observe(self, obs: PyTree, state: PyTree, alive: Bool[Array, " N"]) -> Observation:
        features = _stack_padded([_flatten(_remove_mask(obs[agent])) for agent in self.agents])
        world_state = obs.get("world_state", features) if isinstance(obs, Mapping) else features
        return Observation(features, _flatten(world_state), self.get_available(obs, state), alive)

    def get_available(self, obs: PyTree, state: PyTree) -> Bool[Array, "N A"]:
        """A mask whose size differs from its action space is ignored: see `has_invalid_mask`."""
        masks = [
            mask if mask.size == count or self._version == 1 else jnp.ones(count, bool)
            for mask, count in zip(self.get_masks(obs, state), self.action_counts, strict=True)
        ]
        available = _stack_padded(masks)
        return available.at[:, 0].set(available[:, 0] | ~available.any(axis=1))

    def has_invalid_mask(self, obs: PyTree, state: PyTree) -> Bool[Array, ""]:
        """Whether a mask of the wrong size excludes an action. JaxNav's is an all-true stub."""
        pairs = zip(self.get_masks(obs, state), self.action_counts, strict=True)
        return jnp.array([~mask.all() for mask, count in pairs if mask.size != count], bool).any()

    def get_masks(self, obs: PyTree, state: PyTree) -> list[Bool[Array, " actions"]]:
        """Each agent's action mask as the environment returns it, or all true if there is none."""
        masks: Any
        if all(_has_mask(obs[agent]) for agent in self.agents):
            masks = {agent: obs[agent][MASK_KEY] for agent in self.agents}
        else:
            name = (
                "get_legal_moves" if hasattr(self.env, "get_legal_moves") else "get_avail_actions"
            )
            env, state = _unwrap(self.env, state, name)
            try:
                masks = getattr(env, name)(state) if hasattr(env, name) else None
            except NotImplementedError:
                masks = None
        if masks is None:
            return [jnp.ones(count, bool) for count in self.action_counts]
        return [jnp.ravel(masks[agent]).astype(bool) for agent in self.agents]

    def get_units_alive(self, state: PyTree) -> Bool[Array, " units"]:
        """For a SMAX battle: the allies, then the enemies."""
        return _unwrap(self.env, state, "get_enemy_actions")[1].state.unit_alive

    def _call_step(self, state: PyTree, actions: Int[Array, " N"], key: Key[Array, ""]) -> Any:
        """One step without the automatic reset, which would replace the last observation."""
        arguments = key, state, dict(zip(self.agents, actions, strict=True))
        if self._calls_step_env:
            return self.env.step_env(*arguments)

        def step_without_reset(env: Any, key: Array, state: Any, actions: Any, *_: Any) -> Any:
            self.has_final_observation = True
            return env.step_env(key, state, actions)

        # Wrappers transform rewards and observations in `step`, and forward `step_env` unchanged.
        with mock.patch.object(self._base_class, "step", step_without_reset):
            return self.env.step(*arguments)

    def _cast_state(self, state: PyTree) -> PyTree:
        def cast_leaf(leaf: Array, expected: jax.ShapeDtypeStruct) -> Array:
            if jnp.shape(leaf) != expected.shape:
                raise ValueError(
                    f"step changes a state array from {expected.shape} to {leaf.shape}"
                )
            return jnp.asarray(leaf, expected.dtype)

        return jax.tree.map(cast_leaf, state, self._state_shapes)


def _unwrap(env: Any, state: PyTree, method_name: str) -> tuple[Any, PyTree]:
    """The layer of a wrapped environment that defines `method_name`, and that layer's state."""
    while not hasattr(type(env), method_name) and method_name not in vars(env):
        inner = vars(env).get("_env", vars(env).get("env"))
        if inner is None:
            break
        env, state = inner, getattr(state, "env_state", state)
    return env, state


def _promote_dtype(first: Any, second: Any) -> jax.ShapeDtypeStruct:
    if first.dtype == second.dtype:
        return first
    return jax.ShapeDtypeStruct(first.shape, jnp.result_type(first.dtype, second.dtype))


def _has_mask(observation: PyTree) -> bool:
    return isinstance(observation, Mapping) and MASK_KEY in observation


def _remove_mask(observation: PyTree) -> PyTree:
    return {**observation, MASK_KEY: None} if _has_mask(observation) else observation


def _flatten(tree: PyTree) -> Float[Array, " features"]:
    return jnp.concatenate([jnp.ravel(x).astype(jnp.float32) for x in jax.tree.leaves(tree)])


def _stack_padded(vectors: list[Array]) -> Array:
    width = max(vector.size for vector in vectors)
    return jnp.stack([jnp.pad(vector, (0, width - vector.size)) for vector in vectors])

"""Wraps an algorithm, to force its skills and to record the action under every skill."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Int, Key, PyTree

from hsl_jax.algorithms.base import Algorithm, Model
from hsl_jax.steps import Decision, Inputs

UNFORCED = -1


class ProbeExtras(NamedTuple):
    alive: Bool[Array, "*B N"]
    skill_actions: Int[Array, "*B N K"]
    """The action that each skill would take, given the same history and observation."""


class SkillProbe:
    """The greedy policy of `algorithm`, with each agent forced to `skill` unless it is UNFORCED."""

    def __init__(self, algorithm: Algorithm, skill: Int[ArrayLike, "#N"]) -> None:
        self._algorithm, self._skill = algorithm, skill

    def __getattr__(self, name: str) -> Any:
        return getattr(self._algorithm, name)

    def act(
        self, model: Model, memory: PyTree, inputs: Inputs, keys: Key[Array, " B"], epsilon: float
    ) -> tuple[PyTree, Decision]:
        if self.num_skills:
            inputs = inputs._replace(forced_skill=jnp.full_like(inputs.last_action, self._skill))
        return self._algorithm.act(model, memory, inputs, keys, epsilon)

    def act_for_training(
        self, model: Model, memory: PyTree, inputs: Inputs, keys: Key[Array, " B"], epsilon: float
    ) -> tuple[PyTree, Decision, ProbeExtras]:
        """`collect_episodes` stores the third result."""

        def compute_action(skill: Int[Array, ""]) -> Int[Array, "B N"]:
            probe = SkillProbe(self._algorithm, skill)
            return probe.act(model, memory, inputs, keys, epsilon)[1].action

        skill_actions = jax.vmap(compute_action, out_axes=-1)(jnp.arange(self.num_skills))
        extras = ProbeExtras(inputs.alive, skill_actions)
        return *self.act(model, memory, inputs, keys, epsilon), extras

    def allocate_step_extras(self, episode_count: int) -> ProbeExtras:
        shape = (episode_count, self.spec.num_agents)
        return ProbeExtras(jnp.zeros(shape, bool), jnp.zeros((*shape, self.num_skills), jnp.int32))

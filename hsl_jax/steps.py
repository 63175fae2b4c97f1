"""The records that pass between environments, algorithms and replay.

Axes, time first: T steps, B episodes (or packed rows of them), N agents, A actions, K skills,
O observation features, S state features, H hidden units, E embedding features.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PyTree

from hsl_jax.envs.base import Environment, EnvSpec, Frame, Observation


class Inputs(NamedTuple):
    """The inputs of the agents, the same when acting ([B]) and when replaying ([T, B])."""

    obs: Float[Array, "*B N O"]
    available: Bool[Array, "*B N A"]
    alive: Bool[Array, "*B N"]
    last_action: Int[Array, "*B N"]
    """-1 on an episode's first step."""
    time: Int[Array, "*B"]
    """Steps since the start of the episode. Memory restarts wherever it is 0."""
    forced_skill: Int[Array, "*B N"] | None = None
    """Where not negative, the skill or role that an agent must use, overriding its choice."""
    state: Float[Array, "*B S"] | None = None
    """The global state, for a critic in `Algorithm.act_for_training`. It is None elsewhere."""

    def unless_forced(self, skill: Int[Array, "*B N"]) -> Int[Array, "*B N"]:
        forced = self.forced_skill
        return skill if forced is None else jnp.where(forced < 0, skill, forced)


class Decision(NamedTuple):
    """The outputs of the agents, which replay stores."""

    action: Int[Array, "*B N"]
    skill: Int[Array, "*B N"] | None = None
    """The skill or role in force, for algorithms that have them."""


class Steps(NamedTuple):
    """Replayed steps, rebuilt in full. What a loss does not read is never computed."""

    inputs: Inputs
    state: Float[Array, "*B S"]
    decision: Decision
    reward: Float[Array, "*B"]
    """Scaled by `reward_scale`."""
    next_obs: Float[Array, "*B N O"]
    episode: Int[Array, "*B"]
    """The episode's index in the batch."""
    boundary: Bool[Array, "*B"]
    """As `Batch.boundary`."""
    extras: PyTree
    """From `Algorithm.act_for_training`."""

    def holds_skill(self, interval: int) -> Bool[Array, "*B"]:
        """Where a sequence starts or ends between two decisions that are `interval` steps apart."""
        return self.boundary & (self.inputs.time % interval != 0)


def first_inputs(spec: EnvSpec, episodes: int = 1) -> Inputs:
    """Zero inputs of the right shapes, for network initialisation."""
    agents = (episodes, spec.num_agents)
    return Inputs(
        obs=jnp.zeros((*agents, spec.obs_size)),
        available=jnp.ones((*agents, spec.num_actions), bool),
        alive=jnp.ones(agents, bool),
        last_action=jnp.full(agents, -1),
        time=jnp.zeros(episodes, jnp.int32),
    )


def observe(env: Environment, frame: Frame) -> Observation:
    """The environment's observation, exact under any `precision`, with the state scaled."""
    with jax.default_matmul_precision("highest"):
        observation = env.observe(frame)
    return observation._replace(state=observation.state * env.state_scale)


def observe_steps(env: Environment, frames: Frame, time: Int[Array, "*B"]) -> Observation:
    """`observe` for frames whose leaves lead with the axes of `time`."""
    flat = observe(env, jax.tree.map(lambda x: x.reshape(-1, *x.shape[time.ndim :]), frames))
    return jax.tree.map(lambda x: x.reshape(*time.shape, *x.shape[1:]), flat)

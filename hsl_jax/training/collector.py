"""The interface between the training loop and a collector."""

from abc import ABC, abstractmethod
from typing import NamedTuple

import chex
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, Key, PyTree

from hsl_jax.algorithms.base import Algorithm, Model
from hsl_jax.data.batch import Batch
from hsl_jax.data.packing import Tiling
from hsl_jax.data.replay import ReplayBuffer
from hsl_jax.data.trajectories import Trajectories
from hsl_jax.envs.base import Environment
from hsl_jax.steps import Decision, Inputs


class EpisodeTotals(NamedTuple):
    """Sums over the episodes that ended in each environment during a rollout."""

    completed: Int[Array, " B"]
    wins: Int[Array, " B"]
    total_reward: Float[Array, " B"]
    length: Int[Array, " B"]
    dropped: Int[Array, " B"]
    """Episodes that the environment dropped. The other sums exclude them."""


class Rollout(NamedTuple):
    """One trajectory from each of `num_envs` environments."""

    trajectories: Trajectories
    keep: Bool[Array, " B"]
    """The trajectories to learn from. An inactive seed has none; other episodes have length 0."""
    step_count: Int[Array, ""]
    episodes: EpisodeTotals


class Collector(ABC):
    """Runs one seed's policy in its environments, and turns the results into batches."""

    def __init__(self, env: Environment, algorithm: Algorithm, tiling: Tiling) -> None:
        self.env, self.algorithm, self.config = env, algorithm, algorithm.config
        self.tiling = tiling

    def init(self, key: Key[Array, ""]) -> PyTree:
        """The state that carries over between rollouts."""
        return None

    @abstractmethod
    def allocate(self, count: int) -> Trajectories:
        """Zeros in the shape of `count` trajectories."""

    @abstractmethod
    def collect(
        self,
        state: PyTree,
        model: Model,
        key: Key[Array, ""],
        active: Bool[Array, ""],
        epsilon: Float[Array, ""],
    ) -> tuple[PyTree, Rollout]:
        """The next state and rollout. Unless `active`, the state is unchanged."""

    @abstractmethod
    def make_batch(self, buffer: ReplayBuffer, slots: Int[Array, " batch_size"]) -> Batch:
        """The trajectories in `slots` of a buffer that is wholly on this device."""


def assert_decision_shape(decision: Decision, inputs: Inputs) -> None:
    """Fails at trace time unless `act` returned one action, and any skill, for each agent."""
    chex.assert_shape(jax.tree.leaves(decision), inputs.alive.shape)


def allocate_decisions(algorithm: Algorithm, shape: tuple[int, ...]) -> Decision:
    """Zeros for decisions with the leading `shape`, in the smallest integer type."""

    def allocate(choice_count: int) -> Array:
        dtype = jnp.uint8 if choice_count <= 256 else jnp.int32
        return jnp.zeros((*shape, algorithm.spec.num_agents), dtype)

    skills = allocate(algorithm.num_skills) if algorithm.num_skills else None
    return Decision(allocate(algorithm.spec.num_actions), skills)


def allocate_like(tree: PyTree, shape: tuple[int, ...]) -> PyTree:
    """Zeros like `tree`, with `shape` for each leaf's first axis."""
    return jax.tree.map(lambda x: jnp.zeros((*shape, *x.shape[1:]), x.dtype), tree)

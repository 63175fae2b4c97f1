"""Trained policies, loaded from a run directory without the replay buffer or the simulator."""

from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from operator import itemgetter
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import Tracer
from jaxtyping import Array, ArrayLike, Bool, Float, Int, Key, PyTree

from hsl_jax.algorithms.base import Algorithm, Model, Params
from hsl_jax.config.experiment_id import replace_fields
from hsl_jax.config.load import resolve_config, validate_settings
from hsl_jax.config.schema import CheckpointName
from hsl_jax.envs.base import Environment
from hsl_jax.errors import UserError
from hsl_jax.inference.settings import PolicySettings
from hsl_jax.ops.precision import use_precision
from hsl_jax.registry import get_algorithm_class, get_environment_class
from hsl_jax.runtime.progress import log_message
from hsl_jax.steps import Decision, Inputs
from hsl_jax.storage.checkpoints import flatten_by_path
from hsl_jax.storage.policies import StoredPolicies, read_policies
from hsl_jax.storage.run_directory import RunFolder, check_env_version, list_changed_sources
from hsl_jax.storage.snapshots import restore_dtype
from hsl_jax.storage.summary import parse_env_spec


class PolicyState(NamedTuple):
    """The recurrent state of all agents within one episode."""

    memory: PyTree
    last_action: Int[Array, " N"]
    time: Int[Array, ""]
    key: Key[Array, ""]


class Policy:
    """One seed's greedy policy. `start` and `step` are pure, so `jit` and `vmap` apply."""

    def __init__(self, algorithm: Algorithm, model: Model, seed: int, training_step: int) -> None:
        self.config, self.spec, self.num_skills = (
            algorithm.config,
            algorithm.spec,
            algorithm.num_skills,
        )
        self.seed, self.training_step = seed, training_step
        self.algorithm, self.model = algorithm, model
        self._step = jax.jit(self._compute_step)
        self._q_values = jax.jit(self._compute_q_values)

    @property
    def params(self) -> Params:
        """The weights by group, as `Algorithm.init` returns them."""
        return self.model.params

    def start(self, key: Key[Array, ""] | None = None) -> PolicyState:
        """The state before an episode. Only algorithms with stochastic acting use `key`."""
        return PolicyState(
            memory=self.algorithm.initial_memory(1),
            last_action=jnp.full(self.spec.num_agents, -1, jnp.int32),
            time=jnp.int32(0),
            key=jax.random.key(0) if key is None else key,
        )

    def step(
        self,
        state: PolicyState,
        obs: Float[ArrayLike, "N O"],
        available: Bool[ArrayLike, "N A"] | None = None,
        alive: Bool[ArrayLike, " N"] | None = None,
        skill: Int[ArrayLike, "#N"] | None = None,
    ) -> tuple[PolicyState, Decision]:
        """Every agent's action and skill. An omitted mask is all true.

        `skill` forces each agent's skill, except where it is negative.
        """
        return self._step(self.model, state, self._make_inputs(state, obs, available, alive, skill))

    def compute_q_values(
        self,
        state: PolicyState,
        obs: Float[ArrayLike, "N O"],
        available: Bool[ArrayLike, "N A"] | None = None,
        alive: Bool[ArrayLike, " N"] | None = None,
        skill: Int[ArrayLike, "#N"] | None = None,
    ) -> dict[str, Float[Array, "N _"]]:
        """The unmasked values that `step` maximises, given the same arguments.

        `action` has shape [N, A] and is under each agent's skill. `skill`, if any, has [N, K].
        """
        inputs = self._make_inputs(state, obs, available, alive, skill)
        return self._q_values(self.model, state, inputs)

    def compute_skill_embeddings(self) -> Float[Array, "K E"]:
        with use_precision(mixed=False):
            return self._get_optional_method("compute_skill_embeddings")(self.model)

    def convert_skill(self, skill: Int[ArrayLike, "#N"]) -> Int[ArrayLike, " N"]:
        """Validates a skill for each agent, or one skill for all agents."""
        max_skill = -1 if isinstance(skill, Tracer) else np.max(skill)
        if not self.num_skills or max_skill >= self.num_skills:
            raise UserError(f"cannot force skill={skill}: there are {self.num_skills} skills.")
        agent_count = self.spec.num_agents
        skills: Any = [skill] * agent_count if np.ndim(skill) == 0 else skill
        return _convert_array("skill", skills, (agent_count,), np.int32)

    def _make_inputs(
        self, state: PolicyState, obs: Any, available: Any, alive: Any, skill: Any
    ) -> Inputs:
        agent_count = self.spec.num_agents
        arrays: Any = (
            _convert_array("obs", obs, (agent_count, self.spec.obs_size), np.float32),
            _convert_array("available", available, (agent_count, self.spec.num_actions), bool),
            _convert_array("alive", alive, (agent_count,), bool),
            state.last_action,
            state.time,
            None if skill is None else self.convert_skill(skill),
        )
        return Inputs(*arrays)

    def _compute_step(
        self, model: Model, state: PolicyState, inputs: Inputs
    ) -> tuple[PolicyState, Decision]:
        memory, decisions = _apply_to_episode(self.algorithm.act, model, state, inputs, 0.0)
        decision = jax.tree.map(itemgetter(0), decisions)
        return PolicyState(memory, decision.action, state.time + 1, state.key), decision

    def _compute_q_values(
        self, model: Model, state: PolicyState, inputs: Inputs
    ) -> dict[str, Array]:
        method = self._get_optional_method("compute_q_values")
        inputs = inputs._replace(forced_skill=self._compute_step(model, state, inputs)[1].skill)
        return jax.tree.map(itemgetter(0), _apply_to_episode(method, model, state, inputs))

    def _get_optional_method(self, name: str) -> Callable[..., PyTree]:
        if not hasattr(self.algorithm, name):
            raise UserError(f"algo={self.config.algo.label} does not define {name}.")
        return getattr(self.algorithm, name)


class SavedPolicies:
    """The policies that `checkpoint` selects, for all the seeds of a run."""

    def __init__(self, run_dir: str | Path, checkpoint: CheckpointName = "last") -> None:
        self.run_directory = RunFolder(run_dir)
        config = self.run_directory.config()
        stored = read_policies(self.run_directory, config, checkpoint)
        self.summary, self.steps = stored.summary, stored.steps
        # `precision=auto` was resolved when the run started, possibly on other hardware.
        self.config = replace_fields(
            resolve_config(config), {"precision": self.summary["precision"]}
        )
        spec = parse_env_spec(self.summary, stored.path)
        self.algorithm: Algorithm = get_algorithm_class(config.algo.name)(self.config, spec)
        self.models = _unflatten_models(stored, self.algorithm)
        self.changed_sources = list_changed_sources(
            self.run_directory.summary() or self.summary, self.config
        )

    @contextmanager
    def open_environment(self) -> Iterator[Environment]:
        """The run's environment, which must have the version that it was trained on."""
        with closing(get_environment_class(self.config.env.name)(self.config.env)) as env:
            check_env_version(self.summary, env.spec, self.run_directory)
            yield env

    def load_policy(self, seed: int | None = None) -> Policy:
        """One seed's policy; by default the first that did not fail."""
        seeds, failed_seeds = self.config.seed_numbers, self.summary["failed_seeds"]
        if seed is None:
            seed = next((number for number in seeds if number not in failed_seeds), seeds[0])
        if seed not in seeds:
            raise UserError(
                f"{self.run_directory.path} has no seed {seed}. "
                f"Choose from {seeds[0]} to {seeds[-1]}."
            )
        if seed in failed_seeds:
            raise UserError(f"seed {seed} of {self.run_directory.path} failed in training.")
        # Not an error, unlike in `evaluate_run`: a policy may be loaded into an instrumented class.
        for import_path in self.changed_sources:
            log_message(f"The source of {import_path} has changed since this run was trained.")
        seed_index = seeds.index(seed)
        # Copied, so that the policy keeps no reference to the other seeds' weights.
        model = jax.device_put(jax.tree.map(lambda x: x[seed_index].copy(), self.models))
        return Policy(self.algorithm, model, seed, self.steps[seed_index])


def load_policy(
    run_dir: str | Path, seed: int | None = None, checkpoint: CheckpointName = "last"
) -> Policy:
    """The policy of one seed; by default the first that did not fail."""
    settings = validate_settings(PolicySettings, {"run_dir": run_dir, "checkpoint": checkpoint})
    return SavedPolicies(run_dir, settings.checkpoint).load_policy(seed)


def _unflatten_models(stored: StoredPolicies, algorithm: Algorithm) -> Model:
    """A `Model` of host arrays that lead with the seed axis."""
    shapes = jax.eval_shape(
        lambda: Model(algorithm.init(jax.random.key(0)), {}, algorithm.init_extras())
    )
    leaves = []
    for name, expected in flatten_by_path(shapes).items():
        stored_shape = stored.arrays[name].shape[1:] if name in stored.arrays else None
        if stored_shape != expected.shape:
            raise UserError(
                f"checkpoint {stored.path} cannot be read (array {name}: expected shape "
                f"{expected.shape} per seed, found {stored_shape}). "
                "config.yaml or the code has changed since it was saved."
            )
        leaves.append(restore_dtype(stored.arrays[name], expected.dtype))
    return jax.tree.unflatten(jax.tree.structure(shapes), leaves)


def _apply_to_episode(
    method: Callable[..., PyTree], model: Model, state: PolicyState, inputs: Inputs, *args: Any
) -> PyTree:
    """Calls a method with the signature of `Algorithm.act` on a batch of one episode."""
    key = jax.random.fold_in(state.key, state.time)
    inputs, keys = jax.tree.map(lambda x: x[None], (inputs, key))
    with use_precision(mixed=False):
        return method(model, state.memory, inputs, keys, *args)


def _convert_array(
    name: str, values: ArrayLike | None, shape: tuple[int, ...], dtype: type
) -> Array | np.ndarray:
    # `jnp.asarray` is slower than the step itself, so host values are converted with NumPy.
    on_device = any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(values))
    array_module: Any = jnp if on_device else np
    array = np.ones(shape, dtype) if values is None else array_module.asarray(values, dtype)
    if array.shape != shape:
        raise UserError(
            f"{name} has shape {array.shape}, and this policy expects {shape}. "
            "For a batch of episodes, use jax.vmap."
        )
    return array

"""The compiled programs for all seeds: initialise, train a chunk, evaluate."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, Int

from hsl_jax.algorithms.base import Algorithm, Model
from hsl_jax.config.experiment_id import get_hyperparameters, replace_fields
from hsl_jax.config.schema import Config
from hsl_jax.data.replay import ReplayBuffer
from hsl_jax.data.trajectories import Trajectories
from hsl_jax.envs.base import Environment
from hsl_jax.registry import get_algorithm_class
from hsl_jax.training.devices import choose_layout
from hsl_jax.training.evaluation import EvaluationTotals, evaluate_policy
from hsl_jax.training.loop import TrainingLoop, make_collector
from hsl_jax.training.metrics import MetricAccumulator
from hsl_jax.training.rng import RngStream, derive_key
from hsl_jax.training.state import SeedState


class TrainState(NamedTuple):
    """Every leaf leads with the padded seed axis."""

    seeds: SeedState
    replay: Trajectories | None


class SeedInputs(NamedTuple):
    """The values that differ between seeds. They are traced, so changes do not recompile."""

    seed: Int[ArrayLike, "*seeds"]
    hyperparameters: dict[str, Float[ArrayLike, "*seeds"]]


class Trainer:
    """Trains the seeds of one config, or of several that differ only in seeds and float keys."""

    def __init__(self, configs: Sequence[Config], env: Environment) -> None:
        self.config, self.env, self.metrics = configs[0], env, MetricAccumulator()
        seeds = [(config, seed) for config in configs for seed in config.seed_numbers]
        self.seed_count = len(seeds)
        self.layout = choose_layout(self.config, env, self.seed_count)
        seeds += seeds[-1:] * (self.layout.padded_seed_count - self.seed_count)
        values = [get_hyperparameters(config) for config, _ in seeds]
        self._seed_inputs = self.layout.shard_to_devices(
            SeedInputs(
                np.array([seed for _, seed in seeds], np.int32),
                {key: np.array([row[key] for row in values], np.float32) for key in values[0]},
            )
        )
        layout = self.layout
        init_options, options = (
            layout.get_compiler_options(runs_once=True),
            layout.get_compiler_options(),
        )
        shardings: Any = TrainState(layout.sharding, layout.replay_sharding)  # type: ignore[arg-type]
        self._init: Any = jax.jit(
            self._init_all, out_shardings=shardings, compiler_options=init_options
        )
        self._train: Any = jax.jit(
            self._train_all, donate_argnames="state", compiler_options=options
        )
        self._evaluate: Any = jax.jit(
            layout.map_over_seeds(self._evaluate_one), compiler_options=options
        )
        shapes = self._init.eval_shape(self._seed_inputs)
        self.shapes: TrainState = jax.tree.map(
            lambda x, sharding: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding),
            shapes,
            jax.tree.broadcast(shardings, shapes),
        )

    def compile(self) -> None:
        """Compiles the three programs concurrently. Otherwise each compiles on first use."""
        counts = self._shard_counts(0)
        programs = {
            "_train": (self._seed_inputs, self.shapes, counts),
            "_evaluate": (self._seed_inputs, self.shapes.seeds.model, *[counts] * 4),
            "_init": (self._seed_inputs,),
        }
        with ThreadPoolExecutor() as pool:
            futures = {
                name: pool.submit(getattr(self, name).lower(*args).compile)
                for name, args in programs.items()
            }
        for name, program in futures.items():
            setattr(self, name, program.result())

    def init(self) -> TrainState:
        return self._init(self._seed_inputs)

    def train(self, state: TrainState, until: Int[ArrayLike, "#seeds"]) -> TrainState:
        """Trains each seed to its first rollout at or past `until` steps. Donates `state`."""
        return self._train(self._seed_inputs, state, self._shard_counts(until))

    def evaluate(
        self,
        model: Model,
        env_steps: Int[ArrayLike, "#seeds"],
        label: Int[ArrayLike, "#seeds"],
        episodes: Int[ArrayLike, "#seeds"],
        first_episode: Int[ArrayLike, "#seeds"] = 0,
    ) -> tuple[EvaluationTotals, Float[np.ndarray, " seeds"]]:
        """Each seed's totals on the episodes that `label` selects, and epsilon at `env_steps`."""
        counts = map(self._shard_counts, (env_steps, label, episodes, first_episode))
        return self.layout.gather_to_host(self._evaluate(self._seed_inputs, model, *counts))

    def _shard_counts(self, values: ArrayLike) -> Int[Array, " seeds"]:
        return self.layout.shard_to_devices(
            np.broadcast_to(values, self.seed_count).astype(np.int32)
        )

    def _make_algorithm(self, inputs: SeedInputs) -> Algorithm:
        config = replace_fields(self.config, inputs.hyperparameters)
        return get_algorithm_class(config.algo.name)(config, self.env.spec)

    def _make_loop(self, inputs: SeedInputs) -> TrainingLoop:
        collector = make_collector(self.env, self._make_algorithm(inputs), self.layout.tiling)
        return TrainingLoop(collector, jnp.asarray(inputs.seed), self.metrics)

    def _init_all(self, seed_inputs: SeedInputs) -> TrainState:
        shapes = None

        def init_one(inputs: SeedInputs) -> SeedState:
            nonlocal shapes
            loop = self._make_loop(inputs)
            shapes = jax.eval_shape(loop.learner.allocate_replay)
            return loop.init()

        seeds = self.layout.map_over_seeds(init_one)(seed_inputs)
        count = self.layout.padded_seed_count
        return TrainState(
            seeds, jax.tree.map(lambda x: jnp.zeros((count, *x.shape), x.dtype), shapes)
        )

    def _train_all(self, seed_inputs: SeedInputs, state: TrainState, until: Array) -> TrainState:
        def train_one(
            args: tuple[SeedInputs, SeedState, Array], replay: ReplayBuffer
        ) -> tuple[SeedState, ReplayBuffer]:
            inputs, state, until = args
            return self._make_loop(inputs).run(state, replay, until)

        train = self.layout.map_over_seeds_with_replay(train_one)
        return TrainState(*train((seed_inputs, state.seeds, until), state.replay))

    def _evaluate_one(
        self,
        inputs: SeedInputs,
        model: Model,
        env_steps: Array,
        label: Array,
        episodes: Array,
        first_episode: Array,
    ) -> tuple[EvaluationTotals, Array]:
        algorithm = self._make_algorithm(inputs)
        key = derive_key(jnp.asarray(inputs.seed), RngStream.EVALUATE, label)
        width = min(self.layout.eval_width, self.config.eval.episodes)
        totals = evaluate_policy(self.env, algorithm, model, key, episodes, width, first_episode)
        return totals, algorithm.epsilon(env_steps)

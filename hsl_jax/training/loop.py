"""One seed's training: collect, then learn, until a step count."""

import pkgutil

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int

from hsl_jax.algorithms.base import Algorithm, Model, Progress
from hsl_jax.data.packing import Tiling
from hsl_jax.data.replay import ReplayBuffer
from hsl_jax.envs.base import Environment
from hsl_jax.ops.control_flow import max_over_seeds, tree_where
from hsl_jax.training.collector import Collector, Rollout
from hsl_jax.training.episode_collector import EpisodeCollector
from hsl_jax.training.flat_params import flatten_model, unflatten_model
from hsl_jax.training.learner import Learner
from hsl_jax.training.metrics import MetricAccumulator
from hsl_jax.training.rng import RngStream, derive_key
from hsl_jax.training.sequence_collector import SequenceCollector
from hsl_jax.training.state import SeedState


def make_collector(env: Environment, algorithm: Algorithm, tiling: Tiling) -> Collector:
    whole_episodes = algorithm.config.sequence_length is None
    return (EpisodeCollector if whole_episodes else SequenceCollector)(env, algorithm, tiling)


class TrainingLoop:
    """The loop for one seed. It depends on no concrete algorithm, learner or environment."""

    def __init__(
        self, collector: Collector, seed: Int[Array, ""], metrics: MetricAccumulator
    ) -> None:
        self.collector, self.algorithm = collector, collector.algorithm
        self.seed, self.metrics = seed, metrics
        learner_class = pkgutil.resolve_name(self.algorithm.learner_class)
        self.learner: Learner = learner_class(collector, seed, metrics)

    def init(self) -> SeedState:
        params, zero = self.algorithm.init(derive_key(self.seed, RngStream.INIT, 0)), jnp.int32(0)
        return SeedState(
            model=Model(params, params, self.algorithm.init_extras()),
            optimizers=self.learner.init_optimizers(params),
            progress=Progress(zero, zero, zero),
            collector=self.collector.init(derive_key(self.seed, RngStream.INIT, 1)),
            learner=self.learner.init(),
            rollout_count=zero,
            dropped_episodes=zero,
            totals=self.metrics.allocate_sums(),
            failed=jnp.bool_(False),
        )

    def run(
        self, state: SeedState, replay: ReplayBuffer, until: Int[Array, ""]
    ) -> tuple[SeedState, ReplayBuffer]:
        """Train up to the first rollout that ends at or past `until` environment steps.

        It also returns after a rollout without a step, so that the host can check the environment.
        """

        def is_due(state: SeedState) -> Bool[Array, ""]:
            return (state.progress.env_steps < until) & ~state.failed

        def run_iteration(
            loop: tuple[SeedState, ReplayBuffer, Array],
        ) -> tuple[SeedState, ReplayBuffer, Array]:
            before, replay, active = loop
            state, rollout = self._collect(before, active)
            state, replay = self.learner.learn(state, replay, rollout)
            key = derive_key(self.seed, RngStream.PHASE, before.rollout_count)
            model = unflatten_model(state.model)
            updated = self.algorithm.after_updates(model, before.progress, state.progress, key)
            model = state.model if updated is model else flatten_model(updated)
            finite = jnp.stack([jnp.isfinite(x).all() for x in jax.tree.leaves(model.params)]).all()
            state = state._replace(model=tree_where(active, model, state.model), failed=~finite)
            return state, replay, is_due(state) & (rollout.step_count > 0)

        state = state._replace(model=flatten_model(state.model))
        state, replay, _ = jax.lax.while_loop(
            lambda loop: max_over_seeds(loop[2]), run_iteration, (state, replay, is_due(state))
        )
        return state._replace(model=unflatten_model(state.model)), replay

    def _collect(self, state: SeedState, active: Bool[Array, ""]) -> tuple[SeedState, Rollout]:
        progress = state.progress
        collector, rollout = self.collector.collect(
            state.collector,
            unflatten_model(state.model),
            derive_key(self.seed, RngStream.COLLECT, state.rollout_count),
            active,
            self.algorithm.epsilon(progress.env_steps),
        )
        episodes = jax.tree.map(jnp.sum, rollout.episodes)
        sums = {"train_return": episodes.total_reward, "train_episode_length": episodes.length}
        if self.algorithm.spec.has_wins:
            sums["train_win_rate"] = episodes.wins
        state = state._replace(
            progress=progress._replace(
                env_steps=progress.env_steps + rollout.step_count,
                episodes=progress.episodes + episodes.completed,
            ),
            collector=collector,
            rollout_count=state.rollout_count + active,
            dropped_episodes=state.dropped_episodes + episodes.dropped,
            totals=self.metrics.add(state.totals, sums, episodes.completed),
        )
        return state, rollout

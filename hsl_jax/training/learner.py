"""The interface between the training loop and a learner, and the shared gradient step."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from functools import partial

import chex
import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Int, Key, PyTree

from hsl_jax.algorithms.base import Losses, Objective, Params
from hsl_jax.data.batch import Batch
from hsl_jax.data.replay import ReplayBuffer
from hsl_jax.ops import data_parallel
from hsl_jax.ops.control_flow import cond_over_seeds
from hsl_jax.training.collector import Collector, Rollout
from hsl_jax.training.flat_params import unflatten_model
from hsl_jax.training.metrics import MetricAccumulator
from hsl_jax.training.state import SeedState


class Learner(ABC):
    """Turns one seed's rollouts into updates. `Algorithm.learner_class` names the subclass."""

    def __init__(
        self, collector: Collector, seed: Int[Array, ""], metrics: MetricAccumulator
    ) -> None:
        self.collector, self.algorithm = collector, collector.algorithm
        self.config = collector.config
        self.seed, self.metrics = seed, metrics

    def init(self) -> PyTree:
        """The first value of `SeedState.learner`."""
        return None

    def allocate_replay(self) -> PyTree:
        """Zeros in the shape of the replay buffer's storage, or None if there is none."""
        return None

    @abstractmethod
    def learn(
        self, state: SeedState, replay: ReplayBuffer, rollout: Rollout
    ) -> tuple[SeedState, ReplayBuffer]:
        """Learn from `rollout`, counting `progress.updates`; a no-op if it keeps nothing."""

    def init_optimizers(self, params: Params) -> dict[str, PyTree]:
        return {
            group: optax.flatten(optimizer).init(params[group])
            for objective in self.algorithm.objectives()
            for group, optimizer in objective.optimizers.items()
        }

    def apply_objectives(
        self,
        state: SeedState,
        batch: Batch,
        keys: Iterable[Key[Array, ""]],
        record_losses: Callable[[SeedState, Losses], SeedState] = lambda state, _: state,
    ) -> SeedState:
        """One update: a gradient step on each active objective, with one of `keys` each."""

        def step_objective(objective: Objective, key: Array, state: SeedState) -> SeedState:
            return record_losses(*self.apply_objective(state, objective, batch, key))

        progress = state.progress
        for objective, key in zip(self.algorithm.objectives(), keys, strict=True):
            step, is_active = partial(step_objective, objective, key), objective.active
            state = cond_over_seeds(is_active(progress), step, state) if is_active else step(state)
        return state._replace(progress=progress._replace(updates=progress.updates + 1))

    def apply_objective(
        self, state: SeedState, objective: Objective, batch: Batch, key: Key[Array, ""]
    ) -> tuple[SeedState, Losses]:
        """One gradient step on the objective's groups. Its losses and metrics are logged."""
        model = state.model

        def sum_losses(trained: Params) -> tuple[Array, Losses]:
            current = unflatten_model(model._replace(params=model.params | trained))
            losses = objective.losses(current, batch, key)
            chex.assert_rank([*losses.terms.values(), *losses.metrics.values()], 0)
            return jnp.asarray(sum(losses.terms.values())), losses

        trained = {group: model.params[group] for group in objective.optimizers}
        gradients, losses = jax.grad(sum_losses, has_aux=True)(trained)
        gradients = data_parallel.average_gradients(gradients)
        optimizers = dict(state.optimizers)
        lr_scale = self.algorithm.compute_lr_scale(state.progress.env_steps)
        for group, optimizer in objective.optimizers.items():
            updates, optimizers[group] = optax.flatten(optimizer).update(
                gradients[group], optimizers[group], trained[group]
            )
            trained[group] = optax.apply_updates(
                trained[group], optax.tree.scale(lr_scale, updates)
            )

        logged = {f"loss_{name}": value for name, value in losses.terms.items()}
        state = state._replace(
            model=model._replace(params=model.params | trained),
            optimizers=optimizers,
            totals=self.metrics.add(state.totals, {**logged, **losses.metrics}),
        )
        return state, losses

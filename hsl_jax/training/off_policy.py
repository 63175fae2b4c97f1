"""The off-policy learner: a replay buffer and target networks."""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float, Int

from hsl_jax.algorithms.base import Losses
from hsl_jax.data.replay import ReplayBuffer, get_next_slots, sample_by_priority, sample_uniform
from hsl_jax.data.trajectories import Trajectories
from hsl_jax.ops.control_flow import repeat_over_seeds
from hsl_jax.training.collector import Rollout
from hsl_jax.training.learner import Learner
from hsl_jax.training.rng import RngStream, derive_key
from hsl_jax.training.state import SeedState


class OffPolicyState(NamedTuple):
    stored_count: Int[Array, ""]
    """Trajectories written to the buffer so far, including those since overwritten."""
    pending_updates: Float[Array, ""]
    """The fraction of an update that carries over to the next rollout."""
    target_age: Float[Array, ""]
    """Updates since the last target network update, in units of collected trajectories."""
    priorities: Float[Array, " capacity"] | None
    """Each stored trajectory's weight in sampling. A new one has 1."""


class OffPolicyLearner(Learner):
    """Makes `replay_ratio / batch_size` updates for each trajectory that it stores."""

    def init(self) -> OffPolicyState:
        uniform = self.config.priority_exponent is None
        priorities = None if uniform else jnp.ones(self.config.buffer_size)
        return OffPolicyState(jnp.int32(0), jnp.float32(0), jnp.float32(0), priorities)

    def allocate_replay(self) -> Trajectories:
        return self.collector.allocate(self.config.buffer_size)

    def learn(
        self, state: SeedState, replay: ReplayBuffer, rollout: Rollout
    ) -> tuple[SeedState, ReplayBuffer]:
        config, learner, new_count = self.config, state.learner, rollout.keep.sum()
        slots = get_next_slots(learner.stored_count, rollout.keep, config.buffer_size)
        replay = replay.write(slots, rollout.trajectories)

        stored_count = learner.stored_count + new_count
        warm_up = max(config.batch_size, config.learning_starts)
        count_after_warm_up = jnp.clip(stored_count - warm_up + 1, 0, new_count)
        update_count = (
            learner.pending_updates + count_after_warm_up * config.replay_ratio / config.batch_size
        )
        learner = learner._replace(
            stored_count=stored_count,
            pending_updates=update_count % 1,
            priorities=jax.tree.map(lambda p: p.at[slots].set(1, mode="drop"), learner.priorities),
        )
        # Updates do not touch the collector's state, so their loop does not carry it.
        updated = repeat_over_seeds(
            update_count.astype(jnp.int32),
            partial(self.update, replay=replay),
            state._replace(learner=learner, collector=None),
        )
        return updated._replace(collector=state.collector), replay

    def update(self, state: SeedState, replay: ReplayBuffer) -> SeedState:
        """Sample one batch, step every objective on it, and update the targets if they are due."""
        config, progress, learner = self.config, state.progress, state.learner
        objectives = self.algorithm.objectives()
        key = derive_key(self.seed, RngStream.UPDATE, progress.updates)
        sample_key, *keys = jax.random.split(key, 1 + len(objectives))
        size = jnp.minimum(learner.stored_count, config.buffer_size)
        if learner.priorities is None:
            slots = sample_uniform(sample_key, size, config.batch_size)
        else:
            slots = sample_by_priority(sample_key, size, config.batch_size, learner.priorities)
        batch = self.collector.make_batch(*replay.gather(slots))
        state = self.apply_objectives(state, batch, keys, partial(self._update_priorities, slots))

        # Counting updates, not rollouts, makes the interval independent of `num_envs`.
        age = learner.target_age + config.batch_size / config.replay_ratio
        is_due, model = age >= config.target.interval, state.model
        tau = jnp.where(is_due, config.target.tau, 0)
        age = jnp.where(is_due, age % jnp.maximum(config.target.interval, 1e-6), age)
        return state._replace(
            model=model._replace(target=optax.incremental_update(model.params, model.target, tau)),
            learner=state.learner._replace(target_age=age),
        )

    def _update_priorities(
        self, slots: Int[Array, " batch_size"], state: SeedState, losses: Losses
    ) -> SeedState:
        exponent, errors = self.config.priority_exponent, losses.episode_errors
        if exponent is None or errors is None:
            return state
        priorities = state.learner.priorities.at[slots].set(jnp.power(errors, exponent))
        return state._replace(learner=state.learner._replace(priorities=priorities))

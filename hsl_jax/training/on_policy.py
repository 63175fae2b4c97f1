"""The on-policy learner: epochs of minibatches over the last rollout."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int, Key

from hsl_jax.data.replay import ReplayBuffer
from hsl_jax.ops.control_flow import tree_where
from hsl_jax.settings import OnPolicySettings
from hsl_jax.training.collector import Rollout
from hsl_jax.training.learner import Learner
from hsl_jax.training.rng import RngStream, derive_key
from hsl_jax.training.state import SeedState


class OnPolicyLearner(Learner):
    """Makes `algo.epochs` passes over each rollout, `batch_size` trajectories per update."""

    def learn(
        self, state: SeedState, replay: ReplayBuffer, rollout: Rollout
    ) -> tuple[SeedState, ReplayBuffer]:
        config, objectives = self.config, self.algorithm.objectives()
        assert isinstance(config.algo, OnPolicySettings)
        key = derive_key(self.seed, RngStream.UPDATE, state.rollout_count)
        shuffle_key, loss_key = jax.random.split(key)
        slots = shuffle_minibatches(
            shuffle_key, config.algo.epochs, config.num_envs, config.batch_size
        )

        def update(state: SeedState, inputs: tuple[Array, Array]) -> tuple[SeedState, None]:
            batch = self.collector.make_batch(ReplayBuffer(rollout.trajectories), inputs[0])
            return self.apply_objectives(state, batch, inputs[1]), None

        keys = jax.random.split(loss_key, (len(slots), len(objectives)))
        updated, _ = jax.lax.scan(update, state._replace(collector=None), (slots, keys))
        updated = updated._replace(collector=state.collector)
        return tree_where(rollout.keep.any(), updated, state), replay


def shuffle_minibatches(
    key: Key[Array, ""], epoch_count: int, trajectory_count: int, batch_size: int
) -> Int[Array, "updates batch_size"]:
    """The slots of each update. Every epoch is a new permutation of the trajectories."""
    ranks = jax.random.bits(key, (epoch_count, trajectory_count))
    return jnp.argsort(ranks).reshape(-1, batch_size)

"""One seed's training state."""

from typing import NamedTuple

from jaxtyping import Array, Bool, Int, PyTree

from hsl_jax.algorithms.base import Model, Progress
from hsl_jax.training.metrics import MetricSums


class SeedState(NamedTuple):
    """The state that resumes a seed exactly, apart from its replay buffer."""

    model: Model
    """Inside the loop, and so for learners, it is as `flatten_model` gives it."""
    optimizers: dict[str, PyTree]
    progress: Progress
    collector: PyTree
    """From `Collector.init`."""
    learner: PyTree
    """From `Learner.init`."""
    rollout_count: Int[Array, ""]
    dropped_episodes: Int[Array, ""]
    totals: MetricSums
    failed: Bool[Array, ""]
    """A weight is NaN or infinite, so the seed no longer trains."""

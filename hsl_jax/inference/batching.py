"""Splits an evaluation into short calls, so that the host can handle signals between them."""

from collections.abc import Callable, Iterator

import jax
import numpy as np
from jaxtyping import Int

from hsl_jax.training.evaluation import EvaluationTotals

type EpisodeCounts = Int[np.ndarray, " seeds"]


def iterate_evaluation_batches(
    evaluate_batch: Callable[[EpisodeCounts, EpisodeCounts], EvaluationTotals],
    episode_counts: EpisodeCounts,
    batch_size: int,
) -> Iterator[EvaluationTotals]:
    """Yields each seed's cumulative totals after each batch, and at least once.

    `evaluate_batch(counts, first_episodes)` evaluates `counts` episodes for each seed, starting at
    the episode indices `first_episodes`. Iteration ends early if it completes fewer.
    """
    seed_count = len(episode_counts)
    remaining_counts, first_episodes, totals = episode_counts, np.zeros_like(episode_counts), None
    while totals is None or remaining_counts.any():
        batch_counts = np.minimum(remaining_counts, batch_size)
        batch = jax.tree.map(lambda x: x[:seed_count], evaluate_batch(batch_counts, first_episodes))
        totals = batch if totals is None else jax.tree.map(np.add, totals, batch)
        yield totals
        if np.any(batch.episodes < batch_counts):
            return
        remaining_counts, first_episodes = episode_counts - totals.episodes, totals.started_episodes

"""Running means of named metrics, kept on the device between evaluations."""

from collections.abc import Mapping
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float

from hsl_jax.errors import UserError

MAX_METRICS = 64


class MetricSums(NamedTuple):
    sums: Float[Array, " MAX_METRICS"]
    counts: Float[Array, " MAX_METRICS"]


class MetricAccumulator:
    """Assigns each name a slot during tracing, so the state's shape is independent of losses."""

    def __init__(self) -> None:
        self._slots: dict[str, int] = {}

    @staticmethod
    def allocate_sums() -> MetricSums:
        return MetricSums(jnp.zeros(MAX_METRICS), jnp.zeros(MAX_METRICS))

    def add(
        self, totals: MetricSums, sums: Mapping[str, ArrayLike], count: ArrayLike = 1
    ) -> MetricSums:
        """Add each metric's sum over `count` samples."""
        slots = np.array([self._slots.setdefault(name, len(self._slots)) for name in sums])
        if len(self._slots) > MAX_METRICS:
            raise UserError(
                f"an algorithm may log {MAX_METRICS} losses and metrics, not {len(self._slots)}."
            )
        values = jnp.array(list(sums.values()), jnp.float32)
        return MetricSums(totals.sums.at[slots].add(values), totals.counts.at[slots].add(count))

    def compute_means(self, totals: MetricSums) -> dict[str, float | None]:
        """Each metric's mean, or None if it had no samples."""
        return {
            name: float(totals.sums[slot] / totals.counts[slot]) if totals.counts[slot] else None
            for name, slot in self._slots.items()
        }

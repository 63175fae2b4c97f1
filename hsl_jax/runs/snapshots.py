"""Decides which policy snapshots a run writes and retains."""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np

from hsl_jax.config.schema import Config
from hsl_jax.runtime.progress import log_message
from hsl_jax.storage.files import Record
from hsl_jax.storage.policies import validate_seed_count
from hsl_jax.storage.run_directory import RunFolder
from hsl_jax.storage.snapshots import Arrays, Snapshots, compute_score, restore_dtype


class SnapshotWriter:
    """Writes snapshots by step at evaluations, and the best weights with each checkpoint.

    The best weights stay in host memory until then, so resuming restores them as of its checkpoint.
    """

    def __init__(self, config: Config, run_directory: RunFolder) -> None:
        self._config = config
        self._by_step, self._best = (Snapshots(run_directory, name) for name in ("step", "best"))
        self._best_arrays: Arrays = {}
        self._best_rows: list[Record] = []

    def restore(self, evaluated_step: int) -> None:
        """Load the best weights up to `evaluated_step`, and delete the snapshots after it."""
        if steps := [step for step in self._best.list_steps() if step <= evaluated_step]:
            arrays, summary = self._best.read(steps[-1])
            rows = summary.get("best_results", [])
            validate_seed_count(arrays, rows, self._config.seeds, self._best.get_path(steps[-1]))
            self._best_arrays, self._best_rows = arrays, rows
        for snapshots in (self._by_step, self._best):
            for step in snapshots.list_steps():
                if step > evaluated_step:
                    snapshots.delete(step)

    def record_evaluation(self, arrays: Arrays, summary: Record) -> None:
        """`arrays` are the weights that `summary["results"]` evaluated."""
        rows = [{k: row[k] for k in ("step", "win_rate", "return")} for row in summary["results"]]
        if not self._best_rows:
            self._best_arrays, self._best_rows = {k: np.array(x) for k, x in arrays.items()}, rows
        for index, row in enumerate(rows):
            if compute_score(row) >= compute_score(self._best_rows[index]):  # a tie takes the later
                self._best_rows[index] = row
                for name, array in self._best_arrays.items():
                    restore_dtype(array, arrays[name].dtype)[index] = arrays[name][index]

        config, step = self._config, summary["evaluated_step"]
        if max_count := config.checkpoint.snapshots:
            interval = compute_snapshot_interval(
                config.total_steps, config.eval.interval, max_count
            )
            if step and step % interval == 0 and _try_write(self._by_step, arrays, summary):
                for excess in select_excess_steps(self._by_step.list_steps(), interval, max_count):
                    self._by_step.delete(excess)

    def save_best(self, summary: Record) -> None:
        """Call before the checkpoint of `summary` is saved."""
        if self._best_rows:
            _try_write(self._best, self._best_arrays, summary | {"best_results": self._best_rows})

    def delete_previous_best(self) -> None:
        """Call after the checkpoint is saved. Until then, resuming needs the previous file."""
        for step in self._best.list_steps()[:-1]:
            self._best.delete(step)


def compute_snapshot_interval(total_steps: int, eval_interval: int, max_count: int) -> int:
    """The least multiple of `eval_interval` that spans the evaluations in `max_count` intervals."""
    return eval_interval * max(-(-(total_steps // eval_interval) // max_count), 1)


def select_excess_steps(steps: Sequence[int], interval: int, max_count: int) -> list[int]:
    """The sorted `steps` to delete so that `max_count` remain, as an extended run requires.

    Steps that are not multiples of `interval` go first, each time the one in the shortest gap.
    """
    retained, excess = list(steps), []
    while len(retained) > max_count:
        gaps = [end - start for start, end in pairwise([0, *retained])]
        _, _, step = min(
            (step % interval == 0, before + after, step)
            for step, (before, after) in zip(retained, pairwise(gaps), strict=False)
        )
        retained.remove(step)
        excess.append(step)
    return excess


def _try_write(snapshots: Snapshots, arrays: Arrays, summary: Record) -> bool:
    """A failure is only logged, because it must not prevent the checkpoint that follows."""
    try:
        snapshots.write(summary["evaluated_step"], arrays, summary)
    except OSError as error:
        log_message(f"Cannot write a policy snapshot to {snapshots.directory}: {error}")
        return False
    return True

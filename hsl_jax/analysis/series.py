"""Chooses each task's comparison step, and pools the seeds of each method's runs."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from jaxtyping import Bool, Float, Int

from hsl_jax.analysis.differences import describe_differences, format_runs
from hsl_jax.analysis.labels import Labels
from hsl_jax.analysis.naming import group_by
from hsl_jax.analysis.runs import SeedMetrics, StoredRun
from hsl_jax.errors import UserError

SCORE_METRICS = ("win_rate", "return")


@dataclass(frozen=True, eq=False)
class Series:
    """One method on one task, at the steps where every seed that did not fail was evaluated."""

    env: str
    task: str
    method: str
    runs: list[StoredRun]
    seeds: list[int]
    budget: int
    last_step: int
    """The greatest step that all the runs have reached."""
    comparison_step: int
    """The step at which the task's methods are ranked."""
    steps: Int[np.ndarray, " T"]
    wall_s: Float[np.ndarray, " T"]
    """The median over seeds."""
    scores: dict[str, Float[np.ndarray, "T seeds"]]
    """By column of `SeedMetrics`. NaN where the task has no wins, and after a seed has failed."""
    failed: Bool[np.ndarray, " seeds"]
    seed_runs: Sequence[StoredRun] = ()
    """The run that supplies each seed."""

    @property
    def index(self) -> int:
        """The index of the last evaluation up to the comparison step."""
        return max(int(np.searchsorted(self.steps, self.comparison_step, "right")) - 1, 0)

    @property
    def step(self) -> int:
        """The step of that evaluation."""
        return int(self.steps[self.index])

    @property
    def ranked(self) -> bool:
        return self.last_step >= self.comparison_step

    @property
    def finished(self) -> bool:
        return self.last_step >= self.budget

    @property
    def name(self) -> str:
        return f"{self.method} on {self.task}"


def build_series(
    runs: Sequence[StoredRun], labels: Labels, step: int | None, notes: list[str]
) -> list[Series]:
    """One series per task and method. Appends every exclusion and difference to `notes`."""
    all_series = []
    for task, task_runs in group_by(runs, labels.tasks.__getitem__).items():
        pools = group_by(task_runs, labels.methods.__getitem__)
        comparison_step = _choose_comparison_step(task, pools, step, notes)
        task_series = [
            _pool_runs(task, method, pool, comparison_step, notes) for method, pool in pools.items()
        ]
        notes += describe_differences(task, {one.method: one.runs for one in task_series})
        all_series += task_series
    return all_series


def _choose_comparison_step(
    task: str, pools: Mapping[str, Sequence[StoredRun]], step: int | None, notes: list[str]
) -> int:
    """`step`, or else the minimum over methods of the last step of their longest finished run."""
    finished_pools = [[run for run in pool if run.finished] for pool in pools.values()]
    candidates = [pool for pool in finished_pools if pool] or pools.values()
    longest_runs = [max(pool, key=lambda run: run.steps[-1]) for pool in candidates]
    limiting_run = min(longest_runs, key=lambda run: run.steps[-1])
    reason = "" if step else f", where {limiting_run.name} ends"
    step = step or int(limiting_run.steps[-1])
    if any(run.steps[-1] > step for pool in pools.values() for run in pool):
        notes.append(f"{task}: runs are compared at step {step:,}{reason}; some are longer.")
    return step


def _select_runs(
    name: str, runs: Sequence[StoredRun], step: int, notes: list[str]
) -> list[StoredRun]:
    """The runs with the latest evaluation up to `step`. Any other would lower the pool's step."""

    def get_progress(run: StoredRun) -> tuple[bool, int]:
        return bool(run.steps[-1] >= step), int(run.steps.max(where=run.steps <= step, initial=-1))

    # A run whose seeds all failed has a known score at every step of its budget.
    failed_runs = [run for run in runs if run.all_failed and run.steps[-1] >= step]
    progress = {run: get_progress(run) for run in runs if run not in failed_runs}
    best = max(progress.values(), default=(True, step))
    excluded = [run for run in progress if progress[run] != best]
    for run in excluded:
        reason = f"has no evaluation at step {best[1]:,}"
        if not progress[run][0]:
            state = "ends" if run.finished else "is unfinished,"
            reason = f"{state} at step {run.steps[-1]:,}"
        notes.append(f"{name}: {run.name} {reason}, and is excluded.")
    return [run for run in runs if run not in excluded]


def _assign_seeds(name: str, runs: Sequence[StoredRun], notes: list[str]) -> dict[int, StoredRun]:
    """The run that supplies each seed: the longest, if several trained it."""
    run_by_seed: dict[int, StoredRun] = {}
    for run in sorted(runs, key=lambda run: -max(m["step"][-1] for m in run.metrics.values())):
        if duplicates := sorted(run.metrics.keys() & run_by_seed.keys()):
            originals = format_runs(dict.fromkeys(run_by_seed[seed] for seed in duplicates))
            notes.append(
                f"{name}: seeds {duplicates} of {run.name} duplicate those of {originals}, "
                "and are excluded."
            )
        run_by_seed = dict.fromkeys(run.metrics, run) | run_by_seed
    return dict(sorted(run_by_seed.items()))


def _pool_runs(
    task: str, method: str, runs: Sequence[StoredRun], comparison_step: int, notes: list[str]
) -> Series:
    name = f"{method} on {task}"
    run_by_seed = _assign_seeds(name, _select_runs(name, runs, comparison_step, notes), notes)
    runs = [run for run in runs if run in run_by_seed.values()]
    last_step = min(int(run.steps[-1]) for run in runs)
    if grids := [run.steps for run in runs if not run.all_failed]:
        steps = functools.reduce(np.intersect1d, grids)
        if any(len(grid) > len(steps) for grid in grids):
            notes.append(f"{name}: only the steps at which all its seeds were evaluated are used.")
    else:
        steps = functools.reduce(np.union1d, [run.steps for run in runs])
    steps = steps[steps <= last_step]
    if not steps.size:
        raise UserError(f"{format_runs(runs)} have no evaluation step in common.")

    def sample_metric(metrics: SeedMetrics, key: str) -> Float[np.ndarray, " T"]:
        return metrics[key][np.maximum(np.searchsorted(metrics["step"], steps, "right") - 1, 0)]

    def stack_seeds(key: str) -> Float[np.ndarray, "T seeds"]:
        columns = [sample_metric(run.metrics[seed], key) for seed, run in run_by_seed.items()]
        return np.stack(columns, axis=1)

    return Series(
        env=runs[0].config.env.name,
        task=task,
        method=method,
        runs=runs,
        seeds=list(run_by_seed),
        budget=min(run.config.total_steps for run in runs),
        last_step=last_step,
        comparison_step=comparison_step,
        steps=steps,
        wall_s=np.median(stack_seeds("wall_s"), axis=1),
        scores={key: stack_seeds(key) for key in runs[0].metrics[min(runs[0].metrics)]},
        failed=np.array([seed in run.failed_seeds for seed, run in run_by_seed.items()]),
        seed_runs=list(run_by_seed.values()),
    )

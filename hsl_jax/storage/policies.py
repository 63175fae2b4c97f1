"""Reads the weights that `checkpoint=last|best|STEP` selects. Imports no class that a run names."""

from pathlib import Path
from typing import NamedTuple

from hsl_jax.config.schema import CheckpointName, Config
from hsl_jax.errors import UserError
from hsl_jax.runtime.progress import log_message
from hsl_jax.storage.checkpoints import Checkpoints, find_latest_policy, get_policy_checkpoints
from hsl_jax.storage.files import Record, make_corruption_error
from hsl_jax.storage.run_directory import RunFolder
from hsl_jax.storage.snapshots import Arrays, Snapshots, compute_score

MAX_LISTED_STEPS = 20


class StoredPolicies(NamedTuple):
    """The weights of all the seeds of one run."""

    path: Path
    arrays: Arrays
    summary: Record
    """The run's summary when `path` was written."""
    steps: list[int]
    """The training step of each seed's weights."""


def read_policies(
    run_directory: RunFolder, config: Config, checkpoint: CheckpointName
) -> StoredPolicies:
    """`config` is the run's stored config."""
    snapshots = Snapshots(run_directory, "step")
    if checkpoint == "best":
        policies = _read_best_policies(run_directory, config)
    else:
        if checkpoint != "last" and checkpoint in snapshots.list_steps():
            path, (arrays, summary) = snapshots.get_path(checkpoint), snapshots.read(checkpoint)
        else:
            if checkpoint not in ("last", _read_last_step(run_directory)):
                raise _make_missing_error(run_directory, f"no policy at step {checkpoint}")
            path = find_latest_policy(run_directory)
            summary, arrays = Checkpoints.read_summary(path), Checkpoints.load_arrays(path)
        policies = StoredPolicies(path, arrays, summary, [summary["step"]] * config.seeds)
    validate_seed_count(policies.arrays, policies.steps, config.seeds, policies.path)
    # An Orbax checkpoint may include padding seeds.
    return policies._replace(arrays={k: x[: config.seeds] for k, x in policies.arrays.items()})


def validate_seed_count(arrays: Arrays, per_seed: list, seed_count: int, path: Path) -> None:
    if len(per_seed) != seed_count or any(x.shape[:1] < (seed_count,) for x in arrays.values()):
        raise make_corruption_error(path, f"expected {seed_count} seeds, as in config.yaml")


def _read_best_policies(run_directory: RunFolder, config: Config) -> StoredPolicies:
    snapshots = Snapshots(run_directory, "best")
    if not (steps := snapshots.list_steps()):
        raise _make_missing_error(
            run_directory,
            "no best policies (they are saved with each checkpoint, and release 0.1.0 saved none)",
        )
    arrays, summary = snapshots.read(steps[-1])
    best_rows = summary.get("best_results", [])
    scores = dict(zip(config.seed_numbers, map(compute_score, best_rows), strict=False))
    missed_steps = [
        row["step"]
        for row in run_directory.metrics()
        if row["step"] <= steps[-1]
        and row["seed"] in scores
        and compute_score(row) > scores[row["seed"]]
    ]
    if missed_steps:  # such as a run that release 0.1.0 started
        log_message(
            f"{run_directory.path} had a better evaluation at step {missed_steps[-1]:,}, whose "
            "weights were not saved. checkpoint=best selects among the saved evaluations."
        )
    best_steps = [row["step"] for row in best_rows]
    return StoredPolicies(snapshots.get_path(steps[-1]), arrays, summary, best_steps)


def _read_last_step(run_directory: RunFolder) -> int | None:
    path = get_policy_checkpoints(run_directory).find_latest()
    return None if path is None else Checkpoints.read_summary(path)["step"]


def _make_missing_error(run_directory: RunFolder, reason: str) -> UserError:
    choices = list(map(str, Snapshots(run_directory, "step").list_steps()))
    if len(choices) > MAX_LISTED_STEPS:
        choices[MAX_LISTED_STEPS // 2 : -MAX_LISTED_STEPS // 2] = ["..."]
    if Snapshots(run_directory, "best").list_steps():
        choices.append("best")
    if (last_step := _read_last_step(run_directory)) is not None:
        choices.append(f"last (step {last_step})")
    return UserError(
        f"{run_directory.path} has {reason}. "
        f"Available values of checkpoint: {', '.join(choices) or 'none yet'}."
    )

"""Trains a grid of float keys in one compiled program, in as few batches as fit in memory."""

import gc
import math
from collections.abc import Sequence
from contextlib import closing

from hsl_jax.config.experiment_id import diff_configs, get_hyperparameters, get_run_directory
from hsl_jax.config.schema import Config
from hsl_jax.errors import UserError
from hsl_jax.registry import get_environment_class
from hsl_jax.runs import resources
from hsl_jax.runs.training import train_together
from hsl_jax.runtime.progress import log_message
from hsl_jax.training.devices import start_jax
from hsl_jax.training.trainer import Trainer

MAX_BATCH_SIZE = 512  # each cell holds a lock file open, and 1,024 open files is a common limit
USABLE_FRACTION = 0.8  # resource estimates are accurate to about 20%


def train_grid(cells: Sequence[Config]) -> None:
    """Trains configs that differ only in seeds and float keys, each in its own run directory."""
    first = cells[0]
    traced_keys = {"seed", "seeds", *get_hyperparameters(first)}
    for cell in cells:
        if static_keys := sorted(diff_configs(first, cell).keys() - traced_keys):
            raise UserError(f"one program cannot train several values of {', '.join(static_keys)}.")

    batch_count = math.ceil(len(cells) / _compute_max_batch_size(cells))
    size = math.ceil(len(cells) / batch_count)  # equal batches share a compilation
    for number, start in enumerate(range(0, len(cells), size), start=1):
        batch = cells[start : start + size]
        if len(cells) > 1:
            log_message(f"Batch {number} of {batch_count}: {len(batch)} cells in one program.")
        train_together(batch)
        if first.dry_run:
            return
        gc.collect()  # the trainer has reference cycles, and the next batch needs its memory


def _compute_max_batch_size(cells: Sequence[Config]) -> int:
    """The number of cells that fit in memory and on disk, and at least 1."""
    first, size = cells[0], min(len(cells), MAX_BATCH_SIZE)
    start_jax(first.devices)
    with closing(get_environment_class(first.env.name)(first.env)) as env:
        while size > 1:
            trainer = Trainer(cells[:size], env)
            capacity_ratio = min(
                USABLE_FRACTION
                * (requirement.available - requirement.fixed)
                / (requirement.compute_total(trainer.seed_count) - requirement.fixed)
                for requirement in resources.estimate_resources(trainer, get_run_directory(first))
            )
            if capacity_ratio >= 1:
                break
            size = max(int(size * capacity_ratio), 1)
    return size

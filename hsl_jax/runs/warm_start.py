"""`init_from`: replaces a new run's initial weights with those of another run's policies."""

from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from hsl_jax.algorithms.base import Model
from hsl_jax.config.schema import Config
from hsl_jax.errors import UserError
from hsl_jax.runs.run import Run
from hsl_jax.runtime.progress import log_message
from hsl_jax.storage.checkpoints import flatten_by_path
from hsl_jax.storage.policies import read_policies
from hsl_jax.storage.run_directory import RunFolder
from hsl_jax.storage.snapshots import restore_dtype

MAX_LISTED_ARRAYS = 24


class WarmStart:
    """The source run's weights, validated against `shapes`. Imports no class that it names."""

    def __init__(self, config: Config, shapes: Model) -> None:
        run_directory = RunFolder(str(config.init_from))
        try:
            source_config = run_directory.config()
            self._source = read_policies(run_directory, source_config, config.init_checkpoint)
        except UserError as error:
            raise UserError(f"init_from: {error}") from error
        self._source_seeds = source_config.seed_numbers
        failed_seeds = set(self._source.summary["failed_seeds"])
        self._usable_seeds = [seed for seed in self._source_seeds if seed not in failed_seeds]
        if not self._usable_seeds:
            raise UserError(f"init_from: every seed of {run_directory.path} failed in training.")
        self._validate_shapes(config, shapes)

    def copy_weights(self, model: Model, runs: Mapping[slice, Run]) -> Model:
        """Overwrite each run's seeds in a copy of `model`, and add the sources to its summary."""
        model = jax.tree.map(np.array, model)
        arrays = flatten_by_path(model._replace(target={}))
        targets = flatten_by_path(Model(model.target, {}, None))  # named as their online weights
        for seed_slice, run in runs.items():
            seeds = list(map(self._select_seed, run.config.seed_numbers))
            indices = list(map(self._source_seeds.index, seeds))
            steps = [self._source.steps[index] for index in indices]
            run.summary["init_from"] = {"seeds": seeds, "steps": steps}
            for name, array in arrays.items():
                source = self._source.arrays.get(name)
                if source is not None and source.ndim == array.ndim:
                    overlap: Any = [*map(slice, np.minimum(source.shape, array.shape)[1:])]
                    values = restore_dtype(source, array.dtype)[indices, *overlap]
                    array[seed_slice, *overlap] = values
                if name in targets:
                    targets[name][seed_slice] = array[seed_slice]
        return model

    def _select_seed(self, seed: int) -> int:
        """It depends only on `seed` and the source, so that a seed remains its own run."""
        usable_seeds = self._usable_seeds
        return seed if seed in usable_seeds else usable_seeds[seed % len(usable_seeds)]

    def _validate_shapes(self, config: Config, shapes: Model) -> None:
        expected = flatten_by_path(shapes._replace(target={}))
        found = {name: array.shape[1:] for name, array in self._source.arrays.items()}
        if not any(len(found.get(name, ())) == x.ndim - 1 > 0 for name, x in expected.items()):
            raise UserError(
                f"init_from: {config.init_from} has none of the arrays of algo={config.algo.label}."
            )
        lines = [
            f"\n  {name}: expected {array.shape[1:]}, found {found.get(name, 'none')}"
            for name, array in expected.items()
            if found.get(name) != array.shape[1:]
        ]
        if not lines:
            return
        differences = f"{len(lines)} of {len(expected)} arrays differ in {config.init_from}:"
        differences += "".join(lines[:MAX_LISTED_ARRAYS]) + "\n  ..." * (
            len(lines) > MAX_LISTED_ARRAYS
        )
        if not config.init_resize:
            raise UserError(
                f"init_from: {differences}\n"
                "Add init_resize=true to copy the indices that both shapes have."
            )
        log_message(f"init_resize: {differences}")

"""Names a sweep's cells, and finds the cells that an earlier sweep stored under other names."""

import hashlib
import json
import os
import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path

from hsl_jax.config.experiment_id import flatten_keys, get_experiment_fields
from hsl_jax.config.load import read_stored_config, resolve_config
from hsl_jax.config.schema import Config
from hsl_jax.config.stored import STORED_CONFIG
from hsl_jax.errors import UserError
from hsl_jax.settings import PlainScalar

MAX_NAME_BYTES = 255  # the limit of common file systems


class SweepDirectory:
    """The parent of a sweep's run directories.

    A cell's name lists its swept values, so it changes when the sweep gains, loses or reorders a
    key. Runs under other `key=value` names are therefore matched by config. A run with any other
    name is not a cell, and is never extended or modified.
    """

    def __init__(
        self, path: str, cell_overrides: Iterable[Sequence[str]], job_keys: Sequence[str]
    ) -> None:
        self.path, self._job_keys = Path(path).expanduser(), job_keys
        if (self.path / STORED_CONFIG).exists():
            raise UserError(
                f"{self.path} is a run, so it cannot hold a sweep. Choose another run_dir."
            )
        cell_names = set(map(format_cell_name, cell_overrides))
        self._other_runs = [
            config_path.parent
            for config_path in sorted(self.path.glob(f"*=*/{STORED_CONFIG}"))
            if config_path.parent.name not in cell_names and config_path.is_file()
        ]
        self._indices: dict[tuple[str, str], dict[str, Path]] = {}

    def locate_cell(self, cell: Config, overrides: Sequence[str]) -> Path:
        """The run directory of `cell`, whose swept values are `overrides`."""
        path = self.path / format_cell_name(overrides)
        if not self._other_runs or (path / STORED_CONFIG).is_file():
            return path
        names = (cell.env.name, cell.algo.name)
        if names not in self._indices:
            self._indices[names] = self._index_other_runs(names)
        return self._indices[names].get(self._get_cell_id(cell), path)

    def _index_other_runs(self, names: tuple[str, str]) -> dict[str, Path]:
        """The runs of one environment and algorithm, so that no other class is imported."""
        index: dict[str, Path] = {}
        for run_directory in self._other_runs:
            with suppress(UserError):  # an unreadable run matches no cell
                stored = read_stored_config(run_directory)
                if (stored.env.name, stored.algo.name) == names:
                    index.setdefault(self._get_cell_id(resolve_config(stored)), run_directory)
        return index

    def _get_cell_id(self, cell: Config) -> str:
        """The experiment's fields, and swept keys that are not among them, like `total_steps`."""
        values = flatten_keys(cell.model_dump(mode="json", exclude={"run_dir"}))
        swept = {key: values.get(key) for key in self._job_keys}
        return json.dumps(swept | get_experiment_fields(cell), sort_keys=True)


def format_cell_name(overrides: Sequence[str]) -> str:
    """A name such as `lr=0.001+gamma=0.9`, in which `1e-3` and `0.001` are spelled alike."""
    parts = (override.partition("=") for override in overrides)
    name = "+".join(
        re.sub(r"[^\w.=-]+", "_", f"{key}={PlainScalar(text).parse_literal()}")
        for key, _, text in parts
    )
    encoded = os.fsencode(name)
    if len(encoded) <= MAX_NAME_BYTES:
        return name
    return f"{encoded[:200].decode(errors='ignore')}+{hashlib.sha256(encoded).hexdigest()[:16]}"

"""The small run that the tests of training, stopping and resuming share."""

import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import jax
import numpy as np

from hsl_jax import RunFolder, load_config
from hsl_jax.config.experiment_id import get_experiment_fields
from hsl_jax.storage.checkpoints import Checkpoints, get_state_checkpoints
from hsl_jax.storage.snapshots import Snapshots
from hsl_jax.training.trainer import Trainer
from tests.support import get_small_overrides, make_env, select_seed

ROOT = Path(__file__).parents[2]
TIMEOUT_S = 300
# The skill encoder freezes between the first and the last evaluation.
OVERRIDES = get_small_overrides(
    "Noise", "seeds=3", "algo.encoder_steps=300", "sequence_length=5", "lr=1e-3"
)
_trainers = {}


class CompileOnceTrainer(Trainer):
    def compile(self):
        super().compile()
        self.compile = lambda: None


def get_cached_trainer(configs, env):
    """A Trainer that tests share, because tracing takes longer than a whole small run."""
    configs = [
        config.model_copy(update={"init_from": None, "init_checkpoint": "last"})
        for config in configs
    ]
    cache_key = repr([(get_experiment_fields(config), config.devices) for config in configs])
    if cache_key not in _trainers:
        _trainers[cache_key] = CompileOnceTrainer(configs, env)
    return _trainers[cache_key]


def make_config(run_directory, *overrides):
    return load_config(*OVERRIDES, *overrides, run_dir=run_directory)


def read_rows(run_directory):
    return [row | {"wall_s": None} for row in RunFolder(run_directory).metrics()]


def read_state(run_directory):
    config = make_config(run_directory)
    shapes = get_cached_trainer([config], make_env(config)).shapes
    path = get_state_checkpoints(RunFolder(run_directory)).find_latest()
    return select_seed(Checkpoints.load(path, shapes), slice(config.seeds))


def read_snapshots(run_directory):
    paths = (run_directory / "checkpoints/snapshots").iterdir()
    snapshots = {}
    for prefix, step in (path.stem.split("-") for path in paths):
        arrays, summary = Snapshots(RunFolder(run_directory), prefix).read(int(step))
        snapshots[prefix, step] = arrays, summary.get("best_results")
    return snapshots


def read_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def assert_runs_equal(actual_directory, expected_directory):
    assert read_rows(actual_directory) == read_rows(expected_directory)
    states = read_state(actual_directory), read_state(expected_directory)
    jax.tree.map(np.testing.assert_array_equal, *states)
    snapshots = read_snapshots(actual_directory), read_snapshots(expected_directory)
    jax.tree.map(np.testing.assert_array_equal, *snapshots)


def call_after_evaluation(monkeypatch, step, callback):
    """Call `callback` once, when the rows of `step` have been written."""
    append_metrics, pending = RunFolder.append_metrics, [callback]

    def append_and_call(self, rows):
        append_metrics(self, rows)
        if rows[0]["step"] == step and pending:
            pending.pop()()

    monkeypatch.setattr(RunFolder, "append_metrics", append_and_call)


@contextmanager
def start_training_process(*overrides):
    """Yields `python -m hsl_jax.train` with its output in one pipe, and always kills it."""
    command = [sys.executable, "-m", "hsl_jax.train", *overrides]
    with subprocess.Popen(
        command, cwd=ROOT, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    ) as process:
        try:
            yield process
        finally:
            process.kill()


def wait_for_exit(process):
    """The exit status and the output."""
    output = process.communicate(timeout=TIMEOUT_S)[0]
    return process.returncode, output


def wait_until(condition):
    deadline = time.monotonic() + TIMEOUT_S
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)

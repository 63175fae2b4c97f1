import shutil

import pytest

from hsl_jax import run_training
from hsl_jax.runs import training
from tests.runs.helpers import get_cached_trainer, make_config


@pytest.fixture
def cached_trainer(monkeypatch):
    monkeypatch.setattr(training, "Trainer", get_cached_trainer)


@pytest.fixture(scope="session")
def uninterrupted_run(tmp_path_factory):
    """A finished run of `helpers.OVERRIDES`. Tests must not modify it."""
    run_directory = tmp_path_factory.mktemp("runs") / "un été"
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(training, "Trainer", get_cached_trainer)
        run_training(make_config(run_directory))
    return run_directory


@pytest.fixture
def run_copy(uninterrupted_run, tmp_path):
    return shutil.copytree(uninterrupted_run, tmp_path / "copy")

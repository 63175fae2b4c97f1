from pathlib import Path

import pytest

from tests.envs.helpers import build_environment

SMAC_MAPS = ("MMM2", "3s5z_vs_3s6z", "27m_vs_30m", "corridor", "6h_vs_8z", "5m_vs_6m")


@pytest.fixture
def make_env():
    """Builds environments, and closes them after the test."""
    environments = []

    def make_and_register(name, **settings):
        environments.append(build_environment(name, **settings))
        return environments[-1]

    yield make_and_register
    for env in environments:
        env.close()


@pytest.fixture
def starcraft_directory(tmp_path, monkeypatch):
    """The directories and map files of a StarCraft II installation."""
    directory = tmp_path / "StarCraftII"
    (directory / "Versions").mkdir(parents=True)
    (directory / "Maps/SMAC_Maps").mkdir(parents=True)
    for name in SMAC_MAPS:
        (directory / f"Maps/SMAC_Maps/{name}.SC2Map").write_bytes(b"map")
    monkeypatch.setenv("SC2PATH", str(directory))
    return directory


@pytest.fixture
def smac_double(starcraft_directory, monkeypatch):
    """Replaces oxwhirl's client with a test double, which logs its calls in the game directory."""
    monkeypatch.syspath_prepend(Path(__file__).parent / "smac_double")
    return starcraft_directory

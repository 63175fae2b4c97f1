"""Missing simulators and the installer's errors. `.ci/simulators` runs the real installs."""

import importlib.metadata
import sys

import pytest

from hsl_jax.envs.host import install
from hsl_jax.errors import UserError


@pytest.mark.parametrize(
    ("name", "module", "command"),
    [
        ("grf", "gfootball", "python -m hsl_jax.envs.host.install grf"),
        ("gobigger", "gobigger", "python -m hsl_jax.envs.host.install gobigger"),
        ("smac", "smac", "python -m hsl_jax.envs.host.install smac"),
        ("pettingzoo", "pettingzoo", "pip install pettingzoo"),
    ],
)
def test_missing_simulator_error_has_the_install_command(
    make_env, monkeypatch, name, module, command
):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(UserError) as error:
        make_env(name)
    assert command in str(error.value)


def test_missing_boost_error_names_conda(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(install, "CACHE_DIRECTORY", tmp_path)
    monkeypatch.setattr(importlib.metadata, "distributions", lambda **query: [])
    monkeypatch.setattr(install, "find_library", lambda name: None)
    monkeypatch.setattr(sys, "argv", ["install", "grf"])
    with pytest.raises(SystemExit, match=r"no Boost\.Python for Python 3\.\d+\..*micromamba"):
        install.main()


def test_error_names_the_failed_command(monkeypatch):
    monkeypatch.setattr(sys, "executable", "/no/such/python")
    monkeypatch.setattr(sys, "argv", ["install", "gobigger"])
    with pytest.raises(SystemExit, match="command failed: /no/such/python -m"):
        install.main()


@pytest.mark.parametrize(
    ("simulator", "package"),
    [("gobigger", "gobigger"), ("grf", "gfootball"), ("smac", "pysc2"), ("smac", "smac")],
)
def test_package_from_another_source_is_not_replaced(tmp_path, monkeypatch, simulator, package):
    (tmp_path / package).mkdir()
    (tmp_path / package / "__init__.py").touch()
    (tmp_path / f"{package}-9.9.dist-info").mkdir()
    (tmp_path / f"{package}-9.9.dist-info/METADATA").write_text(f"Name: {package}\nVersion: 9.9")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(install, "_run_command", lambda *command: pytest.fail(str(command)))
    with pytest.raises(UserError, match=f"pip uninstall {package}"):
        install.INSTALLERS[simulator]()


def test_pip_may_not_change_installed_packages(monkeypatch):
    constraints = []
    monkeypatch.setattr(install, "_run_command", lambda *command, **variables: None)
    monkeypatch.setattr(install, "_run_pip", lambda *args: constraints.append(args[2].read_text()))
    install.install_smac()
    assert len(constraints) == 2
    for name in ("numpy", "protobuf"):
        assert all(f"{name}==={importlib.metadata.version(name)}\n" in text for text in constraints)


def test_conda_does_not_overwrite_an_existing_directory(tmp_path, monkeypatch):
    monkeypatch.setattr(install, "CACHE_DIRECTORY", tmp_path)
    monkeypatch.setattr(install.shutil, "which", lambda name: "/no/such/conda")
    (tmp_path / f"boost-python{install.PYTHON_VERSION}").mkdir()
    with pytest.raises(UserError, match="this installer did not create it"):
        install._fetch_boost()

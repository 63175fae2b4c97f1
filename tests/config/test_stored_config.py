"""A stored config.yaml is data: reading it executes no code and enables no upload."""

import sys

import pytest
import yaml

from hsl_jax import UserError, load_config
from hsl_jax.config.experiment_id import get_experiment_fields
from hsl_jax.config.load import format_yaml, read_stored_config, resolve_config

PLUGIN_SOURCE = """
from pathlib import Path
from hsl_jax.algorithms.qmix import QMIX
Path("executed").touch()
class Plugin(QMIX): ...
"""


@pytest.fixture(autouse=True)
def project_directory(tmp_path, monkeypatch):
    """Makes `tmp_path` the working directory and an import root, as `python -m` does."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    yield
    for name in list(sys.modules):
        if name.partition(".")[0] in ("stored_runs", "stored_plugin"):
            del sys.modules[name]


def write_run(run_directory, **changes):
    values = yaml.safe_load(format_yaml(load_config("algo=qmix", "sequence_length=null")))
    run_directory.mkdir(parents=True)
    (run_directory / "config.yaml").write_text(yaml.safe_dump(values | changes))
    return run_directory


@pytest.mark.parametrize("name", ["__main__.Mine", "missing_module.Mine"])
def test_unimportable_classes_keep_their_keys_as_data(tmp_path, name):
    plugin = {"name": name, "size": 3}
    run_directory = write_run(tmp_path / "run", algo=plugin, env=plugin, sequence_length=8)
    config = read_stored_config(run_directory)
    fields = get_experiment_fields(config)
    assert (config.algo.label, fields["algo.size"], fields["env.size"]) == ("Mine", 3, 3)
    with pytest.raises(UserError, match="cannot import"):
        resolve_config(config)


def test_outside_class_is_imported_and_reported_only_on_resolve(tmp_path, capsys):
    (tmp_path / "stored_plugin.py").write_text(PLUGIN_SOURCE)
    run_directory = write_run(tmp_path / "run", algo={"name": "stored_plugin.Plugin"})
    config = read_stored_config(run_directory)
    assert not (tmp_path / "executed").exists()
    assert resolve_config(config) == load_config(run_dir=run_directory)
    assert capsys.readouterr().err.count(str(tmp_path / "stored_plugin.py")) == 1


@pytest.mark.parametrize(
    ("file_name", "import_path"),
    [
        ("note.py", "stored_runs.theirs.note.Plugin"),
        ("note.py", "stored_runs.theirs.note:Plugin"),
        ("__init__.py", "stored_runs.theirs.note.Plugin"),
    ],
)
def test_module_in_run_directory_is_not_executed(tmp_path, file_name, import_path):
    run_directory = write_run(tmp_path / "stored_runs/theirs", algo={"name": import_path})
    (run_directory / file_name).write_text(PLUGIN_SOURCE)
    with pytest.raises(UserError, match="inside the run directory"):
        load_config(run_dir=run_directory)
    assert not (tmp_path / "executed").exists()


def test_module_in_another_run_directory_is_not_executed(tmp_path):
    other_directory = write_run(tmp_path / "stored_runs/other")
    (other_directory / "metrics.jsonl").touch()
    (other_directory / "note.py").write_text(PLUGIN_SOURCE)
    run_directory = write_run(tmp_path / "run", algo={"name": "stored_runs.other.note.Plugin"})
    with pytest.raises(UserError, match="inside the run directory"):
        load_config(run_dir=run_directory)
    assert not (tmp_path / "executed").exists()


def test_upload_and_coordinator_settings_are_not_inherited(tmp_path):
    log = {"wandb": "online", "entity": "theirs", "project": "theirs", "tensorboard": True}
    run_directory = write_run(tmp_path / "run", log=log, devices={"coordinator": "host.invalid:1"})
    for config in (
        load_config(run_dir=run_directory),
        load_config(config=run_directory / "config.yaml"),
        read_stored_config(run_directory),
    ):
        assert config.log == load_config("log.tensorboard=true").log
        assert config.devices.coordinator is None
    explicit = load_config("log.wandb=online", run_dir=run_directory).log
    assert (explicit.wandb, explicit.entity, explicit.project) == ("online", None, "hsl_jax")


def test_offline_logging_is_inherited_without_the_entity(tmp_path):
    log = {"wandb": "offline", "entity": "theirs", "project": "study"}
    resumed = load_config(run_dir=write_run(tmp_path / "run", log=log)).log
    assert (resumed.wandb, resumed.entity, resumed.project) == ("offline", None, "study")


def test_dotted_upload_key_is_not_inherited(tmp_path, capsys):
    run_directory = write_run(tmp_path / "run", **{"log.wandb": "online"})
    assert load_config(run_dir=run_directory).log.wandb is None
    assert "Not inherited from" in capsys.readouterr().err


def test_stored_config_as_file_takes_no_built_in_layer(tmp_path):
    run_directory = write_run(tmp_path / "run", config="smax_mmm2", algo={"name": "hsl"})
    expected = read_stored_config(run_directory).algo
    assert expected != load_config("config=smax_mmm2").algo
    assert load_config(config=run_directory / "config.yaml").algo == expected


def test_import_error_inside_a_submodule_names_the_missing_dependency(tmp_path, monkeypatch):
    (tmp_path / "broken_package").mkdir()
    (tmp_path / "broken_package/plugin.py").write_text("import missing_dependency")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(UserError, match="No module named 'missing_dependency'"):
        load_config(algo="broken_package.plugin.Plugin")

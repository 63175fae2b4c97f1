"""A run directory is data: reading it executes nothing, uploads nothing and fails briefly."""

import json
import os
import subprocess
import sys

import pytest

from hsl_jax import RunFolder, UserError, evaluate_run, load_policy, run_training
from hsl_jax.storage import files
from tests.release.recordings import extract_run
from tests.runs.helpers import ROOT, TIMEOUT_S


@pytest.fixture
def run_directory(tmp_path):
    return extract_run("qmix", tmp_path)


def replace_text(path, old, new):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))


def test_module_inside_run_directory_is_never_imported(run_directory, tmp_path, monkeypatch):
    marker_path = tmp_path / "imported"
    (run_directory / "note.py").write_text(f"open({str(marker_path)!r}, 'w').close()")
    replace_text(run_directory / "config.yaml", "name: qmix", "name: qmix.note.X")
    monkeypatch.syspath_prepend(tmp_path)
    reader = RunFolder(run_directory)
    assert reader.config().algo.name == "qmix.note.X"
    assert reader.summary()["results"] == reader.metrics()[-3:]
    for command in (load_policy, evaluate_run, lambda _: run_training(reader.config())):
        with pytest.raises(UserError, match="inside the run directory"):
            command(run_directory)
    assert not marker_path.exists()


def test_stored_upload_settings_are_dropped(run_directory):
    replace_text(run_directory / "config.yaml", "wandb: null", "wandb: online")
    replace_text(run_directory / "config.yaml", "entity: null", "entity: someone")
    log_settings = RunFolder(run_directory).config().log
    assert (log_settings.wandb, log_settings.entity) == (None, None)


@pytest.mark.parametrize(
    ("text", "expected"), [("float32", "float32"), ("mixed precision", "mixed")]
)
def test_format_1_precision_is_read_from_device_description(run_directory, text, expected):
    replace_text(run_directory / "summary.json", "float32", text)
    assert RunFolder(run_directory).summary()["precision"] == expected


def test_negative_environment_size_is_rejected(run_directory):
    path = run_directory / "checkpoints/policy/1/_CHECKPOINT_METADATA"
    replace_text(path, '"num_agents": 3', '"num_agents": -1')
    with pytest.raises(UserError, match=r"is corrupt \(environment\.num_agents"):
        load_policy(run_directory)


@pytest.mark.parametrize(("method", "name"), [("summary", "json"), ("metrics", "jsonl")])
def test_fifo_and_oversized_file_are_rejected(tmp_path, monkeypatch, method, name):
    path, read = tmp_path / f"{method}.{name}", getattr(RunFolder(tmp_path), method)
    os.mkfifo(path)
    with pytest.raises(UserError, match="not a regular file"):
        read()
    path.unlink()
    path.write_bytes(bytes(2 << 20))
    monkeypatch.setattr(files, "MAX_RECORD_BYTES", 1 << 20)
    with pytest.raises(UserError, match="exceeds 1 MiB"):
        read()


@pytest.mark.skipif(sys.platform != "linux", reason="needs RLIMIT_DATA")
def test_fuzzed_run_directory_gives_success_or_short_error(run_directory):
    command = [sys.executable, "-m", "tests.runs.fuzz_run_directory", run_directory, "150"]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=TIMEOUT_S)
    assert result.returncode == 0, result.stderr[-3000:]
    outcome_counts = json.loads(result.stdout)
    assert outcome_counts["success"] > 50 and outcome_counts["error"] > 50

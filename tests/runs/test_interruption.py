"""Every way of stopping that can be caught saves a checkpoint, and resuming is exact."""

import errno
import os
import resource
import shutil
import signal
import sys
from contextlib import ExitStack, suppress
from pathlib import Path

import pytest

from hsl_jax import Interrupted, RunFolder, UserError, load_policy, run_training
from hsl_jax.runs.loggers import TensorBoardLogger
from hsl_jax.runs.run import Run
from hsl_jax.runtime.progress import log_message
from hsl_jax.runtime.signals import defer_signals
from hsl_jax.storage import checkpoints
from hsl_jax.training.trainer import Trainer
from tests.runs.helpers import (
    OVERRIDES,
    TIMEOUT_S,
    assert_runs_equal,
    call_after_evaluation,
    make_config,
    read_files,
    read_rows,
    read_state,
    start_training_process,
    wait_until,
)

pytestmark = [pytest.mark.usefixtures("cached_trainer"), pytest.mark.xdist_group("runs")]


@pytest.fixture
def set_signal_handler():
    """Sets a handler for one test. The test runner may have changed the defaults."""
    with ExitStack() as stack:
        yield lambda number, handler: stack.callback(
            signal.signal, number, signal.signal(number, handler)
        )


def assert_saved_and_resumes(run_directory, step, uninterrupted_run):
    summary = RunFolder(run_directory).summary()
    assert (summary["status"], summary["step"]) == ("interrupted", step)
    run_training(make_config(run_directory))
    assert_runs_equal(run_directory, uninterrupted_run)


@pytest.mark.parametrize("name", ["INT", "TERM", "USR1", "USR2", "HUP", "QUIT", "XCPU", "ALRM"])
def test_termination_signal_is_deferred(set_signal_handler, name):
    number = signal.Signals[f"SIG{name}"]
    set_signal_handler(number, signal.SIG_DFL)
    with defer_signals() as received:
        assert signal.getsignal(number) != signal.SIG_DFL
        signal.raise_signal(number)
    assert received == [number] and signal.getsignal(number) == signal.SIG_DFL


def test_sighup_stays_ignored_under_nohup(set_signal_handler):
    set_signal_handler(signal.SIGHUP, signal.SIG_IGN)
    with defer_signals() as received:
        signal.raise_signal(signal.SIGHUP)
    assert received == []


def test_second_signal_does_not_abort_checkpoint(
    uninterrupted_run, tmp_path, monkeypatch, set_signal_handler, capsys
):
    set_signal_handler(signal.SIGHUP, signal.SIG_DFL)
    write_manifest = checkpoints.write_manifest

    def signal_and_write(path):
        signal.raise_signal(signal.SIGTERM)
        write_manifest(path)

    call_after_evaluation(monkeypatch, 200, lambda: signal.raise_signal(signal.SIGHUP))
    with monkeypatch.context() as patch, pytest.raises(Interrupted) as raised:
        patch.setattr(checkpoints, "write_manifest", signal_and_write)
        run_training(make_config(tmp_path))
    assert (raised.value.code, raised.value.signal) == (129, signal.SIGHUP)
    output = capsys.readouterr().err
    assert "Device: 2 x cpu" in output and "ETA" in output and "SIGHUP: saved" in output
    assert_saved_and_resumes(tmp_path, 200, uninterrupted_run)


def test_signal_interrupts_long_evaluation(uninterrupted_run, tmp_path, monkeypatch):
    run_training(make_config(tmp_path, "total_steps=200"))
    evaluate, batch_sizes = Trainer.evaluate, []

    def signal_and_evaluate(self, model, env_steps, label, episode_counts, *args):
        batch_sizes.append(int(episode_counts.max()))
        assert batch_sizes == [32]
        signal.raise_signal(signal.SIGTERM)
        return evaluate(self, model, env_steps, label, episode_counts, *args)

    with monkeypatch.context() as patch, pytest.raises(Interrupted):
        patch.setattr(Trainer, "evaluate", signal_and_evaluate)
        run_training(make_config(tmp_path, "eval.episodes=1e6"))
    assert batch_sizes == [32] and RunFolder(tmp_path).summary()["evaluated_step"] == 200
    assert_saved_and_resumes(tmp_path, 400, uninterrupted_run)


def test_sigint_with_closed_output_pipe_saves_checkpoint(uninterrupted_run, tmp_path):
    """Ctrl-C under `| tee` terminates the reader of the pipe too."""
    with start_training_process(*OVERRIDES, f"run_dir={tmp_path}", "total_steps=1e9") as process:
        wait_until(lambda: len(read_rows(tmp_path)) > 12 or process.poll() is not None)
        process.stdout.close()
        process.send_signal(signal.SIGINT)
        assert process.wait(TIMEOUT_S) == 128 + signal.SIGINT
    summary = RunFolder(tmp_path).summary()
    assert summary["status"] == "interrupted"
    assert read_state(tmp_path).seeds.progress.env_steps.sum() == summary["env_steps"]
    assert read_rows(tmp_path)[:12] == read_rows(uninterrupted_run)


@pytest.mark.skipif(sys.platform != "linux", reason="needs /dev/full")
def test_training_finishes_with_full_stderr_device(tmp_path, monkeypatch):
    with Path("/dev/full").open("w", buffering=1) as stream, monkeypatch.context() as patch:
        patch.setattr(sys, "stderr", stream)
        assert run_training(make_config(tmp_path, "total_steps=20"))["status"] == "finished"


def test_message_to_full_pipe_is_dropped(monkeypatch):
    read_descriptor, write_descriptor = os.pipe()
    with os.fdopen(read_descriptor, "rb", 0) as reader, os.fdopen(write_descriptor, "w") as writer:
        os.set_blocking(write_descriptor, False)
        with suppress(BlockingIOError):
            while True:
                os.write(write_descriptor, bytes(4096))
        with monkeypatch.context() as patch:
            patch.setattr(sys, "stderr", writer)
            log_message("dropped")
            reader.read(1 << 24)
            log_message("delivered")
        writer.close()
        assert reader.read() == b"delivered\n"


@pytest.mark.parametrize(
    ("error", "expected_type"),
    [(OSError(errno.EIO, "I/O error"), UserError), (SystemExit(3), SystemExit)],
)
def test_exception_saves_checkpoint(uninterrupted_run, tmp_path, monkeypatch, error, expected_type):
    def raise_error():
        raise error

    call_after_evaluation(monkeypatch, 400, raise_error)
    with pytest.raises(expected_type):
        run_training(make_config(tmp_path))
    assert_saved_and_resumes(tmp_path, 400, uninterrupted_run)


def test_failing_logger_does_not_stop_training(uninterrupted_run, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(TensorBoardLogger, "write", lambda self, rows: 1 / 0)
    run_training(make_config(tmp_path, "log.tensorboard=true"))
    assert capsys.readouterr().err.count("log.tensorboard is disabled") == 1
    assert_runs_equal(tmp_path, uninterrupted_run)


def test_training_follows_renamed_directory(uninterrupted_run, tmp_path, monkeypatch):
    old_path, new_path = tmp_path / "old", tmp_path / "new"
    record_chunk = Run.record_chunk

    def rename_and_record(self, step, *args):
        if step >= 300 and not new_path.exists():
            old_path.rename(new_path)
            old_path.mkdir()
        record_chunk(self, step, *args)

    monkeypatch.setattr(Run, "record_chunk", rename_and_record)
    summary = run_training(make_config(old_path, "log.tensorboard=true"))
    assert summary["run_dir"] == str(new_path) and list(old_path.iterdir()) == []
    assert_runs_equal(new_path, uninterrupted_run)


def test_deleted_directory_reports_lost_steps(run_copy, monkeypatch):
    call_after_evaluation(monkeypatch, 800, lambda: shutil.rmtree(run_copy))
    with pytest.raises(UserError, match=r"was deleted .* from step 600 to step 800 is not saved"):
        run_training(make_config(run_copy, "total_steps=800"))
    assert not run_copy.exists()


def test_run_killed_during_checkpoint_resumes_exactly(uninterrupted_run, tmp_path, monkeypatch):
    """A copy taken during a save holds what SIGKILL would leave at that moment."""
    run_directory, write_manifest, snapshots = tmp_path / "run", checkpoints.write_manifest, []

    def copy_and_write(path):
        snapshots.append(shutil.copytree(run_directory, tmp_path / str(len(snapshots))))
        write_manifest(path)

    with monkeypatch.context() as patch:
        patch.setattr(checkpoints, "write_manifest", copy_and_write)
        for total_steps in (200, 400):
            run_training(make_config(run_directory, f"total_steps={total_steps}"))
    _, first_state_save, _, second_state_save = snapshots
    assert load_policy(second_state_save).seed == 0
    for snapshot in (first_state_save, second_state_save):
        with (snapshot / "metrics.jsonl").open("a") as metrics_file:
            metrics_file.write('{"seed": 0, "st')
        run_training(make_config(snapshot))
        assert_runs_equal(snapshot, uninterrupted_run)
        assert len(list((snapshot / "checkpoints/state").iterdir())) == 1


def test_failed_save_keeps_previous_checkpoint(run_copy, monkeypatch):
    expected = read_files(run_copy / "checkpoints/state")
    limits, save = resource.getrlimit(resource.RLIMIT_FSIZE), checkpoints.Checkpoints.save

    def save_with_file_size_limit(*args):
        resource.setrlimit(resource.RLIMIT_FSIZE, (25_000, limits[1]))
        try:
            save(*args)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)

    monkeypatch.setattr(checkpoints.Checkpoints, "save", save_with_file_size_limit)
    with pytest.raises(UserError, match=r"cannot save .* from step 600 to step 650 is not saved"):
        run_training(make_config(run_copy, "total_steps=650"))
    assert read_files(run_copy / "checkpoints/state") == expected

"""Exit statuses and output of `run_command`."""

import io
import sys

import pytest

from hsl_jax import train
from hsl_jax.runtime.command_line import run_command


def run_main(monkeypatch, main, *arguments):
    """The exit status and the ASCII-encoded standard output."""
    stdout = io.TextIOWrapper(io.BytesIO(), encoding="ascii", write_through=True)
    monkeypatch.setattr(sys, "stdout", stdout)
    monkeypatch.setattr(sys, "argv", ["command", *arguments])
    with pytest.raises(SystemExit) as exit_info:
        run_command(main, train.format_usage)
    return exit_info.value.code, stdout.buffer.getvalue().decode()


def test_unencodable_path_is_printed_escaped(monkeypatch):
    summary = {"status": "dry run", "run_dir": "été\udce9"}
    actual = run_main(monkeypatch, lambda _: train.report_outcome(summary), "dry_run=true")
    assert actual == (0, "# \\xe9t\\xe9\\udce9: dry run\n")


def test_user_error_exits_with_status_2(monkeypatch, capsys):
    assert run_main(monkeypatch, train.main, "total_steps=1,000,000") == (2, "")
    assert capsys.readouterr().err.startswith("error: cannot read 'total_steps=1,000,000'")


def test_help_lists_presets_and_nested_keys(monkeypatch):
    status, output = run_main(monkeypatch, train.main, "--help")
    assert status == 0 and "smax_mmm2" in output and "epsilon.anneal_steps" in output

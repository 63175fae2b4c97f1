"""The report command: its arguments, its files, and escaping in them."""

import csv
import json
import os
from pathlib import Path

import pytest
from PIL import Image

from hsl_jax import UserError, write_report
from hsl_jax.analysis import figures
from hsl_jax.analysis.formats import escape_markdown, format_csv, format_latex
from hsl_jax.analysis.style import use_paper_style
from hsl_jax.report import main, parse_paths
from tests.analysis.support import compare_runs

SPECIAL_NAME = r"=1+1 été & 50%_#$\frac{a|b}<i>"


@pytest.fixture
def stub_figures(monkeypatch):
    """Skips the rasterisation of figures, which takes most of a report's time."""
    monkeypatch.setattr("matplotlib.figure.Figure.savefig", lambda *args, **keys: None)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["runs=missing"], "missing is not a run directory"),
        (["out=report"], "runs is required"),
        (["runs=[a"], "cannot parse 'runs="),
        (["runs=[a,[b]]"], "cannot parse 'runs="),
        (["runs=" + "[" * 500], "cannot parse 'runs="),
        (["runs=a", "metric=wins"], "unknown metric 'wins'"),
        (["runs=a", "scores=final"], "should be 'auto', 'training', 'last' or 'best'"),
        (["runs=a", "labels={qmx:A}"], "unknown name in labels 'qmx'. Did you mean 'QMIX'"),
        (["runs=a", "labels={qmix:''}"], "at least 1 character"),
        (["runs=a", "labels={2s3z:All tasks}"], "several tasks the name"),
        (["runs=a", "order=[2s3]"], "unknown name in order '2s3'. Did you mean '2s3z'"),
        (["runs=a", "colors={qmix:rde}"], "'rde' is not a Matplotlib colour"),
        (["runs=a", "reference=qmx"], "Did you mean 'QMIX'"),
    ],
)
def test_invalid_arguments_raise_user_error(write_run, arguments, message):
    write_run("a")
    with pytest.raises(UserError, match=message):
        main(arguments)
    assert not Path("report").exists()


def test_paths_are_parsed_verbatim():
    expected = ["un été", "007", "a,b", "g/lr=1+x=-2", "r/*"]
    assert parse_paths("[un été,007,'a,b',g/lr=1+x=-2,r/*]") == expected
    assert parse_paths("a, b") == ["a, b"]


def test_command_writes_all_files_and_escapes_names(write_run, capsys):
    write_run(SPECIAL_NAME, final=(0.5, 1))
    write_run("b", "algo=vdn", final=(0.25, 0.5))
    write_run("more/c", "env.map=3m lr=0.5", final=(1, 1))
    write_run("more/d", "env.map=3m algo=vdn", final=(0, 0))
    assert main([f"runs=['{SPECIAL_NAME}',b,mo*]", "out=le rapport", "reference=VDN"]) == 0
    assert "75.0 [50.0, 100.0]" in capsys.readouterr().out

    def read_text(name):
        return Path("le rapport", name).read_text(encoding="utf-8")

    def read_column(name, column):
        return [row[column] for row in csv.DictReader(read_text(name).splitlines())]

    for name in ("curves_steps", "curves_time", "overall", "improvement"):
        assert Image.open(f"le rapport/{name}.png").width > 700
        assert f"({name}.png)" in read_text("report.md")
        assert b"/Type3" not in Path(f"le rapport/{name}.pdf").read_bytes()
    assert read_column("results.csv", "runs")[0] == f"'{SPECIAL_NAME}"
    latex = r"été \& 50\%\_\#\$\textbackslash{}frac\{a\textbar{}b\}\ensuremath{<}i"
    assert latex in read_text("runs.tex")
    assert r"\& 50%\_\#\$\\frac{a\|b}\<i\>" in read_text("runs.md")
    assert read_text("summary.md") in read_text("report.md")
    assert "QMIX (runs differ in lr)" in read_text("results.tex")
    assert read_column("settings.csv", "env.map") == ["2s3z", "2s3z", "3m", "3m"]
    assert read_column("settings.csv", "lr")[2] == "0.5"
    assert read_column("improvement.csv", "probability") == ["0.125", "0", "0.0625"]
    assert json.loads(read_text("marl_eval.json"))["smax"]["2s3z"]["QMIX"]["run_2"] == {
        "step_1": {"step_count": 0, "win_rate": [0], "return": [0]},
        "step_2": {"step_count": 50, "win_rate": [0.5], "return": [5]},
        "step_3": {"step_count": 100, "win_rate": [1], "return": [10]},
        "absolute_metrics": {"win_rate": [1], "return": [10]},
    }


@pytest.mark.usefixtures("stub_figures")
def test_report_preserves_user_files(write_run):
    write_run("a")
    Path("paper").mkdir()
    for name in ("results.tex", "improvement.md"):
        Path("paper", name).write_text("user file")
    with pytest.raises(UserError, match=r"cannot overwrite results\.tex in paper"):
        write_report("a", "paper")
    assert [path.read_text() for path in Path("paper").iterdir()] == ["user file"] * 2

    Path("paper/results.tex").unlink()
    write_report("a", "paper")
    assert Path("paper/improvement.md").read_text() == "user file"


@pytest.mark.usefixtures("stub_figures")
def test_rerun_replaces_the_report_and_deletes_its_unmodified_obsolete_files(write_run):
    write_run("a")
    write_run("b", "algo=vdn")
    write_report(["a", "b"])
    Path("report/improvement.tex").write_text("edited")
    write_report("b")
    assert "QMIX" not in Path("report/results.md").read_text()
    assert [path.name for path in Path("report").glob("improvement*")] == ["improvement.tex"]


@pytest.mark.usefixtures("stub_figures")
@pytest.mark.parametrize("runs", [".", "{}", "[{}]"])
def test_non_utf8_directory_names_are_escaped(write_run, capsys, runs):
    name = os.fsdecode(b"caf\xe9")
    write_run("a").rename(name)
    assert main([f"runs={runs.format(name)}", f"out={name}_report"]) == 0
    assert r"caf\xe9_report" in capsys.readouterr().out
    assert r"caf\xe9" in Path(f"{name}_report/results.csv").read_text(encoding="utf-8")


def test_figure_labels_are_not_parsed_as_math_or_hidden(write_run):
    name = r"_$\UNDEFINED{$"
    write_run("a", stored={"algo": {"name": f"mine.{name}"}})
    comparison, *_ = compare_runs()
    with use_paper_style():
        figure = figures.plot_curves(comparison, 1, by_time=False)
        figure.draw_without_rendering()
    assert [text.get_text() for text in figure.legends[0].get_texts()] == [name]


def test_line_breaks_and_links_in_text_are_escaped():
    latex = format_latex([{"Run": "[a\n\\input{x}"}], ["b\n\\input{y}"]).splitlines()
    assert latex[0] == r"% b\n\input{y}"
    assert latex[-3].startswith(r"{}[a\textbackslash{}n\textbackslash{}input\{x\}")
    assert escape_markdown("![a](b)\n# c_d") == r"![a\](b)\\n\# c_d"
    assert format_csv([{"a": " @b", "c": -1.0}]) == "a,c\n' @b,-1\n"

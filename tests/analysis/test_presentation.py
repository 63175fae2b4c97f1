"""Labels, order and colours, the summary table, and curves of other metrics."""

import json

import numpy as np
import pytest
from matplotlib.colors import to_hex

from hsl_jax import UserError
from hsl_jax.analysis import figures, tables
from hsl_jax.analysis.naming import get_algorithm_title
from hsl_jax.analysis.style import PALETTE
from hsl_jax.analysis.summary_table import format_summary_files
from hsl_jax.settings import AlgoSettings
from tests.analysis.support import compare_runs, compute_results

NAN = float("nan")


def format_summary(**keys):
    comparison, presentation, _ = compare_runs(**keys)
    return format_summary_files(comparison, presentation, [])


def parse_markdown_table(text):
    header, _, *rows = (line for line in text.splitlines() if line.startswith("|"))
    return [[cell.strip() for cell in line[1:-1].split(" | ")] for line in (header, *rows)]


def add_metric(path, name, values):
    """`values` is indexed [evaluation, seed]."""
    rows = map(json.loads, (path / "metrics.jsonl").read_text().splitlines())
    pairs = zip(rows, np.array(values, object).ravel(), strict=True)
    (path / "metrics.jsonl").write_text("".join(json.dumps(r | {name: v}) + "\n" for r, v in pairs))


@pytest.mark.parametrize(
    ("name", "expected"), [("qmix", "QMIX"), ("mine.WeightedQMix_v2", "WeightedQMix_v2")]
)
def test_only_built_in_names_are_upper_case(name, expected):
    assert get_algorithm_title(AlgoSettings(name=name)) == expected


def test_labels_select_by_name_algorithm_or_directory(write_run):
    for index, lr in enumerate((0.1, 0.2, 0.3)):
        write_run(f"grid/{lr}", f"lr={lr}", final=(1 - index / 4,))
    write_run("mine", stored={"algo": {"name": "mine.MyAlgo"}}, final=(0,))
    labels = {"grid/*3": "C", "QMIX lr=0.2": "B", "qmix": "A", "mine.MyAlgo": "D", "2S3Z": "Easy"}
    rows, _ = compute_results("task", "method", labels=labels)
    assert rows == [("Easy", name) for name in ("A lr=0.1", "B", "C", "D")]
    for reference in ("D", "MYALGO"):  # Release 0.1.0 displayed class names in upper case.
        assert compare_runs(labels=labels, reference=reference)[0].improvements[0].method == "D"
    with pytest.raises(UserError, match="reference matches several methods"):
        compare_runs(reference="qmix")


def test_equal_labels_merge_methods_only_across_tasks(write_run):
    write_run("best/a", "lr=0.1")
    write_run("other", "lr=0.2 seed=2")
    write_run("best/b", "lr=0.3 env.map=3m")
    rows, _ = compute_results("task", "method", "varying_keys", labels={"best": "Ours"})
    assert rows[-1] == ("All tasks", "Ours", "lr")
    with pytest.raises(
        UserError, match="'Ours' to several methods on 2s3z: those of best/a, other"
    ):
        compare_runs(labels={".": "Ours"})
    with pytest.raises(UserError, match="several tasks the name '3m'"):
        compare_runs(labels={"2s3z": "3m"})


def test_default_selector_is_named_by_its_value(write_run):
    write_run("a", "algo=hsl", final=(1,))
    write_run("b", "algo=hsl algo.selector=dot", final=(0,))
    assert compute_results("method")[0] == [("HSL selector=mlp",), ("HSL selector=dot",)]


def test_figures_share_the_order_colors_and_labels(write_run):
    for task in ("2s3z", "3m"):
        for algo, score in (("qmix", 1), ("iql", 0.5), ("vdn", 0)):
            write_run(f"{task}/{algo}", f"env.map={task} algo={algo}", final=(score,))
    comparison, presentation, _ = compare_runs(
        labels={"vdn": "Ours", "3m": "Marines", "win_rate": "Wins"},
        order=["Ours", "3m", "qmix"],
        colors={"qmix": PALETTE[0], "iql": "red"},
    )
    expected = {"Ours": PALETTE[1].lower(), "QMIX": PALETTE[0].lower(), "IQL": "#ff0000"}
    curves = figures.plot_curves(comparison, 10, False, presentation)
    assert [axes.get_title() for axes in curves.axes] == ["Marines", "SMAX 2s3z"]
    assert curves.axes[0].get_ylabel() == "Wins"
    assert [text.get_text() for text in curves.legends[0].get_texts()] == list(expected)
    final_scores = {to_hex(line.get_color()): line.get_ydata()[-1] for line in curves.axes[0].lines}
    assert final_scores == dict(zip(expected.values(), (0, 100, 50), strict=True))

    (axes,) = figures.plot_overall_scores(comparison, 10, presentation).axes
    assert [text.get_text() for text in axes.get_yticklabels()] == list(expected)
    markers = axes.collections[-1]
    assert list(map(to_hex, markers.get_facecolor())) == list(expected.values())
    assert markers.get_offsets()[:, 0].tolist() == [0, 100, 50]


def test_summary_marks_the_best_and_ties_but_not_a_single_or_unranked_method(write_run):
    write_run("a", final=(0.5, 1))
    write_run("b", "algo=vdn", final=(0.7499, 0.7499))
    write_run("c", "algo=iql", final=(0.5, NAN), wins=[[0, 0], [0, 0], [0.5, NAN]])
    write_run("d", "env.map=3m", final=(1,))
    write_run("live", "algo=vdn env.map=3m", wins=[[1], [1], [1]], stop_step=50)
    text = format_summary(order=["vdn"])["summary.md"]
    assert parse_markdown_table(text) == [
        ["Method", "2s3z", "3m", "All tasks"],
        ["VDN", "**75.0** [75.0, 75.0]", "-", "-"],
        ["IQL", "25.0 [0.0, 50.0]", "-", "-"],
        ["QMIX", "**75.0** [50.0, 100.0]", "100.0", "83.3"],
    ]
    assert "after 100 steps: interquartile mean of 1 to 2 seeds" in text
    assert "worst score: 1 of IQL on 2s3z" in text


def test_summary_escapes_labels_and_formats_negative_returns(write_run):
    write_run("a", final=(-2, -1))
    write_run("b", "algo=vdn", final=(-0.25, -0.25))
    labels = {"qmix": r"[β]_$\x", "vdn": "*a*", "2s3z": "50% & #1|"}
    files = format_summary(metric="return", labels=labels)
    assert files["summary.tex"].splitlines()[3:7] == [
        r"Method & 50\% \& \#1\textbar{} \\",
        r"\midrule",
        r"{}*a* & \textbf{$-$2.5} {\scriptsize [$-$2.5, $-$2.5]} \\",
        r"{}[\ensuremath{\beta}]\_\$\textbackslash{}x & $-$15.0 "
        r"{\scriptsize [$-$20.0, $-$10.0]} \\",
    ]
    header, row, _ = parse_markdown_table(files["summary.md"])
    assert (header[1], row[0]) == (r"50% \& \#1\|", r"\*a\*")
    assert r"95\% bootstrap" in files["summary_caption.tex"]


def test_wide_summary_puts_intervals_on_their_own_line(write_run):
    for task in ("2s3z", "3m", "8m"):
        write_run(task, f"env.map={task}", final=(0.5, 0.5))
    values, intervals = format_summary()["summary.tex"].splitlines()[-4:-2]
    assert values == "QMIX" + " & 50.0" * 4 + r" \\"
    assert intervals.count(r"& {\scriptsize [50.0, 50.0]}") == 4


def test_summary_without_a_ranked_method(write_run):
    write_run("a")
    assert parse_markdown_table(format_summary(step=1000)["summary.md"])[1] == ["QMIX", "-"]


def test_logged_metric_changes_the_curves_but_not_the_ranking(write_run):
    wins = [[0, 0, 0], [0, 0, 0], [1, 1, NAN]]
    add_metric(write_run("a", wins=wins), "loss", [[None] * 3, [1, 2, 6], [3, 5, 100]])
    add_metric(write_run("b", "algo=vdn", final=(0,)), "loss", [9, 8, None])
    write_run("c", "algo=iql", final=(1,))
    write_run("d", "env.map=3m")
    comparison, presentation, notes = compare_runs(metric="loss")
    rows = tables.generate_curve_rows(comparison)
    assert [(row["method"], row["step"], row["iqm"]) for row in rows] == [
        ("QMIX", 50, 3),
        ("QMIX", 100, 4),
        ("VDN", 0, 9),
        ("VDN", 50, 8),
    ]
    assert [entry.series.method for entry in comparison.tasks[0].entries] == ["IQL", "QMIX", "VDN"]
    assert "2s3z: no loss is logged by IQL" in notes and "QMIX on 2s3z: the curve omits" in notes
    figure = figures.plot_curves(comparison, 10, False, presentation)
    assert [axes.get_ylabel() for axes in figure.axes] == ["loss"]
    # IQL keeps the first colour, which it has in a report on win rates.
    assert [line.get_color() for line in figure.legends[0].get_lines()] == list(PALETTE[1:3])


@pytest.mark.parametrize(
    ("value", "message"), [(None, "null in every run"), ("a", "unknown metric")]
)
def test_metric_without_numbers_is_rejected(write_run, value, message):
    add_metric(write_run("a", final=(1,)), "loss", [value] * 3)
    with pytest.raises(UserError, match=message):
        compare_runs(metric="loss")

"""The suite's results as Markdown tables and a plot."""

from typing import Any

from matplotlib.figure import Figure

from benchmarks.processes import Row
from hsl_jax.analysis.formats import format_markdown
from hsl_jax.analysis.style import encode_figure

type Results = dict[str, list[Row]]


def add_ratios(results: Results) -> Results:
    """Adds each row's ratio to its reference, and the learner's fraction of peak FLOP/s."""
    rates = next((row["gflops"] for row in results.get("machine", [])), None)
    references = {
        "same_work": ("trainer", "JaxMARL", ("map", "seeds")),
        "on_policy_same_work": ("trainer", "JaxMARL", ("algo", "width", "seeds")),
        "algorithms": ("algo", "qmix", ("map", "recipe")),
    }

    def extend_row(section: str, row: Row) -> Row:
        row = dict(row)
        if section in references:
            key, name, shared = references[section]
            for other in results[section]:
                if other[key] == name and all(other[label] == row[label] for label in shared):
                    row["ratio"] = row["steps_per_s"] / other["steps_per_s"]
        if rates and "learner_gflops" in row:
            rate = rates["bfloat16" if "mixed" in row["device"] else "float32"]
            row["share_of_matmul_rate"] = row["learner_gflops"] / rate
        return row

    return {
        section: [extend_row(section, row) for row in rows] for section, rows in results.items()
    }


def format_tables(results: Results) -> str:
    sections = []
    for section, rows in results.items():
        columns = {key: None for row in rows for key in row}
        cells = [{column: _format_cell(row.get(column)) for column in columns} for row in rows]
        sections.append(f"## {section}\n\n{format_markdown(cells)}")
    return "\n".join(sections)


def encode_plot(results: Results, caption: str) -> dict[str, bytes]:
    """Plots steps per second against JaxMARL's on the same work, and by algorithm."""
    panels = {
        "same_work": ("QMIX on the same work", "{map}, seeds={seeds}", "trainer"),
        "algorithms": ("Algorithms on MMM2", "{algo}", "recipe"),
    }
    figure = Figure(figsize=(11, 4.5), layout="constrained")
    for axes, (section, (title, label, series)) in zip(
        figure.subplots(1, 2), panels.items(), strict=True
    ):
        rows = results.get(section, [])
        groups = list(dict.fromkeys(label.format(**row) for row in rows))
        names = list(dict.fromkeys(row[series] for row in rows))
        for index, name in enumerate(names):
            series_rows = [row for row in rows if row[series] == name]
            positions = [
                groups.index(label.format(**row)) * (len(names) + 1) + index for row in series_rows
            ]
            bars = axes.barh(
                positions, [row["steps_per_s"] for row in series_rows], height=1, label=name
            )
            axes.bar_label(bars, fmt="{:,.0f}", padding=2, fontsize=7)
        tick_positions = [
            group * (len(names) + 1) + (len(names) - 1) / 2 for group in range(len(groups))
        ]
        axes.set(title=title, xlabel="environment steps per second, all seeds")
        axes.set_yticks(tick_positions, groups)
        axes.invert_yaxis()
        axes.margins(x=0.12)
        if names:
            axes.legend(frameon=False, loc="lower right")
    figure.supxlabel(caption, fontsize=8, parse_math=False)
    return encode_figure(figure, "results", ["png"], dpi=110)


def _format_cell(value: Any) -> str:
    if isinstance(value, dict):
        return ", ".join(f"{key} {_format_cell(item)}" for key, item in value.items())
    if isinstance(value, float):
        return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"
    return "-" if value is None else str(value)

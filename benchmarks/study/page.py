"""Draws the study's figures, and rewrites the tables between the markers of its docs page."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
from scipy import stats

from benchmarks.processes import Row
from benchmarks.study.plan import CELLS, TABLES
from benchmarks.study.scores import (
    PerSeed,
    compute_aucs,
    compute_steps_to_win_rate,
    estimate_mean,
    estimate_mean_difference,
    get_curve_steps,
)
from hsl_jax.analysis import figures
from hsl_jax.analysis.comparison import compare_methods
from hsl_jax.analysis.formats import format_markdown
from hsl_jax.analysis.output_files import write_outputs
from hsl_jax.analysis.series import Series
from hsl_jax.analysis.statistics import Estimate
from hsl_jax.analysis.style import encode_figure, use_paper_style
from hsl_jax.storage.files import replace_file

type TableRow = dict[str, str]


def write_page(records: Mapping[str, Row], docs_directory: Path) -> None:
    """`records` holds the cells that have been run, by name."""
    hsl = [
        records[cells[0].name]
        for cells in (*TABLES["diversity"], *TABLES["qmix"])
        if cells[0].name in records
    ]
    blocks = {"skills": [format_markdown(list(map(_format_skill_row, hsl)))] if hsl else []}
    remaining_names, images = set(records), dict[str, bytes]()
    for name, comparisons in TABLES.items():
        available = [
            [records[cell.name] for cell in cells if cell.name in records]
            for cells in comparisons
            if cells[0].name in records and any(cell.name in remaining_names for cell in cells[1:])
        ]
        remaining_names -= {record["name"] for group in available for record in group}
        rows = _format_comparisons(available, pooled=name == "qmix") if available else []
        blocks[name] = [format_markdown(rows)] if rows else []
        if available:
            drawn = [record for group in available for record in group]
            images |= _encode_curves(drawn, f"images/results_{name}")
            blocks[name].append(f"![Scores during training](images/results_{name}.png)\n")
        if missing := [c.name for cells in comparisons for c in cells if c.name not in records]:
            blocks[name].append(f"Not run yet: {', '.join(f'`{item}`' for item in missing)}.\n")

    def format_block(marker: re.Match[str]) -> str:
        return f"<!-- table: {marker[1]} -->\n" + "\n".join(blocks[marker[1]]) + "<!-- end -->"

    page = docs_directory / "results.md"
    text = re.sub(
        r"(?s)<!-- table: (\w+) -->\n.*?<!-- end -->", format_block, page.read_text("utf-8")
    )
    write_outputs(docs_directory, images)
    replace_file(page, text)  # The page is the user's: only the text between its markers changes.


def _format_comparisons(comparisons: Sequence[Sequence[Row]], pooled: bool) -> list[TableRow]:
    heading = f"{comparisons[0][0]['method']}'s lead in area [95% CI]"
    rows = []
    for group in comparisons:
        for record in group:
            row = _format_result_row(record)
            if all("skill_shares" in item for item in group):
                row["Skills in use"] = f"{np.median(_compute_effective_skill_counts(record)):.1f}"
            if record is group[0]:
                rows.append(row | {heading: ""})
            else:
                difference = estimate_mean_difference(
                    [compute_aucs(group[0])], [compute_aucs(record)]
                )
                rows.append(row | {"Map": "", heading: _format_interval(difference)})
    if pooled and len(comparisons) > 1:
        difference = estimate_mean_difference(
            *([compute_aucs(group[side]) for group in comparisons] for side in range(2))
        )
        pooled_row = {
            "Map": f"Mean of {len(comparisons)} maps",
            heading: _format_interval(difference),
        }
        rows.append(dict.fromkeys(rows[0], "") | pooled_row)
    return rows


def _format_result_row(record: Row) -> TableRow:
    wins, steps_to_80 = 100 * np.array(record["win_rates"]), compute_steps_to_win_rate(record, 80)
    failed = f" ({len(record['failed_seeds'])} failed)" if record["failed_seeds"] else ""
    final = _format_median_and_range(wins, ".1f")
    if not wins.any():
        final = f"0; return {_format_median_and_range(np.array(record['returns']), '.2f')}"
    stock_wins = record.get("stock_win_rates")
    scores = {
        "Final wins, % (range)": final,
        "In JaxMARL": f"{100 * np.median(stock_wins):.1f}" if stock_wins else "-",
        "Steps to 80%": f"{steps_to_80 / 1e6:.2f}M" if np.isfinite(steps_to_80) else "-",
    }
    if _get_metric(record) == "return":
        scores = {"Final return (range)": _format_median_and_range(record["returns"], ".1f")}
    return {
        "Map": f"{record['task']}, {record['steps'] / 1e6:g}M",
        "Method": record["method"],
        "Seeds": f"{len(wins)}{failed}",
        **scores,
        "Area": f"{compute_aucs(record).mean():.1f}",
    }


def _format_skill_row(record: Row) -> TableRow:
    metric = _get_metric(record)
    scale, unit = (100, "% wins") if metric == "win_rate" else (1, "")
    forced = scale * np.array(record[f"forced_{metric}s"])
    selected = scale * np.delete(record[f"{metric}s"], np.array(record["failed_seeds"], int))
    return {
        "Map": record["task"],
        "K": str(forced.shape[1]),
        "Skills in use": _format_median_and_range(_compute_effective_skill_counts(record), ".1f"),
        "Actions changed, %": _format_median_and_range(
            100 * np.array(record["changed_actions"]), ".0f"
        ),
        "As selected": f"{np.median(selected):.0f}{unit}",
        "Best alone": f"{np.median(forced.max(axis=1)):.0f}",
        "Worst alone": f"{np.median(forced.min(axis=1)):.0f}",
        "Selector's lead [95% CI]": _format_interval(estimate_mean(selected - forced.max(axis=1))),
    }


def _get_metric(record: Row) -> str:
    return CELLS[record["name"]].metric


def _compute_effective_skill_counts(record: Row) -> PerSeed:
    return np.exp(stats.entropy(record["skill_shares"], axis=1))


def _format_median_and_range(values: np.ndarray, format_spec: str) -> str:
    median, low, high = (format(f(values), format_spec) for f in (np.median, np.min, np.max))
    return f"{median} ({low} to {high})"


def _format_interval(estimate: Estimate) -> str:
    return "{:+.1f} [{:+.1f}, {:+.1f}]".format(*estimate)


def _encode_curves(records: Sequence[Row], stem: str) -> dict[str, bytes]:
    metric = _get_metric(records[0])

    def build_series(record: Row) -> Series:
        steps = get_curve_steps(record)
        scores = np.array(record["curves"]).T / (100 if metric == "win_rate" else 1)
        seeds = list(range(scores.shape[1]))
        return Series(
            env="",
            task=record["task"],
            method=record["method"],
            runs=[],
            seeds=seeds,
            budget=record["steps"],
            last_step=record["steps"],
            comparison_step=record["steps"],
            steps=steps,
            wall_s=0.0 * steps,
            scores={"win_rate": np.nan * scores, metric: scores},
            failed=np.isin(seeds, record["failed_seeds"]),
        )

    comparison = compare_methods(list(map(build_series, records)), metric, None, notes=[])
    # HSL comes first, so it has the same colour in every figure.
    legend_key = [record["method"] for record in records].index
    with use_paper_style():
        figure = figures.plot_curves(comparison, len(records), by_time=False, legend_key=legend_key)
        return encode_figure(figure, stem, ["png"], dpi=130)

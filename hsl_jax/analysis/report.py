"""Writes a report's files. `python -m hsl_jax.report` calls `write_report`."""

import json
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from hsl_jax.analysis import figures, tables
from hsl_jax.analysis.comparison import Comparison, compare_methods
from hsl_jax.analysis.formats import escape_markdown, format_csv, format_latex, format_markdown
from hsl_jax.analysis.labels import Labels
from hsl_jax.analysis.marl_eval import build_marl_eval_record
from hsl_jax.analysis.output_files import write_outputs
from hsl_jax.analysis.presentation import Presentation, resolve_presentation
from hsl_jax.analysis.runs import read_runs
from hsl_jax.analysis.series import build_series
from hsl_jax.analysis.settings import ReportSettings
from hsl_jax.analysis.statistics import RESAMPLE_COUNT
from hsl_jax.analysis.style import FIGURE_FORMATS, encode_figure, use_paper_style
from hsl_jax.analysis.summary_table import format_summary_files
from hsl_jax.config.load import validate_settings
from hsl_jax.errors import UserError

INTRODUCTION = (
    "IQM is the interquartile mean over seeds. Intervals are 95% percentile intervals from "
    f"{RESAMPLE_COUNT:,} bootstrap resamples of the seeds within each task; with few seeds they "
    "are too narrow. The curve mean, which breaks ties, is the mean of the learning curve up to "
    "that step. A hollow marker ends an unfinished curve. Wall time includes compilation and "
    "evaluation, and is shared by all the seeds that trained together."
)
# A report that lacks these files deletes the copies that an earlier report wrote.
OPTIONAL_FILES = {
    *(f"overall.{suffix}" for suffix in FIGURE_FORMATS),
    *(f"improvement.{suffix}" for suffix in (*FIGURE_FORMATS, "md", "tex", "csv")),
}


class Report(NamedTuple):
    folder: Path
    """The output directory."""
    results: list[tables.Row]
    """The rows of results.csv."""
    notes: list[str]
    """The runs that are unfinished, failed or excluded, and the differences between runs."""


def write_report(
    runs: str | Path | Iterable[str | Path], out: str | Path = "report", **keys: Any
) -> Report:
    """Writes figures and tables on `runs` into `out`. `keys` are the other ReportSettings."""
    paths = [str(path) for path in ([runs] if isinstance(runs, str | Path) else runs)]
    settings = validate_settings(ReportSettings, {"runs": paths, "out": str(out), **keys})
    notes: list[str] = []
    comparison, presentation = build_comparison(settings, notes)

    results = list(tables.generate_result_rows(comparison))
    images = _encode_figures(comparison, presentation, settings.top)
    texts = _format_text_files(comparison, presentation, results, notes, images)
    output_directory = Path(settings.out).expanduser()
    files: dict[str, str | bytes] = {**images, **texts}
    write_outputs(output_directory, files, obsolete=OPTIONAL_FILES - files.keys())
    return Report(output_directory, results, notes)


def build_comparison(settings: ReportSettings, notes: list[str]) -> tuple[Comparison, Presentation]:
    """Reads, names and ranks the runs. Appends every exclusion and difference to `notes`."""
    runs = read_runs(settings.runs, settings.metric, notes)
    labels = Labels(runs, settings.labels, settings.metric)
    presentation = resolve_presentation(labels, settings.order, settings.colors)
    reference = None
    if settings.reference:
        reference, *others = labels.find_methods(settings.reference, "reference")
        if others:
            raise UserError(f"reference matches several methods: {reference}; {others[0]}.")
    tasks = presentation.sort_tasks(list(dict.fromkeys(labels.tasks.values())))
    runs.sort(key=lambda run: tasks.index(labels.tasks[run]))
    all_series = build_series(runs, labels, settings.step, notes)
    comparison = compare_methods(all_series, settings.metric, reference, notes, settings.scores)
    return comparison, presentation


def _format_text_files(
    comparison: Comparison,
    presentation: Presentation,
    results: Sequence[tables.Row],
    notes: Sequence[str],
    image_names: Iterable[str],
) -> dict[str, str]:
    improvements = list(tables.generate_improvement_rows(comparison))
    files = {
        "curves.csv": format_csv(list(tables.generate_curve_rows(comparison))),
        "settings.csv": format_csv(list(tables.generate_settings_rows(comparison))),
        "marl_eval.json": json.dumps(build_marl_eval_record(comparison)),
        **format_summary_files(comparison, presentation, notes),
    }
    # The prefix stops a directory name at the start of a note from being parsed as block syntax.
    note_list = "".join(f"- Note: {escape_markdown(note)}\n" for note in notes)
    sections = ["# Report\n", INTRODUCTION + "\n", note_list, "## Summary\n", files["summary.md"]]
    for name, rows, cells in (
        ("results", results, tables.format_results(results)),
        ("improvement", improvements, [tables.format_improvement(row) for row in improvements]),
        ("runs", [], tables.format_run_lists(results)),  # results.csv already has this column.
    ):
        if cells:
            files[f"{name}.md"] = format_markdown(cells)
            files[f"{name}.tex"] = format_latex(cells, notes)
            if rows:
                files[f"{name}.csv"] = format_csv(rows)
            sections += [f"## {name.capitalize()}\n", files[f"{name}.md"]]
    sections.append("## Figures\n")
    sections += [f"![{Path(name).stem}]({name})\n" for name in image_names if name.endswith(".png")]
    return files | {"report.md": "\n".join(filter(None, sections))}


def _encode_figures(
    comparison: Comparison, presentation: Presentation, top: int
) -> dict[str, bytes]:
    with use_paper_style():
        plots = {
            stem: figures.plot_curves(comparison, top, by_time, presentation)
            for stem, by_time in (("curves_steps", False), ("curves_time", True))
        }
        if comparison.overall:
            plots["overall"] = figures.plot_overall_scores(comparison, top, presentation)
        if comparison.improvements:
            plots["improvement"] = figures.plot_improvements(comparison, top, presentation)
        encoded = [encode_figure(figure, stem) for stem, figure in plots.items()]
    return {name: data for files in encoded for name, data in files.items()}

"""Train what docs/results.md reports, then rewrite its tables and figures. It resumes."""

import argparse
import json
import os
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks.processes import ROOT, Row, call_in_subprocess
from benchmarks.study import measure
from benchmarks.study.page import write_page
from benchmarks.study.plan import CELLS, Cell, group_by_program
from hsl_jax.analysis.output_files import validate_outputs, write_outputs
from hsl_jax.errors import UserError

STAGES = ("train", "record", "draw")


def main(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.study", description=__doc__)
    add_argument = parser.add_argument
    add_argument("overrides", nargs="*", help="key=value overrides for every run")
    add_argument(
        "--stages", nargs="+", choices=STAGES, default=STAGES, help="`draw` alone needs no runs"
    )
    add_argument(
        "--match", nargs="+", default=[""], help="only runs whose names contain one of these"
    )
    add_argument("--jobs", type=int, default=1, help="programs that run at once (default: 1)")
    add_argument("--runs", type=Path, default=Path("runs/study"), help="the runs' parent directory")
    add_argument("--docs", type=Path, help="the directory of results.md (default: docs)")
    options = parser.parse_args(arguments)
    if options.overrides and options.docs is None and set(options.stages) != {"train"}:
        parser.error("docs/ shows the presets' own results. With overrides, give another --docs")
    docs_directory, runs_directory = options.docs or ROOT / "docs", str(options.runs.resolve())
    selected_cells = [
        cell for name, cell in CELLS.items() if any(text in name for text in options.match)
    ]
    if not selected_cells:
        parser.error(f"no run's name contains {' or '.join(options.match)}")
    if "draw" in options.stages and not (docs_directory / "results.md").exists():
        parser.error(f"{docs_directory} has no results.md. Copy docs/results.md there")
    if options.jobs > 1:  # Otherwise the first program preallocates most of a GPU's memory.
        os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

    def train_cells(cells: list[Cell]) -> str:
        names = [cell.name for cell in cells]
        call_in_subprocess(
            measure.train_cells,
            names=names,
            runs_directory=runs_directory,
            overrides=options.overrides,
        )
        return ", ".join(names)

    def record_cell(cell: Cell) -> Row:
        return call_in_subprocess(
            measure.record_cell, name=cell.name, runs_directory=runs_directory
        )

    records_path = docs_directory / "results.jsonl"
    if "record" in options.stages:
        validate_outputs(docs_directory, [records_path.name])
    lines = records_path.read_text().splitlines() if records_path.exists() else []
    records = {row["name"]: row for row in map(json.loads, lines)}
    # After a failure or Ctrl-C, `map` cancels the jobs that have not started.
    with ThreadPoolExecutor(options.jobs) as pool:
        if "train" in options.stages:
            print(f"Training {len(selected_cells)} runs in {runs_directory}", file=sys.stderr)
            for names in pool.map(train_cells, group_by_program(selected_cells)):
                print(f"Trained {names}", file=sys.stderr)
        if "record" in options.stages:
            for row in pool.map(record_cell, selected_cells):
                records[row["name"]] = row
                ordered = (records[name] for name in CELLS | records if name in records)
                text = "".join(json.dumps(entry, separators=(",", ":")) + "\n" for entry in ordered)
                write_outputs(docs_directory, {records_path.name: text})
    if "draw" in options.stages:
        write_page(records, docs_directory)


if __name__ == "__main__":
    try:
        main(sys.argv[1:])
    except UserError as error:
        sys.exit(f"error: {error}")

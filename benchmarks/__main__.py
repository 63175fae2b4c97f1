"""Run the benchmark suite on an idle machine. It resumes from the results already in --out."""

import argparse
import json
import os
import platform
import sys
from importlib.metadata import version
from pathlib import Path

import psutil

from benchmarks import output
from benchmarks.processes import Row, call_in_subprocess, get_backend
from benchmarks.suite import SECTIONS, Plan
from hsl_jax.analysis.output_files import validate_outputs, write_outputs
from hsl_jax.errors import UserError
from hsl_jax.storage.files import replace_non_finite


def describe_machine() -> Row:
    cpu_info = Path("/proc/cpuinfo")
    lines = cpu_info.read_text().splitlines() if cpu_info.exists() else []
    names = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    return {
        "processor": next(names, platform.machine()),
        "cores": (os.process_cpu_count() or 1),
        "memory_gb": round(psutil.virtual_memory().total / 1e9),
        "python": platform.python_version(),
        **{package: version(package) for package in ("hsl_jax", "jax", "flax", "jaxmarl")},
    }


def main(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    add_argument = parser.add_argument
    add_argument("--quick", action="store_true", help="a subset that takes under 8 minutes")
    add_argument(
        "--jaxmarl", type=Path, help="a JaxMARL checkout; without one, hsl_jax is timed alone"
    )
    add_argument(
        "--only", nargs="+", choices=SECTIONS, default=list(SECTIONS), help="sections to run"
    )
    add_argument("--match", default="", help="run only the cases whose labels contain this text")
    add_argument("--seeds", nargs="+", type=int, default=[1, 4], help="seed counts in `same_work`")
    add_argument(
        "--many-seeds", type=int, default=32, help="seeds in `scale` and on a GPU (default: 32)"
    )
    add_argument(
        "--peer-limit", type=float, default=600, help="JaxMARL's timeout in seconds to reach 80%%"
    )
    add_argument("--out", type=Path, default=Path("benchmark_results"), help="the output directory")
    options = parser.parse_args(arguments)
    if options.jaxmarl and not (options.jaxmarl / "baselines" / "QLearning").is_dir():
        parser.error(f"{options.jaxmarl} is not a JaxMARL checkout: it has no baselines/QLearning")
    validate_outputs(options.out, ["results.json", "results.png"])
    checkout = options.jaxmarl and str(options.jaxmarl.resolve())
    on_gpu = call_in_subprocess(get_backend) == "gpu"
    plan = Plan(
        options.quick, checkout, options.seeds, options.many_seeds, options.peer_limit, on_gpu
    )

    results_path, machine = options.out / "results.json", describe_machine()
    record = (
        json.loads(results_path.read_text())
        if results_path.exists()
        else {"setup": machine, "results": {}}
    )
    if record["setup"] != machine:
        parser.error(f"{results_path} comes from another machine or version. Choose another --out")

    for section in options.only:
        for labels, function, keywords in SECTIONS[section](plan):
            rows, name = record["results"].get(section, []), " ".join(map(str, labels.values()))
            if options.match in name and not any(labels.items() <= row.items() for row in rows):
                print(f"{section} {name}", file=sys.stderr)
                new_rows = call_in_subprocess(function, **keywords)
                rows += [
                    labels | row for row in (new_rows if isinstance(new_rows, list) else [new_rows])
                ]
                record["results"] |= {section: rows} if rows else {}
                text = json.dumps(replace_non_finite(record), indent=2) + "\n"
                write_outputs(options.out, {results_path.name: text})

    results = output.add_ratios(record["results"])
    caption = ", ".join(f"{key} {value}" for key, value in machine.items())
    caption += "".join(f", device {row['device']}" for row in results.get("machine", []))
    print(f"{caption}\n\n{output.format_tables(results)}")
    write_outputs(options.out, output.encode_plot(results, caption))


if __name__ == "__main__":
    try:
        main(sys.argv[1:])
    except UserError as error:
        sys.exit(f"error: {error}")

"""CPU seconds of the report and render commands, each from a cold start.

python -m benchmarks.figures [RUN_DIR to render]
"""

import json
import resource
import sys
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from jaxtyping import Float

from benchmarks.processes import Row, run_cli_command
from hsl_jax.config.load import load_config
from hsl_jax.config.schema import Config
from hsl_jax.envs.smax.maps import MAPS
from hsl_jax.storage.migrations import FORMAT_VERSION
from hsl_jax.storage.run_directory import RunFolder

METHODS = [f"algo={name}" for name in ("qmix", "vdn", "iql", "qplex", "cds")] + [
    f"algo.skills={count}" for count in range(2, 7)
]


def time_report(map_count: int = 10, seed_count: int = 32, evaluation_count: int = 101) -> Row:
    """Ten methods per map, with synthetic curves and as many columns as HSL logs."""
    rng = np.random.default_rng(0)
    extra_columns: dict[str, Any] = {f"loss_of_some_kind_{n}": rng.random() for n in range(20)}
    extra_columns["skill_share"] = rng.random((8, 4)).round(4).tolist()
    with tempfile.TemporaryDirectory() as temporary_directory:
        for name in list(MAPS)[:map_count]:
            for method in METHODS:
                midpoint = rng.uniform(0.2, 0.9) + 0.1 * rng.normal(size=seed_count)
                probability = 1 / (
                    1 + np.exp(12 * (midpoint - np.linspace(0, 1, evaluation_count)[:, None]))
                )
                overrides = method, f"env.map={name}", f"seeds={seed_count}"
                wins = rng.binomial(128, probability) / 128
                write_synthetic_run(
                    Path(temporary_directory, name, method),
                    load_config(*overrides),
                    wins,
                    extra_columns,
                )
        seconds = _measure_cpu_seconds(
            "report", f"runs={temporary_directory}", f"out={temporary_directory}/report"
        )
    return {
        "runs": map_count * len(METHODS),
        "seeds": seed_count,
        "evaluations": evaluation_count,
        "cpu_s": seconds,
    }


def time_render(run_dir: str) -> Row:
    """One episode as a GIF, with any skill figures."""
    with tempfile.TemporaryDirectory() as temporary_directory:
        overrides = f"run_dir={Path(run_dir).absolute()}", f"out={temporary_directory}/episode.gif"
        return {"cpu_s": _measure_cpu_seconds("render", *overrides)}


def write_synthetic_run(
    path: Path,
    config: Config,
    wins: Float[np.ndarray, "evaluations seeds"],
    extra: Mapping[str, Any] = {},
) -> RunFolder:
    """Evaluations are evenly spaced. NaN in `wins` is a failed seed, and returns are 10 * wins."""
    steps = np.linspace(0, config.total_steps, len(wins)).astype(int).tolist()
    run_directory = RunFolder(path)
    path.mkdir(parents=True)
    run_directory.prepare_for_training(config, evaluated_step=-1)
    run_directory.append_metrics(
        {"seed": seed, "step": step, "wall_s": 20 + step / 5000, "win_rate": score}
        | {"return": 10 * score, "failed": bool(np.isnan(score)), **extra}
        for step, scores in zip(steps, wins.tolist(), strict=True)
        for seed, score in zip(config.seed_numbers, scores, strict=True)
    )
    run_directory.write_summary({"format_version": FORMAT_VERSION, "environment": {"version": "1"}})
    return run_directory


def _measure_cpu_seconds(command: str, *overrides: str) -> float:
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    with tempfile.TemporaryDirectory() as cache_directory:
        run_cli_command(command, *overrides, cache_directory=cache_directory)
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime


if __name__ == "__main__":
    renders = {run_dir: time_render(run_dir) for run_dir in sys.argv[1:]}
    print(json.dumps({"report": time_report(), "render": renders}, indent=2))

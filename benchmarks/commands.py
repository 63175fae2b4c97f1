"""Times `python -m hsl_jax.train` as a subprocess, including its start-up."""

import os
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from benchmarks.processes import ROOT, Row, get_peak_resident_gb
from hsl_jax.storage.run_directory import RunFolder

TRAIN = [sys.executable, "-m", "hsl_jax.train"]


def time_start_up() -> Row:
    """Seconds to the first training step: cold, then with another seed and learning rate."""
    with tempfile.TemporaryDirectory() as cache_directory:
        row = {
            name: _train_until(["config=smax_mmm2", *overrides], cache_directory, lambda row: True)[
                "seconds"
            ]
            for name, overrides in (("cold_s", []), ("warm_s", ["seed=1", "lr=3e-4"]))
        }
    for name, override in (("help_s", "--help"), ("error_s", "algo.skils=3")):
        start_time = time.perf_counter()
        subprocess.run([*TRAIN, override], cwd=ROOT, capture_output=True)
        row[name] = time.perf_counter() - start_time
    return row


def measure_time_to_result(overrides: list[str], win_rate: float, metric: str = "win_rate") -> Row:
    """Seconds from the process's start, with an empty cache, to an evaluation at `win_rate`."""
    with tempfile.TemporaryDirectory() as cache_directory:
        return _train_until(overrides, cache_directory, lambda row: (row[metric] or 0) >= win_rate)


def time_default_run() -> Row:
    """Times the MMM2 preset to completion, with an empty compilation cache."""
    with tempfile.TemporaryDirectory() as temporary_directory:
        run_directory, start_time = RunFolder(Path(temporary_directory, "run")), time.perf_counter()
        _start_training(["config=smax_mmm2"], run_directory, temporary_directory).wait()
        seconds, summary = time.perf_counter() - start_time, run_directory.summary()
        assert summary is not None
        accounted_s = run_directory.metrics()[0]["wall_s"] + summary["train_s"]
    return {
        "seconds": seconds,
        "compile_s": summary["compile_s"],
        "steps_per_s": summary["steps_per_s"],
        "win_rate": summary["win_rate"],
        "peak_gb": get_peak_resident_gb(resource.RUSAGE_CHILDREN),
        # Everything but start-up and training: evaluating, logging, saving and exiting.
        "overhead": (seconds - accounted_s) / seconds,
    }


def _start_training(
    overrides: list[str], run_directory: RunFolder, cache_directory: str
) -> subprocess.Popen:
    return subprocess.Popen(
        [*TRAIN, *overrides, f"run_dir={run_directory.path}"],
        cwd=ROOT,
        env=os.environ | {"JAX_COMPILATION_CACHE_DIR": cache_directory},
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
    )


def _train_until(
    overrides: list[str], cache_directory: str, predicate: Callable[[Row], bool]
) -> Row:
    """Trains until a metrics row satisfies `predicate`. The first update follows the step-0 row."""
    with tempfile.TemporaryDirectory() as temporary_directory:
        run_directory, start_time = RunFolder(temporary_directory), time.perf_counter()
        with _start_training(overrides, run_directory, cache_directory) as process:
            while process.poll() is None:
                for row in filter(predicate, run_directory.metrics()):
                    process.kill()
                    return {"seconds": time.perf_counter() - start_time, "steps": row["step"]}
                time.sleep(0.1)
    if process.returncode:
        raise RuntimeError(f"training with {overrides} exited with status {process.returncode}")
    return {"seconds": None, "stopped_s": time.perf_counter() - start_time}

"""Times every command and the policy API on one run, for inputs that were not tuned for."""

import resource
import tempfile
import time
from pathlib import Path

import numpy as np

import hsl_jax
from benchmarks.processes import Row, get_peak_resident_gb, run_cli_command

INPUTS = {
    "1 against 1": ("env.allies={marine:1} env.enemies={zergling:1}", 20_000),
    "1 against 50": ("env.allies={stalker:1} env.enemies={zergling:50}", 10_000),
    "50 against 50": ("env.allies={marine:50} env.enemies={marine:50}", 1_000),
    "smacv2_10_units": ("env.map=smacv2_10_units", 10_000),
    "3m, 64 seeds": ("env.map=3m seeds=64", 2_000),
    "8m, buffer of 50,000": ("env.map=8m buffer_size=50000", 10_000),
}
"""Each input's overrides, and the steps per training command."""
POLICY_STEPS = 200


def time_run_lifecycle(overrides: str, step_count: int) -> Row:
    """Each command's wall time. Only `extend` has a warm compilation cache."""
    with tempfile.TemporaryDirectory() as temporary_directory:
        run_directory = Path(temporary_directory, "run")
        commands = {
            "train": f"train env=smax {overrides} run_dir={run_directory} total_steps={step_count}",
            "extend": f"train run_dir={run_directory} total_steps={2 * step_count}",
            "evaluate": f"evaluate run_dir={run_directory}",
            "render": f"render run_dir={run_directory} out={temporary_directory}/episode.gif",
            "report": f"report runs={run_directory} out={temporary_directory}/report",
        }
        row: Row = {}
        for name, command in commands.items():
            start_time = time.perf_counter()
            run_cli_command(*command.split(), cache_directory=f"{temporary_directory}/cache")
            row[f"{name}_s"] = time.perf_counter() - start_time
        summary = hsl_jax.RunFolder(run_directory).summary() or {}
        row["steps_per_s"] = summary["steps_per_s"]
        row["peak_gb"] = get_peak_resident_gb(resource.RUSAGE_CHILDREN)
        return row | _time_policy(run_directory)


def _time_policy(run_directory: Path) -> Row:
    """The time from `load_policy`, with imports, to the first action, and then per step."""
    start_time = time.perf_counter()
    policy = hsl_jax.load_policy(run_directory)
    obs, state = np.zeros((policy.spec.num_agents, policy.spec.obs_size)), policy.start()
    times = []
    for _ in range(POLICY_STEPS):
        state, decision = policy.step(state, obs)
        np.asarray(decision.action)
        times.append(time.perf_counter())
    return {
        "load_policy_s": times[0] - start_time,
        "policy_step_ms": 1000 * np.median(np.diff(times)),
    }

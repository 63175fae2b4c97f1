"""Trains the study's cells, and summarises each run directory as one record."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from benchmarks.processes import Row
from benchmarks.study.plan import CELLS, FINAL_EPISODES
from benchmarks.study.skills import probe_skills
from hsl_jax import RunFolder, UserError, evaluate_run
from hsl_jax.config.experiment_id import get_run_directory
from hsl_jax.evaluate import select_environment
from hsl_jax.sweeps.grid import train_grid
from hsl_jax.sweeps.sweep import is_finished

MAPS_NOT_IN_JAXMARL = ("MMM2", "corridor")


def train_cells(names: Sequence[str], runs_directory: str, overrides: Sequence[str]) -> None:
    """Train or resume cells that share a program."""
    configs = [CELLS[name].build_config(Path(runs_directory), *overrides) for name in names]
    for config in configs:  # Rejects a finished run that has different settings.
        RunFolder(get_run_directory(config)).validate_for_config(config)
    if unfinished := [config for config in configs if not is_finished(config)]:
        train_grid(unfinished)


def record_cell(name: str, runs_directory: str) -> Row:
    """A finished cell's curves, final scores and, for HSL, skill statistics."""
    run_directory = RunFolder(Path(runs_directory, name))
    config, summary = run_directory.config(), run_directory.summary() or {}
    if not is_finished(config):
        raise UserError(f"{run_directory.path} has not finished. Run the stage `train` first.")
    final_rows = evaluate_run(run_directory.path, FINAL_EPISODES)
    metric = CELLS[name].metric
    curves = np.full((config.seeds, -(-config.total_steps // config.eval.interval) + 1), np.nan)
    for row in run_directory.metrics():
        curves[row["seed"] - config.seed, -(-row["step"] // config.eval.interval)] = row[metric]
    # From its failure on, a seed has a win rate of 0, or the cell's lowest return.
    lowest_return = 0.0
    if metric == "win_rate":
        curves = np.round(100 * np.nan_to_num(curves)).astype(int)
    else:
        lowest_return = float(np.nanmin(curves))
        curves = np.nan_to_num(curves, nan=lowest_return).round(1)
    record: Row = {
        "name": name,
        "task": config.env.label,
        "method": CELLS[name].method,
        "device": summary["device"],
        "steps": config.total_steps,
        "interval": config.eval.interval,
        "failed_seeds": summary["failed_seeds"],
        "win_rates": [row["win_rate"] or 0 for row in final_rows],
        "returns": [
            round(lowest_return if row["failed"] else row["return"], 3) for row in final_rows
        ],
        "curves": curves.tolist(),
    }
    if config.env.name == "smax" and config.env.label not in MAPS_NOT_IN_JAXMARL:
        stock_env = select_environment(run_directory, {"env": "jaxmarl"})
        stock_rows = evaluate_run(run_directory.path, FINAL_EPISODES, stock_env)
        record["stock_win_rates"] = [row["win_rate"] or 0 for row in stock_rows]
    if config.algo.name == "hsl":
        record["skill_shares"] = [
            np.mean(row["skill_share"], axis=0).round(3).tolist() for row in final_rows
        ]
    if record["method"] == "HSL":
        record |= probe_skills(run_directory.path, FINAL_EPISODES, metric)
    return record

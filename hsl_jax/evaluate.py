"""Evaluate a run's policies on new episodes, and write evaluation.json in its directory.

python -m hsl_jax.evaluate run_dir=runs/qmix episodes=512
python -m hsl_jax.evaluate run_dir=runs/qmix checkpoint=best
python -m hsl_jax.evaluate run_dir=runs/hsl skill=all
python -m hsl_jax.evaluate run_dir=runs/qmix env=jaxmarl

An earlier result is kept as evaluation.1.json, evaluation.2.json and so on. Another checkpoint,
skill or environment has a separate file.

The env=, env.* and config= keys of training select another environment with the same agents,
observations and actions.
"""

import os
from typing import Any

from tabulate import tabulate

import hsl_jax
from hsl_jax.config.load import load_config, resolve_config, validate_settings
from hsl_jax.config.overrides import parse_overrides
from hsl_jax.inference.settings import EvaluateSettings
from hsl_jax.runtime.command_line import format_key_help, run_command
from hsl_jax.settings import EnvSettings
from hsl_jax.skills.tables import format_behaviour_table, format_seed_table
from hsl_jax.storage.evaluations import get_evaluation_path
from hsl_jax.storage.files import Record
from hsl_jax.storage.run_directory import RunFolder

COLUMN_FORMATS = {
    "seed": "d",
    "step": "d",
    "episodes": "d",
    "win_rate": ".1%",
    "return": ".3f",
    "episode_length": ".1f",
}


def main(arguments: list[str]) -> int:
    overrides = parse_overrides(arguments)
    env_keys = [key for key in overrides if key.partition(".")[0] in ("env", "config")]
    env_overrides = {key: overrides.pop(key) for key in env_keys}
    settings = validate_settings(EvaluateSettings, overrides)
    run_directory = RunFolder(settings.run_dir)
    env = select_environment(run_directory, env_overrides)

    checkpoint, skill = settings.checkpoint, settings.skill
    if skill == "all":
        rows = hsl_jax.analyze_skills(settings.run_dir, settings.episodes, env, checkpoint)
        output_path = get_evaluation_path(run_directory, env, checkpoint, prefix="skills")
        print_skill_tables([row for row in rows if not row["failed"]])
    else:
        rows = hsl_jax.evaluate_run(settings.run_dir, settings.episodes, env, checkpoint, skill)
        output_path = get_evaluation_path(run_directory, env, checkpoint, skill)
        names = [name for name in COLUMN_FORMATS if name != "step" or checkpoint != "last"]
        table = {name: [row[name] for row in rows] for name in names}
        print(tabulate(table, "keys", floatfmt=[COLUMN_FORMATS[n] for n in names], missingval="-"))
    path = os.fsencode(output_path).decode(errors="backslashreplace")
    print(f"Evaluated on {env.label}. Wrote {path}")
    failed_seeds = [row["seed"] for row in rows if row["failed"]]
    if failed_seeds:
        print(f"Seeds {failed_seeds} failed in training.")
    return 1 if failed_seeds else 0


def print_skill_tables(rows: list[Record]) -> None:
    if rows:
        print(format_seed_table(rows))
        print(f"\nSeed {rows[0]['seed']}: what each skill does in the same states of a unit type.")
        print(format_behaviour_table(rows[0]))


def select_environment(run_directory: RunFolder, overrides: dict[str, Any]) -> EnvSettings:
    """The run's environment with `overrides` applied, or the other environment that they name."""
    stored = resolve_config(run_directory.config()).env
    name = overrides.pop("env", overrides.pop("env.name", stored.name))
    if "config" in overrides:
        return load_config(**overrides).env
    if name == stored.name:
        return load_config(env=stored.model_dump(mode="json"), **overrides).env
    if (stored.name, name) == ("smax", "jaxmarl") and "env.task" not in overrides:
        same_map = {"env.task": "HeuristicEnemySMAX", "env.options.scenario": stored.label}
        overrides = same_map | overrides
    return load_config(env=name, **overrides).env


if __name__ == "__main__":
    run_command(main, lambda: f"{__doc__}\nKeys:\n{format_key_help(EvaluateSettings)}")

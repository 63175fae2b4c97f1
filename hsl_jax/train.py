"""Train, resume or extend a run.

python -m hsl_jax.train config=smax_mmm2
python -m hsl_jax.train config=smax_6h_vs_8z algo=qmix seeds=32 run_dir=runs/qmix
python -m hsl_jax.train env=smax env.map=2s3z total_steps=5e5
python -m hsl_jax.train run_dir=runs/qmix total_steps=2e6

Commas make a sweep. Float keys share one compiled program; any other needs --multirun.

python -m hsl_jax.train config=smax_mmm2 algo.beta_m=0.01,0.1 lr=5e-4,1e-3 run_dir=runs/grid
python -m hsl_jax.train --multirun config=smax_mmm2,smax_corridor algo=hsl,qmix run_dir=runs/all
"""

import textwrap

import hsl_jax
from hsl_jax.config.layers import list_choices
from hsl_jax.config.schema import Config
from hsl_jax.registry import ALGORITHMS, ENVIRONMENTS
from hsl_jax.runtime.command_line import format_key_help, run_command
from hsl_jax.storage.run_directory import Record
from hsl_jax.sweeps.sweep import is_sweep, run_sweep


def format_usage() -> str:
    groups = {"config": list_choices("config"), "algo": ALGORITHMS, "env": ENVIRONMENTS}
    choices = "\n".join(
        textwrap.fill(
            f"{key}: {', '.join(names)}", 100, initial_indent="  ", subsequent_indent="    "
        )
        for key, names in groups.items()
    )
    return (
        f"{__doc__}\nChoices:\n{choices}\n\nKeys:\n{format_key_help(Config)}\n\n"
        "Add dry_run=true to see every value, with the algo.* and env.* keys."
    )


def main(arguments: list[str]) -> int:
    if is_sweep(arguments):
        return max([report_outcome(summary) for summary in run_sweep(*arguments)])
    config = hsl_jax.load_config(*arguments)
    summary = hsl_jax.run_training(config)
    return 0 if config.dry_run else report_outcome(summary)


def report_outcome(summary: Record) -> int:
    """Print how a run ended, and return its exit status."""
    if summary["status"] in ("dry run", "not started", "unfinished"):
        print(f"# {summary['run_dir']}: {summary['status']}")
        return 0 if summary["status"] == "dry run" else 1
    results = [f"win rate {summary['win_rate']:.1%}"] if summary.get("win_rate") is not None else []
    results += [f"return {summary['return']:.4g}"] if summary.get("return") is not None else []
    if results:
        print(f"{summary['run_dir']}: median {', '.join(results)} at step {summary['step']:,}")
    if summary.get("failed_seeds"):
        print(
            f"Seeds {summary['failed_seeds']} failed in {summary['run_dir']}: "
            "their parameters became NaN or infinite."
        )
        return 1
    return 0


if __name__ == "__main__":
    run_command(main, format_usage)

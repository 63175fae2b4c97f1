"""HSL and its baselines as one compiled JAX trainer. docs/api.md describes these names."""

import importlib
from typing import Any

# Imported on first use, so that --help and simulator workers do not wait for JAX.
_MODULES = {
    "Config": "hsl_jax.config.schema",
    "Interrupted": "hsl_jax.runtime.signals",
    "Policy": "hsl_jax.inference.policy",
    "RunFolder": "hsl_jax.storage.run_directory",
    "UserError": "hsl_jax.errors",
    "analyze_skills": "hsl_jax.skills.analysis",
    "evaluate_run": "hsl_jax.inference.evaluation",
    "load_config": "hsl_jax.config.load",
    "load_policy": "hsl_jax.inference.policy",
    "render_run": "hsl_jax.rendering.render",
    "roll_out_episodes": "hsl_jax.inference.rollouts",
    "run_sweep": "hsl_jax.sweeps.sweep",
    "run_training": "hsl_jax.runs.training",
    "write_report": "hsl_jax.analysis.report",
}
__all__ = list(_MODULES)


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'hsl_jax' has no attribute '{name}'")
    return getattr(importlib.import_module(_MODULES[name]), name)

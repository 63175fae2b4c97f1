"""Reduces the package's skill analysis to the fields of a study record."""

from pathlib import Path

from hsl_jax import analyze_skills


def probe_skills(run_dir: Path, episode_count: int, metric: str) -> dict[str, list]:
    """For each seed that did not fail: how often skills change actions, and forced scores."""
    rows = [row for row in analyze_skills(run_dir, episode_count) if not row["failed"]]
    return {
        "changed_actions": [round(row["changed_actions"], 3) for row in rows],
        f"forced_{metric}s": [row[f"forced_{metric}s"] for row in rows],
    }

"""Formats the rows of `analyze_skills` for a terminal."""

import statistics
from collections.abc import Sequence

from tabulate import tabulate

from hsl_jax.storage.files import Record

MAX_BEHAVIOUR_COLUMNS = 10


def format_seed_table(rows: Sequence[Record]) -> str:
    """One line for each seed, then the medians. Scores are win rates, or else returns."""
    has_wins = rows[0]["win_rate"] is not None
    key, score_format = ("win_rate", ".1%") if has_wins else ("return", ".3f")
    columns = {
        "skills in use": ([row["skills_in_use"] for row in rows], ".2f"),
        "set by type": ([row["type_information"] for row in rows], ".0%"),
        "actions changed": ([row["changed_actions"] for row in rows], ".1%"),
        key: ([row[key] for row in rows], score_format),
        "best alone": ([max(row[f"forced_{key}s"]) for row in rows], score_format),
        "worst alone": ([min(row[f"forced_{key}s"]) for row in rows], score_format),
    }
    table = {"seed": [*(row["seed"] for row in rows), "median"]}
    table |= {name: [*values, _compute_median(values)] for name, (values, _) in columns.items()}
    formats = ["", *(number_format for _, number_format in columns.values())]
    return tabulate(table, "keys", floatfmt=formats, missingval="-")


def format_behaviour_table(row: Record) -> str:
    """One seed's most frequent behaviours, for each unit type under each skill."""
    groups = row["unit_types"]
    totals = {
        name: sum(sum(group["behaviours"][name]) for group in groups.values())
        for name in next(iter(groups.values()))["behaviours"]
    }
    frequent = sorted(totals, key=totals.__getitem__, reverse=True)[:MAX_BEHAVIOUR_COLUMNS]
    names = [name for name, total in totals.items() if total and name in frequent]
    lines = [
        [unit_type, skill, share, *(group["behaviours"][name][skill] for name in names)]
        for unit_type, group in groups.items()
        for skill, share in enumerate(group["skill_share"])
    ]
    return tabulate(lines, ["unit type", "skill", "selected", *names], floatfmt=".1%")


def _compute_median(values: Sequence[float | None]) -> float | None:
    numbers = [value for value in values if value is not None]
    return statistics.median(numbers) if numbers else None

"""The study's runs, and the comparisons in each of its tables."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Literal, NamedTuple

from hsl_jax import Config, load_config
from hsl_jax.analysis.naming import group_by
from hsl_jax.config.experiment_id import get_experiment_fields, get_hyperparameters

SEED_COUNTS = {
    "mmm2": 5,
    "6h_vs_8z": 5,
    "5m_vs_6m": 5,
    "3s5z_vs_3s6z": 5,
    "27m_vs_30m": 3,
    "corridor": 3,
}
"""Each map's number of seeds, from 0, for HSL and QMIX."""
STEP_BUDGETS = {"mmm2": "total_steps=250_000", "6h_vs_8z": "total_steps=200_000"}
"""The maps that converge well before their preset's `total_steps`."""
BASELINES = ("qplex", "rode", "roma", "cds", "hsd")
FINAL_EPISODES = 256
COMMON_OVERRIDES = ("precision=float32", "checkpoint.keep_replay=false")

DIVERSITY_TASKS = {
    "pacmen_tiny": "config=pacmen",
    "pacmen_large": "config=pacmen env.size=large",
    "gobigger": "config=jax_gobigger_3v3",
    "gobigger_thorn": "config=jax_gobigger_3v3_thorn",
}
"""The tasks that are scored by return, each with 5 seeds of HSL, QMIX and CDS."""

ABLATION_OVERRIDES = "config=smax_6h_vs_8z algo=hsl seeds=5 total_steps=150_000"
ABLATIONS = {
    "HSL": "",
    "No policy bonus": "algo.beta_m=0",
    "No selector bonus": "algo.beta_s=0",
    "Fixed skill vectors": "algo.encoder_steps=0",
    "Random selector": "algo.random_skill=1",
}
SKILL_COUNTS = {"HSL": "", **{f"K={count}": f"algo.skills={count}" for count in (1, 2, 6, 12)}}

COLLECTION_OVERRIDES = "config=smax_6h_vs_8z algo=qmix seeds=5 total_steps=200_000"
COLLECTION_VARIANTS = {
    "QMIX": "",
    "Whole episodes": "sequence_length=null",
    "Mixed precision": "precision=mixed",
}


class Cell(NamedTuple):
    """One method on one map."""

    group: str
    method: str
    overrides: str
    metric: Literal["win_rate", "return"] = "win_rate"

    @property
    def name(self) -> str:
        return f"{self.group}/{self.method.lower().replace(' ', '_')}"

    def build_config(self, runs_directory: Path, *extra_overrides: str) -> Config:
        overrides = (*COMMON_OVERRIDES, *self.overrides.split(), *extra_overrides)
        return load_config(*overrides, run_dir=runs_directory / self.name)


def _make_algorithm_cells(task: str, *others: str) -> list[Cell]:
    seeds = dict.fromkeys(("hsl", "qmix"), SEED_COUNTS[task]) | dict.fromkeys(others, 3)
    common = f"config=smax_{task} {STEP_BUDGETS.get(task, '')}"
    return [
        Cell(task, algo.upper(), f"{common} algo={algo} seeds={count}")
        for algo, count in seeds.items()
    ]


def _make_variant_cells(group: str, common: str, changes: Mapping[str, str]) -> list[Cell]:
    return [Cell(group, method, f"{common} {change}".strip()) for method, change in changes.items()]


def _make_diversity_cells(task: str) -> list[Cell]:
    return [
        Cell(task, algo.upper(), f"{DIVERSITY_TASKS[task]} algo={algo} seeds=5", "return")
        for algo in ("hsl", "qmix", "cds")
    ]


TABLES = {
    "diversity": [_make_diversity_cells(task) for task in DIVERSITY_TASKS],
    "qmix": [_make_algorithm_cells(task) for task in SEED_COUNTS],
    "baselines": [_make_algorithm_cells(task, *BASELINES) for task in ("mmm2", "6h_vs_8z")],
    "ablations": [_make_variant_cells("ablations", ABLATION_OVERRIDES, ABLATIONS)],
    "skill_counts": [_make_variant_cells("ablations", ABLATION_OVERRIDES, SKILL_COUNTS)],
    "collection": [_make_variant_cells("6h_vs_8z", COLLECTION_OVERRIDES, COLLECTION_VARIANTS)],
}
"""Each table's comparisons. The first cell of a comparison is its reference."""
CELLS = {cell.name: cell for table in TABLES.values() for cells in table for cell in cells}


def group_by_program(cells: Iterable[Cell]) -> list[list[Cell]]:
    """Groups the cells that differ only in float keys, and so share a compiled program."""

    def get_static_fields(cell: Cell) -> str:
        config = cell.build_config(Path())
        return repr(
            (cell.group, get_experiment_fields(config) | dict.fromkeys(get_hyperparameters(config)))
        )

    return list(group_by(cells, get_static_fields).values())

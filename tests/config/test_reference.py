"""The generated reference of config keys."""

from pathlib import Path

import pytest

from hsl_jax import load_config
from hsl_jax.config.reference import format_reference

PAGE = Path(__file__).parents[2] / "docs/config_reference.md"


def test_reference_page_is_current():
    assert PAGE.read_text(encoding="utf-8") == format_reference(), (
        "run: python -m hsl_jax.config.reference > docs/config_reference.md"
    )


@pytest.mark.parametrize(
    ("column", "overrides"),
    [(2, ["recipe=paper"]), (3, ["recipe=tuned"]), (4, ["recipe=tuned", "sequence_length=null"])],
)
def test_documented_defaults_equal_loaded_values(column, overrides):
    table = format_reference().split("## Core keys")[1].split("## Recipes")[0]
    rows = [line.replace("`", "").split(" | ") for line in table.strip().splitlines()[2:]]
    documented = [f"{row[0][2:]}={row[column]}" for row in rows if row[column]]
    assert len(documented) > 35
    task = "env=tests.games.Noise", "algo=vdn"  # no YAML layer applies to it
    assert load_config(*task, *documented) == load_config(*task, *overrides)

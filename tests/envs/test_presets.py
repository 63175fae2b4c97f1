"""The presets of the paper's eleven tasks, and the adapters' stored settings."""

import json

import pytest

from hsl_jax.config.experiment_id import diff_configs
from hsl_jax.config.load import load_config


@pytest.mark.parametrize(
    ("preset", "table_2", "anneal_steps"),
    [
        ("smac_mmm2", (4, 0.01, 0.1, 1, -0.1), 50_000),
        ("smac_3s5z_vs_3s6z", (4, 0.01, 0.01, 1, -0.1), 500_000),
        ("smac_27m_vs_30m", (3, 0.01, 0.1, 1, -0.1), 50_000),
        ("smac_corridor", (3, 0.01, 1, 1, 0.1), 50_000),
        ("smac_6h_vs_8z", (3, 0.01, 0.1, 1, -0.1), 500_000),
        ("smac_5m_vs_6m", (3, 0.01, 0.1, 1, -0.1), 50_000),
        ("grf_3_vs_1_with_keeper", (3, 0.1, 1, 1, 1), 50_000),
        ("grf_counterattack_hard", (4, 0.1, 0.1, 1, 0.1), 50_000),
        ("grf_corner", (5, 0.1, 1, 1, 0.01), 50_000),
        ("gobigger_3v3", (3, 0.1, 1, 0.1, 1), 500_000),
        ("gobigger_3v3_thorn", (3, 0.1, 1, 0.1, 0.1), 500_000),
    ],
)
def test_preset_matches_the_paper(preset, table_2, anneal_steps):
    config = load_config(config=preset)
    algo = config.algo
    assert (config.recipe, config.env.label) == ("paper", preset)
    assert (algo.skills, algo.beta_s, algo.beta_m, algo.alpha_1, algo.alpha_2) == table_2
    assert (config.epsilon.anneal_steps, config.reward_scale) == (anneal_steps, 1)
    assert config.bootstrap_timeouts == preset.startswith("gobigger")


def test_worker_settings_are_not_experiment_fields():
    changed = load_config(
        "config=grf_corner", "env.workers=3", "env.timeout_s=5", "env.max_steps=9"
    )
    assert diff_configs(load_config("config=grf_corner"), changed) == {"env.max_steps": (150, 9)}


@pytest.mark.parametrize("name", ["jaxmarl", "pettingzoo"])
def test_stored_config_without_version_has_version_1(tmp_path, name):
    config = load_config(f"env={name}")
    stored = config.model_dump(mode="json", exclude={"env": {"version"}})
    (tmp_path / "config.yaml").write_text(json.dumps(stored))
    assert (config.env.version, load_config(run_dir=str(tmp_path)).env.version) == (2, 1)

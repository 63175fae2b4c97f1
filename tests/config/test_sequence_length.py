"""Which configs train on sequences, and which keep whole episodes."""

import pytest

from hsl_jax import UserError, load_config
from hsl_jax.algorithms.qmix import QMIX
from hsl_jax.config.experiment_id import diff_configs
from hsl_jax.config.load import format_yaml
from hsl_jax.registry import ALGORITHMS
from hsl_jax.sweeps.sweep import parse_sweep


class CustomLosses(QMIX):
    def losses(self, *arguments):
        return super().losses(*arguments)


class OptedIn(CustomLosses):
    supports_sequences = True


@pytest.mark.parametrize("name", [*ALGORITHMS, f"{__name__}.OptedIn"])
def test_tuned_recipe_uses_sequences(name):
    assert load_config("config=smax_mmm2", algo=name).sequence_length == 16


@pytest.mark.parametrize(
    "overrides",
    [
        "config=smax_mmm2 recipe=paper",
        "config=grf_corner recipe=tuned",
        f"config=smax_mmm2 algo={__name__}.CustomLosses",
    ],
)
def test_unsupported_configs_default_to_whole_episodes(overrides):
    assert load_config(*overrides.split()) == load_config(*overrides.split(), sequence_length=None)


def test_subclass_resets_reads_next_obs():
    assert not QMIX.reads_next_obs and OptedIn.reads_next_obs


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("config=grf_corner sequence_length=16", "env=grf runs on the host"),
        (f"algo={__name__}.CustomLosses sequence_length=16", "does not set supports_sequences"),
        ("sequence_length=1", "greater than or equal to 2"),
        ("sequence_length=5000", "less than or equal to 1024"),
    ],
)
def test_unsupported_sequence_length_is_rejected(overrides, message):
    with pytest.raises(UserError, match=message):
        load_config(*overrides.split())


def test_stored_config_without_sequence_length_uses_whole_episodes(tmp_path):
    expected = load_config("config=smax_6h_vs_8z", "sequence_length=null")
    (tmp_path / "config.yaml").write_text(
        format_yaml(expected).replace("sequence_length: null\n", "")
    )
    for actual in (
        load_config(run_dir=tmp_path),
        load_config("config=smax_6h_vs_8z", run_dir=tmp_path),
        load_config(config=tmp_path / "config.yaml"),
    ):
        assert diff_configs(actual, expected) == {}


def test_stored_sweep_keeps_whole_episodes(tmp_path):
    overrides = ["config=smax_mmm2", "lr=0.1,0.2", f"run_dir={tmp_path}"]
    expected = parse_sweep([*overrides, "sequence_length=null"]).build_cells([])
    assert parse_sweep(overrides).build_cells([]) != expected
    (tmp_path / "lr=0.2").mkdir()
    (tmp_path / "lr=0.2" / "config.yaml").write_text(format_yaml(expected[1]))
    assert parse_sweep(overrides).build_cells([]) == expected


def test_override_takes_precedence_over_whole_episode_preset(tmp_path):
    assert load_config("config=smax_5m_vs_6m").sequence_length is None
    overridden = load_config("config=smax_5m_vs_6m", "sequence_length=16")
    assert (overridden.sequence_length, overridden.batch_size, overridden.gamma) == (16, 32, 0.999)
    (tmp_path / "config.yaml").write_text(format_yaml(overridden))
    assert diff_configs(load_config("config=smax_5m_vs_6m", run_dir=tmp_path), overridden) == {}

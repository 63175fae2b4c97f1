"""A subclass of a built-in algorithm or environment inherits its parent's YAML layers."""

import pytest

from hsl_jax import load_config
from hsl_jax.algorithms.hsl import HSL
from hsl_jax.algorithms.qmix import VDN
from hsl_jax.algorithms.roma import ROMA
from hsl_jax.config.experiment_id import diff_configs
from hsl_jax.config.load import format_yaml, read_stored_config, resolve_config
from hsl_jax.config.schema import NetworkSettings
from hsl_jax.envs.smax import Smax
from hsl_jax.settings import AlgoSettings


class SameHsl(HSL):
    pass


class SameRoma(ROMA):
    pass


class SameSmax(Smax):
    pass


class SixSkillSettings(HSL.settings_class):
    skills: int = 6


class SixSkills(SameHsl):
    settings_class = SixSkillSettings


class UnrelatedSettings(HSL):
    settings_class = AlgoSettings


class VersionedSettings(Smax.settings_class):
    stored_defaults = {"rules": 1}  # noqa: RUF012
    rules: int = 2


class VersionedSmax(Smax):
    settings_class = VersionedSettings


class NestedSettings(AlgoSettings):
    network: NetworkSettings


class Nested(VDN):
    settings_class = NestedSettings


@pytest.mark.parametrize("recipe", ["paper", "tuned"])
@pytest.mark.parametrize(
    ("key", "parent", "subclass"),
    [("algo", "hsl", "SameHsl"), ("algo", "roma", "SameRoma"), ("env", "smax", "SameSmax")],
)
def test_subclass_differs_from_parent_only_in_name(recipe, key, parent, subclass):
    overrides = "config=smax_mmm2", f"recipe={recipe}"
    expected = load_config(*overrides, f"{key}={parent}")
    actual = load_config(*overrides, f"{key}={__name__}.{subclass}")
    assert diff_configs(expected, actual).keys() == {f"{key}.name"}


def test_redeclared_default_takes_precedence_over_inherited_value():
    settings = load_config("config=smax_mmm2", "recipe=paper", f"algo={__name__}.SixSkills").algo
    assert (settings.skills, settings.alpha_2) == (6, -0.1)


def test_keys_missing_from_subclass_settings_are_not_inherited():
    name = f"{__name__}.UnrelatedSettings"
    assert load_config("config=smax_mmm2", algo=name).algo.model_dump() == {"name": name}


def test_nested_settings_of_outside_class_are_merged_by_key():
    config = load_config(
        f"algo={__name__}.Nested", "algo.network.hidden=8", "algo.network={hypernet:4}"
    )
    assert (config.algo.network.hidden, config.algo.network.hypernet) == (8, 4)


def test_run_stored_without_inherited_values_keeps_them(tmp_path):
    overrides = "config=smax_mmm2", f"algo={__name__}.SameHsl", "sequence_length=null"
    inherited = load_config(*overrides)
    stored = inherited.model_copy(update={"algo": HSL.settings_class(name=inherited.algo.name)})
    assert diff_configs(stored, inherited)
    (tmp_path / "config.yaml").write_text(format_yaml(stored))
    for resumed in (load_config(run_dir=tmp_path), load_config(*overrides, run_dir=tmp_path)):
        assert diff_configs(stored, resumed) == {}


def test_key_missing_from_stored_config_takes_stored_default(tmp_path):
    overrides = [f"env={__name__}.VersionedSmax", "algo=vdn"]
    path = tmp_path / "config.yaml"
    path.write_text(format_yaml(load_config(*overrides)).replace("  rules: 2\n", ""))
    for resumed in (
        load_config(run_dir=tmp_path),
        load_config(*overrides, run_dir=tmp_path),
        load_config(config=path),
        resolve_config(read_stored_config(tmp_path)),
    ):
        assert diff_configs(resumed, load_config(*overrides)) == {"env.rules": (None, 2)}
        assert resumed.env.rules == 1

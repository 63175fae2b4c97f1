"""The configs of on-policy algorithms."""

import pytest

from hsl_jax import UserError, load_config
from hsl_jax.config.experiment_id import flatten_keys
from hsl_jax.config.layers import list_choices
from hsl_jax.config.load import format_yaml
from hsl_jax.sweeps.sweep import parse_sweep

NAMES = ["pqn_vdn", "ippo", "mappo"]
# JaxMARL's SMAX configs at commit 3ba06c2. A batch is num_envs over its number of minibatches.
ROLLOUT = {"num_envs": 128, "sequence_length": 128, "algo.epochs": 4, "gamma": 0.99}
ROLLOUT |= {"lr_decay.steps": 1e7, "lr_decay.final_scale": 0, "algo.last_action": False}
PPO = ROLLOUT | {"batch_size": 32, "td_lambda": 0.95, "max_grad_norm": 0.25, "reward_scale": 1}
PPO |= {"network.hidden": 128, "optimizer": "adam", "algo.value_weight": 0.5}
PPO |= {"algo.agent_ids": False, "algo.head_layers": 1}
PQN = ROLLOUT | {"batch_size": 8, "td_lambda": 0.85, "max_grad_norm": 1, "reward_scale": 10}
PQN |= {"network.hidden": 512, "optimizer": "radam", "lr": 2.5e-4, "algo.layers": 2}
PQN |= {"epsilon.anneal_steps": 1e6, "epsilon.end": 0.01, "algo.agent_ids": True}
JAXMARL_SETTINGS = {
    "pqn_vdn": PQN | {"algo.advantage_scale": None, "algo.stored_targets": False},
    "ippo": PPO
    | {"lr": 4e-3, "algo.clip": 0.05, "algo.value_clip": 0.05, "algo.entropy_weight": 0.01},
    "mappo": PPO
    | {"lr": 2e-3, "algo.clip": 0.2, "algo.value_clip": 0.2, "algo.entropy_weight": 0}
    | {"algo.critic_per_agent": True},
}


@pytest.mark.parametrize("name", NAMES)
def test_paper_recipe_has_jaxmarl_settings(name):
    config = load_config("config=smax_6h_vs_8z", "recipe=paper", algo=name)
    values, expected = flatten_keys(config.model_dump()), JAXMARL_SETTINGS[name]
    assert {key: values[key] for key in expected} == expected


@pytest.mark.parametrize("name", NAMES)
def test_no_preset_applies_its_off_policy_schedule(name):
    schedules = {}
    for preset in list_choices("config"):
        config = load_config(config=preset, algo=name, recipe="tuned")
        schedule = config.num_envs, config.batch_size, config.lr, config.td_lambda
        assert schedules.setdefault(config.sequence_length, schedule) == schedule
        assert config.sequence_length or not preset.startswith("smax")
    assert len(schedules) == 2


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("algo=mappo replay_ratio=32", "does not use replay_ratio. Remove it, or set algo.epochs"),
        ("algo=ippo epsilon.end=0.1 buffer_size=99", "does not use buffer_size, epsilon"),
        ("algo=pqn_vdn target.tau=1", "does not use target"),
        ("algo=pqn_vdn network.mixer_embed=8", "does not use network.mixer_embed"),
        ("algo=mappo num_envs=12 batch_size=8", "num_envs=12 must be a multiple of batch_size=8"),
    ],
)
def test_keys_without_effect_are_rejected(overrides, message):
    with pytest.raises(UserError, match=message):
        load_config(*overrides.split())


def test_grid_over_a_key_without_effect_is_rejected():
    with pytest.raises(UserError, match="does not use replay_ratio"):
        parse_sweep(["algo=mappo", "replay_ratio=1,2"]).build_cells([])


def test_stored_config_omits_unused_keys_and_loads_again(tmp_path):
    config = load_config("config=smax_mmm2", "algo=mappo", "num_envs=8192", run_dir=tmp_path)
    text = format_yaml(config)
    assert [key for key in ("buffer_size", "epsilon", "target", "hypernet") if key in text] == []
    (tmp_path / "config.yaml").write_text(text)
    assert load_config(run_dir=tmp_path) == config

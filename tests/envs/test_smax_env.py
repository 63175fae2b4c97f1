"""Settings, frames, random draws and the environment protocol."""

import jax
import numpy as np
import pytest
from pydantic import ValidationError

from hsl_jax.envs.smax import SmaxSettings
from hsl_jax.envs.smax.maps import MAPS
from hsl_jax.envs.smax.sampling import sample_uniform_pairs
from tests.envs.smax_helpers import make_smax, sample_initial_states

ENEMIES = {"enemies": {"zealot": 3}}
EDGE_CASES = [
    {"allies": {"marine": 1}, "enemies": {"zealot": 1}},
    {"allies": {"marine": 4, "medivac": 2}, "enemies": {"zealot": 1}},
    {"allies": {"zealot": 1}, "enemies": {"marine": 4, "medivac": 2}},
    {"allies": {"hydralisk": 100}, "enemies": {"stalker": 99, "medivac": 1}},
]


@pytest.mark.parametrize(
    ("fields", "label"),
    [
        ({}, "2s3z"),
        ({"map": "mmm2"}, "MMM2"),
        (
            {"allies": {"Medivac": 1, "zealot": 0, "marine": 4}} | ENEMIES,
            "4marine1medivac_vs_3zealot",
        ),
    ],
)
def test_settings_are_normalised_and_round_trip(fields, label):
    settings = SmaxSettings(**fields)
    assert settings.label == label
    assert SmaxSettings(**settings.model_dump()) == settings


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"map": "coridor"}, "Did you mean 'corridor'"),
        ({"allies": {"marin": 1}} | ENEMIES, "Did you mean 'marine'"),
        ({"allies": {"marine": 1}, "map": "3m"} | ENEMIES, "env.map=null"),
        ({"allies": {"marine": 1}}, "env.enemies"),
        (ENEMIES, "env.allies"),
        ({"allies": {"medivac": 2}} | ENEMIES, "only medivacs"),
        ({"allies": {}} | ENEMIES, "1 to 100 units, not 0"),
        ({"allies": {"marine": 101}} | ENEMIES, "1 to 100 units, not 101"),
        *(
            ({"allies": {"marine": bad}} | ENEMIES, "non-negative integer")
            for bad in (-1, 1.5, "x")
        ),
        ({"allies": {"marine": True}} | ENEMIES, "takes a number"),
        ({"allies": "marine"} | ENEMIES, "expected an army such as"),
        ({"map": "3m", "version": 2}, "latest version of this map's rules is 1, not 2"),
        ({"map": "corridor", "version": 3}, "latest version of this map's rules is 2, not 3"),
        ({"map": "coridor", "version": 2}, "Did you mean 'corridor'"),
        ({"won_battle_bonus": -1}, "greater than or equal to 0"),
    ],
)
def test_invalid_settings_give_one_line_error(fields, message):
    with pytest.raises(ValidationError) as raised:
        SmaxSettings(**fields)
    (error,) = raised.value.errors()
    assert message in error["msg"]
    assert "\n" not in error["msg"]


@pytest.mark.parametrize("settings", [{"map": name} for name in MAPS] + EDGE_CASES[1:3], ids=str)
def test_frame_size_and_observation_shapes(settings):
    env = make_smax(**settings)
    spec, keys = env.spec, jax.random.split(jax.random.key(0), 3)
    frame = jax.eval_shape(env.reset, keys, np.ones(3, bool))[1]
    leaves = jax.tree.leaves(frame)
    assert {leaf.shape[0] for leaf in leaves} == {3}
    frame_bytes = sum(leaf.size * leaf.dtype.itemsize for leaf in leaves)
    assert frame_bytes == 3 * env.map.num_units * (17 + env.map.randomised)
    observation = jax.eval_shape(env.observe, frame)
    assert observation.obs.shape == (3, spec.num_agents, spec.obs_size)
    assert observation.state.shape == (3, spec.state_size) == (3, *env.state_scale.shape)
    assert observation.available.shape == (3, spec.num_agents, spec.num_actions)


@pytest.mark.parametrize("name", ["MMM2", "corridor", "smacv2_5_units"])
def test_zero_frame_decodes_to_dead_agents(name):
    env = make_smax(map=name)
    shapes = jax.eval_shape(env.reset, jax.random.split(jax.random.key(0)), np.ones(2, bool))[1]
    frame = jax.tree.map(lambda leaf: np.zeros(leaf.shape, leaf.dtype), shapes)
    observation = jax.device_get(jax.jit(env.observe)(frame))
    assert not observation.obs.any() and not observation.alive.any()
    assert np.isfinite(observation.state).all()
    assert (observation.available == np.eye(env.spec.num_actions)[4]).all()


@pytest.mark.parametrize(
    "settings",
    [{"map": "MMM2"}]
    + [
        pytest.param(settings, marks=pytest.mark.slow)
        for settings in [{"map": "corridor"}, {"map": "smacv2_5_units"}, *EDGE_CASES[:3]]
    ],
    ids=str,
)
def test_episode_depends_only_on_its_key_under_vmap(settings):
    env = make_smax(**settings)

    def compute_state(keys):
        active = np.ones(len(keys), bool)
        east = np.ones((len(keys), env.spec.num_agents), np.int32)
        state = jax.lax.fori_loop(
            0, 5, lambda _, b: env.step(b, east, keys, active)[0], env.reset(keys, active)[0]
        )
        return env.observe(state.to_frame()).state * env.state_scale[None]

    keys = jax.random.split(jax.random.key(0), 6)
    with jax.numpy_rank_promotion("raise"):
        batched = np.asarray(jax.jit(compute_state)(keys))
        vmapped = np.asarray(jax.jit(jax.vmap(compute_state))(keys[::-1].reshape(3, 2)))
    np.testing.assert_allclose(vmapped.reshape(6, -1)[::-1], batched, atol=1e-3)
    assert np.abs(batched).max() <= 1
    assert not np.allclose(batched[0], batched[1], atol=1e-3)


@pytest.mark.slow
def test_largest_armies_spawn_inside_the_map():
    state = sample_initial_states(make_smax(**EDGE_CASES[-1]), 64)
    assert np.abs(np.stack([state.x, state.y]) - 16).max() < 15


def test_samples_are_uniform_and_independent():
    sample_pairs = jax.jit(sample_uniform_pairs, static_argnums=1)
    first, second = np.asarray(sample_pairs(jax.random.split(jax.random.key(0), 8000), 2))
    assert min(first.min(), second.min()) > 0 and max(first.max(), second.max()) < 1
    for other in (second[0], first[1]):
        counts = np.histogram2d(first[0], other, bins=4, range=[(0, 1)] * 2)[0]
        assert np.abs(counts - 500).max() < 90

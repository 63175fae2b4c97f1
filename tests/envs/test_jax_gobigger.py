"""The JAX GoBigger's invariants, capacities and sampling. They need no real game."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from scipy import stats

from hsl_jax import load_config
from hsl_jax.envs.gobigger import slots
from hsl_jax.envs.gobigger.frame import RESOLUTION, decode_frame, take_snapshot
from hsl_jax.envs.gobigger.rules import sample_step_noise, simulate_step
from hsl_jax.envs.gobigger.state import MAX_SPORES
from hsl_jax.rendering.gobigger import GoBiggerScene
from hsl_jax.rendering.recording import RecordedEpisode
from tests.envs.gobigger_oracle import find_mismatches
from tests.envs.helpers import build_environment, make_keys
from tests.envs.smax_helpers import use_accelerator_formulations
from tests.support import make_trainer

BATCH_SIZE, EJECT_RIGHT, STOP = 8, 6, 12
ACTIVE = np.ones(BATCH_SIZE, bool)
ENV = build_environment("jax_gobigger", thorns=4)
reset, step = jax.jit(ENV.reset), jax.jit(ENV.step)

pytestmark = pytest.mark.xdist_group("jax_gobigger")


def start_with_sizes(sizes, seed=0):
    """Matches in which each player has one ball of the given size."""
    state = jax.tree.map(np.array, reset(make_keys(BATCH_SIZE, seed), ACTIVE)[0])
    state.balls.size[0] = np.reshape(sizes, (6, -1))
    return state


def run_steps(state, actions, keys):
    """The states, frames and outcomes after each step, with a leading time axis."""
    results = []
    for step_actions, step_keys in zip(np.int32(actions), keys, strict=True):
        results.append(step(state, step_actions, step_keys, ACTIVE))
        state = results[-1][0]
    return jax.tree.map(lambda *leaves: np.stack(leaves), *results)


@pytest.fixture(scope="module")
def crowded_matches():
    rng = np.random.default_rng(0)
    first_state = start_with_sizes(rng.uniform(100, 3000, (6, BATCH_SIZE)))
    actions, keys = rng.integers(13, size=(300, BATCH_SIZE, 3)), make_keys((300, BATCH_SIZE))
    return first_state, actions, keys, *run_steps(first_state, actions, keys)


def test_state_invariants_hold_in_crowded_matches(crowded_matches):
    *_, states, _, _ = crowded_matches
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(states))
    size, position = states.balls.size, states.balls.position
    assert (size[:, 0] >= 9).all() and (np.diff(size, axis=1) <= 0).all() and size[:, -1].any()
    assert (np.minimum(position, 500 - position).min(1) >= np.sqrt(size) - 1e-3).all()
    x, y = states.food.swapaxes(0, 1)
    order = np.where(x > 0, x // 30 * 500 + y, 1e6)
    assert (np.diff(order, axis=1) >= 0).all()


def test_return_is_team_growth_and_larger_team_wins(crowded_matches):
    first_state, _, _, states, _, outcomes = crowded_matches
    agents, bots = states.balls.size[-1].sum(0).reshape(2, 3, -1).sum(1)
    growth = agents - first_state.balls.size[:, :3].sum((0, 1))
    np.testing.assert_allclose(outcomes.reward.sum(0), growth, atol=0.1)
    assert outcomes.timed_out[-1].all() and not outcomes.timed_out[:-1].any()
    assert not outcomes.terminated.any() and not outcomes.won[:-1].any()
    np.testing.assert_array_equal(outcomes.won[-1], agents > bots)


def test_match_is_independent_of_its_batch(crowded_matches):
    """The others in a batch decide which loops and branches run on a CPU."""
    first_state, actions, keys, _, frames, _ = crowded_matches
    index = np.zeros(BATCH_SIZE, int)
    copies = jax.tree.map(lambda x: x[..., index], first_state)
    alone = run_steps(copies, actions[:150, index], keys[:150, index])[1]
    np.testing.assert_array_equal(alone[:, 0], frames[:150, 0])


@pytest.mark.slow
def test_accelerator_formulation_matches_the_cpu(crowded_matches, monkeypatch):
    _, actions, keys, states, _, _ = crowded_matches
    monkeypatch.setattr("hsl_jax.envs.gobigger.env._simulate_step", simulate_step)  # untraced

    def get_state(time):
        return jax.tree.map(lambda x: x[time], states)

    inputs = [(get_state(t - 1), np.int32(actions[t]), keys[t]) for t in range(1, 150, 3)]
    with use_accelerator_formulations():
        compiled = jax.jit(lambda *x: ENV.step(*x, ACTIVE)[0]).lower(*inputs[0]).compile()
    assert " conditional(" not in compiled.as_text()
    for time, step_inputs in zip(range(1, 150, 3), inputs, strict=True):
        assert find_mismatches(jax.device_get(compiled(*step_inputs)), get_state(time)) == {}


def test_frame_restores_the_snapshot(crowded_matches):
    *_, states, frames, _ = crowded_matches
    expected = jax.jit(take_snapshot)(jax.tree.map(lambda x: x[40], states))
    actual = jax.jit(decode_frame, static_argnums=1)(frames[40], 4)
    assert expected.spores[0, 16:].any()
    for actual_part, expected_part in zip(actual, expected, strict=True):
        np.testing.assert_allclose(actual_part, expected_part, atol=RESOLUTION / 2, rtol=0)


def test_new_spore_replaces_the_oldest_at_capacity():
    state = start_with_sizes([400, 9, 9, 9, 9, 9])
    state.balls.position[:] = 250
    state.balls.position[1, :, 1:] = 450
    state.thorns.size[:], state.spores.size[:] = 0, 9
    state.spores.position[:] = 10
    state.spores.position[0] += np.arange(MAX_SPORES)[:, None]
    actions = np.tile([EJECT_RIGHT, STOP, STOP], (1, BATCH_SIZE, 1))
    x = run_steps(state, actions, make_keys((1, BATCH_SIZE)))[0].spores.position[0, 0, :, 0]
    # It starts tangent to the ball, and flies at 250 and then at 250 * 2 / 3 for a tick each.
    np.testing.assert_allclose(x[0], 250 + 391**0.5 + 3 + 25 * 5 / 3, rtol=1e-5)
    np.testing.assert_array_equal(x[1:], state.spores.position[0, :-1, 0])


def test_initial_positions_and_step_noise_are_uniform():
    states = [reset(make_keys(BATCH_SIZE, seed), ACTIVE)[0] for seed in range(40)]
    state = jax.tree.map(lambda *leaves: np.concatenate(leaves, -1), *states)
    x, y = state.food
    counts = np.histogram2d(x.ravel(), y.ravel(), 20, [(0, 500)] * 2)[0]
    assert stats.chisquare(counts.ravel()).pvalue > 1e-3
    # Independent positions give a region a binomial count, and an even spread would not.
    assert ((x < 250) & (y < 250)).sum(0).var() == pytest.approx(300 * 3 / 16, rel=0.25)
    samples = [state.balls.position[:, 0] / 500, (np.sqrt(state.thorns.size) - 12) / 8]
    for values in [*samples, *jax.jit(sample_step_noise)(make_keys(256))]:
        assert stats.kstest(np.ravel(values), "uniform").pvalue > 1e-3


@jax.jit
def apply_slot_operations(values):
    return (
        slots.invert_permutation(slots.rank_descending(values)),
        slots.compact_slots(values, values > 0, 4),
        slots.find_smallest(values, values > 0, 3),
    )


@given(arrays(np.float32, (6, 1), elements=st.sampled_from([0, 1, 2.5, 400]), fill=st.nothing()))
def test_slot_operations_match_numpy(values):
    order, compacted, (smallest, exists) = jax.device_get(apply_slot_operations(jnp.array(values)))
    np.testing.assert_array_equal(order, np.argsort(-values, 0, stable=True))
    assert compacted[:, 0].tolist() == [*values[values > 0], 0, 0, 0, 0][:4]
    expected = [index for index in np.argsort(values[:, 0], stable=True) if values[index] > 0]
    assert smallest[exists].tolist() == expected[:3]


def test_scene_draws_frames_and_traces_team_size(crowded_matches):
    *_, states, frames, outcomes = crowded_matches
    episode = RecordedEpisode(frames[:, 0], None, None, None, outcomes.reward[1:, 0], False)
    scene = GoBiggerScene(ENV)
    team_size = states.balls.size[:, :, :3, 0].sum((1, 2))
    np.testing.assert_allclose(scene.compute_trace(episode), team_size, atol=2)
    image = np.asarray(scene.draw_image(episode, 0, ["#ff0000"] * 3).convert("RGB"))
    red_fraction = (image == (255, 0, 0)).all(-1).mean()
    assert red_fraction == pytest.approx(np.pi * team_size[0] / 500**2, rel=0.3)


@pytest.mark.parametrize("overrides", [["algo=hsd"], ["sequence_length=null"]])
def test_replay_takes_at_most_half_a_gigabyte(overrides):
    trainer = make_trainer(load_config("config=jax_gobigger_3v3_thorn", *overrides))
    leaves = jax.tree.leaves(trainer.shapes.replay)
    assert 0.3e9 < sum(leaf.size * leaf.dtype.itemsize for leaf in leaves) <= 0.5e9

"""Known answers: endings, the medivac, walls, and the results of scripted policies."""

import functools

import jax
import numpy as np
import pytest

from hsl_jax.envs.smax.actions import EAST, FIRST_TARGET, NORTH, SOUTH, STOP, WEST
from hsl_jax.envs.smax.state import SmaxState
from hsl_jax.envs.smax.units import get_unit_stats
from tests.envs.smax_helpers import (
    attack_closest,
    attack_weakest,
    make_smax,
    run_episodes,
    sample_initial_states,
    select_random_actions,
)

ARMY = {"marine": 1, "marauder": 1, "medivac": 1}
SMALL = make_smax(allies=ARMY, enemies=ARMY, won_battle_bonus=2)
MARINE, MARAUDER, MEDIVAC, ENEMY_MARINE, ENEMY_MARAUDER, ENEMY_MEDIVAC = range(6)
SEPARATED_POSITIONS = [(4, 14), (4, 18), (4, 16), (28, 14), (28, 18), (28, 16)]
CORRIDOR = make_smax(map="corridor")


@functools.cache
def compile_step(env):
    def step(state, actions):
        jitter = np.full(state.x.shape, 1 / 3, np.float32)
        after, _, outcome = env.step_with_noise(state, actions, jitter, 0 * state.goal_x)
        return after, outcome, env.observe(state.to_frame())

    return jax.jit(step)


def simulate_step(
    actions=(STOP,) * 3,
    moved_to=None,
    health=None,
    charge=None,
    steps=0,
    env=SMALL,
    positions=SEPARATED_POSITIONS,
):
    """One step from a given state. Returns the next state, outcome and initial observation."""
    stats, n = get_unit_stats(env.map.kinds), env.map.num_allies
    positions, healths, charges = (
        np.float32(positions),
        stats.max_health,
        np.float32(50) * stats.heals,
    )
    for array, changes in ((positions, moved_to), (healths, health), (charges, charge)):
        for unit, value in (changes or {}).items():
            array[unit] = value
    goal = np.full((2, len(positions) - n), 16, np.float32)
    state = SmaxState(
        *positions.T, healths, charges, np.full(len(positions), STOP), None, *goal, steps
    )
    state = jax.tree.map(lambda leaf: np.asarray(leaf)[..., None], state)
    after, outcome, observation = jax.device_get(compile_step(env)(state, np.array([actions])))
    after, outcome = jax.tree.map(lambda leaf: leaf[..., 0], (after, outcome))
    return after, outcome, jax.tree.map(lambda leaf: leaf[0], observation)


@pytest.mark.parametrize(
    ("health", "energy", "new_health", "new_energy"),
    [
        (20, 50, 26.3, 50 - 6.3 * 0.33 + 0.39375),
        (44, 50, 45, 50 - 0.33 + 0.39375),
        (20, 0, 20 + 0.39375 * 7 / 8 / 0.33, 0.39375 / 8),
        (45, 199.9, 45, 200),
        (0, 50, 0, 50.39375),
    ],
    ids=["full rate", "nearly full health", "no energy", "full energy", "dead"],
)
def test_healing_updates_health_and_energy(health, energy, new_health, new_energy):
    after, _, observation = simulate_step(
        (STOP, STOP, FIRST_TARGET + MARINE), health={MARINE: health}, charge={MEDIVAC: energy}
    )
    assert after.health[MARINE] == pytest.approx(new_health, abs=1e-3)
    assert after.charge[MEDIVAC] == pytest.approx(new_energy, abs=1e-3)
    assert observation.obs[MEDIVAC, -8] == pytest.approx(energy / 200)


def test_medivac_heals_only_other_units_in_range():
    for heal_target in (MARINE, MEDIVAC):
        after, _, observation = simulate_step(
            (STOP, STOP, FIRST_TARGET + heal_target),
            moved_to={MARINE: (4, 11.9)},
            health={heal_target: 20},
        )
        assert after.health[heal_target] == 20
        assert observation.available[MEDIVAC, FIRST_TARGET:].tolist() == [False, True, False]


def test_only_anti_air_units_damage_a_medivac():
    after, _, observation = simulate_step(
        (FIRST_TARGET + 2, FIRST_TARGET + 2, STOP), moved_to={ENEMY_MEDIVAC: (6, 16)}
    )
    assert observation.available[:2, FIRST_TARGET + 2].tolist() == [True, False]
    assert after.health[ENEMY_MEDIVAC] == 150 - 9
    after, _, _ = simulate_step(moved_to={MEDIVAC: (26, 16)})
    assert after.health[MEDIVAC] == 150 - 9
    assert after.action[ENEMY_MARAUDER] == WEST


def test_medivac_has_no_collisions():
    after, _, _ = simulate_step((STOP, STOP, NORTH), moved_to={MEDIVAC: (4.1, 13.5)})
    assert (after.x[MARINE], after.y[MARINE]) == (4, 14)
    assert (after.x[MEDIVAC], after.y[MEDIVAC]) == pytest.approx((4.1, 13.5 + 1.75))


def test_enemy_medivac_heals_weakest_unit_and_reduces_reward():
    health = {ENEMY_MARINE: 40, ENEMY_MARAUDER: 60, ENEMY_MEDIVAC: 10}
    after, outcome, _ = simulate_step(health=health)
    assert after.health[3:] == pytest.approx([40, 66.3, 10], abs=1e-3)
    assert outcome.reward == pytest.approx(-6.3 / 125 / 3, abs=1e-5)
    assert (
        simulate_step(moved_to={ENEMY_MARAUDER: (28, 26)}, health=health)[0].action[ENEMY_MEDIVAC]
        == NORTH
    )


@pytest.mark.parametrize(
    ("ally_health", "enemy_health", "steps", "ending"),
    [
        (45, 9, 0, "won"),
        (9, 45, 0, "lost"),
        (9, 9, 0, "draw"),
        (45, 9, 100, "won"),
        (45, 45, 100, "timed out"),
        (45, 45, 99, "running"),
    ],
)
def test_endings_ignore_surviving_medivacs(ally_health, enemy_health, steps, ending):
    health = {MARINE: ally_health, ENEMY_MARINE: enemy_health, MARAUDER: 0, ENEMY_MARAUDER: 0}
    _, outcome, _ = simulate_step(
        (FIRST_TARGET, STOP, STOP), {ENEMY_MARINE: (8, 14)}, health, steps=steps
    )
    assert outcome.won == (ending == "won")
    assert outcome.terminated == (ending in ("won", "lost", "draw"))
    assert outcome.timed_out == (ending == "timed out")
    assert outcome.reward == pytest.approx(9 / 45 / 3 + 2 * outcome.won)


def test_walls_block_and_mask_moves_without_killing():
    allies = [(20.5, 13.5), (1.5, 5.5), (5.5, 11.9), (12.5, 12.5), (8, 5), (8, 8)]
    positions = allies + [(22 + i % 6, 24 + i // 6) for i in range(24)]
    after, _, observation = simulate_step(
        (SOUTH, WEST, NORTH, STOP, EAST, STOP), env=CORRIDOR, positions=positions
    )
    assert observation.available[:4, :STOP].tolist() == [
        [1, 1, 0, 1],
        [1, 1, 1, 0],
        [1] * 4,
        [1] * 4,
    ]
    stride = 3.15 / 16
    moved = [after.y[0], after.x[1], after.y[2], after.x[4]]
    assert moved == pytest.approx(
        [13.5 - 2 * stride, 1.5 - 2 * stride, 11.9 + 5 * stride, 8 + 8 * stride], abs=1e-4
    )
    assert (after.health[:6] == 150).all()


def test_enemies_reach_the_goal_through_walkable_cells():
    state = sample_initial_states(CORRIDOR, 16)
    # With every ally dead, the zerglings move straight to their goal.
    state = state._replace(health=state.health * (np.arange(30) >= 6)[:, None])
    step = jax.jit(CORRIDOR.step)
    for t in range(40):
        keys = jax.random.split(jax.random.key(t), 16)
        state = step(state, np.full((16, 6), STOP), keys, np.ones(16, bool))[0]
        x, y = np.asarray(state.x), np.asarray(state.y)
        assert CORRIDOR.map.terrain.walkable[y.astype(int), x.astype(int)].all()
    assert np.hypot(x - 4.47, y - 4.33)[6:].max() < 7


def select_scripted_actions(env, state, available, key):
    """Cycles through 11 policies: two targeting rules times five default actions, and random."""
    episode = np.arange(len(available))
    policy_index = episode[:, None] % 11
    nearest, weakest = (
        policy(env, state, available, key, default_action=policy_index % 5)
        for policy in (attack_closest, attack_weakest)
    )
    at_random = select_random_actions(env, state, available, key)
    return jax.numpy.select([policy_index < 5, policy_index < 10], [nearest, weakest], at_random)


@pytest.mark.parametrize("name", ["MMM2", "corridor"])
def test_scripted_policies_win_under_5_percent(name):
    results = run_episodes(make_smax(map=name), select_scripted_actions, 11 * 96)
    assert results.won.reshape(-1, 11).mean(0).max() < 0.05
    assert results.returns.mean() > 0.05


@pytest.mark.parametrize(
    ("name", "policy", "mean_return", "length", "win_rate"),
    [
        pytest.param("2s3z", select_random_actions, 0.205, 53.5, 0, marks=pytest.mark.slow),
        ("2s3z", attack_closest, 1.23, 70.9, 0.35),
        pytest.param("6h_vs_8z", select_random_actions, 0.324, 35.7, 0, marks=pytest.mark.slow),
        pytest.param("6h_vs_8z", attack_closest, 0.590, 25.5, 0, marks=pytest.mark.slow),
        pytest.param("5m_vs_6m", select_random_actions, 0.139, 18.1, 0, marks=pytest.mark.slow),
        pytest.param("5m_vs_6m", attack_closest, 0.568, 12.3, 0, marks=pytest.mark.slow),
    ],
)
def test_episode_means_match_jaxmarl(name, policy, mean_return, length, win_rate):
    """The reference is also a mean of 2,048 episodes, so the tolerance is 4 standard errors."""
    results = run_episodes(make_smax(map=name), policy, 2048)
    for sample, reference in zip(results, (mean_return, length, win_rate), strict=True):
        assert sample.mean() == pytest.approx(reference, abs=float(4 * sample.std() / 32 + 0.005))

"""Known answers for version 2 of corridor's rules, and the selection of a version."""

import json

import numpy as np
import pytest

from hsl_jax import load_config
from hsl_jax.envs.smax.actions import FIRST_TARGET, STOP
from tests.envs.smax_helpers import make_smax
from tests.envs.test_smax_rules import CORRIDOR, simulate_step

VERSION_1 = make_smax(map="corridor", version=1)
ZEALOT, ZERGLING, RADIUS_SUM = 0, 6, 0.875
# The other zealots are out of the zerglings' sight.
POSITIONS = [(5, 5), *((13 + 2 * i, 19) for i in range(5))] + [
    (22 + i % 6, 26 + i // 6) for i in range(24)
]


def simulate_duel(distance, action=FIRST_TARGET, env=CORRIDOR, **options):
    """One step in which a zergling starts `distance` east of a zealot."""
    moved_to = {ZERGLING: (5 + distance, 5)}
    return simulate_step((action, *[STOP] * 5), moved_to, env=env, positions=POSITIONS, **options)


@pytest.mark.parametrize(("health", "damage"), [(150, 5), (101, 5), (100, 4), (30, 4)])
def test_zealot_hits_twice_and_has_armour_below_its_shield(health, damage):
    after, outcome, _ = simulate_duel(RADIUS_SUM + 0.05, health={ZEALOT: health})
    assert (after.health[ZEALOT], after.health[ZERGLING]) == (health - damage, 35 - 2 * 8)
    assert outcome.reward == pytest.approx(16 / 35 / 24)
    assert (after.x[ZEALOT], after.x[ZERGLING]) == pytest.approx((5, 5 + RADIUS_SUM + 0.05))


def test_attack_moves_to_its_target_and_hits_on_contact():
    after, _, observation = simulate_duel(1.9, STOP)
    assert observation.available[ZEALOT, FIRST_TARGET]
    # The gap of 1.025 takes four ticks of 4.13 / 16, and the cooldown starts on the fifth.
    assert (after.x[ZEALOT], after.x[ZERGLING]) == pytest.approx((5, 5 + RADIUS_SUM), abs=1e-4)
    assert (after.health[ZEALOT], after.charge[ZERGLING]) == pytest.approx((145, 0.5 - 3 / 16))


def test_attack_on_a_dead_target_does_not_move():
    after, _, _ = simulate_duel(1.9, health={ZERGLING: 0})
    assert (after.x[ZEALOT], after.x[ZERGLING]) == pytest.approx((5, 6.9))


def test_version_1_hits_once_at_range_without_armour():
    after, _, _ = simulate_duel(1.9, env=VERSION_1, health={ZEALOT: 30})
    np.testing.assert_array_equal(after.health[[ZEALOT, ZERGLING]], [30 - 5, 35 - 8])
    assert (after.x[ZEALOT], after.x[ZERGLING]) == pytest.approx((5, 6.9))


@pytest.mark.parametrize(("env", "version", "limit"), [(VERSION_1, "1", 101), (CORRIDOR, "2", 286)])
def test_each_version_has_its_step_limit(env, version, limit):
    assert (env.spec.version, env.spec.max_steps) == (version, limit)
    timed_out = [simulate_duel(5, env=env, steps=limit - n)[1].timed_out for n in (2, 1)]
    assert timed_out == [False, True]


def test_stored_run_without_a_version_keeps_version_1(tmp_path):
    config = load_config("config=smax_corridor")
    stored = config.model_dump(mode="json", exclude={"env": {"version"}})
    (tmp_path / "config.yaml").write_text(json.dumps(stored))
    assert (config.env.version, load_config(run_dir=str(tmp_path)).env.version) == (2, 1)

"""GoBigger's features and rules, against the server's own values."""

import numpy as np
import pytest

from hsl_jax.envs.host.simulators.gobigger import GoBiggerSimulator
from tests.envs.helpers import compile_random_play, make_keys, make_settings, needs_gobigger

pytestmark = needs_gobigger

UP, DOWN, RIGHT, LEFT, EJECT_RIGHT, SPLIT_DOWN, STOP = 0, 1, 2, 3, 6, 9, 12


def make_simulator(seed=0, **settings):
    simulator = GoBiggerSimulator(make_settings("gobigger", **settings))
    simulator.reset(seed)
    return simulator


def get_balls(simulator, name):
    return simulator.server.player_manager.get_player_by_name(name).get_balls()


def place_player(simulator, name, x, y, size=9):
    (ball,) = get_balls(simulator, name)
    ball.position.update(x, y)
    ball.set_size(size)
    return ball


@pytest.fixture(scope="module")
def crowded_match():
    """Agent 1 has split and ejected, and observes a teammate, a bot and a thorn."""
    simulator = make_simulator(thorns=4)
    for thorn, x in zip(
        simulator.server.thorns_manager.get_balls(), (200, 20, 60, 480), strict=True
    ):
        thorn.position.update(x, 215 if x == 200 else 20)
    place_player(simulator, "1", 250, 250, size=900)
    simulator.step([STOP, EJECT_RIGHT, STOP])
    (spore,) = simulator.server.spore_manager.get_balls()
    spore.moving = False
    spore.position.update(310, 300)
    place_player(simulator, "0", 200, 300)
    place_player(simulator, "4", 300, 260)
    return simulator, simulator.step([STOP, SPLIT_DOWN, STOP]).view


def test_observation_matches_the_server(crowded_match):
    simulator, arrays = crowded_match
    raw_observation = simulator.server.obs()[1]["1"]
    visible, (left, _, right, _) = raw_observation["overlap"], raw_observation["rectangle"]
    own = get_balls(simulator, "1")
    x, y = np.average([tuple(b.position) for b in own], axis=0, weights=[b.size for b in own])
    rectangle, grid, thorns, spores, players = np.split(
        np.array(arrays["obs"][1]), np.cumsum([4, 147, 12, 8])
    )

    def get_relative_features(ball):
        return [(ball[0] - x) / 75, (ball[1] - y) / 75, ball[2] / 20]

    np.testing.assert_allclose((rectangle + 1) * 250, raw_observation["rectangle"])
    side = right - left
    expected = []
    for cell_y, cell_x in np.ndindex(7, 7):
        corner = np.array([x, y]) + side * (np.array([cell_x, cell_y]) / 7 - 0.5)
        inside = [
            b
            for b in visible["food"]
            if (corner <= b[:2]).all() and (b[:2] < corner + side / 7).all()
        ]
        offset = np.mean([get_relative_features(ball)[:2] for ball in inside] or [[0, 0]], axis=0)
        expected.append([len(inside) * 400 / (side / 7) ** 2, *offset])
    assert np.count_nonzero(grid[::3]) > 10
    np.testing.assert_allclose(grid.reshape(49, 3), expected, atol=1e-9)

    (thorn,), (spore,) = visible["thorns"], visible["spore"]
    np.testing.assert_allclose(thorns, get_relative_features(thorn) + [0] * 9)
    np.testing.assert_allclose(spores, get_relative_features(spore)[:2] + [0] * 6)

    expected = np.zeros((6, 4, 5))
    for slot, owner in enumerate("102345"):
        owner_balls = sorted((b for b in visible["clone"] if b[3] == owner), key=lambda b: -b[2])
        for rank, ball in enumerate(owner_balls):
            expected[slot, rank] = [
                *get_relative_features(ball),
                (int(owner) + 1) / 6,
                int(ball[4]),
            ]
    assert (expected[[0, 1, 4], :, 2] > 0).sum(axis=1).tolist() == [2, 1, 1]
    np.testing.assert_allclose(players.reshape(6, 4, 5), expected, atol=1e-9)


def test_state_has_absolute_ball_positions(crowded_match):
    simulator, arrays = crowded_match
    server = simulator.server
    players, thorns, spores, food = np.split(arrays["state"], np.cumsum([288, 12, 32]))

    def assert_slots_match(slots, balls):
        rows = [[b.position.x / 250 - 1, b.position.y / 250 - 1, b.radius / 20] for b in balls]
        assert not slots[len(rows) :].any()
        expected = np.array(sorted(rows))[:, : slots.shape[1]]
        np.testing.assert_allclose(sorted(slots[: len(rows)].tolist()), expected, atol=1e-9)

    for name, slots in zip("012345", players.reshape(6, 16, 3), strict=True):
        assert_slots_match(slots, get_balls(simulator, name))
    assert_slots_match(thorns.reshape(4, 3), server.thorns_manager.get_balls())
    assert_slots_match(spores.reshape(16, 2), server.spore_manager.get_balls())
    assert_slots_match(food.reshape(300, 2), server.food_manager.get_balls())


def test_map_and_vision_match_the_paper():
    simulator = make_simulator()
    assert len(simulator.server.food_manager.get_balls()) == 300
    assert not simulator.server.thorns_manager.get_balls()
    place_player(simulator, "0", 250, 250)
    summary, raw_observations = simulator.server.obs()
    assert summary["border"] == [500, 500]
    assert raw_observations["0"]["rectangle"] == (175, 175, 325, 325)


@pytest.mark.parametrize(
    ("action", "direction"), [(UP, (0, -1)), (DOWN, (0, 1)), (RIGHT, (1, 0)), (LEFT, (-1, 0))]
)
def test_moving_and_stopping(action, direction):
    simulator = make_simulator()
    ball = place_player(simulator, "2", 250, 250)
    simulator.step([STOP, STOP, action])
    assert tuple(np.sign(ball.position - (250, 250))) == direction
    for _ in range(11):
        simulator.step([STOP] * 3)
    assert ball.vel.length() == 0


@pytest.mark.parametrize(("size", "won"), [(9, False), (2500, True)])
def test_return_is_team_growth_and_larger_team_wins(size, won):
    simulator = make_simulator(match_time_s=2)
    place_player(simulator, "0", 100, 100, size)
    place_player(simulator, "3", 400, 400, 400)
    steps = [simulator.step([RIGHT, DOWN, LEFT]) for _ in range(simulator.spec.max_steps)]
    total = sum(ball.size for name in "012" for ball in get_balls(simulator, name))
    assert sum(step.reward for step in steps) == pytest.approx(total - 27)
    assert [step.won for step in steps] == [False] * 9 + [won]
    assert not any(step.terminated for step in steps)
    assert simulator.server.last_time == pytest.approx(2)


def test_bot_zero_direction_error_is_handled():
    simulator = make_simulator()
    place_player(simulator, "3", 250, 250)
    place_player(simulator, "4", 250, 250, size=100)
    simulator.step([STOP] * 3)
    raw_observation = simulator.server.obs()[1]["3"]
    with pytest.raises(ValueError, match="ormalize"):
        raw_observation["overlap"]["clone"] = [[250, 250, 3, "3", "1"], [250, 250, 10, "4", "1"]]
        simulator._bots[0].step(raw_observation)
    simulator._raw_observations["3"] = raw_observation
    assert np.isfinite(simulator.step([STOP] * 3).reward)


def test_simulators_in_one_worker_are_independent(make_env):
    env = make_env("gobigger", workers=1, match_time_s=6, thorns=4)
    play = compile_random_play(env, 2)()
    assert play.compute_total(play.outcomes.timed_out).tolist() == [1, 1]
    simulator = make_simulator(int(env.derive_seeds(make_keys(2))[1]), thorns=4)
    for time in range(30):
        arrays = simulator.step(play.actions[time, 1].tolist()).view
        for name in ("obs", "state"):
            np.testing.assert_array_equal(play.frames[name][time, 1], np.float16(arrays[name]))


def test_render_returns_rgb_image():
    from gobigger.utils import PLAYER_COLORS

    simulator = make_simulator()
    place_player(simulator, "0", 100, 300, size=1600)
    image = simulator.render()
    assert (image.shape, image.dtype) == ((500, 650, 3), np.uint8)
    assert tuple(image[300, 130]) == tuple(PLAYER_COLORS[0][0])

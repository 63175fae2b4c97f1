"""Pac-Men against a literal map and a plain Python model of its rules."""

from collections import Counter

import jax
import numpy as np
import pytest
from PIL import ImageColor

from hsl_jax.envs.pacmen import EAT, EATEN, PacMenState
from hsl_jax.rendering.pacmen import DOT_COLOR, PacMenScene
from hsl_jax.rendering.recording import RecordedEpisode

# S is a start cell, and o a cell that can hold a dot. The outer two rows and columns are omitted.
TINY_MAP = """
#######ooo#######
#######ooo#######
#######ooo#######
#######ooo#######
#######...#######
########.########
########.########
########.########
oooo.##SSS##.oooo
oooo...SSS...oooo
oooo.##SSS##.oooo
########.########
#######...#######
#######ooo#######
#######ooo#######
#######ooo#######
#######ooo#######
"""
GRID = np.pad([list(row) for row in TINY_MAP.split()], 2, constant_values="#")
MOVES = [(-1, 0), (1, 0), (0, 1), (0, -1), (0, 0)]


def make_keys(count, seed=0):
    return jax.random.split(jax.random.key(seed), count)


def to_positions(cells):
    return [divmod(int(cell), len(GRID)) for cell in cells if cell != EATEN]


def step_reference(agents, dots, actions):
    targets = [
        (y + MOVES[a][0], x + MOVES[a][1]) for (y, x), a in zip(agents, actions, strict=True)
    ]
    agents = [old if GRID[new] == "#" else new for old, new in zip(agents, targets, strict=True)]
    meals = [p if a == EAT and p in dots else None for p, a in zip(agents, actions, strict=True)]
    reward = sum(1 / meals.count(meal) if meal else -0.025 for meal in meals)
    return agents, [dot for dot in dots if dot not in meals], reward


def draw_reference(agents, dots):
    values = np.where(GRID == "#", -1.0, 0.0)
    for positions, value in ((dots, 1), (agents, 0.1)):
        for position in positions:
            values[position] = value
    return values


def test_resets_are_uniform_over_the_marked_cells(make_env):
    env = make_env("pacmen", size="tiny")
    agents, dots = jax.device_get(jax.jit(env.reset)(make_keys(4000), None)[0])
    np.testing.assert_array_equal(env.is_open, GRID.ravel() != "#")
    for cells, mark, probability in ((agents, "S", 4 / 9), (dots, "o", 3 / 12)):
        assert all(len(set(row)) == len(row) for row in cells.tolist())
        frequencies = np.bincount(cells.ravel(), minlength=GRID.size) / len(cells)
        np.testing.assert_allclose(frequencies, probability * (GRID.ravel() == mark), atol=0.03)
    rooms = Counter((y < 7, y > 13, x < 7, x > 13) for y, x in to_positions(dots[0]))
    assert list(rooms.values()) == [3] * 4


@pytest.mark.parametrize(("size", "width", "scale"), [("small", 25, 2), ("large", 33, 4)])
def test_larger_maps_only_lengthen_the_corridors(make_env, size, width, scale):
    rows, columns = np.ones((2, len(GRID)), int)
    rows[[7, 8, 9, 13]] = columns[[7, 8, 12, 13]] = scale
    expected = np.repeat(np.repeat(GRID, rows, axis=0), columns, axis=1)
    env = make_env("pacmen", size=size)
    np.testing.assert_array_equal(env.is_open.reshape(width, width), expected != "#")
    dots = jax.jit(env.reset)(make_keys(100), None)[0].dots
    np.testing.assert_array_equal(np.unique(dots), np.flatnonzero(expected == "o"))


def test_steps_and_observations_match_the_reference(make_env):
    env, rng, count = make_env("pacmen", size="tiny"), np.random.default_rng(0), 400
    dots = np.array(jax.jit(env.reset)(make_keys(count), None)[0].dots)
    agents = rng.choice(np.flatnonzero(GRID != "#"), (count, 4)).astype(np.int16)
    agents = np.where(rng.random((count, 4)) < 0.5, dots[:, :1], agents)  # shared dots
    dots[:, 1:][rng.random((count, 11)) < rng.random((count, 1)) * 1.3] = EATEN
    actions = rng.choice(5, (count, 4), p=[0.15] * 4 + [0.4])
    state, frame, outcome = jax.device_get(
        jax.jit(env.step)(PacMenState(agents, dots), actions, make_keys(count, 1), None)
    )
    observation, respawn_count = jax.device_get(jax.jit(env.observe)(frame)), 0
    for i in range(count):
        positions, remaining, reward = step_reference(
            to_positions(agents[i]), to_positions(dots[i]), actions[i]
        )
        actual_dots = to_positions(state.dots[i])
        assert to_positions(state.agents[i]) == positions
        assert actual_dots == remaining if remaining else len(actual_dots) == 12
        assert outcome.reward[i] == pytest.approx(reward, abs=1e-6)
        respawn_count += not remaining
        expected = draw_reference(positions, actual_dots)[GRID != "#"]
        np.testing.assert_allclose(observation.state[i], expected, atol=1e-6)
        for agent, (y, x) in enumerate(positions):
            view = draw_reference(positions[:agent] + positions[agent + 1 :], actual_dots)
            expected = view[y - 2 : y + 3, x - 2 : x + 3].ravel()
            np.testing.assert_allclose(observation.obs[i, agent], expected, atol=1e-6)
    assert respawn_count > 10
    assert not outcome.terminated.any()


def test_scene_draws_agents_and_uneaten_dots_in_their_cells(make_env):
    cells = np.ravel_multi_index(([11, 11, 11, 11, 2], [2, 10, 10, 18, 9]), GRID.shape)
    frames = PacMenState(cells[None, :4], np.array([[cells[4]] + [EATEN] * 11]))
    colors = ["#ff0000", "#00ff00", "#0000ff", "#ff00ff"]
    scene = PacMenScene(make_env("pacmen", size="tiny"))
    image = np.asarray(scene.draw_image(RecordedEpisode(frames, *[None] * 5), 0, colors))
    for color, expected in zip([*colors, DOT_COLOR], to_positions(cells), strict=True):
        pixels = np.argwhere(np.all(image == ImageColor.getrgb(color), axis=-1))
        np.testing.assert_allclose(pixels.mean(axis=0) * 19 / 440 + 0.5, expected, atol=0.4)

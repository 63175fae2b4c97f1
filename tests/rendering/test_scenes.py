"""SMAX rendering, on scripted episodes."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from PIL import ImageColor

from hsl_jax import load_config
from hsl_jax.envs.smax.actions import EAST, FIRST_TARGET, STOP, WEST
from hsl_jax.envs.smax.state import SmaxFrame, SmaxState
from hsl_jax.rendering import smax
from hsl_jax.rendering.recording import RecordedEpisode
from hsl_jax.rendering.skills import count_usage
from tests.support import make_env

RED, BLUE = "#ff0000", "#0000ff"


def count_pixels(image, color):
    return int(np.all(np.asarray(image) == ImageColor.getrgb(color), axis=-1).sum())


@pytest.fixture(scope="module")
def scripted_episode():
    """Marine 0 fires, damaged marine 1 is out of range and is healed, and the enemy fires."""
    env = make_env(load_config("env.allies={marine:2,medivac:1}", "env.enemies={marauder:1}"))
    quantities = [13, 8, 8, 17], [16, 16, 19, 16], [45, 10, 150, 125], [0, 0, 50, 0]
    columns = (jnp.array(values, jnp.float32)[:, None] for values in quantities)
    goal = jnp.full((1, 1), 16.0)
    state = SmaxState(*columns, jnp.full((4, 1), STOP), None, goal, goal, jnp.zeros(1, jnp.int32))
    actions = np.array([[FIRST_TARGET, FIRST_TARGET, FIRST_TARGET + 1], [WEST, EAST, STOP]])
    frames, step = [state.to_frame()], jax.jit(env.step)
    for action in actions:
        state, frame, _ = step(state, action[None], jax.random.split(jax.random.key(0), 1), None)
        frames.append(frame)
    frames = jax.tree.map(lambda *leaves: np.concatenate(leaves), *frames)
    skills = np.array([[0, 0, 1], [0, 1, 1]])
    return smax.SmaxScene(env), RecordedEpisode(
        frames, np.ones((2, 3), bool), actions, skills, [0, 0], False
    )


def test_only_executed_shots_and_heals_are_drawn(scripted_episode):
    scene, episode = scripted_episode
    acted, target = scene.find_shots(episode, 0)
    assert {unit: target[unit] for unit in np.flatnonzero(acted)} == {0: 3, 2: 1, 3: 0}
    assert not scene.find_shots(episode, 1)[0].any()
    healing_pixels = [
        count_pixels(scene.draw_image(episode, time, [RED] * 3), smax.HEALING) for time in (0, 1)
    ]
    assert healing_pixels[0] > 50 and healing_pixels[1] == 0


def test_image_has_agent_colors_and_health_bars(scripted_episode):
    scene, episode = scripted_episode
    image = scene.draw_image(episode, 0, [RED, RED, BLUE])
    assert (
        count_pixels(image, BLUE) > count_pixels(image, RED) > 200
    )  # A medivac has twice the radius.
    assert count_pixels(image, smax.LOW_HEALTH) > 0


def test_usage_counts_alive_steps_by_unit_type_and_behaviour(scripted_episode):
    scene, episode = scripted_episode
    usage = count_usage(scene, [episode], 2)
    assert {name: list(row) for name, row in usage.by_group.items()} == {
        "marine": [3, 1],
        "medivac": [0, 2],
    }
    assert scene.behaviours == ["advance", "retreat", "stop", "attack", "heal"]
    assert usage.by_behaviour.tolist() == [[0, 1, 0, 2, 0], [1, 0, 1, 0, 1]]
    half_dead = episode._replace(alive=np.array([[True] * 3, [False] * 3]))
    assert count_usage(scene, [half_dead], 2).by_behaviour.sum() == 3


@pytest.mark.parametrize(("name", "has_walls"), [("corridor", True), ("3m", False)])
def test_walls_are_drawn_only_on_maps_with_terrain(name, has_walls):
    env = make_env(load_config(f"env.map={name}"))
    unit_count = env.map.num_units
    values = np.broadcast_to(np.array([[14], [14], [30], [0]], np.float32), (2, 4, unit_count))
    frames = SmaxFrame(values, np.full((2, unit_count), STOP, np.uint8), None)
    episode = RecordedEpisode(frames, None, None, None, [0], False)
    image = smax.SmaxScene(env).draw_image(episode, 0, [RED] * unit_count)
    assert (count_pixels(image, smax.WALL) > 10_000) == has_walls

"""Draws GoBigger from its global state, in which the map runs from -1 to 1."""

from collections.abc import Sequence
from typing import Any, ClassVar

import jax
import numpy as np
from jaxtyping import Float
from PIL import Image

from hsl_jax.envs.gobigger import task
from hsl_jax.rendering.canvas import FOREGROUND, OPPONENT_COLOR, Canvas, Viewport
from hsl_jax.rendering.recording import RecordedEpisode
from hsl_jax.rendering.scene import GroupedActionsScene, LegendEntry, MapScene

FOOD_COLOR, SPORE_COLOR, THORN_COLOR = "#c9c5b9", "#7a4b2a", "#3fa34d"
PIXEL = 2 / task.MAP_SIZE
BALL_FEATURES = 3 * task.MAX_BALLS * task.NUM_PLAYERS


class GoBiggerScene(GroupedActionsScene, MapScene):
    steps_per_second = 15
    trace_label = "Team size"
    first_actions: ClassVar = {"move": 0, "eject": 4, "split": 8, "stop": 12}

    def __init__(self, env: Any) -> None:
        super().__init__(env)
        self._decode_state = jax.jit(lambda frame: env.observe(frame).state)

    def compute_trace(self, episode: RecordedEpisode) -> Float[np.ndarray, " T+1"]:
        """A ball's size is its radius squared, and the reward is the change in the team's."""
        radii = _get_balls(self._get_state(episode, 0))[: task.NUM_AGENTS, :, 2] * task.RADIUS_UNIT
        return np.sum(radii**2) + super().compute_trace(episode)

    def get_legend(self, episode: RecordedEpisode) -> list[LegendEntry]:
        thorns = [LegendEntry("thorn", THORN_COLOR, 3)] if self.env.settings.thorns else []
        return [
            LegendEntry("bot", OPPONENT_COLOR),
            LegendEntry("food", FOOD_COLOR),
            LegendEntry("spore", SPORE_COLOR),
            *thorns,
        ]

    def draw_image(
        self, episode: RecordedEpisode, time: float, colors: Sequence[str]
    ) -> Image.Image:
        state = self._get_state(episode, int(time))
        sizes = [BALL_FEATURES, 3 * self.env.settings.thorns, 2 * task.STATE_SPORES]
        _, thorns, spores, food = np.split(state, np.cumsum(sizes))

        canvas, radius_scale = Canvas(Viewport(-1, 1, -1, 1), 440), task.RADIUS_UNIT * PIXEL
        for slots, radius, color in ((food, 2, FOOD_COLOR), (spores, 3, SPORE_COLOR)):
            positions = slots.reshape(-1, 2)
            for x, y in positions[positions.any(axis=1)].tolist():  # Empty slots are zero.
                canvas.draw_marker(x, y, radius * PIXEL, color)
        for x, y, radius in thorns.reshape(-1, 3):
            for rotation in (0, 40, 80) if radius else ():
                canvas.draw_marker(
                    x, y, radius * radius_scale, THORN_COLOR, sides=3, rotation=rotation
                )
        for player, balls in enumerate(_get_balls(state)):
            color = colors[player] if player < len(colors) else OPPONENT_COLOR
            for x, y, radius in balls[balls[:, 2] > 0]:
                canvas.draw_marker(x, y, radius * radius_scale, color, FOREGROUND)
        for agent, (x, y, radius) in enumerate(_get_balls(state)[: len(colors), 0]):
            # A new ball is too small to show its colour, so each agent also has a label.
            y += (radius * radius_scale + 11 * PIXEL) * (1 if y < -0.8 else -1)
            canvas.draw_marker(x, y, 11 * PIXEL, colors[agent], sides=4)
            canvas.draw_text(x, y, str(agent), "white", 11)
        return canvas.to_image()

    def _get_state(self, episode: RecordedEpisode, time: int) -> Float[np.ndarray, " S"]:
        frame = jax.tree.map(lambda x: x[time : time + 1], episode.frames)
        return np.asarray(self._decode_state(frame)[0], float)


def _get_balls(state: Float[np.ndarray, " S"]) -> Float[np.ndarray, "players balls 3"]:
    """Each ball's x, y and radius, in order of decreasing radius."""
    return state[:BALL_FEATURES].reshape(task.NUM_PLAYERS, -1, 3).astype(float)

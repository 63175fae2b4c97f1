"""Draws Google Research Football top-down. Coordinates are metres from the centre spot."""

from collections.abc import Sequence
from typing import ClassVar

import numpy as np
from jaxtyping import Float
from PIL import Image

from hsl_jax.envs.host.simulators.grf import BALL_SIZE, PLAYER_SIZE
from hsl_jax.rendering.canvas import FOREGROUND, OPPONENT_COLOR, Canvas, Viewport
from hsl_jax.rendering.recording import RecordedEpisode
from hsl_jax.rendering.scene import GroupedActionsScene, LegendEntry, MapScene

GOAL_LINE, TOUCH_LINE = 54.4, 35.1
METRES_PER_UNIT = np.array([GOAL_LINE, TOUCH_LINE / 0.42])
"""The game's x reaches 1 at the goal line, and its y 0.42 at the touch line."""
PITCH_COLOR, LINE_COLOR, TRAIL_STEPS = "#cfe6c3", "white", 10


class FootballScene(GroupedActionsScene, MapScene):
    trace_label = "Ball to goal (m)"
    first_actions: ClassVar = {"idle": 0, "run": 1, "pass": 9, "shoot": 12, "sprint or other": 13}

    def compute_trace(self, episode: RecordedEpisode) -> Float[np.ndarray, " T+1"]:
        """The ball's distance to the goal, since the return is constant until the last step."""
        return np.linalg.norm(_get_ball_positions(episode) - (GOAL_LINE, 0), axis=-1)

    def get_legend(self, episode: RecordedEpisode) -> list[LegendEntry]:
        return [LegendEntry("opponent", OPPONENT_COLOR), LegendEntry("ball", "white")]

    def draw_image(
        self, episode: RecordedEpisode, time: float, colors: Sequence[str]
    ) -> Image.Image:
        states, step = episode.frames["state"], int(time)
        players = (
            states[:, :-BALL_SIZE].reshape(len(states), -1, PLAYER_SIZE)[..., :2] * METRES_PER_UNIT
        )
        ball = _get_ball_positions(episode)
        trail = slice(max(step - TRAIL_STEPS, 0), step + 1)

        canvas = _draw_attacking_half()
        for agent, color in enumerate(colors):
            canvas.draw_line(players[trail, agent], color, 2)
        canvas.draw_line(ball[trail].tolist(), FOREGROUND)
        for x, y in players[step, len(colors) :]:
            canvas.draw_marker(x, y, 1.5, OPPONENT_COLOR, FOREGROUND)
        for agent, (color, (x, y)) in enumerate(zip(colors, players[step], strict=False)):
            canvas.draw_marker(x, y, 1.5, color, FOREGROUND)
            canvas.draw_text(x, y, str(agent), "white", 11)
        canvas.draw_marker(ball[step, 0], ball[step, 1], 0.7, "white", FOREGROUND)
        return canvas.to_image()


def _get_ball_positions(episode: RecordedEpisode) -> Float[np.ndarray, "T+1 2"]:
    return episode.frames["state"][:, -BALL_SIZE:][:, :2] * METRES_PER_UNIT


def _draw_attacking_half() -> Canvas:
    """Only this half is drawn, since an episode ends once the ball leaves it."""
    canvas = Canvas(Viewport(-12, GOAL_LINE + 6, -TOUCH_LINE - 4, TOUCH_LINE + 4), 440, PITCH_COLOR)
    for left, half_width in ((-20, TOUCH_LINE), (0, TOUCH_LINE), (37.9, 20.2), (48.9, 9.2)):
        canvas.draw_box(left, -half_width, GOAL_LINE, half_width, None, LINE_COLOR)
    canvas.draw_marker(0, 0, 9.15, None, LINE_COLOR)
    canvas.draw_marker(GOAL_LINE - 11, 0, 0.3, LINE_COLOR)
    canvas.draw_box(GOAL_LINE, -3.7, GOAL_LINE + 2.5, 3.7, LINE_COLOR, OPPONENT_COLOR)
    return canvas

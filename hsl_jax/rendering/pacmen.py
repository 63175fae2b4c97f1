"""Draws Pac-Men, with one world unit per cell."""

from collections.abc import Sequence
from typing import ClassVar

import numpy as np
from PIL import Image

from hsl_jax.envs import pacmen
from hsl_jax.rendering.canvas import BACKGROUND, FOREGROUND, Canvas, Viewport
from hsl_jax.rendering.recording import RecordedEpisode
from hsl_jax.rendering.scene import GroupedActionsScene, LegendEntry, MapScene

WALL_COLOR, DOT_COLOR = "#c9c5b9", "#7a4b2a"


class PacMenScene(GroupedActionsScene, MapScene):
    first_actions: ClassVar = {
        name: getattr(pacmen, name.upper()) for name in ("up", "down", "right", "left", "eat")
    }

    def get_legend(self, episode: RecordedEpisode) -> list[LegendEntry]:
        return [LegendEntry("dot", DOT_COLOR)]

    def draw_image(
        self, episode: RecordedEpisode, time: float, colors: Sequence[str]
    ) -> Image.Image:
        width = self.env.width
        agents, dots = (cells[int(time)] for cells in episode.frames)
        canvas = Canvas(Viewport(0.5, width - 1.5, 0.5, width - 1.5), 440, WALL_COLOR)
        for y, x in np.argwhere(self.env.is_open.reshape(width, width)):
            canvas.draw_box(x - 0.5, y - 0.5, x + 0.5, y + 0.5, BACKGROUND)
        for cell in dots[dots != pacmen.EATEN]:
            canvas.draw_marker(cell % width, cell // width, 0.22, DOT_COLOR)
        for agent, cell in enumerate(agents):
            y, x = divmod(cell, width)
            if np.sum(agents == cell) > 1:  # agents that share a cell are drawn in its corners
                x, y = x + 0.5 * (agent % 2) - 0.25, y + 0.5 * (agent // 2) - 0.25
            canvas.draw_marker(x, y, 0.5, colors[agent], FOREGROUND)
            canvas.draw_text(x, y, str(agent), "white", 10)
        return canvas.to_image()

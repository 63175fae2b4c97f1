"""Draws SMAX: units, health, shots, healing and walls."""

from collections.abc import Sequence

import numpy as np
from jaxtyping import Bool, Float, Int
from PIL import Image

from hsl_jax.envs.smax import Smax
from hsl_jax.envs.smax.actions import FIRST_TARGET, MOVES, STOP
from hsl_jax.envs.smax.rules import TICK, TICKS_PER_STEP
from hsl_jax.envs.smax.terrain import MAP_SIZE
from hsl_jax.envs.smax.units import ENERGY_RATE, UNITS, get_unit_stats
from hsl_jax.rendering.canvas import BACKGROUND, FOREGROUND, OPPONENT_COLOR, Canvas, Viewport
from hsl_jax.rendering.recording import RecordedEpisode
from hsl_jax.rendering.scene import LegendEntry, MapScene

WIDTH, ASPECT_RATIO = 560, 0.65
MIN_VIEWPORT_WIDTH, SMOOTHING_STEPS = 14, 2
STEP_SECONDS = TICK * TICKS_PER_STEP
WALL, GRID, DEAD_UNIT, HEALING, ENEMY_SHOT = "#b5b1a6", "#e9e7e0", "#cfccc3", "#8be04e", "#9a9a9a"
HIGH_HEALTH, LOW_HEALTH, MISSING_HEALTH = "#2e8b3d", "#d62728", "#d5d2c9"
SHAPES = {  # The number of sides, and the rotation in degrees.
    "marine": (0, 0),
    "marauder": (4, 0),
    "stalker": (4, 45),
    "zealot": (5, 0),
    "zergling": (3, 0),
    "hydralisk": (3, 180),
    "medivac": (6, 0),
}
UNIT_NAMES = list(UNITS)


class SmaxScene(MapScene):
    steps_per_second = 4
    frames_per_step = 2
    env: Smax

    def __init__(self, env: Smax) -> None:
        super().__init__(env)
        self.behaviours = ["advance", "retreat", "stop", "attack", "heal"]

    def classify_actions(self, episode: RecordedEpisode) -> Int[np.ndarray, "T N"]:
        """A move is an advance if it heads towards the nearest living enemy."""
        ally_count, frames, action = self.env.map.num_allies, episode.frames, episode.action
        positions = _get_positions(episode)[:-1]
        offsets = positions[:, None, ally_count:] - positions[:, :ally_count, None]
        living = frames.health[:-1, None, ally_count:] > 0
        nearest = np.where(living, np.linalg.norm(offsets, axis=-1), np.inf).argmin(axis=-1)
        offset = np.take_along_axis(offsets, nearest[..., None, None], axis=2)[:, :, 0]
        approaches_enemy = np.sum(MOVES[np.minimum(action, STOP - 1)] * offset, axis=-1) > 0
        heals = get_unit_stats(self._get_kinds(episode)).heals[:ally_count]
        cases = [(action < STOP) & approaches_enemy, action < STOP, action == STOP, ~heals]
        return np.select(cases, range(len(cases)), default=len(cases))

    def get_unit_types(self, episode: RecordedEpisode) -> list[str]:
        return [UNIT_NAMES[kind] for kind in self._get_kinds(episode)[: self.env.map.num_allies]]

    def get_legend(self, episode: RecordedEpisode) -> list[LegendEntry]:
        unit_names = [UNIT_NAMES[kind] for kind in np.unique(self._get_kinds(episode))]
        return [
            LegendEntry("enemy", OPPONENT_COLOR),
            *(LegendEntry(name, "white", *SHAPES[name]) for name in unit_names),
            LegendEntry("shot", ENEMY_SHOT, is_line=True),
            *([LegendEntry("healing", HEALING, is_line=True)] if self.env.map.has_healers else []),
            *([LegendEntry("wall", WALL, sides=4)] if self.env.map.terrain else []),
        ]

    def find_shots(
        self, episode: RecordedEpisode, step: int
    ) -> tuple[Bool[np.ndarray, " U"], Int[np.ndarray, " U"]]:
        """Whether each unit fired or healed in `step`, inferred from its charge, and its target."""
        frames, stats = episode.frames, get_unit_stats(self._get_kinds(episode))
        before, after = frames.charge[step], frames.charge[step + 1]
        idle_charge = np.minimum(before + ENERGY_RATE * STEP_SECONDS, stats.max_charge)
        acted = np.where(stats.heals, idle_charge - after, after - before + STEP_SECONDS) > 1e-3
        slot = frames.action[step + 1].astype(int) - FIRST_TARGET
        ally_count = self.env.map.num_allies
        is_ally = np.arange(len(slot)) < ally_count
        heal_target = np.where(is_ally, slot, ally_count + slot)
        attack_target = np.where(is_ally, ally_count + slot, ally_count - 1 - slot)
        return acted & (slot >= 0), np.where(stats.heals, heal_target, attack_target)

    def draw_image(
        self, episode: RecordedEpisode, time: float, colors: Sequence[str]
    ) -> Image.Image:
        kinds, ally_count = self._get_kinds(episode), self.env.map.num_allies
        stats, step = get_unit_stats(kinds), min(int(time), episode.length - 1)

        def interpolate_values(values: np.ndarray) -> np.ndarray:
            return values[step] + (time - step) * (values[step + 1] - values[step])

        positions = interpolate_values(_get_positions(episode))
        health = interpolate_values(episode.frames.health)
        canvas = self._draw_terrain(
            Viewport(*interpolate_values(_compute_viewports(episode)).tolist())
        )
        for x, y in positions[health <= 0]:
            for slope in (-0.2, 0.2):
                canvas.draw_line([(x - 0.2, y - slope), (x + 0.2, y + slope)], DEAD_UNIT, 2)
        acted, target = self.find_shots(episode, step)
        for unit in np.flatnonzero(acted & (time < episode.length)).tolist():
            shot_color = colors[unit] if unit < ally_count else ENEMY_SHOT
            color, width = (HEALING, 4) if stats.heals[unit] else (shot_color, 1.5)
            canvas.draw_line([positions[unit], positions[target[unit]]], color, width)
        # Flying units are drawn first, so that they do not occlude ground units.
        living = sorted(np.flatnonzero(health > 0).tolist(), key=lambda unit: not stats.flies[unit])
        for unit in living:
            (x, y), (sides, rotation) = positions[unit], SHAPES[UNIT_NAMES[kinds[unit]]]
            radius = stats.radius[unit] * (1.25 if sides == 3 else 1.05)
            fill = colors[unit] if unit < ally_count else OPPONENT_COLOR
            canvas.draw_marker(x, y, radius, fill, FOREGROUND, sides, rotation)
        for unit in living:
            (x, y), radius = positions[unit], stats.radius[unit]
            health_fraction = health[unit] / stats.max_health[unit]
            left = x - radius
            low = y + radius + 0.08
            canvas.draw_box(left, low, x + radius, low + 0.1, MISSING_HEALTH)
            fill = HIGH_HEALTH if health_fraction > 0.35 else LOW_HEALTH
            canvas.draw_box(left, low, left + 2 * radius * health_fraction, low + 0.1, fill)
        for unit in (unit for unit in living if unit < ally_count):
            canvas.draw_text(positions[unit, 0], positions[unit, 1], str(unit), "white", 10)
        return canvas.to_image()

    def _draw_terrain(self, viewport: Viewport) -> Canvas:
        canvas, terrain = Canvas(viewport, WIDTH, WALL), self.env.map.terrain
        canvas.draw_box(0, 0, MAP_SIZE, MAP_SIZE, BACKGROUND)
        for offset in range(2, MAP_SIZE, 2):
            canvas.draw_line([(offset, 0), (offset, MAP_SIZE)], GRID)
            canvas.draw_line([(0, offset), (MAP_SIZE, offset)], GRID)
        for y, x in np.argwhere(~terrain.walkable).tolist() if terrain else ():
            canvas.draw_box(x, y, x + 1, y + 1, WALL)
        return canvas

    def _get_kinds(self, episode: RecordedEpisode) -> Int[np.ndarray, " U"]:
        return self.env.map.kinds if episode.frames.kinds is None else episode.frames.kinds[0]


def _get_positions(episode: RecordedEpisode) -> Float[np.ndarray, "T+1 U 2"]:
    return np.stack([episode.frames.x, episode.frames.y], axis=-1)


def _compute_viewports(episode: RecordedEpisode) -> Float[np.ndarray, "T+1 4"]:
    """Each frame's Viewport, smoothed over time, which contains all the living units."""
    positions, living = _get_positions(episode), episode.frames.health > 0
    living[1:] |= living[:-1].copy()  # The last frame may have no living unit.

    def get_windows(values: np.ndarray) -> np.ndarray:
        padded = np.pad(values, ((SMOOTHING_STEPS, SMOOTHING_STEPS), (0, 0)), "edge")
        return np.lib.stride_tricks.sliding_window_view(padded, 2 * SMOOTHING_STEPS + 1, axis=0)

    low = positions.min(axis=1, where=living[..., None], initial=MAP_SIZE)
    high = positions.max(axis=1, where=living[..., None], initial=0)
    low = get_windows(get_windows(low).min(-1)).mean(-1)
    high = get_windows(get_windows(high).max(-1)).mean(-1)
    (x, y), (width, height) = (low + high).T / 2, (high - low).T + 2.5
    half_width = np.maximum(np.maximum(width, height / ASPECT_RATIO), MIN_VIEWPORT_WIDTH) / 2
    half_height = ASPECT_RATIO * half_width
    return np.stack([x - half_width, x + half_width, y + half_height, y - half_height], axis=1)

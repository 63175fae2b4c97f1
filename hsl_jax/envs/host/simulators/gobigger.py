"""GoBigger 0.1.5: three agents against three of its bots."""

import math
import os
import random
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any, ClassVar

import numpy as np
from jaxtyping import Float, UInt8

from hsl_jax.envs.gobigger.task import (
    ACTIONS,
    DENSITY_AREA,
    FOOD_STRIP_WIDTH,
    GRID_SIZE,
    MAP_SIZE,
    MAX_BALLS,
    MOVE,
    NUM_FOOD,
    OBSERVED_BALLS,
    OBSERVED_SPORES,
    OFFSET_UNIT,
    RADIUS_UNIT,
    STATE_SPORES,
    make_spec,
    normalize_coordinate,
)
from hsl_jax.envs.host.simulators.base import Simulator, Step, StepArrays

AGENTS, BOTS = ("0", "1", "2"), ("3", "4", "5")
PLAYERS = AGENTS + BOTS
AGENT_TEAM, BOT_TEAM = "0", "1"
KEEP_DIRECTION = [None, None, MOVE]

type BallFeatures = tuple[float, ...]
"""The features of one ball: x, y, radius and, for a player, its identifiers."""


class GoBiggerSimulator(Simulator):
    """The reward is the change in the team's total size, and the larger team wins."""

    fields: ClassVar = {"obs": "float16", "state": "float16"}

    def __init__(self, settings: Any) -> None:
        super().__init__(settings)
        os.environ["SDL_VIDEODRIVER"] = os.environ["SDL_AUDIODRIVER"] = "dummy"
        from gobigger.render import EnvRender

        vision = settings.vision
        self._renderer = EnvRender(MAP_SIZE, MAP_SIZE, vision_x_min=vision, vision_y_min=vision)
        self.spec = make_spec(settings.thorns, settings.match_time_s)

    def reset(self, seed: int) -> StepArrays:
        from gobigger.agents import BotAgent
        from gobigger.server import Server

        # Only the constructor's seed reaches the world, so each episode has a new server.
        self.server = Server(make_server_config(self.settings.thorns), seed=seed)
        self.server.set_render(self._renderer)
        self.server.reset()
        self._bots = [BotAgent(name, level=self.settings.bot_level) for name in BOTS]
        self._bot_rng = random.Random(f"bots {seed}")
        self._step_count = 0
        return self._get_arrays()

    def step(self, actions: list[int]) -> Step:
        from gobigger.agents import bot_agent

        bot_agent.random = self._bot_rng  # Replaces the global random generator.
        agent_actions = {
            name: ACTIONS[action] for name, action in zip(AGENTS, actions, strict=True)
        }
        self.server.step(
            agent_actions | {bot.name: self._get_bot_action(bot) for bot in self._bots}
        )
        self._step_count += 1
        previous_size = self._team_sizes[AGENT_TEAM]
        arrays = self._get_arrays()
        team_size, bot_team_size = self._team_sizes[AGENT_TEAM], self._team_sizes[BOT_TEAM]
        return Step(
            arrays,
            team_size - previous_size,
            won=self._step_count == self.spec.max_steps and team_size > bot_team_size,
        )

    def render(self) -> UInt8[np.ndarray, "height width 3"]:
        server = self.server
        image, _ = self._renderer.get_tick_all_colorful(
            server.food_manager.get_balls(),
            server.thorns_manager.get_balls(),
            server.spore_manager.get_balls(),
            server.player_manager.get_players(),
            team_name_size=self._team_sizes,
        )
        return image[..., ::-1].copy()

    def _get_bot_action(self, bot: Any) -> Sequence[float | None]:
        try:
            return bot.step(self._raw_observations[bot.name])
        except ValueError:  # It shares a centre with its target, so it has no direction.
            return KEEP_DIRECTION

    def _get_arrays(self) -> StepArrays:
        summary, self._raw_observations = self.server.obs()
        self._team_sizes = summary["leaderboard"]
        return {"obs": [self._get_observation(name) for name in AGENTS], "state": self._get_state()}

    def _get_observation(self, name: str) -> list[float]:
        """Uses lists: at these sizes, NumPy's overhead would be a quarter of the step time."""
        rectangle, visible = (
            self._raw_observations[name]["rectangle"],
            self._raw_observations[name]["overlap"],
        )
        x, y = self.server.player_manager.get_player_by_name(name).cal_centroid()

        def get_relative_features(ball: Sequence[float]) -> BallFeatures:
            return (ball[0] - x) / OFFSET_UNIT, (ball[1] - y) / OFFSET_UNIT, ball[2] / RADIUS_UNIT

        def sort_by_distance(balls: Iterable[Sequence[float]]) -> list[BallFeatures]:
            return sorted(
                map(get_relative_features, balls), key=lambda row: math.hypot(row[0], row[1])
            )

        features = [normalize_coordinate(edge) for edge in rectangle]
        features += _compute_food_grid(
            map(get_relative_features, visible["food"]), (rectangle[2] - rectangle[0]) / GRID_SIZE
        )
        features += _pad_rows(sort_by_distance(visible["thorns"]), self.settings.thorns, width=3)
        features += _pad_rows(sort_by_distance(visible["spore"]), OBSERVED_SPORES, width=2)
        # Slots by player, the agent's own first, so that each input keeps its meaning.
        for owner in sorted(PLAYERS, key=name.__ne__):
            ids = (int(owner) + 1) / len(PLAYERS), float(owner in BOTS)
            balls = [
                (*get_relative_features(ball), *ids)
                for ball in visible["clone"]
                if ball[3] == owner
            ]
            features += _pad_rows(_sort_by_radius(balls), OBSERVED_BALLS, width=5)
        return features

    def _get_state(self) -> Float[np.ndarray, " S"]:
        server, features = self.server, []
        for player in map(server.player_manager.get_player_by_name, PLAYERS):
            features += _pad_rows(
                _sort_by_radius(_get_absolute_features(player)), MAX_BALLS, width=3
            )
        features += _pad_rows(
            _get_absolute_features(server.thorns_manager), self.settings.thorns, width=3
        )
        features += _pad_rows(
            _get_absolute_features(server.spore_manager)[::-1], STATE_SPORES, width=2
        )
        positions = [ball.position for ball in server.food_manager.get_balls()]
        food = np.array([[p.x for p in positions], [p.y for p in positions]])
        food = normalize_coordinate(food.T[np.lexsort((food[1], food[0] // FOOD_STRIP_WIDTH))])
        return np.concatenate([features, food.ravel(), np.zeros(2 * NUM_FOOD - food.size)])


def make_server_config(thorns: int) -> dict[str, Any]:
    def make_count_config(count: int) -> dict[str, int]:
        return dict.fromkeys(("num_init", "num_min", "num_max"), count)

    return {
        "team_num": 2,
        "player_num_per_team": len(AGENTS),
        "map_width": MAP_SIZE,
        "map_height": MAP_SIZE,
        "match_time": float("inf"),  # Its clock drifts, so the bridge counts the steps.
        "manager_settings": {
            "food_manager": make_count_config(NUM_FOOD),
            "thorns_manager": make_count_config(thorns),
        },
        "obs_settings": {"with_spatial": False},
    }


def _compute_food_grid(food: Iterable[BallFeatures], cell_size: float) -> list[float]:
    """For each cell, row by row: the density of its food, and that food's mean offset.

    The grid is as large as the view, but stays centred on the player where the view stops at a
    wall, so a cell always lies in the same direction.
    """
    cells, scale = defaultdict(list), OFFSET_UNIT / cell_size
    for x, y, _ in food:
        column, row = x * scale + GRID_SIZE / 2, y * scale + GRID_SIZE / 2
        if 0 <= column < GRID_SIZE and 0 <= row < GRID_SIZE:
            cells[int(row) * GRID_SIZE + int(column)].append((x, y))
    grid = [0.0] * (3 * GRID_SIZE**2)
    for cell, offsets in cells.items():
        mean_x, mean_y = (sum(axis) / len(offsets) for axis in zip(*offsets, strict=True))
        grid[3 * cell : 3 * cell + 3] = len(offsets) * DENSITY_AREA / cell_size**2, mean_x, mean_y
    return grid


def _get_absolute_features(container: Any) -> list[BallFeatures]:
    return [
        (*map(normalize_coordinate, ball.position), ball.radius / RADIUS_UNIT)
        for ball in container.get_balls()
    ]


def _sort_by_radius(rows: Iterable[BallFeatures]) -> list[BallFeatures]:
    return sorted(rows, key=lambda row: -row[2])


def _pad_rows(rows: list[BallFeatures], count: int, width: int) -> list[float]:
    """The first `width` values of the first `count` rows, padded with zeros."""
    values = [value for row in rows[:count] for value in row[:width]]
    return values + [0.0] * (count * width - len(values))

"""Google Research Football's three academy tasks, on gfootball 2.10.2."""

import importlib
import sys
from collections.abc import Sequence
from types import ModuleType
from typing import Any, ClassVar, NamedTuple

import numpy as np
from jaxtyping import Float, UInt8

from hsl_jax.envs.host.simulators.base import Simulator, Step, StepArrays
from hsl_jax.envs.spec import EnvSpec

KEEPER = 0
IDLE = 0
NUM_ACTIONS = 19
PLAYER_SIZE = 4
"""x, y and their change per step."""
BALL_SIZE = 6
"""x, y, z and their change per step."""
RENDER_RESOLUTION = {"render_resolution_x": 640, "render_resolution_y": 360}


class Lineup(NamedTuple):
    """The indices of the stock scenario's players to include, besides the left keeper."""

    agents: Sequence[int]
    opponents: Sequence[int]
    requires_agents_in_opponent_half: bool = True


LINEUPS = {
    "3_vs_1_with_keeper": Lineup(agents=(1, 2, 3), opponents=(0, 1)),
    # CDS's reduction of the stock 11 against 11.
    "counterattack_hard": Lineup(agents=(7, 8, 9, 10), opponents=(0, 2, 3)),
    # One attacker starts on the halfway line.
    "corner": Lineup(
        agents=range(1, 11), opponents=range(11), requires_agents_in_opponent_half=False
    ),
}


class GrfSimulator(Simulator):
    """Agent i is left player i + 1. Observations are rebuilt from the state on the device."""

    fields: ClassVar = {"state": "float32"}

    def __init__(self, settings: Any) -> None:
        super().__init__(settings)
        self._lineup = LINEUPS[settings.scenario]
        self._level = _register_scenario(settings.scenario)
        self.game: Any = None
        feature_count = (
            PLAYER_SIZE * (len(self._lineup.agents) + len(self._lineup.opponents)) + BALL_SIZE
        )
        self.spec = EnvSpec(
            num_agents=len(self._lineup.agents),
            num_actions=NUM_ACTIONS,
            obs_size=feature_count,
            state_size=feature_count,
            max_steps=settings.max_steps,
            has_wins=True,
            basic_actions=tuple(range(9)),
            ally_state_size=PLAYER_SIZE,
        )

    def reset(self, seed: int) -> StepArrays:
        # The core, because the Gym wrapper copies the whole observation twice for each agent.
        from gfootball.env.config import Config
        from gfootball.env.football_env_core import FootballEnvCore

        if self.game is None:
            players = [f"agent:left_players={self.spec.num_agents}"]
            self._config = Config({"level": self._level, "players": players, **RENDER_RESOLUTION})
            self.game = FootballEnvCore(self._config)
        # The engine derives the second from the first only once, so both are set.
        self._config["game_engine_random_seed"] = seed
        self._config["reverse_team_processing"] = bool(seed % 2)
        self.game.reset()
        self._raw_observation = self.game.observation()
        return {"state": self._get_state()}

    def step(self, actions: list[int]) -> Step:
        controller_actions = [
            actions[player - 1] if player > KEEPER else IDLE
            for player in self._raw_observation["left_agent_controlled_player"]
        ]
        self._raw_observation, score, ended, _ = self.game.step(controller_actions)
        scored = score > 0
        terminated = bool(ended or self._is_in_own_half())
        reward = self.settings.goal_reward if scored else self.settings.miss_reward * terminated
        return Step({"state": self._get_state()}, reward, terminated, won=scored)

    def render(self) -> UInt8[np.ndarray, "height width 3"]:
        image = self.game.render("rgb_array")
        self.game.disable_render()  # Otherwise every later step is rendered too.
        return image[..., ::-1].copy()  # Despite the mode's name, it is BGR.

    def close(self) -> None:
        if self.game is not None:
            self.game.close()

    def _is_in_own_half(self) -> bool:
        """Whether the ball, or an agent that may not be there, is in the agents' half (x < 0)."""
        agents_x = self._raw_observation["left_team"][1:, 0]
        return self._raw_observation["ball"][0] < 0 or (
            self._lineup.requires_agents_in_opponent_half and agents_x.min() < 0
        )

    def _get_state(self) -> Float[np.ndarray, " S"]:
        raw, scale = self._raw_observation, self.settings.direction_scale
        agents = np.hstack([raw["left_team"], scale * raw["left_team_direction"]])[1:]
        opponents = np.hstack([raw["right_team"], scale * raw["right_team_direction"]])
        ball_direction = raw["ball_direction"] * (scale, scale, 1)
        return np.concatenate([agents.ravel(), opponents.ravel(), raw["ball"], ball_direction])


class _LineupBuilder:
    """A proxy for the scenario builder that omits players and makes the keeper uncontrollable."""

    def __init__(self, builder: Any, lineup: Lineup) -> None:
        self._builder = builder
        self._lineup = lineup

    def __getattr__(self, name: str) -> Any:
        return getattr(self._builder, name)

    def SetTeam(self, team: Any) -> None:
        self._builder.SetTeam(team)
        self._is_left = team == type(team).e_Left
        self._player_index = 0

    def AddPlayer(self, *position_and_role: Any) -> None:
        included = (KEEPER, *self._lineup.agents) if self._is_left else self._lineup.opponents
        if self._player_index in included:
            # With exactly as many controllable players as agents, none is ever swapped.
            is_agent = self._is_left and self._player_index != KEEPER
            self._builder.AddPlayer(*position_and_role, controllable=is_agent or not self._is_left)
        self._player_index += 1


def _register_scenario(scenario: str) -> str:
    """gfootball finds a scenario only as a module of its own package."""
    stock_module = importlib.import_module(f"gfootball.scenarios.academy_{scenario}")
    level = f"hsl_{scenario}"
    module: Any = ModuleType(f"gfootball.scenarios.{level}")
    module.build_scenario = lambda builder: stock_module.build_scenario(
        _LineupBuilder(builder, LINEUPS[scenario])
    )
    sys.modules[module.__name__] = module
    return level

"""StarCraft II micromanagement, through oxwhirl's `smac` client."""

import importlib.util
import os
import sys
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from hsl_jax.envs.host.simulators.base import Simulator, Step, StepArrays
from hsl_jax.envs.spec import EnvSpec
from hsl_jax.errors import UserError, format_unknown_name_error

INSTALL_COMMAND = "python -m hsl_jax.envs.host.install smac"
NO_OP = 0
NUM_BASIC_ACTIONS = 6
DEFAULT_GAME_DIRECTORY = (
    "/Applications/StarCraft II" if sys.platform == "darwin" else "~/StarCraftII"
)


class GameCrashError(Exception):
    """The client relaunches the game, but may then scale rewards incorrectly, so it is replaced."""


class SmacSimulator(Simulator):
    """The game takes a seed only at launch: the seed of its first episode."""

    # Half precision halves a replay buffer of up to 32 GB. Every feature lies within [-1, 1].
    fields: ClassVar = {**Simulator.fields, "obs": "float16", "state": "float16"}

    def __init__(self, settings: Any) -> None:
        super().__init__(settings)
        # Blizzard's generated protocol code predates protobuf 4 and needs the Python backend.
        os.environ["PROTOCOL_BUFFERS_PYTHON_IMPLEMENTATION"] = "python"
        from smac.env.starcraft2.maps.smac_maps import get_smac_map_registry

        if settings.map not in get_smac_map_registry():
            raise UserError(
                format_unknown_name_error("SMAC map", settings.map, get_smac_map_registry())
            )
        _require_game(settings.map)
        self.client: Any = None
        info = self._make_client(seed=None).get_env_info()
        self.spec = EnvSpec(
            num_agents=info["n_agents"],
            num_actions=info["n_actions"],
            obs_size=info["obs_shape"],
            state_size=info["state_shape"],
            max_steps=info["episode_limit"],
            version=f"1-sc2-{settings.game_version or 'latest'}",
            has_wins=True,
            basic_actions=tuple(range(NUM_BASIC_ACTIONS)),
            ally_state_size=len(info["agent_features"]),
        )

    def reset(self, seed: int) -> StepArrays:
        if self.client is None:
            self.client = self._make_client(seed)
        obs, state = self.client.reset()
        return self._get_arrays(obs, state)

    def step(self, actions: list[int]) -> Step:
        reward, ended, info = self.client.step(actions)
        arrays = self._get_arrays(self.client.get_obs(), self.client.get_state())
        timed_out = info.get("episode_limit", False)
        return Step(arrays, reward, ended and not timed_out, timed_out, info["battle_won"])

    def save_replay(self, output_directory: Path) -> Path:
        """The file holds every episode since this game was launched."""
        self.client.replay_dir = str(output_directory)
        self.client.save_replay()
        return max(output_directory.glob("*.SC2Replay"), key=lambda path: path.stat().st_mtime)

    def close(self) -> None:
        if self.client is not None:
            self.client.close()

    def _make_client(self, seed: int | None) -> Any:
        from smac.env import StarCraft2Env

        return StarCraft2Env(
            map_name=self.settings.map,
            difficulty=self.settings.difficulty,
            step_mul=self.settings.step_mul,
            game_version=self.settings.game_version,
            seed=seed,
            continuing_episode=True,  # Its only effect is to flag time-outs.
        )

    def _get_arrays(self, obs: Any, state: Any) -> StepArrays:
        if self.client.force_restarts:
            raise GameCrashError("StarCraft II stopped responding, and the client restarted it.")
        available = np.array(self.client.get_avail_actions(), bool)
        return {"obs": obs, "state": state, "available": available, "alive": ~available[:, NO_OP]}


def validate_smac_package() -> None:
    """Raises UserError if the installed `smac` is another package, without importing it."""
    package = importlib.util.find_spec("smac")
    directories = (package and package.submodule_search_locations) or ()
    if not any(Path(directory, "env", "starcraft2").is_dir() for directory in directories):
        raise UserError(
            "the installed `smac` is not oxwhirl's StarCraft II client; PyPI's package of that "
            f"name is the optimiser SMAC3. Replace it: pip uninstall smac && {INSTALL_COMMAND}"
        )


def _require_game(map_name: str) -> None:
    game_directory = Path(os.environ.get("SC2PATH") or DEFAULT_GAME_DIRECTORY).expanduser()
    if not (game_directory / "Versions").is_dir():
        raise UserError(f"StarCraft II is not in {game_directory}. Install it and set SC2PATH.")
    map_file = game_directory / "Maps" / "SMAC_Maps" / f"{map_name}.SC2Map"
    if not map_file.is_file():
        raise UserError(f"{map_file} is missing. Copy oxwhirl/smac's SMAC_Maps directory there.")

"""StarCraft2Env's behaviour, including its reward normalization bug, on a trivial battle.

An attack kills its target, and agent 0 dies on the third step. A file `crash` in SC2PATH makes the
game crash once, on a second step.
"""

import os
from pathlib import Path

import numpy as np

from smac.env.starcraft2.maps.smac_maps import get_smac_map_registry


class StarCraft2Env:
    def __init__(
        self, map_name, step_mul, difficulty, game_version, seed=None, continuing_episode=False
    ):
        assert isinstance(difficulty, str)
        self.map = get_smac_map_registry()[map_name]
        self.directory = Path(os.environ["SC2PATH"])
        self.launch_seed, self.continuing_episode = seed, continuing_episode
        self.force_restarts = self.ended_episodes = self.max_reward = 0
        self.replay_dir = ""

    def get_env_info(self):
        return {
            "n_agents": self.map["n_agents"],
            "n_actions": 6 + self.map["n_enemies"],
            "obs_shape": self.map["obs"],
            "state_shape": self.map["state"],
            "episode_limit": self.map["limit"],
            "agent_features": ["feature"] * self.map["ally_features"],
        }

    def reset(self):
        if self.ended_episodes == 0:
            self.log_event(f"launch {self.launch_seed}")
            self.max_reward += 10 * self.map["n_enemies"] + 200
        self.log_event("reset")
        self.time = 0
        self.allies = np.ones(self.map["n_agents"], bool)
        self.enemies = np.ones(self.map["n_enemies"], bool)
        return self.get_obs(), self.get_state()

    def step(self, actions):
        assert all(mask[a] for mask, a in zip(self.get_avail_actions(), actions, strict=True))
        if self.time == 1 and (self.directory / "crash").exists():
            (self.directory / "crash").unlink()
            self.force_restarts += 1
            return 0, True, {}
        self.time += 1
        targets = list({action - 6 for action in actions if action >= 6})
        self.enemies[targets] = False
        self.allies[0] &= self.time < 3
        won = not self.enemies.any()
        info = {"battle_won": won}
        ended = won or self.time >= self.map["limit"]
        if ended and not won and self.continuing_episode:
            info["episode_limit"] = True
        self.ended_episodes += ended
        return 20 * (10 * len(targets) + 200 * won) / self.max_reward, ended, info

    def get_obs(self):
        return [
            np.full(self.map["obs"], alive * self.time / 400, np.float32) for alive in self.allies
        ]

    def get_state(self):
        return np.linspace(-1, self.enemies.mean(), self.map["state"], dtype=np.float32)

    def get_avail_actions(self):
        targets = self.enemies.astype(int).tolist()
        return [
            [0, 1, 1, 1, 1, 1, *targets] if alive else [1] + [0] * (5 + len(targets))
            for alive in self.allies
        ]

    def save_replay(self):
        directory = self.directory / "Replays" / self.replay_dir
        directory.mkdir(parents=True, exist_ok=True)
        (directory / "battle.SC2Replay").write_bytes(b"replay")

    def close(self):
        self.log_event("close")

    def log_event(self, event):
        with (self.directory / "log").open("a") as file:
            file.write(f"{event}\n")

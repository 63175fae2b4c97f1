"""The settings and the `Environment` class of Google Research Football."""

from typing import Annotated, Literal

import jax.numpy as jnp
import numpy as np
from pydantic import Field, PositiveFloat

from hsl_jax.envs.base import Frame, Observation
from hsl_jax.envs.host.bridge import HostEnvironment, HostSettings, require_module
from hsl_jax.envs.host.simulators.grf import BALL_SIZE, PLAYER_SIZE


class GrfSettings(HostSettings):
    scenario: Literal["3_vs_1_with_keeper", "counterattack_hard", "corner"] = "3_vs_1_with_keeper"
    """The academy task."""
    max_steps: Annotated[int, Field(gt=0, lt=400)] = 150
    """The step limit. It must be below the engine's own limit of 400."""
    goal_reward: float = 100
    """The reward for scoring."""
    miss_reward: float = 0
    """The reward when the game ends without a goal before the step limit."""
    direction_scale: PositiveFloat = 50
    """Multiplies movement along the pitch, which is about 0.01 per step for a running player."""

    @property
    def label(self) -> str:
        return f"grf_{self.scenario}"


class Grf(HostEnvironment):
    """The task is fully observable, so the replay buffer stores only the state."""

    settings_class = GrfSettings
    simulator = "hsl_jax.envs.host.simulators.grf.GrfSimulator"

    def __init__(self, settings: GrfSettings) -> None:
        super().__init__(settings)
        require_module(
            "gfootball", "Google Research Football", "python -m hsl_jax.envs.host.install grf"
        )

    def observe(self, frame: Frame) -> Observation:
        """Each agent's own features, then the other players and the ball relative to it."""
        state = jnp.asarray(frame["state"])
        batch_shape, num_agents = state.shape[:-1], self.spec.num_agents
        players = state[..., :-BALL_SIZE].reshape(*batch_shape, -1, PLAYER_SIZE)
        own = players[..., :num_agents, :]
        other_indices = [[j for j in range(players.shape[-2]) if j != i] for i in range(num_agents)]
        others = players[..., np.array(other_indices), :]
        others = others.at[..., :2].add(-own[..., None, :2])
        ball = jnp.broadcast_to(
            state[..., None, -BALL_SIZE:], (*batch_shape, num_agents, BALL_SIZE)
        )
        ball = ball.at[..., :2].add(-own[..., :2])
        obs = jnp.concatenate([own, others.reshape(*batch_shape, num_agents, -1), ball], axis=-1)
        return super().observe({"obs": obs, "state": state})

"""The `Environment` class of GoBigger in JAX."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, Key

from hsl_jax.envs.base import Environment, Observation, Outcome
from hsl_jax.envs.gobigger.actions import decode_actions
from hsl_jax.envs.gobigger.bot import select_bot_commands
from hsl_jax.envs.gobigger.frame import (
    MatchFrame,
    decode_frame,
    decode_global_state,
    encode_frame,
    take_snapshot,
)
from hsl_jax.envs.gobigger.observation import compute_observations
from hsl_jax.envs.gobigger.rules import StepNoise, sample_step_noise, simulate_step
from hsl_jax.envs.gobigger.settings import JaxGoBiggerSettings
from hsl_jax.envs.gobigger.slots import concatenate_slots
from hsl_jax.envs.gobigger.spawn import start_matches
from hsl_jax.envs.gobigger.state import Commands, MatchState
from hsl_jax.envs.gobigger.task import NUM_AGENTS, make_spec, make_state_scale

# The trainer traces these many times, and XLA inlines the calls.
_start_matches = jax.jit(start_matches, static_argnames="thorn_count")
_simulate_step = jax.jit(simulate_step)
_compute_observations = jax.jit(compute_observations, static_argnames="vision")


class JaxGoBigger(Environment):
    """Three agents against three bots. The reward is the change in the team's total size."""

    settings_class = JaxGoBiggerSettings
    settings: JaxGoBiggerSettings

    def __init__(self, settings: JaxGoBiggerSettings) -> None:
        super().__init__(settings)
        self.spec = make_spec(settings.thorns, settings.match_time_s)
        self.state_scale = make_state_scale(self.spec)

    def reset(
        self, keys: Key[Array, " B"], active: Bool[Array, " B"]
    ) -> tuple[MatchState, MatchFrame]:
        state = _start_matches(keys, self.settings.thorns)
        return state, encode_frame(take_snapshot(state))

    def step(
        self,
        state: MatchState,
        actions: Int[Array, "B N"],
        keys: Key[Array, " B"],
        active: Bool[Array, " B"],
    ) -> tuple[MatchState, MatchFrame, Outcome]:
        return self.step_with_noise(state, decode_actions(actions), sample_step_noise(keys))

    def step_with_noise(
        self, state: MatchState, commands: Commands, noise: StepNoise
    ) -> tuple[MatchState, MatchFrame, Outcome]:
        """`step`, given the agents' commands and its uniform numbers."""
        bot_commands, plan_steps = select_bot_commands(
            self.settings, state, noise.bot_stop, noise.bot_direction
        )
        next_state = _simulate_step(
            state._replace(bot_plan_steps=plan_steps),
            concatenate_slots(commands, bot_commands),
            noise,
        )
        team_size, bot_team_size = _sum_team_sizes(next_state)
        timed_out = next_state.steps >= self.spec.max_steps
        outcome = Outcome(
            reward=team_size - _sum_team_sizes(state)[0],
            terminated=jnp.zeros_like(timed_out),
            timed_out=timed_out,
            won=timed_out & (team_size > bot_team_size),
            dropped=jnp.zeros_like(timed_out),
        )
        return next_state, encode_frame(take_snapshot(next_state)), outcome

    def observe(self, frame: MatchFrame) -> Observation:
        thorn_count, agents = self.settings.thorns, (len(frame), NUM_AGENTS)
        return Observation(
            obs=_compute_observations(decode_frame(frame, thorn_count), self.settings.vision),
            state=decode_global_state(frame, thorn_count),
            available=jnp.ones((*agents, self.spec.num_actions), bool),
            alive=jnp.ones(agents, bool),
        )


def _sum_team_sizes(state: MatchState) -> Float[Array, "2 B"]:
    return state.balls.size.sum(0).reshape(2, NUM_AGENTS, -1).sum(1)

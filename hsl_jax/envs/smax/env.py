"""The `Environment` class of SMAX."""

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, Key

from hsl_jax.envs.base import Environment, EnvSpec, Observation, Outcome
from hsl_jax.envs.smax import observation, rules
from hsl_jax.envs.smax.actions import FIRST_TARGET
from hsl_jax.envs.smax.enemy import select_enemy_actions
from hsl_jax.envs.smax.maps import Scenario, list_map_versions
from hsl_jax.envs.smax.sampling import sample_uniform_pairs
from hsl_jax.envs.smax.settings import SmaxSettings
from hsl_jax.envs.smax.spawn import spawn_units
from hsl_jax.envs.smax.state import SmaxFrame, SmaxState


class Smax(Environment):
    """One agent per allied unit, against a scripted army."""

    settings_class = SmaxSettings
    settings: SmaxSettings

    def __init__(self, settings: SmaxSettings) -> None:
        super().__init__(settings)
        if settings.allies and settings.enemies:
            self.map = Scenario(settings.allies, settings.enemies)
        else:
            assert settings.version is not None
            self.map = list_map_versions(settings.label)[settings.version - 1]
        self.state_scale = scale = observation.get_state_scale(self.map)
        self.spec = EnvSpec(
            num_agents=self.map.num_allies,
            num_actions=self.map.num_actions,
            obs_size=observation.get_obs_size(self.map),
            state_size=len(scale),
            max_steps=self.map.max_steps,
            version=str(settings.version),
            has_wins=True,
            basic_actions=tuple(range(FIRST_TARGET)),
            ally_state_size=observation.get_own_size(self.map),
            units=observation.get_unit_layout(self.map),
        )

    def reset(
        self, keys: Key[Array, " B"], active: Bool[Array, " B"]
    ) -> tuple[SmaxState, SmaxFrame]:
        state = spawn_units(self.map, keys)
        return state, state.to_frame()

    def step(
        self,
        state: SmaxState,
        actions: Int[Array, "B N"],
        keys: Key[Array, " B"],
        active: Bool[Array, " B"],
    ) -> tuple[SmaxState, SmaxFrame, Outcome]:
        jitter, target_noise = sample_uniform_pairs(keys, self.map.num_units)
        return self.step_with_noise(state, actions, jitter, target_noise[self.map.num_allies :])

    def step_with_noise(
        self,
        state: SmaxState,
        actions: Int[Array, "B N"],
        jitter: Float[Array, "U B"],
        target_noise: Float[Array, "M B"],
    ) -> tuple[SmaxState, SmaxFrame, Outcome]:
        """`step`, given its uniform numbers: for cooldowns, and for enemies' chase targets."""
        side_actions = [
            actions.T.astype(jnp.int32),
            select_enemy_actions(self.map, state, target_noise),
        ]
        next_state = rules.simulate_step(self.map, state, jnp.concatenate(side_actions), jitter)
        outcome = rules.compute_outcome(self.map, state, next_state, self.settings.won_battle_bonus)
        return next_state, next_state.to_frame(), outcome

    def observe(self, frame: SmaxFrame) -> Observation:
        return observation.observe(self.map, frame)

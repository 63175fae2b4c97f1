"""The adapter for cooperative JaxMARL environments with discrete actions."""

from functools import cached_property
from typing import Annotated, Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, Key, PyTree
from pydantic import Field, PositiveInt

from hsl_jax.envs.base import Observation, Outcome, SingleEnvironment
from hsl_jax.envs.cooperation import validate_cooperative
from hsl_jax.envs.jaxmarl_game import JaxMarlGame
from hsl_jax.envs.jaxmarl_options import make_game
from hsl_jax.envs.spec import EnvSpec
from hsl_jax.envs.validation import convert_errors, validate_max_steps
from hsl_jax.errors import UserError
from hsl_jax.settings import EnvSettings

PROBE_STEP_COUNT = 25_000
"""The budget of random steps for validating rewards and masks."""
MAX_PROBE_PAIRS = 256
DEFAULT_PROBE_LENGTH = 100


class JaxMarlSettings(EnvSettings):
    stored_defaults: ClassVar = {"version": 1}

    task: str = "MPE_simple_spread_v3"
    """A name registered with JaxMARL, or the import path of a MultiAgentEnv class or factory."""
    options: dict[str, Any] = Field(default_factory=dict)
    """Its keyword arguments. SMAX's `scenario` and Overcooked's `layout` accept names."""
    max_steps: PositiveInt | None = None
    """The step limit. The default is the environment's own, which it may not exceed."""
    version: Annotated[int, Field(ge=1, le=2)] = 2
    """The version of the adapter's rules. Runs stored by release 0.1.0 use 1."""

    @property
    def label(self) -> str:
        variant = self.options.get("scenario") or self.options.get("layout")
        parts = "jaxmarl", self.task.rpartition(".")[2], variant
        return "_".join(part for part in parts if isinstance(part, str)).lower()


class JaxMarlState(NamedTuple):
    game: PyTree
    steps: Int[Array, ""]


class JaxMarl(SingleEnvironment):
    """Smaller observations are padded with zeros, and smaller action sets are masked."""

    settings_class = JaxMarlSettings

    @cached_property
    def game(self) -> JaxMarlGame:
        """Built and validated on first use, because importing JaxMARL initializes JAX's backend."""
        settings = self.settings
        with jax.core.eval_context():  # The first use may be inside a trace.
            game = make_game(settings.task, settings.options, settings.version)
            if settings.version > 1:
                with convert_errors(f"cannot run the JaxMARL environment '{settings.task}'"):
                    self._validate(game)
        return game

    @cached_property
    def spec(self) -> EnvSpec:  # type: ignore[override]
        game, task = self.game, self.settings.task
        max_steps = self._get_max_steps(game)
        if max_steps is None:
            raise UserError(f"'{task}' declares no episode length. Set env.max_steps.")
        with convert_errors(f"cannot run the JaxMARL environment '{task}'"):
            _, observation = jax.eval_shape(lambda: self.reset_one(jax.random.key(0)))
        return EnvSpec(
            num_agents=observation.obs.shape[0],
            num_actions=observation.available.shape[1],
            obs_size=observation.obs.shape[1],
            state_size=observation.state.shape[0],
            max_steps=max_steps,
            version=str(self.settings.version),
            has_wins=game.is_battle,
            basic_actions=tuple(range(game.env.num_movement_actions)) if game.is_battle else (),
            ally_state_size=len(game.env.own_features) if game.is_battle else 0,
        )

    @cached_property
    def state_scale(self) -> Float[np.ndarray, " S"]:  # type: ignore[override]
        scale = np.ones(self.spec.state_size, np.float32)
        if self.game.is_battle:  # SMAX's state has positions in map units.
            env, block_size = self.game.env, self.spec.ally_state_size
            blocks = scale[: block_size * len(env.all_agents)].reshape(-1, block_size)
            blocks[:, 1:3] = 1 / env.map_width, 1 / env.map_height
        return scale

    def reset_one(self, key: Key[Array, ""]) -> tuple[JaxMarlState, Observation]:
        obs, state = self.game.reset(key)
        alive = jnp.ones(len(self.game.agents), bool)
        return JaxMarlState(state, jnp.int32(0)), self.game.observe(obs, state, alive)

    def step_one(
        self, state: JaxMarlState, actions: Int[Array, " N"], key: Key[Array, ""]
    ) -> tuple[JaxMarlState, Observation, Outcome]:
        game = self.game
        obs, game_state, rewards, agent_dones, done = game.step(state.game, actions, key)
        steps = state.steps + 1
        if game.is_battle:
            alive, enemies_alive = jnp.split(game.get_units_alive(game_state), [len(game.agents)])
            terminated = ~alive.any() | ~enemies_alive.any()
            won = alive.any() & ~enemies_alive.any()
        else:
            # JaxMARL has a single `done` flag, which is a time-out from the step limit on.
            limit = _get_declared_limit(game.env) or self.spec.max_steps
            alive, won = ~agent_dones | done, jnp.bool(False)
            terminated = done & (steps < limit) if game.has_final_observation else done
        outcome = Outcome(
            reward=rewards.mean(),
            terminated=terminated,
            timed_out=(done | (steps >= self.spec.max_steps)) & ~terminated,
            won=won,
            dropped=jnp.bool(False),
        )
        return JaxMarlState(game_state, steps), game.observe(obs, game_state, alive), outcome

    def _get_max_steps(self, game: JaxMarlGame) -> int | None:
        limit = _get_declared_limit(game.env)
        # MPE and SMAX run for one step more than they declare.
        return self.settings.max_steps or (limit and limit + 1)

    def _validate(self, game: JaxMarlGame) -> None:
        task = self.settings.task
        if limit := getattr(game.env, "max_steps", None):
            validate_max_steps(task, self.settings.max_steps, int(limit) + 1, "max_steps")
        if game.is_battle:  # Its reward is shared by construction, and it is slow to compile.
            jax.eval_shape(lambda key: game.get_units_alive(game.reset(key)[1]), jax.random.key(0))
            return
        length = min(self._get_max_steps(game) or DEFAULT_PROBE_LENGTH, PROBE_STEP_COUNT // 2)
        pair_count = min(PROBE_STEP_COUNT // (2 * length), MAX_PROBE_PAIRS)
        rewards, has_invalid_mask = jax.device_get(_sample_episodes(game, pair_count, length))
        if has_invalid_mask.any():
            raise UserError(
                f"'{task}' returned an action mask whose size differs from its action space; "
                f"the agents have {game.action_counts} actions."
            )
        validate_cooperative(task, game.agents, [rewards.reshape(pair_count, 2, length, -1)])


def _get_declared_limit(env: Any) -> int | None:
    if getattr(env, "max_steps", None) is not None:
        return int(env.max_steps)
    if hasattr(env, "max_info_tokens"):  # Hanabi: each card allows one move and at most one hint.
        return int(2 * env.deck_size + env.max_info_tokens)
    return None


def _sample_episodes(
    game: JaxMarlGame, pair_count: int, length: int
) -> tuple[Float[Array, "B T N"], Bool[Array, "B T"]]:
    """Rewards and invalid-mask flags of random episodes. Episodes 2k and 2k + 1 share a seed."""

    def run_episode(index: Int[Array, ""]) -> tuple[Array, Array]:
        reset_key, step_key = jax.random.split(jax.random.fold_in(jax.random.key(0), index // 2))
        action_key = jax.random.fold_in(jax.random.key(1), index)

        def run_step(carry: tuple, time: Int[Array, ""]) -> tuple[tuple, tuple]:
            state, available, running = carry
            logits = jnp.where(available, 0.0, -jnp.inf)
            actions = jax.random.categorical(jax.random.fold_in(action_key, time), logits)
            step = game.step(state, actions, jax.random.fold_in(step_key, time))
            carry = step.state, game.get_available(step.obs, step.state), running & ~step.done
            is_invalid = running & game.has_invalid_mask(step.obs, step.state)
            return carry, (jnp.where(running, step.rewards, 0), is_invalid)

        obs, state = game.reset(reset_key)
        carry = state, game.get_available(obs, state), jnp.bool(True)
        return jax.lax.scan(run_step, carry, jnp.arange(length))[1]

    return jax.jit(jax.vmap(run_episode))(np.arange(2 * pair_count))

"""Tiny games with known answers. Tests select them by import path, as users do their own."""

import jax
import jax.numpy as jnp

from hsl_jax.envs.base import EnvSpec, Observation, Outcome, SingleEnvironment
from hsl_jax.settings import EnvSettings


def make_outcome(reward, terminated=False, timed_out=False, won=False, dropped=False):
    flags = (jnp.asarray(flag, bool) for flag in (terminated, timed_out, won, dropped))
    return Outcome(jnp.asarray(reward, jnp.float32), *flags)


def make_shared_observation(spec, features):
    """Every agent and the mixer see the same features, and every action is available."""
    agents = spec.num_agents
    return Observation(
        obs=jnp.tile(features, (agents, 1)),
        state=features,
        available=jnp.ones((agents, spec.num_actions), bool),
        alive=jnp.ones(agents, bool),
    )


class Roles(SingleEnvironment):
    """Three agents with equal observations. The reward is the fraction whose action is their id."""

    spec = EnvSpec(3, 3, obs_size=6, state_size=6, max_steps=6, has_wins=True)

    def reset_one(self, key):
        return (jnp.int32(0), jnp.bool_(True)), make_shared_observation(
            self.spec, jax.nn.one_hot(0, 6)
        )

    def step_one(self, state, actions, key):
        is_correct = actions == jnp.arange(3)
        time, perfect = state[0] + 1, state[1] & is_correct.all()
        observation = make_shared_observation(self.spec, jax.nn.one_hot(time, 6))
        return (
            (time, perfect),
            observation,
            make_outcome(is_correct.mean(), time == 6, won=perfect & (time == 6)),
        )


class Noise(SingleEnvironment):
    """Random observations, masks, deaths, rewards and lengths. Some episodes time out."""

    spec = EnvSpec(3, 4, obs_size=5, state_size=6, max_steps=7, has_wins=True)

    def reset_one(self, key):
        return jnp.int32(0), self._draw(key)[0]

    def step_one(self, time, actions, key):
        observation, coin = self._draw(key)
        ends = coin < 0.2
        return time + 1, observation, make_outcome(coin + 0.1 * actions[0], ends, won=coin < 0.1)

    def _draw(self, key):
        draws = jax.random.uniform(key, (3, 13))
        alive = draws[:, 11] > 0.2
        available = ((draws[:, 7:11] > 0.4) & alive[:, None]).at[:, 1].set(True)
        return Observation(draws[:, :5], draws[:, 5:7].ravel(), available, alive), draws[0, 12]


class ChainSettings(EnvSettings):
    endless: bool = False


class Chain(SingleEnvironment):
    """One action. The rewards are 0 then 1 or, if `endless`, always 1 until a time-out at 5."""

    settings_class = ChainSettings
    spec = EnvSpec(1, 1, obs_size=2, state_size=2, max_steps=5)

    def reset_one(self, key):
        return jnp.int32(0), make_shared_observation(self.spec, jax.nn.one_hot(0, 2))

    def step_one(self, time, actions, key):
        if self.settings.endless:
            return time + 1, self.reset_one(key)[1], make_outcome(1)
        observation = make_shared_observation(self.spec, jax.nn.one_hot(time + 1, 2))
        return time + 1, observation, make_outcome(time, terminated=time == 1)


class CoinSettings(EnvSettings):
    drop_probability: float = 0


class Coin(SingleEnvironment):
    """A fair coin between a 5-step win and a 100-step loss. Every step rewards 1."""

    settings_class = CoinSettings
    spec = EnvSpec(1, 2, obs_size=1, state_size=1, max_steps=100, has_wins=True)

    def reset_one(self, key):
        return (jnp.int32(0), jax.random.uniform(key, (2,))), make_shared_observation(
            self.spec, jnp.ones(1)
        )

    def step_one(self, state, actions, key):
        time, (coin, fault) = state[0] + 1, state[1]
        wins = (coin < 0.5) & (time == 5)
        dropped = (fault < self.settings.drop_probability) & (time == 3)
        result = make_outcome(1, terminated=wins, won=wins, dropped=dropped)
        return (time, state[1]), make_shared_observation(self.spec, jnp.ones(1)), result


class RecallSettings(EnvSettings):
    min_delay: int = 1
    max_delay: int = 12


class Recall(SingleEnvironment):
    """A cue shows on the first step only. The agent wins by repeating it after a random delay."""

    settings_class = RecallSettings

    def __init__(self, settings):
        super().__init__(settings)
        self.spec = EnvSpec(1, 2, 3, 3, max_steps=settings.max_delay + 1, has_wins=True)

    def reset_one(self, key):
        low, high = jnp.array([[0, self.settings.min_delay], [2, self.settings.max_delay + 1]])
        cue, delay = jax.random.randint(key, (2,), low, high)
        return (delay, cue), self._observe(jax.nn.one_hot(cue, 3), False)

    def step_one(self, state, actions, key):
        delay, cue = state
        won, is_query = (delay == 0) & (actions[0] == cue), delay == 1
        observation = self._observe(is_query * jax.nn.one_hot(2, 3), is_query)
        return (delay - 1, cue), observation, make_outcome(won, delay == 0, won=won)

    def _observe(self, features, is_query):
        # With one action until then, the agent cannot keep the cue in its last action.
        return make_shared_observation(self.spec, features)._replace(
            available=jnp.array([[True, is_query]])
        )


class Clock(SingleEnvironment):
    """One action, and five steps that each reward 1. The observation is the time."""

    spec = EnvSpec(1, 1, obs_size=5, state_size=5, max_steps=5)

    def reset_one(self, key):
        return jnp.int32(0), make_shared_observation(self.spec, jax.nn.one_hot(0, 5))

    def step_one(self, time, actions, key):
        return (
            time + 1,
            make_shared_observation(self.spec, jax.nn.one_hot(time + 1, 5)),
            make_outcome(1, time == 4),
        )

"""Scripted policies and rollouts for the SMAX tests."""

import contextlib
from typing import NamedTuple
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np

from hsl_jax.envs.smax import Smax, SmaxSettings
from hsl_jax.envs.smax.actions import EAST, FIRST_TARGET, STOP


class EpisodeResults(NamedTuple):
    returns: np.ndarray
    lengths: np.ndarray
    won: np.ndarray


def use_accelerator_formulations(enabled=True):
    """A context in which newly traced functions take the default branch of `platform_dependent`."""
    if not enabled:
        return contextlib.nullcontext()
    platform_dependent = jax.lax.platform_dependent

    def select_default(*arguments, default, **per_platform):
        return platform_dependent(*arguments, default=default)

    return mock.patch.object(jax.lax, "platform_dependent", select_default)


def make_smax(**settings):
    return Smax(SmaxSettings(**settings))


def sample_initial_states(env, episode_count, seed=0):
    keys = jax.random.split(jax.random.key(seed), episode_count)
    return jax.device_get(jax.jit(env.reset)(keys, np.ones(episode_count, bool))[0])


def select_random_actions(env, state, available, key):
    return jnp.argmax(jnp.where(available, jax.random.uniform(key, available.shape), -1), -1)


def select_target_or_default(env, state, available, cost, default_action):
    """Take the available target of least `cost` [N, U, B]. Healers target the weakest ally."""
    n, stats = env.map.num_allies, state.get_stats(env.map)
    slots = np.arange(env.spec.num_actions - FIRST_TARGET)
    health_fraction = (state.health / stats.max_health)[None, slots]
    cost = jnp.where(stats.heals[:n, None], health_fraction, cost[:, n + slots]).transpose(2, 0, 1)
    targets = available[..., FIRST_TARGET:]
    choice = FIRST_TARGET + jnp.argmin(jnp.where(targets, cost, jnp.inf), -1)
    is_available = jnp.take_along_axis(available, (default_action + 0 * choice)[..., None], -1)[
        ..., 0
    ]
    return jnp.where(targets.any(-1), choice, jnp.where(is_available, default_action, STOP))


def attack_closest(env, state, available, key, default_action=EAST):
    n, x, y = env.map.num_allies, state.x, state.y
    distance = jnp.hypot(x[None] - x[:n, None], y[None] - y[:n, None])
    return select_target_or_default(env, state, available, distance, default_action)


def attack_weakest(env, state, available, key, default_action=EAST):
    return select_target_or_default(env, state, available, state.health[None], default_action)


def run_episodes(env, policy, episode_count):
    """Whole episodes, ended only by what the environment reports."""
    active = np.ones(episode_count, bool)

    def run_step(carry, key):
        state, frame, running = carry
        keys = jax.random.split(key, episode_count + 1)
        actions = policy(env, state, env.observe(frame).available, keys[0])
        state, frame, outcome = env.step(state, actions, keys[1:], active)
        record = EpisodeResults(outcome.reward * running, running, outcome.won & running)
        return (state, frame, running & ~outcome.terminated & ~outcome.timed_out), record

    def run_all_steps(state):
        keys = jax.random.split(jax.random.key(1), env.spec.max_steps + 1)
        return jax.lax.scan(run_step, (state, state.to_frame(), active), keys)[1]

    # These rollouts run for much longer than they compile, unlike other tests.
    run = jax.jit(run_all_steps, compiler_options={"xla_backend_optimization_level": 2})
    records = run(sample_initial_states(env, episode_count))
    return EpisodeResults(*(np.asarray(value).sum(0) for value in records))

"""Builds and runs environments in tests."""

import importlib.util
import time
from pathlib import Path

import jax
import jax.numpy as jnp
import psutil
import pytest

from hsl_jax.envs.host.bridge import HostEnvironment, HostSettings
from hsl_jax.envs.random_play import play_randomly
from hsl_jax.registry import get_environment_class

TIMEOUT_S = 240
TOY = "tests.envs.helpers.Toy"


def skip_unless_installed(module, command):
    reason = f"{module} is not installed: {command}"
    return pytest.mark.skipif(importlib.util.find_spec(module) is None, reason=reason)


needs_grf = skip_unless_installed("gfootball", "python -m hsl_jax.envs.host.install grf")
needs_gobigger = skip_unless_installed("gobigger", "python -m hsl_jax.envs.host.install gobigger")
needs_pettingzoo = skip_unless_installed("mpe2", "pip install '.[pettingzoo]'")


class ToySettings(HostSettings):
    log_directory: str = ""
    fault: str = ""
    fail_always: bool = False
    fault_free_resets: int = 0
    launch_game: bool = False


class Toy(HostEnvironment):
    settings_class = ToySettings
    simulator = "tests.envs.toy_simulator.Countdown"


def make_settings(name, **settings):
    return get_environment_class(name).settings_class(name=name, **settings)


def build_environment(name, **settings):
    return get_environment_class(name)(make_settings(name, **settings))


def make_keys(shape, seed=0):
    return jax.random.split(jax.random.key(seed), shape)


def compile_random_play(env, episode_count):
    """A compiled function from a seed to `episode_count` random episodes."""
    play = jax.jit(
        lambda seed: play_randomly(
            env, make_keys(episode_count, seed), jnp.ones(episode_count, bool)
        )
    )
    return lambda seed=0: jax.device_get(play(seed))


def get_event_pids(log_directory, event):
    """The process id of each occurrence of `event` in the toy simulator's log."""
    log_path = Path(log_directory, "log")
    lines = log_path.read_text().splitlines() if log_path.exists() else []
    return [int(line.split()[0]) for line in lines if line.split()[1:] == [event]]


def is_running(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def wait_until(condition):
    deadline = time.monotonic() + TIMEOUT_S
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)

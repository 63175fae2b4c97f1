"""Times collection through the bridge against a single-process loop over the same simulator."""

import argparse
import pkgutil
import time
from contextlib import ExitStack, closing
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from hsl_jax.config.load import load_config
from hsl_jax.envs.host.bridge import HostEnvironment
from hsl_jax.envs.random_play import RandomEpisodes, play_randomly
from hsl_jax.errors import UserError
from hsl_jax.registry import get_environment_class

PRESETS = ("gobigger_3v3", "grf_3_vs_1_with_keeper")


def time_bridge(presets: tuple[str, ...] = PRESETS, num_envs: int = 32) -> list[dict[str, Any]]:
    """One row for each preset whose simulator is installed. Both loops run the same episodes."""
    rows = []
    for preset in presets:
        settings = load_config(config=preset).env
        try:
            env = get_environment_class(settings.name)(settings)
        except UserError as error:
            print(f"Skipping {preset}: {error}")
            continue
        with closing(env):
            episodes, bridge_s = _time_collection(env, num_envs)
        step_count = int(episodes.played.sum())
        single_simulator_s = _time_single_process(env, episodes, simulator_count=1)
        interleaved_s = _time_single_process(env, episodes, simulator_count=num_envs)
        rows.append(
            {
                "task": preset,
                "num_envs": num_envs,
                "workers": min(env.workers or num_envs, num_envs),
                "steps": step_count,
                "plain_steps_per_s": step_count / single_simulator_s,
                "bridge_steps_per_s": step_count / bridge_s,
                "speedup": single_simulator_s / bridge_s,
                "speedup_over_games_in_turn": interleaved_s / bridge_s,
            }
        )
    return rows


def _make_keys(num_envs: int) -> jax.Array:
    return jax.random.split(jax.random.key(0), num_envs)


def _time_collection(env: HostEnvironment, num_envs: int) -> tuple[RandomEpisodes, float]:
    collect = jax.jit(lambda: play_randomly(env, _make_keys(num_envs), jnp.ones(num_envs, bool)))
    jax.block_until_ready(collect())  # Compiles, and starts the workers and simulators.
    start_time = time.perf_counter()
    episodes = jax.device_get(collect())
    return episodes, time.perf_counter() - start_time


def _time_single_process(
    env: HostEnvironment, episodes: RandomEpisodes, simulator_count: int
) -> float:
    """Times the recorded actions on `simulator_count` interleaved simulators, without a policy.

    One simulator stays in the CPU cache, so it is fastest. A batched policy needs one per episode.
    """
    seeds = env.derive_seeds(_make_keys(episodes.played.shape[1])).tolist()
    actions = np.asarray(episodes.actions).tolist()
    simulator_class = pkgutil.resolve_name(env.simulator)
    with ExitStack() as stack:
        simulators = [
            stack.enter_context(closing(simulator_class(env.settings)))
            for _ in range(simulator_count)
        ]
        for simulator in simulators:
            simulator.reset(0)
        start_time = time.perf_counter()
        for offset in range(0, len(seeds), simulator_count):
            for index, simulator in enumerate(simulators):
                simulator.reset(seeds[offset + index])
            for step, index in np.argwhere(
                episodes.played[:, offset : offset + simulator_count]
            ).tolist():
                simulators[index].step(actions[step][offset + index])
        return time.perf_counter() - start_time


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.bridge", description=__doc__)
    parser.add_argument("presets", nargs="*", default=PRESETS)
    parser.add_argument("--num-envs", type=int, default=32)
    arguments = parser.parse_args()
    for row in time_bridge(tuple(arguments.presets), arguments.num_envs):
        print(
            "{task}: single process {plain_steps_per_s:.0f} steps/s, "
            "bridge {bridge_steps_per_s:.0f} steps/s, {speedup:.2f}x; "
            "{speedup_over_games_in_turn:.2f}x an interleaved loop "
            "({num_envs} episodes, {workers} workers)".format(**row)
        )


if __name__ == "__main__":
    main()

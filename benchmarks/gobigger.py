"""Compares the JAX GoBigger with the real game: `python -m benchmarks.gobigger MEASUREMENT`."""

import argparse
import random
import sys
import time
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int, Key, PyTree
from tabulate import tabulate

import hsl_jax
from hsl_jax.envs.gobigger.env import JaxGoBigger
from hsl_jax.envs.gobigger.frame import decode_frame
from hsl_jax.envs.gobigger.state import MAX_SPORES
from hsl_jax.envs.host.gobigger import GoBigger
from hsl_jax.envs.host.simulators.gobigger import GoBiggerSimulator
from hsl_jax.envs.random_play import play_randomly
from hsl_jax.errors import UserError
from hsl_jax.inference.evaluation import evaluate_run
from hsl_jax.rendering.recording import record_episodes
from hsl_jax.runtime.xla_options import get_cpu_compiler_options

PRESETS = ("gobigger_3v3", "gobigger_3v3_thorn")


def compare_engines(
    presets: tuple[str, ...] = PRESETS, num_envs: int = 32, real_match_count: int = 4
) -> list[dict[str, Any]]:
    """One row per map, for whole matches of random actions with bots, observations and state.

    Times are CPU seconds of this process, so both rates are per core.
    """
    rows = []
    for preset in presets:
        settings = hsl_jax.load_config(config=preset).env
        try:
            spec = GoBigger(settings).spec
        except UserError as error:
            print(f"Skipping {preset}: {error}")
            continue
        simulator, rng = GoBiggerSimulator(settings), random.Random(0)
        start_time = time.process_time()
        for seed in range(real_match_count):
            simulator.reset(seed)
            for _ in range(spec.max_steps):
                simulator.step(rng.choices(range(spec.num_actions), k=spec.num_agents))
        real_rate = real_match_count * spec.max_steps / (time.process_time() - start_time)
        rate = _measure_jax_rate(preset, num_envs)
        rows.append(
            {
                "task": preset,
                "steps_per_s": rate,
                "real_steps_per_s": real_rate,
                "ratio": rate / real_rate,
            }
        )
    return rows


def _measure_jax_rate(preset: str, num_envs: int) -> float:
    settings: Any = hsl_jax.load_config(config=f"jax_{preset}").env
    env, active = JaxGoBigger(settings), jnp.ones(num_envs, bool)
    spec = env.spec

    def run_step(carry: PyTree, inputs: tuple[Array, Array]) -> tuple[PyTree, Array]:
        state, frame, outcome = env.step(carry[0], *inputs, active)
        # The loop carries the observation, so XLA cannot elide it.
        return (state, jax.lax.optimization_barrier(env.observe(frame))), outcome.reward

    def run_matches(actions: Int[Array, "T B N"], keys: Key[Array, "T+1 B"]) -> PyTree:
        state, frame = env.reset(keys[0], active)
        return jax.lax.scan(run_step, (state, env.observe(frame)), (actions, keys[1:]))

    shape = spec.max_steps, num_envs, spec.num_agents
    actions = jax.random.randint(jax.random.key(0), shape, 0, spec.num_actions)
    keys = jax.random.split(jax.random.key(1), (spec.max_steps + 1, num_envs))
    cpu_inputs = jax.device_put((actions, keys), jax.devices("cpu")[0])
    run = jax.jit(run_matches, compiler_options=get_cpu_compiler_options())
    durations = []
    for _ in range(3):  # The first call compiles.
        start_time = time.process_time()
        jax.block_until_ready(run(*cpu_inputs))
        durations.append(time.process_time() - start_time)
    return spec.max_steps * num_envs / min(durations)


def measure_transfer(
    preset: str, output_directory: Path, episode_count: int = 64
) -> list[dict[str, Any]]:
    """Trains three seeds of HSL in JAX, or resumes them, and evaluates each on both engines."""
    run_directory = output_directory / preset
    config = hsl_jax.load_config(config=f"jax_{preset}", seeds=3, run_dir=str(run_directory))
    hsl_jax.run_training(config)
    jax_rows = evaluate_run(run_directory, 4 * episode_count)
    real_rows = evaluate_run(run_directory, episode_count, hsl_jax.load_config(config=preset).env)
    return [
        {
            "task": preset,
            "seed": row["seed"],
            "jax_return": row["return"],
            "real_return": real_row["return"],
            "ratio": real_row["return"] / row["return"],
            "jax_win_rate": row["win_rate"],
            "real_win_rate": real_row["win_rate"],
        }
        for row, real_row in zip(jax_rows, real_rows, strict=True)
    ]


def count_spores(
    preset: str, output_directory: Path, episode_count: int = 64
) -> list[dict[str, Any]]:
    """How often all spore slots are full, for random actions and for a trained policy."""
    settings: Any = hsl_jax.load_config(config=f"jax_{preset}").env
    env, policy = JaxGoBigger(settings), hsl_jax.load_policy(output_directory / preset, seed=0)
    keys, active = jax.random.split(jax.random.key(0), episode_count), jnp.ones(episode_count, bool)
    episodes = record_episodes(env, policy, range(episode_count), lambda state: None)
    frames = {
        "random": jax.jit(lambda: play_randomly(env, keys, active).frames)(),
        "trained": jnp.stack([episode.frames[1:] for episode in episodes]),
    }
    rows = []
    for name, values in frames.items():
        spores = decode_frame(values.reshape(-1, values.shape[-1]), settings.thorns).spores
        counts = np.count_nonzero(spores[0], axis=0)
        full_fraction = np.mean(counts == MAX_SPORES)
        rows.append(
            {
                "task": preset,
                "policy": name,
                "max_spores": counts.max(),
                "full_fraction": full_fraction,
            }
        )
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gobigger", description=__doc__)
    parser.add_argument("measurement", choices=["speed", "transfer", "spores"])
    parser.add_argument("--presets", nargs="+", choices=PRESETS, default=PRESETS)
    parser.add_argument(
        "--out", type=Path, default=Path("runs/transfer"), help="the runs' directory"
    )
    options = parser.parse_args()
    if options.measurement == "speed":
        rows = compare_engines(options.presets)
    else:
        measure = measure_transfer if options.measurement == "transfer" else count_spores
        rows = [row for preset in options.presets for row in measure(preset, options.out)]
    print(tabulate(rows, "keys", floatfmt=",.3f"))


if __name__ == "__main__":
    try:
        main()
    except UserError as error:
        sys.exit(f"error: {error}")

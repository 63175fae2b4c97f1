"""Times hsl_jax's training and its learner."""

import time
from pathlib import Path

import jax
import jax.numpy as jnp

from benchmarks.processes import Row, get_peak_memory_gb
from hsl_jax import load_config
from hsl_jax.config.schema import DeviceSettings
from hsl_jax.registry import get_environment_class
from hsl_jax.runs.resources import estimate_resources
from hsl_jax.training.devices import start_jax
from hsl_jax.training.trainer import Trainer, TrainState


def time_training(overrides: list[str], seconds: float) -> Row:
    """Environment steps per second, over all seeds, once updates have begun.

    The agents act at random. With whole episodes, a policy that learnt to last longer would
    replay fewer steps for each one that it collects, and would seem faster.
    """
    config = load_config(*overrides)
    if "epsilon" not in config.unused_keys:
        config = load_config(*overrides, "epsilon.start=1", "epsilon.end=1")  # networks still run
    env = get_environment_class(config.env.name)(config.env)
    start_time = time.perf_counter()
    trainer = Trainer([config], env)
    trainer.compile()
    state = trainer.init()
    compile_s = time.perf_counter() - start_time

    # Skip HSL's and RODE's encoder phase, a twentieth of the shortest preset.
    progress = state.seeds.progress._replace(env_steps=state.seeds.progress.env_steps + 100_000)
    state = state._replace(seeds=state.seeds._replace(progress=progress))
    while trainer.layout.gather_to_host(state.seeds.progress.updates)[0] == 0:
        state, _ = _time_steps(trainer, state, 1)
    state, rate = _time_steps(trainer, state, 1)
    state, rate = _time_steps(trainer, state, int(seconds * rate / config.seeds))
    row = {
        "device": trainer.layout.describe(),
        "steps_per_s": rate,
        "compile_s": compile_s,
        "peak_gb": get_peak_memory_gb(),
        "estimated_gb": estimate_resources(trainer, Path())[0].compute_total(config.seeds) / 1e9,
    }
    if config.algo.name == "qmix" and jax.default_backend() == "cpu":
        # The ratio is traced, so this trainer is the same program with its updates switched off.
        collector = Trainer([config.model_copy(update={"replay_ratio": 1e-9})], env)
        state, collection_rate = _time_steps(collector, state, 1)
        state, collection_rate = _time_steps(collector, state, int(seconds * rate / config.seeds))
        replay_rate = config.replay_ratio / (1 / rate - 1 / collection_rate)
        row["replayed_steps_per_s"] = replay_rate
        row["learner_gflops"] = replay_rate * _count_update_flops(trainer) / 1e9
    return row


def measure_matmul_gflops(size: int | None = None) -> Row:
    """The machine's GFLOP/s on one large matrix multiplication."""
    start_jax(DeviceSettings())
    size = size or (2048 if jax.default_backend() == "cpu" else 8192)
    multiply = jax.jit(
        lambda a: jnp.dot(a, a, precision="highest", preferred_element_type="float32")
    )
    rates = {}
    for name in ("float32", "bfloat16"):
        matrix, times = jax.random.normal(jax.random.key(0), (size, size), name), []
        for _ in range(8):
            start_time = time.perf_counter()
            multiply(matrix).block_until_ready()
            times.append(time.perf_counter() - start_time)
        rates[name] = 2 * size**3 / min(times) / 1e9
    return {"device": jax.devices()[0].device_kind, "gflops": rates}


def _time_steps(trainer: Trainer, state: TrainState, step_count: int) -> tuple[TrainState, float]:
    before = trainer.layout.gather_to_host(state.seeds.progress.env_steps)[
        : trainer.seed_count
    ].copy()
    start_time = time.perf_counter()
    state = trainer.train(state, before + max(step_count, 1))
    after = trainer.layout.gather_to_host(state.seeds.progress.env_steps)[: trainer.seed_count]
    return state, float((after - before).sum() / (time.perf_counter() - start_time))


def _count_update_flops(trainer: Trainer) -> float:
    """QMIX's matmul FLOPs per replayed step: two forward passes and one backward pass."""
    spec, total = trainer.env.spec, 0.0
    for path, shape in jax.tree.leaves_with_path(trainer.shapes.seeds.model.params):
        name = jax.tree_util.keystr(path)
        if "kernel" in name:
            _, inputs, outputs = shape.shape
            # A layer that reads the data needs no gradient with respect to its input.
            matmul_count = 3 if "encoder" in name or inputs == spec.state_size else 4
            total += (
                2 * inputs * outputs * matmul_count * (spec.num_agents if "agent" in name else 1)
            )
    return total

"""Times the training scripts of a JaxMARL checkout, through the metrics that they log."""

import runpy
import sys
import time
from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import psutil
import yaml

from benchmarks.processes import Row, exit_with_result, get_peak_memory_gb

SCRIPTS = {
    "qmix": ("QLearning/qmix_rnn.py", "alg/ql_rnn_smax"),
    "pqn_vdn": ("QLearning/pqn_vdn_rnn.py", "alg/pqn_vdn_rnn_smax"),
    "ippo": ("IPPO/ippo_rnn_smax.py", "ippo_rnn_smax"),
    "mappo": ("MAPPO/mappo_rnn_smax.py", "mappo_homogenous_rnn_smax"),
}
"""Each algorithm's script under baselines/, and its config."""
HSL_PAPER_SIZES = {"HIDDEN_SIZE": 64, "MIXER_EMBEDDING_DIM": 32, "MIXER_HYPERNET_HIDDEN_DIM": 64}


def time_peer_training(checkout: str, map_name: str, seed_count: int, seconds: float) -> Row:
    """JaxMARL's QMIX at HSL's network sizes. It replays 8 x 4,096 steps per 2,048 collected."""
    import flashbax

    # The default buffer needs 53 GB/seed on 27m_vs_30m, and 65,536 steps before the first update.
    # A small buffer that is sampled immediately can only make JaxMARL faster.
    make_buffer = flashbax.make_trajectory_buffer
    flashbax.make_trajectory_buffer = lambda **settings: make_buffer(
        **settings | {"min_length_time_axis": 1}
    )
    settings = HSL_PAPER_SIZES | {
        "BUFFER_SIZE": 32,
        "LEARNING_STARTS": 0,
        "TEST_DURING_TRAINING": False,
    }
    return time_peer_script(checkout, "qmix", map_name, settings, seed_count, seconds)


def time_peer_script(
    checkout: str, script: str, map_name: str, settings: Row, seed_count: int, seconds: float
) -> Row:
    """Environment steps per second, over all seeds, from the end of the first update."""
    times_by_step: dict[int, float] = {}

    def log_metrics(metrics: Row, compile_s: float) -> None:
        if int(metrics.get("grad_steps", 1)) > 0:
            times_by_step.setdefault(int(metrics["env_step"]), time.perf_counter())
        first, last = min(times_by_step, default=0), max(times_by_step, default=0)
        if times_by_step and times_by_step[last] - times_by_step[first] >= seconds:
            rate = seed_count * (last - first) / (times_by_step[last] - times_by_step[first])
            exit_with_result(
                {"steps_per_s": rate, "compile_s": compile_s, "peak_gb": get_peak_memory_gb()}
            )

    return _run_script(checkout, script, map_name, settings, 0, seed_count, log_metrics)


def measure_peer_time_to_result(
    checkout: str,
    script: str,
    map_name: str,
    settings: Row,
    seed: int,
    win_rate: float,
    timeout_s: float,
) -> Row:
    """Seconds from the process's start to `win_rate`; None if `timeout_s` expires first."""
    best_win_rate = 0.0

    def log_metrics(metrics: Row, compile_s: float) -> None:
        nonlocal best_win_rate
        # The PPO scripts have no evaluation, and log the win rate of their training episodes.
        key = "win_rate" if "win_rate" in metrics else "test_returned_won_episode"
        best_win_rate = max(best_win_rate, float(metrics[key]))
        seconds = time.time() - psutil.Process().create_time()
        if best_win_rate >= win_rate or seconds >= timeout_s:
            exit_with_result(
                {
                    "seconds": seconds if best_win_rate >= win_rate else None,
                    "stopped_s": seconds,
                    "steps": int(metrics["env_step"]),
                    "win_rate": best_win_rate,
                }
            )

    return _run_script(checkout, script, map_name, settings, seed, 1, log_metrics)


def _restrict_to_first_seed(callback: Callable[..., None]) -> Callable[..., None]:
    """Under `vmap` a callback runs once per seed, and each call blocks the accelerator."""
    import jax

    def invoke_callback(function: Callable[..., None], *values: Any) -> None:
        unbatched_callback = jax.custom_batching.custom_vmap(
            lambda *values: callback(function, *values)
        )

        @unbatched_callback.def_vmap
        def call_on_first_seed(size: int, batched: list[Any], *values: Any) -> tuple[None, None]:
            values = jax.tree.map(
                lambda x, is_batched: x[0] if is_batched else x, values, tuple(batched)
            )
            callback(function, *values)
            return None, None

        unbatched_callback(*values)

    return invoke_callback


def build_peer_program(
    checkout: str, script: str, map_name: str, settings: Row, wandb_stub: Any
) -> Callable[..., Any]:
    """The script's function from one PRNG key to a whole run, which logs to `wandb_stub.log`."""
    import jax
    import jax.experimental

    file, defaults = SCRIPTS[script]
    path = Path(checkout, "baselines", file)
    config = yaml.safe_load((path.parent / "config" / f"{defaults}.yaml").read_text())
    config |= {"MAP_NAME": map_name, "WANDB_MODE": "online"} | settings
    config["TOTAL_TIMESTEPS"] = float(config["TOTAL_TIMESTEPS"])
    callback = _restrict_to_first_seed(jax.debug.callback)
    jax.debug.callback = callback  # type: ignore[assignment]
    jax.experimental.io_callback = lambda function, _, *values: callback(function, *values)  # type: ignore[assignment,misc]
    sys.modules["wandb"] = wandb_stub
    module = runpy.run_path(str(path))
    if "env_from_config" in module:
        env, _ = module["env_from_config"](config | {"ENV_KWARGS": dict(config["ENV_KWARGS"])})
        return module["make_train"](config, env)
    # MAPPO's script passes the constant 128 as the width of its initial GRU states.
    module["ScannedRNN"].initialize_carry = staticmethod(
        lambda batch_size, _: jax.numpy.zeros((batch_size, config["GRU_HIDDEN_DIM"]))
    )
    return module["make_train"](config)


def _run_script(
    checkout: str,
    script: str,
    map_name: str,
    settings: Row,
    seed: int,
    seed_count: int,
    log_metrics: Callable[[Row, float], None],
) -> Row:
    """Runs the script as its entry point does, with `log_metrics` for wandb.log."""
    import jax

    wandb_stub = SimpleNamespace()
    train = build_peer_program(checkout, script, map_name, settings, wandb_stub)
    start_time, rngs = time.perf_counter(), jax.random.PRNGKey(seed)
    if script != "mappo" or seed_count > 1:  # only that script does not vmap a single seed
        train, rngs = jax.vmap(train), jax.random.split(rngs, seed_count)
    program = jax.jit(train).lower(rngs).compile()
    compile_s = time.perf_counter() - start_time
    wandb_stub.log = lambda metrics, **_: log_metrics(metrics, compile_s)
    jax.block_until_ready(program(rngs))
    return {"seconds": None, "stopped_s": time.time() - psutil.Process().create_time()}

"""Times the SMAX engine against jaxmarl's: `python -m benchmarks.engine [MAP ...]`."""

import argparse
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, Key, PyTree
from tabulate import tabulate

from hsl_jax.envs.smax import Smax, SmaxSettings

DEFAULT_MAPS = ("5m_vs_6m", "3s5z_vs_3s6z", "27m_vs_30m")


class StepOutputs(NamedTuple):
    """The outputs that training needs. The timed loop carries them, so XLA cannot elide them."""

    obs: PyTree
    state: Float[Array, "B S"]
    available: Bool[Array, "B N A"]
    reward: Float[Array, " B"]
    done: Bool[Array, " B"]


class Engine(NamedTuple):
    reset: Callable[[Key[Array, " B"]], PyTree]
    step: Callable[[PyTree, Int[Array, "B N"], Key[Array, " B"]], tuple[PyTree, StepOutputs]]
    num_agents: int


def compare_engines(
    maps: Sequence[str] = DEFAULT_MAPS,
    num_envs: int = 256,
    step_count: int = 20,
    repeat_count: int = 5,
) -> list[dict[str, Any]]:
    """One row per map. Each engine runs `step_count` steps of random actions from a reset.

    Resets are not timed. The engines alternate, and each time is the minimum of `repeat_count`.
    """
    rows = []
    for name in maps:
        time_smax, smax_compile_s = _compile_rollout(_make_smax_engine(name), num_envs, step_count)
        time_jaxmarl, jaxmarl_compile_s = _compile_rollout(
            _make_jaxmarl_engine(name), num_envs, step_count
        )
        times = [(time_smax(), time_jaxmarl()) for _ in range(repeat_count)]
        smax_s, jaxmarl_s = map(min, zip(*times, strict=True))
        rows.append(
            {
                "map": name,
                "steps_per_s": num_envs * step_count / smax_s,
                "jaxmarl_steps_per_s": num_envs * step_count / jaxmarl_s,
                "ratio": jaxmarl_s / smax_s,
                "compile_s": smax_compile_s,
                "jaxmarl_compile_s": jaxmarl_compile_s,
            }
        )
    return rows


def _make_smax_engine(name: str) -> Engine:
    env = Smax(SmaxSettings(map=name))

    def step(state: PyTree, actions: Array, keys: Array) -> tuple[PyTree, StepOutputs]:
        state, frame, outcome = env.step(state, actions, keys, jnp.ones(len(keys), bool))
        observation, done = env.observe(frame), outcome.terminated | outcome.timed_out
        return state, StepOutputs(
            observation.obs, observation.state, observation.available, outcome.reward, done
        )

    def reset(keys: Array) -> PyTree:
        return env.reset(keys, jnp.ones(len(keys), bool))[0]

    return Engine(reset, step, env.spec.num_agents)


def _make_jaxmarl_engine(name: str) -> Engine:
    # Deferred, because the import takes seconds and prints to standard output.
    from jaxmarl.environments.smax import HeuristicEnemySMAX, map_name_to_scenario

    env = HeuristicEnemySMAX(scenario=map_name_to_scenario(name))

    def step(state: PyTree, actions: Array, key: Array) -> tuple[PyTree, StepOutputs]:
        # `step` would also compute a reset every time, and stacking `obs` would add a copy.
        by_agent = dict(zip(env.agents, actions, strict=True))
        obs, state, reward, done, _ = env.step_env(key, state, by_agent)
        masks = env.get_avail_actions(state)
        available = jnp.stack([masks[agent] for agent in env.agents]).astype(bool)
        world_state = obs.pop("world_state")
        return state, StepOutputs(obs, world_state, available, reward["ally_0"], done["__all__"])

    return Engine(jax.vmap(lambda key: env.reset(key)[1]), jax.vmap(step), env.num_agents)


def _compile_rollout(
    engine: Engine, num_envs: int, step_count: int
) -> tuple[Callable[[], float], float]:
    """A function that runs the steps and returns their duration, and the compilation time."""

    def scan_step(
        carry: tuple[PyTree, StepOutputs], keys: Array
    ) -> tuple[tuple[PyTree, StepOutputs], Array]:
        state, outputs = carry
        actions = _sample_actions(outputs.available, keys[0])
        state, outputs = engine.step(state, actions, keys[1:])
        return (state, outputs), outputs.reward

    keys = jax.random.split(jax.random.key(0), (step_count, num_envs + 1))
    state = jax.jit(engine.reset)(keys[0, 1:])
    start_time = time.perf_counter()
    actions = jnp.zeros((num_envs, engine.num_agents), jnp.int32)
    shapes = jax.eval_shape(engine.step, state, actions, keys[0, 1:])[1]
    # No action is available initially, so every agent's first action is 0 (north).
    carry = state, jax.tree.map(lambda leaf: jnp.zeros(leaf.shape, leaf.dtype), shapes)
    rollout = jax.jit(lambda *inputs: jax.lax.scan(scan_step, *inputs)).lower(carry, keys).compile()
    compile_s = time.perf_counter() - start_time

    def time_rollout() -> float:
        start_time = time.perf_counter()
        jax.block_until_ready(rollout(carry, keys))
        return time.perf_counter() - start_time

    return time_rollout, compile_s


def _sample_actions(available: Bool[Array, "B N A"], key: Key[Array, ""]) -> Int[Array, "B N"]:
    """Samples uniformly with one random number per agent, to keep the sampling cost low."""
    cumulative_count = available.astype(jnp.float32) @ jnp.tri(available.shape[-1]).T
    threshold = jax.random.uniform(key, (*available.shape[:-1], 1)) * cumulative_count[..., -1:]
    return (cumulative_count < threshold).sum(-1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("maps", nargs="*", default=DEFAULT_MAPS, help="any of JaxMARL's maps")
    print(tabulate(compare_engines(parser.parse_args().maps), "keys", floatfmt=",.1f"))


if __name__ == "__main__":
    main()

"""Tests whether a version of corridor's rules can be won, by an evolutionary search over plans.

A plan gives each zealot a list of orders. Every plan is scored on the same episode, so the search
can exploit that episode's random numbers, which a policy cannot.
"""

import argparse
from enum import IntEnum
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, Key

from hsl_jax.envs.smax import Smax, SmaxSettings
from hsl_jax.envs.smax.actions import FIRST_TARGET, STOP
from hsl_jax.envs.smax.enemy import select_move
from hsl_jax.envs.smax.state import SmaxState
from hsl_jax.envs.smax.terrain import CORRIDOR

POPULATION_SIZE, PARENT_COUNT, ORDER_COUNT = 256, 32, 8
WAYPOINTS = np.argwhere(CORRIDOR.walkable)[:, ::-1] + 0.5

type Plans = Float[Array | np.ndarray, "P N orders 4"]
"""Each order's duration in steps, its waypoint's x and y, and its `Mode`."""


class Mode(IntEnum):
    MOVE = 0
    """Move to the waypoint without attacking."""
    HOLD = 1
    """Move to the waypoint, and attack the weakest enemy in range."""
    PURSUE = 2
    """As HOLD, with the nearest enemy as the waypoint."""


class Scores(NamedTuple):
    damage: Float[Array, " P"]
    """The fraction of the enemies' health that was removed."""
    won: Bool[Array, " P"]


def select_actions(env: Smax, plans: Plans, state: SmaxState) -> Int[Array, "P N"]:
    n = env.map.num_allies
    index = (state.steps[:, None, None] >= plans[..., :-1, 0].cumsum(axis=-1)).sum(axis=-1)
    _, to_x, to_y, mode = jnp.take_along_axis(plans, index[..., None, None], axis=2)[:, :, 0].T
    x, y, enemy_health = state.x[:n], state.y[:n], state.health[n:]
    distance = jnp.hypot(x[:, None] - state.x[n:], y[:, None] - state.y[n:])
    distance = jnp.where(enemy_health > 0, distance, jnp.inf)
    to_x, to_y = (
        jnp.where(mode == Mode.PURSUE, jnp.take_along_axis(own, distance.argmin(axis=1), 0), goal)
        for own, goal in ((state.x[n:], to_x), (state.y[n:], to_y))
    )
    move = jnp.where(
        jnp.hypot(to_x - x, to_y - y) < 1, STOP, select_move(env.map, x, y, to_x, to_y)
    )
    in_range = distance < state.get_stats(env.map).attack_range[:n, None]
    attack = FIRST_TARGET + jnp.where(in_range, enemy_health + distance, jnp.inf).argmin(axis=1)
    return jnp.where(in_range.any(axis=1) & (mode != Mode.MOVE), attack, move).T


@partial(jax.jit, static_argnames="env")
def score_plans(env: Smax, plans: Plans, keys: Key[Array, " P"]) -> Scores:
    """Runs one episode of each plan."""

    def run_step(loop: tuple[SmaxState, Array, Scores]) -> tuple[SmaxState, Array, Scores]:
        state, active, scores = loop
        step_keys = jax.vmap(jax.random.fold_in)(keys, state.steps)
        state, _, outcome = env.step(state, select_actions(env, plans, state), step_keys, active)
        scores = Scores(scores.damage + active * outcome.reward, scores.won | active & outcome.won)
        return state, active & ~outcome.terminated & ~outcome.timed_out, scores

    active = jnp.ones(len(keys), bool)
    initial = env.reset(keys, active)[0], active, Scores(jnp.zeros(len(keys)), ~active)
    return jax.lax.while_loop(lambda loop: loop[1].any(), run_step, initial)[2]


def sample_orders(rng: np.random.Generator, *shape: int) -> Float[np.ndarray, "... 4"]:
    duration, mode = rng.uniform(2, 22, (*shape, 1)), rng.integers(len(Mode), size=(*shape, 1))
    return np.concatenate([duration, rng.choice(WAYPOINTS, shape), mode], -1, dtype=np.float32)


def mutate_plans(rng: np.random.Generator, plans: Plans) -> Plans:
    """Resamples or perturbs one order in each plan, for one zealot, some or all."""
    count, agent_count = plans.shape[:2]
    is_agent = rng.random((count, agent_count)) < rng.choice([0.2, 0.5, 1], (count, 1))
    is_order = rng.geometric(0.3, (count, 1)) - 1 == np.arange(ORDER_COUNT)
    perturbed = plans + rng.normal(size=(count, 1, 1, 4)) * [3, 1.5, 1.5, 0]
    perturbed = np.clip(perturbed, 0, [np.inf, 31, 31, np.inf])
    is_open = CORRIDOR.walkable[perturbed[..., 2].astype(int), perturbed[..., 1].astype(int)]
    resample = ~is_open[..., None] | (rng.random((count, 1, 1, 1)) < 0.4)
    mutated = np.where(resample, sample_orders(rng, count, 1, 1), perturbed)
    selected = is_agent[:, :, None, None] & is_order[:, None, :, None]
    return np.where(selected, mutated, plans).astype(np.float32)


def search_plans(version: int, generation_count: int, seed: int) -> dict[str, float]:
    """The best plan's scores on the searched episode and on others. A win ends the search."""
    env = Smax(SmaxSettings(map="corridor", version=version, won_battle_bonus=0))
    rng, key = np.random.default_rng(seed), jax.random.key(seed)
    plans: Plans = sample_orders(rng, POPULATION_SIZE, 1, ORDER_COUNT).repeat(env.map.num_allies, 1)
    for generation in range(1, generation_count + 1):  # noqa: B007
        scores = jax.device_get(score_plans(env, plans, jnp.full(POPULATION_SIZE, key)))
        parents = plans[np.argsort(-scores.damage - scores.won)[:PARENT_COUNT]]
        if scores.won.any():
            break
        children = mutate_plans(rng, rng.choice(parents, POPULATION_SIZE - PARENT_COUNT))
        plans = np.concatenate([children, parents])
    best = parents[:1].repeat(POPULATION_SIZE, axis=0)
    others = score_plans(env, best, jax.random.split(key, POPULATION_SIZE))
    return {
        "generations": generation,
        "damage": round(float(scores.damage.max()), 3),
        "won": bool(scores.won.any()),
        "win_rate_on_other_episodes": round(float(others.won.mean()), 3),
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m benchmarks.corridor", description=__doc__)
    parser.add_argument("version", type=int, choices=(1, 2), help="the version of the rules")
    parser.add_argument("--generations", type=int, default=200, help="default: 200")
    parser.add_argument("--seed", type=int, default=0, help="default: 0")
    options = parser.parse_args()
    print(search_plans(options.version, max(options.generations, 1), options.seed))

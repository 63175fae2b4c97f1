"""The engine against jaxmarl 0.2.0, on every scenario that both implement."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jaxmarl.environments.smax import HeuristicEnemySMAX
from jaxmarl.environments.smax.smax_env import MAP_NAME_TO_SCENARIO, Scenario

from hsl_jax.envs.smax.actions import FIRST_TARGET, MOVES, STOP, WEST
from hsl_jax.envs.smax.maps import MAPS
from hsl_jax.envs.smax.rules import TICK, TICKS_PER_STEP
from hsl_jax.envs.smax.state import SmaxState
from tests.envs.smax_helpers import (
    attack_closest,
    make_smax,
    run_episodes,
    sample_initial_states,
    select_random_actions,
    use_accelerator_formulations,
)

EPISODE_COUNT = 24
UNEVEN = {"allies": {"marauder": 2, "zergling": 3, "hydralisk": 1}, "enemies": {"stalker": 2}}

# jaxmarl's programs take far longer to optimise than these tests take to run them.
jit_unoptimized = functools.partial(jax.jit, compiler_options={"xla_backend_optimization_level": 0})


def parametrize_maps(*fast_names):
    return [
        pytest.param(name, marks=() if name in fast_names else pytest.mark.slow)
        for name in MAP_NAME_TO_SCENARIO
    ]


@functools.cache
def make_env_pair(name):
    """This engine and the JaxMARL reference."""
    if name == "uneven":
        env = make_smax(**UNEVEN)
        scenario = Scenario(jnp.array([1, 1, 4, 4, 4, 5, 2, 2], jnp.uint8), 6, 2, False, False)
    else:
        env, scenario = make_smax(map=name), MAP_NAME_TO_SCENARIO[name]
    options = {"attack_mode": "closest", "see_enemy_actions": True, "walls_cause_death": True}
    return env, HeuristicEnemySMAX(scenario=scenario, **options)


@functools.cache
def compile_reference_reset(name):
    return jit_unoptimized(jax.vmap(lambda key: make_env_pair(name)[1].reset(key)[1]))


def make_keys(seed, count=EPISODE_COUNT):
    return jax.random.split(jax.random.key(seed), count)


def convert_reference_state(env, reference):
    """Converts a batch of JaxMARL states to SmaxState."""
    reference = jax.device_get(reference)
    units, n = reference.state, env.map.num_allies
    along = units.prev_movement_actions @ MOVES.T
    move = np.where(along.max(-1) > 0.5, along.argmax(-1), STOP)
    action = np.where(units.prev_attack_actions > 0, units.prev_attack_actions, move)
    # JaxMARL sets the goal in the first step; this engine sets it at reset.
    goal = np.where(
        units.step[:, None, None] == 0,
        32 - units.unit_positions[:, n:],
        reference.enemy_policy_state.default_target,
    )
    return SmaxState(
        *units.unit_positions.T,
        units.unit_health.T,
        units.unit_weapon_cooldowns.T,
        action.T.astype(np.int32),
        units.unit_types.T if env.map.randomised else None,
        *goal.T,
        units.step,
    )


def get_reference_noise(env, key):
    """The uniform numbers that JaxMARL's `step_env` derives from a key: [tick, U] and [M]."""
    key, enemy_key = jax.random.split(key)
    target_noise = jax.vmap(lambda key: 1 - jax.random.uniform(jax.random.split(key)[0]))(
        jax.random.split(enemy_key, env.map.num_enemies)
    )

    def sample_tick(key, _):
        key, tick_key = jax.random.split(key)
        return key, jax.vmap(jax.random.uniform)(jax.random.split(tick_key, env.map.num_units))

    return jax.lax.scan(sample_tick, key, length=TICKS_PER_STEP)[1], target_noise


def step_reference(oracle, key, state, actions):
    obs, state, reward, done, _ = oracle.step_env(
        key, state, dict(zip(oracle.agents, actions, strict=True))
    )
    available = oracle.get_avail_actions(state)
    observation = [jnp.stack([of[agent] for agent in oracle.agents]) for of in (obs, available)]
    return state, *observation, obs["world_state"], reward["ally_0"], done["__all__"]


def select_mixed_actions(rng, available):
    """Assigns each episode a policy: random, unmasked random, attack, move west or stop."""
    noise = rng.random(available.shape)
    fight = (noise + (np.arange(available.shape[-1]) >= FIRST_TARGET)) * available
    fight[..., 1] += 0.5 * available[..., 1]
    choices = [(noise * available).argmax(-1), noise.argmax(-1), fight.argmax(-1), WEST, STOP]
    policy_index = np.array([0, 1, 2, 2, 2, 3, 4, 0])[np.arange(len(noise)) % 8, None]
    return np.choose(policy_index, choices).astype(np.int32)


@pytest.fixture(params=["cpu", "accelerator"])
def formulation(request):
    with use_accelerator_formulations(request.param == "accelerator"):
        yield


def test_maps_match_jaxmarl():
    assert set(MAPS) == {*MAP_NAME_TO_SCENARIO, "MMM2", "corridor"}
    for name, scenario in MAP_NAME_TO_SCENARIO.items():
        assert MAPS[name].kinds.tolist() == scenario.unit_types.tolist()
        assert MAPS[name].num_allies == scenario.num_allies
        assert MAPS[name].randomised == scenario.smacv2_unit_type_generation


@pytest.mark.parametrize(
    "name",
    [
        *parametrize_maps("5m_vs_6m", "smacv2_5_units"),
        pytest.param("uneven", marks=pytest.mark.slow),
    ],
)
def test_steps_match_jaxmarl_given_the_same_noise(name, formulation):
    env, oracle = make_env_pair(name)
    reference_step = jit_unoptimized(jax.vmap(functools.partial(step_reference, oracle)))
    get_noise = jit_unoptimized(jax.vmap(functools.partial(get_reference_noise, env), out_axes=-1))
    # New function objects, so that JAX does not reuse the other formulation's trace.
    step = jax.jit(lambda *arguments: env.step_with_noise(*arguments))
    observe = jax.jit(lambda frame: env.observe(frame))
    rng = np.random.default_rng(0)
    reference = compile_reference_reset(name)(make_keys(0))
    # Some episodes start at step 90, to reach the time-out.
    step_offsets = np.where(np.arange(EPISODE_COUNT) % 3 == 0, 90, 0)
    available = np.ones((EPISODE_COUNT, env.spec.num_agents, env.spec.num_actions), bool)
    running = np.ones(EPISODE_COUNT, bool)
    compared_count = displaced_count = timeout_count = 0

    for t in range(env.spec.max_steps):
        keys, actions = make_keys(t + 1), select_mixed_actions(rng, available)
        before = convert_reference_state(env, reference)
        reference, *results = reference_step(keys, reference, actions)
        obs, available, state, reward, done = jax.device_get(results)
        expected = convert_reference_state(env, reference)

        # JaxMARL samples jitter per tick. A trial step finds the tick of each shot.
        jitters, target_noise = jax.device_get(get_noise(keys))
        trial = step(before, actions, np.full_like(jitters[0], 1 / 3), target_noise)[0]
        ticks_since = np.rint((before.get_stats(env.map).max_charge - trial.charge) / TICK).astype(
            int
        )
        shot_tick = np.clip(TICKS_PER_STEP - 1 - ticks_since, 0, TICKS_PER_STEP - 1)
        jitter = np.take_along_axis(jitters, shot_tick[None], axis=0)[0]
        actual, _, outcome = jax.device_get(step(before, actions, jitter, target_noise))

        def assert_close(actual_value, expected_value, atol=1e-5, running=running, t=t):
            actual_value, expected_value = (
                np.asarray(value, float)[running] for value in (actual_value, expected_value)
            )
            np.testing.assert_allclose(
                actual_value, expected_value, atol=atol, rtol=0, err_msg=f"step {t}"
            )

        assert_close(actual.health.T, expected.health.T, atol=0)
        assert_close(actual.charge.T, expected.charge.T)
        assert_close(
            (actual.action * (before.health > 0)).T, (expected.action * (before.health > 0)).T
        )
        assert_close(outcome.reward, reward)
        assert_close(outcome.won, reward > 1)
        assert_close(outcome.terminated | outcome.timed_out, done)
        # Collisions in a crowd amplify rounding errors, so a few steps exceed the tight bound.
        error = np.hypot(actual.x - expected.x, actual.y - expected.y).max(0)
        assert_close(error, 0 * error, atol=0.05)
        displaced_count += (error[running] > 1e-4).sum()

        observation = observe(expected.to_frame())
        assert_close(observation.obs, obs, atol=1e-6)
        assert_close(observation.state, state, atol=1e-6)
        assert_close(observation.available, available)
        assert_close(observation.alive, reference.state.unit_alive[:, : env.spec.num_agents])

        compared_count += running.sum()
        timeout_count += outcome.timed_out[running].sum()
        running = running & ~done
        if not running.any():
            break
        if t == 0:
            reference = reference.replace(
                state=reference.state.replace(step=reference.state.step + step_offsets)
            )

    assert not running.any()
    assert timeout_count > 0
    assert compared_count > 200
    assert displaced_count <= 0.02 * compared_count


def assert_same_distribution(actual, reference):
    """A two-sample Kolmogorov-Smirnov test at the level 1e-5."""
    # Returns take few distinct values, which must stay equal across float32 and float64.
    actual, reference = (
        np.sort(np.floor(np.float64(v) * 1e3 + 0.371)) for v in (actual, reference)
    )
    points = np.concatenate([actual, reference])
    below = [
        np.searchsorted(sample, points, "right") / len(sample) for sample in (actual, reference)
    ]
    assert np.abs(below[0] - below[1]).max() < 2.47 * np.sqrt(1 / len(actual) + 1 / len(reference))


@pytest.mark.parametrize("name", parametrize_maps("5m_vs_6m", "smacv2_5_units"))
def test_reset_distribution_matches_jaxmarl(name):
    env, n = make_env_pair(name)[0], MAPS[name].num_allies

    def iterate_statistics(state):
        x, y, health = (np.asarray(value) for value in state[:3])
        yield from (x[0], y[0], x[n - 1], x[n], y[-1], health[0], health.sum(0))
        yield from (x[:n].std(0), y[n:].std(0), x[:n].mean(0), x[0] + x[n], x[1] - y[1])
        yield from (np.hypot(x[0] - x[1], y[0] - y[1]), health[:n].sum(0) - health[n:].sum(0))
        yield from (state.charge.sum(0), state.action.sum(0), state.goal_x[0] + x[n])

    batches = [
        convert_reference_state(env, compile_reference_reset(name)(make_keys(seed)))
        for seed in range(170)
    ]
    reference = jax.tree.map(lambda *parts: np.concatenate(parts, -1), *batches)
    for actual_value, expected_value in zip(
        iterate_statistics(sample_initial_states(env, 4096)),
        iterate_statistics(reference),
        strict=True,
    ):
        assert_same_distribution(actual_value, expected_value)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["2s3z", "3s_vs_5z", "10m_vs_11m", "smacv2_5_units"])
def test_episode_distribution_matches_jaxmarl(name):
    env, oracle = make_env_pair(name)
    episode_count = 1024
    # Execution dominates this test, so it overrides the suite's unoptimised compilation.
    jit = functools.partial(jax.jit, compiler_options={"xla_backend_optimization_level": 2})

    @jit
    def step_batch(keys, state, actions):
        return jax.vmap(functools.partial(step_reference, oracle))(keys, state, actions)

    for policy in (select_random_actions, attack_closest):
        select_actions = jit(
            lambda state, key, policy=policy: policy(
                env, state, env.observe(state.to_frame()).available, key
            )
        )
        state = compile_reference_reset(name)(make_keys(0, episode_count))
        returns, lengths, running = (
            np.zeros(episode_count),
            np.zeros(episode_count),
            np.ones(episode_count, bool),
        )
        for t in range(env.spec.max_steps):
            actions = select_actions(convert_reference_state(env, state), jax.random.key(1000 + t))
            state, *_, reward, done = step_batch(make_keys(t + 1, episode_count), state, actions)
            returns += running * np.asarray(reward)
            lengths += running
            running &= ~np.asarray(done)
            if not running.any():
                break
        actual = run_episodes(env, policy, episode_count)
        assert_same_distribution(actual.returns, returns)
        assert_same_distribution(actual.lengths, lengths)

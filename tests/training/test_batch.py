import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from hsl_jax.data.packing import Tiling, pack_episodes
from hsl_jax.ops.control_flow import scan_dynamic_length
from hsl_jax.ops.precision import matmul, use_precision
from tests.support import (
    collect_test_episodes,
    make_algorithm,
    make_episode_batch,
    make_small_config,
)

pack_compiled = jax.jit(pack_episodes, static_argnums=(1, 2))


@given(st.lists(st.integers(1, 9), min_size=7, max_size=7), st.sampled_from([1, 3, 7]))
def test_packing_contains_every_step_once_and_in_order(lengths, rows):
    episode, time, filled = jax.device_get(pack_compiled(np.array(lengths), 9, Tiling(rows, 4, 8)))
    steps = sorted(zip(episode[filled].tolist(), time[filled].tolist(), strict=True))
    assert steps == [(e, t) for e, length in enumerate(lengths) for t in range(length)]
    continues = (filled & (time > 0))[1:]
    assert (episode[1:] == episode[:-1])[continues].all()
    assert (time[1:] == time[:-1] + 1)[continues].all()
    assert not time[0].any()


def test_a_dynamic_length_scan_has_the_gradients_of_a_static_scan():
    weights, blocks = (
        np.float32([0.3, -0.7]),
        np.linspace(-1, 1, 10, dtype=np.float32).reshape(5, 2),
    )

    def step(weights, carry, block):
        carry = jnp.tanh(weights * carry + block)
        return carry, carry**2

    def scan_dynamic(weights, blocks, count):
        return scan_dynamic_length(step, weights, jnp.ones(2), blocks, count).sum()

    def scan_static(weights, blocks):
        return jax.lax.scan(lambda c, x: step(weights, c, x), jnp.ones(2), blocks[:3])[1].sum()

    actual = jax.jit(jax.value_and_grad(scan_dynamic, (0, 1)))(weights, blocks, 3)
    expected = jax.jit(jax.value_and_grad(scan_static, (0, 1)))(weights, blocks)
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, rtol=1e-5), actual, expected)


def test_replay_rebuilds_the_collected_steps():
    config = make_small_config("Noise", "algo=vdn", "reward_scale=10")
    env, algorithm, model = make_algorithm(config)
    episodes, _ = collect_test_episodes(env, algorithm, model, 9)

    @jax.jit
    def rebuild_steps():
        batch = make_episode_batch(config, env, episodes)

        def read(_, steps, __):
            return steps.inputs.obs, steps.next_obs, steps.inputs.last_action * 1.0, steps.reward

        return batch.episode, batch.time, batch.valid, batch.cut, batch.map(read, None, batch.valid)

    episode, time, valid, cut, (obs, next_obs, last_action, reward) = jax.device_get(
        rebuild_steps()
    )
    e, t = episode[valid], time[valid]
    assert len(e) == episodes.length.sum() and cut.sum() == episodes.timed_out.sum()
    np.testing.assert_array_equal(obs[valid], episodes.frames.obs[e, t])
    np.testing.assert_array_equal(next_obs[valid], episodes.frames.obs[e, t + 1])
    np.testing.assert_allclose(reward[valid], 10 * episodes.reward[e, t], rtol=1e-6)
    earlier = episodes.decisions.action[e, t - 1].astype(int)
    np.testing.assert_array_equal(last_action[valid], np.where(t[:, None] > 0, earlier, -1))
    assert not obs[~valid].any()


def test_mixed_precision_rounds_operands_in_both_passes():
    x, kernel = np.random.default_rng(0).normal(size=(2, 16, 16)).astype(np.float32)

    def run_both_passes(mixed):
        with use_precision(mixed):
            product, vjp = jax.vjp(matmul, x, kernel)
            return product, *vjp(x)

    for exact, rounded in zip(run_both_passes(False), run_both_passes(True), strict=True):
        assert rounded.dtype == jnp.float32
        assert 1e-4 < np.abs(exact - rounded).max() < 0.1
    assert run_both_passes(False)[0] == pytest.approx(x @ kernel, abs=1e-5)

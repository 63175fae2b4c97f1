import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from hsl_jax import UserError
from hsl_jax.algorithms.choice import epsilon_greedy, masked_argmax
from hsl_jax.algorithms.td import Utilities, td_loss
from hsl_jax.networks.mixers import NoMixer, SumMixer
from hsl_jax.training.episode_collector import allocate_episodes
from tests.support import make_algorithm, make_episode_batch, make_small_config

GAMMA = 0.9


def compute_returns(rewards, values, bootstraps, trace, interval, discount_within):
    """The return at each decision, from the definition."""
    end, returns = len(rewards), {}
    for t in reversed(range(0, end, interval)):
        block = rewards[t : t + interval]
        if t + interval >= end:
            next_value = values[end] * bootstraps
        else:
            next_value = (1 - trace) * values[t + interval] + trace * returns[t + interval]
        if discount_within:
            returns[t] = block @ GAMMA ** np.arange(len(block)) + GAMMA ** len(block) * next_value
        else:
            returns[t] = block.sum() + GAMMA * next_value
    return returns


@pytest.mark.parametrize(("interval", "discount_within"), [(1, True), (3, True), (3, False)])
def test_targets_match_reference_for_every_episode_length(interval, discount_within):
    config = make_small_config("Noise", "algo=vdn")
    env, algorithm, _ = make_algorithm(config)
    rng = np.random.default_rng(0)
    lengths, timed_out = np.tile(np.arange(1, 8, dtype=np.int32), 2), np.arange(14) >= 7
    rewards, taken, best = rng.normal(size=(3, 14, 8)).astype(np.float32)

    @jax.jit
    def compute_loss(trace):
        episodes = allocate_episodes(env, algorithm, 14)
        episodes = episodes._replace(reward=rewards[:, :7], length=lengths, timed_out=timed_out)
        batch = make_episode_batch(config, env, episodes)
        utilities = Utilities(
            *(jnp.asarray(x)[batch.episode, batch.time, None] for x in (taken, best))
        )
        return td_loss(
            batch,
            SumMixer(),
            {},
            {},
            utilities,
            batch.reward,
            GAMMA,
            trace,
            interval,
            discount_within,
        ).loss

    for trace in (0.0, 0.6, 1.0):
        errors = [
            (taken[e, t] - value) ** 2
            for e, length in enumerate(lengths)
            for t, value in compute_returns(
                rewards[e, :length], best[e], timed_out[e], trace, interval, discount_within
            ).items()
        ]
        assert compute_loss(trace) == pytest.approx(np.mean(errors), rel=1e-5)


def compute_weighted_loss(scale, compute_weights):
    """Episodes of 1 and 2 steps with targets 0, where two agents have values `scale` * [1, 2]."""
    config = make_small_config("Noise", "algo=iql")
    env, algorithm, _ = make_algorithm(config)
    episodes = allocate_episodes(env, algorithm, 2)._replace(length=jnp.array([1, 2]))
    batch = make_episode_batch(config, env, episodes)
    taken = jnp.broadcast_to(scale * jnp.array([1.0, 2.0]), (*batch.time.shape, 2))
    arguments = (NoMixer(), {}, {}, Utilities(taken, 0 * taken), batch.reward, GAMMA, 0)
    td = td_loss(
        batch, *arguments, compute_weights=lambda values, _: compute_weights(batch, values)
    )
    return td.loss, td.episode_errors


@pytest.mark.parametrize(
    ("compute_weights", "expected"),
    [
        (lambda batch, values: 1 / values, (1 + 4 / 2) / 2),  # infinite on padding
        (lambda batch, values: batch.time, (1 + 4) / 2 / 3),
    ],
    ids=["per_value", "per_step"],
)
def test_weights_scale_the_loss_but_have_no_gradient_or_priority(compute_weights, expected):
    compute = jax.value_and_grad(compute_weighted_loss, has_aux=True)
    (loss, episode_errors), gradient = jax.jit(lambda x: compute(x, compute_weights))(1.0)
    assert (loss, gradient) == pytest.approx((expected, 2 * expected))
    np.testing.assert_allclose(episode_errors, [2.5, 2.5])


def test_weights_with_wrong_shape_are_rejected():
    with pytest.raises(UserError, match="TD weights: expected shape"):
        jax.eval_shape(lambda x: compute_weighted_loss(x, lambda batch, values: values[0]), 1.0)


@pytest.mark.parametrize("value", [-1e12, -np.inf, np.nan])
def test_unavailable_action_is_never_chosen(value):
    allowed = np.random.default_rng(0).random((1000, 1000, 5)) < 0.3
    allowed[..., 3] |= ~allowed.any(axis=-1)
    keys, q = jax.random.split(jax.random.key(0), 1000), np.where(allowed, np.float32(value), 0)
    chosen = np.asarray(jax.jit(epsilon_greedy)(keys, q, allowed, 0.5))
    assert np.take_along_axis(allowed, chosen[..., None], axis=-1).all()


VALUES = st.sampled_from([-np.inf, -1e38, -1.0, 0.0, 2.0, np.inf])


@given(st.lists(st.tuples(VALUES, st.booleans()), min_size=4, max_size=4), st.integers(0, 3))
def test_masked_argmax_returns_first_allowed_maximum(choices, allowed_index):
    q, allowed = (np.array(column) for column in zip(*choices, strict=True))
    allowed[allowed_index] = True
    assert jax.jit(masked_argmax)(q, allowed) == np.flatnonzero(allowed)[q[allowed].argmax()]
    assert allowed[jax.jit(masked_argmax)(q * np.nan, allowed)]


def test_exploration_is_uniform_over_available_actions():
    allowed = np.broadcast_to([False, True, True, False, True], (300, 300, 5))
    q = np.broadcast_to(np.float32([9, 0, 1, 9, 0]), allowed.shape)
    chosen = jax.jit(epsilon_greedy)(jax.random.split(jax.random.key(0), 300), q, allowed, 0.3)
    frequencies = np.bincount(np.ravel(chosen)) / chosen.size
    np.testing.assert_allclose(frequencies, [0, 0.1, 0.8, 0, 0.1], atol=0.005)

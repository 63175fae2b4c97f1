import jax
import jax.numpy as jnp
import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from hsl_jax.data.replay import ReplayBuffer, get_next_slots, sample_by_priority, sample_uniform

KEYS = jax.random.split(jax.random.key(0), 20_000)


@jax.jit
def write_rollout(storage, stored, keep, tags):
    slots = get_next_slots(stored, keep, 7)
    return ReplayBuffer(storage, 1).write(slots, tags).storage


@given(st.lists(st.lists(st.booleans(), min_size=3, max_size=3), max_size=12))
def test_the_ring_buffer_keeps_the_latest_episodes_of_its_seed(rollouts):
    storage, kept = jnp.zeros((3, 7), jnp.int32), []
    for number, keep in enumerate(rollouts):
        tags = 3 * number + np.arange(1, 4)
        storage = write_rollout(storage, len(kept), np.array(keep), tags)
        kept += tags[keep].tolist()
    contents = np.asarray(storage)
    assert sorted(contents[1, : len(kept)]) == kept[-7:]
    assert not contents[1, len(kept) :].any() and not contents[[0, 2]].any()


def test_uniform_samples_are_distinct_written_and_equally_likely():
    sample = jax.jit(jax.vmap(lambda key, size: sample_uniform(key, size, 3), (0, None)))
    assert (np.sort(sample(KEYS, 3)) == [0, 1, 2]).all()
    subsets, counts = np.unique(np.sort(sample(KEYS, 5)), axis=0, return_counts=True)
    assert len(subsets) == 10 and subsets.max() == 4 and (np.diff(subsets) > 0).all()
    np.testing.assert_allclose(counts / len(KEYS), 0.1, atol=0.01)


@given(st.integers(0, 99), st.integers(33, 60))
def test_uniform_samples_are_those_of_floyds_loop(seed, size):
    upper_bounds, expected = size - 33 + np.arange(33), []
    for draw, upper_bound in zip(
        jax.random.randint(KEYS[seed], (33,), 0, upper_bounds + 1), upper_bounds, strict=True
    ):
        expected.append(int(upper_bound if int(draw) in expected else draw))
    assert sample_uniform(KEYS[seed], size, 33).tolist() == expected


def test_prioritised_samples_follow_their_priorities():
    priorities = jnp.array([1.0, 3.0, 6.0, 50.0])
    slots = np.asarray(jax.jit(jax.vmap(lambda k: sample_by_priority(k, 3, 2, priorities)))(KEYS))
    assert slots.max() == 2 and (slots[:, 0] != slots[:, 1]).all()
    np.testing.assert_allclose(np.bincount(slots[:, 0]) / len(KEYS), [0.1, 0.3, 0.6], atol=0.01)

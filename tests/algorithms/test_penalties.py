"""Losses that a mixer sows in its `penalties` collection."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import pytest

from hsl_jax import UserError
from hsl_jax.algorithms.qmix import init_mixer
from hsl_jax.algorithms.td import Utilities, td_loss
from hsl_jax.networks.mixers import SumMixer
from hsl_jax.registry import get_algorithm_class
from hsl_jax.training.episode_collector import allocate_episodes
from tests.support import make_algorithm, make_episode_batch, make_small_config


class PenalisedMixer(nn.Module):
    """Sows scale^2 = 4 for each step, also during `init`."""

    trailing_shape: tuple[int, ...] = ()

    @nn.compact
    def __call__(self, q, state):
        scale = self.param("scale", nn.initializers.constant(2.0), ())
        self.sow("penalties", "scale", jnp.full((len(q), *self.trailing_shape), scale**2))
        return SumMixer()(q, state)


class NestedMixer(nn.Module):
    @nn.compact
    def __call__(self, q, state):
        return PenalisedMixer()(q, state) + PenalisedMixer()(q, state)


def make_batch(env, algorithm):
    episodes = allocate_episodes(env, algorithm, 2)._replace(length=jnp.array([3, 4]))
    return make_episode_batch(algorithm.config, env, episodes)


def compute_penalty_and_gradients(mixer):
    env, algorithm, _ = make_algorithm(make_small_config("Noise", "algo=vdn"))

    def compute_penalty(online):
        batch = make_batch(env, algorithm)
        utilities = Utilities(*[batch.reward[..., None]] * 2)
        result = td_loss(batch, mixer, online, variables, utilities, batch.reward, 1, 0)
        return result.penalties["scale"]

    variables = init_mixer(mixer, jax.random.key(0), env.spec)
    return jax.device_get(jax.jit(jax.value_and_grad(compute_penalty))(variables))


@pytest.mark.parametrize(("mixer", "count"), [(PenalisedMixer(), 1), (NestedMixer(), 2)])
def test_value_sown_during_init_is_neither_counted_nor_trained(mixer, count):
    penalty, gradients = compute_penalty_and_gradients(mixer)
    assert penalty == 4 * count
    assert jax.tree.leaves(gradients["params"]) == [pytest.approx(4)] * count
    assert jax.tree.leaves(gradients["penalties"]) == [0] * count


def test_penalty_with_wrong_shape_is_rejected():
    with pytest.raises(UserError, match="penalty 'scale': expected one value per step"):
        compute_penalty_and_gradients(PenalisedMixer(trailing_shape=(3,)))


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("qmix", {"scale"}),
        ("roma", {"scale"}),
        ("hsl", {"policy_scale", "selector_scale"}),
        ("rode", {"policy_scale", "selector_scale"}),
        ("hsd", {"selector_scale"}),
    ],
)
def test_losses_include_mixer_penalties(name, expected):
    class Penalised(get_algorithm_class(name)):
        mixer = property(lambda self: PenalisedMixer(), lambda self, value: None)

    config = make_small_config("Noise", f"algo={name}")
    env, _, model = make_algorithm(config)
    algorithm = Penalised(config, env.spec)

    def compute_terms(key):
        params = algorithm.init(key)
        initial = model._replace(params=params, target=params)
        return algorithm.losses(initial, make_batch(env, algorithm), key).terms

    assert expected <= jax.eval_shape(compute_terms, jax.random.key(0)).keys()

"""Builders that tests share."""

import re
import shlex

import jax
import jax.numpy as jnp
import numpy as np

from hsl_jax import load_config
from hsl_jax.algorithms.base import Model
from hsl_jax.data.episode_batch import EpisodeBatch
from hsl_jax.data.packing import Tiling
from hsl_jax.data.replay import ReplayBuffer
from hsl_jax.ops.control_flow import merge_leading_axes
from hsl_jax.registry import ALGORITHMS, get_algorithm_class, get_environment_class
from hsl_jax.training.episode_collector import collect_episodes
from hsl_jax.training.sequence_collector import SequenceCollector
from hsl_jax.training.trainer import Trainer

SMALL_OVERRIDES = shlex.split(
    "precision=float32 num_envs=4 batch_size=4 buffer_size=23 replay_ratio=2 "
    "network.hidden=16 network.mixer_embed=8 network.hypernet=8 epsilon.anneal_steps=1500 "
    "eval.interval=200 eval.episodes=8 total_steps=600"
)


def remove_unused_overrides(defaults, overrides):
    """`defaults` without the keys that a built-in algorithm named in `overrides` rejects."""
    names = [
        word for text in overrides if text.startswith("algo=") for word in re.split("[=,()]", text)
    ]
    classes = [get_algorithm_class(name) for name in names if name in ALGORITHMS]
    unused = tuple(key for item in classes for key in item.settings_class.unused_keys)
    return [text for text in defaults if not text.startswith(unused)]


def get_small_overrides(game, *overrides):
    """The command line of a small run on one of `tests.games`."""
    defaults = remove_unused_overrides(SMALL_OVERRIDES, overrides)
    return [f"env=tests.games.{game}", *defaults, *overrides]


def make_small_config(game, *overrides, **keys):
    return load_config(*get_small_overrides(game, *overrides), **keys)


def make_episode_config(game, *overrides, **keys):
    return make_small_config(game, "sequence_length=null", *overrides, **keys)


def make_env(config):
    return get_environment_class(config.env.name)(config.env)


def make_trainer(*configs):
    return Trainer(configs, make_env(configs[0]))


def make_algorithm(config):
    """The environment, the algorithm, and a model whose online and target weights differ."""
    env = make_env(config)
    algorithm = get_algorithm_class(config.algo.name)(config, env.spec)
    rng, shapes = np.random.default_rng(0), jax.eval_shape(algorithm.init, jax.random.key(0))

    def draw_weights():
        return jax.tree.map(lambda x: jnp.asarray(rng.uniform(-0.4, 0.4, x.shape), x.dtype), shapes)

    return env, algorithm, Model(draw_weights(), draw_weights(), algorithm.init_extras())


def collect_test_episodes(env, algorithm, model, count, epsilon=0.5):
    """`count` episodes and their results, as NumPy arrays."""
    keys, active = jax.random.split(jax.random.key(1), count), jnp.ones(count, bool)
    return jax.device_get(
        jax.jit(lambda m: collect_episodes(env, algorithm, m, keys, active, epsilon))(model)
    )


def collect_sequences(env, algorithm, model, rollout_count, epsilon=0.5):
    """The collector, and consecutive rollouts as NumPy arrays that lead with `rollout_count`."""
    collector = SequenceCollector(env, algorithm, None)

    def run(model):
        return jax.lax.scan(
            lambda state, key: collector.collect(state, model, key, jnp.bool_(True), epsilon),
            collector.init(jax.random.key(0)),
            jax.random.split(jax.random.key(1), rollout_count),
        )[1]

    return collector, jax.device_get(jax.jit(run)(model))


def make_sequence_batch(collector, rollouts):
    """All the sequences of `rollouts`, rollout by rollout."""
    replay = make_replay(merge_leading_axes(rollouts.trajectories))
    return collector.make_batch(replay, jnp.arange(rollouts.keep.size))


def make_replay(episodes):
    return ReplayBuffer(jax.tree.map(jnp.asarray, episodes))


def make_episode_batch(config, env, episodes, tiling=Tiling(2, 2, 8)):  # noqa: B008 (immutable)
    """All of `episodes`, in order. Build it inside `jax.jit`, or every operation compiles alone."""
    slots = jnp.arange(len(episodes.length))
    replay = make_replay(episodes)
    algorithm = get_algorithm_class(config.algo.name)(config, env.spec)
    options = (config.reward_scale, config.bootstrap_timeouts, algorithm.initial_memory)
    return EpisodeBatch(env, replay, slots, tiling, *options)


def select_seed(tree, index):
    return jax.tree.map(lambda x: np.asarray(x)[index], tree)

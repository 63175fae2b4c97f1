"""NumPy reference implementations. They process one episode at a time, with no hsl_jax code."""

from typing import NamedTuple

import jax
import numpy as np

from hsl_jax.data.trajectories import Episodes
from hsl_jax.envs.base import Observation
from hsl_jax.steps import Decision
from tests.support import make_episode_batch

GAMMA = 0.99
LENGTHS = np.array([7, 3, 1, 5, 7, 6])
TIMED_OUT = np.array([True, False, False, False, False, True])


class Episode(NamedTuple):
    """`obs`, `state` and `available` have a last entry for the final observation."""

    obs: np.ndarray
    state: np.ndarray
    available: np.ndarray
    action: np.ndarray
    skill: np.ndarray | None
    reward: np.ndarray
    timed_out: bool

    @property
    def length(self):
        return len(self.reward)

    def build_inputs(self, agent_ids=True):
        """[o, last action, id] at every step."""
        step_count, agent_count, action_count = self.available.shape
        last = np.concatenate(
            [np.zeros((1, agent_count, action_count)), np.eye(action_count)[self.action]]
        )
        ids = np.tile(np.eye(agent_count), (step_count, 1, 1))
        return np.concatenate([self.obs, last, *[ids] * agent_ids], axis=-1)

    def get_skills(self):
        """The skill at every observation. The final observation repeats the last skill."""
        return np.concatenate([self.skill, self.skill[-1:]])

    def compute_td_errors(self, value, best, reward=None, interval=1):
        """One-step TD errors, given the online and the target value as functions of time."""
        reward = self.reward if reward is None else reward
        errors = []
        for start in range(0, self.length, interval):
            end = min(start + interval, self.length)
            next_value = best(end) if end < self.length or self.timed_out else 0
            errors.append(value(start) - reward[start:end].sum(axis=0) - GAMMA * next_value)
        return errors


def make_random_episodes(spec, num_skills=0, interval=1):
    """Stored episodes of mixed lengths and endings, and each one as an `Episode`."""
    rng, count = np.random.default_rng(3), len(LENGTHS)
    shape = (count, spec.max_steps + 1, spec.num_agents)
    available = rng.random((*shape, spec.num_actions)) < 0.6
    available[..., 1] = True
    action = np.argmax(rng.random(available.shape) * available, axis=-1)[:, :-1]
    decision_index = np.arange(spec.max_steps) // interval
    skill = rng.integers(num_skills, size=shape)[:, decision_index] if num_skills else None
    frames = Observation(
        rng.normal(size=(*shape, spec.obs_size)).astype(np.float32),
        rng.normal(size=(*shape[:2], spec.state_size)).astype(np.float32),
        available,
        np.ones(shape, bool),
    )
    reward = rng.random((count, spec.max_steps), np.float32)
    episodes = [
        Episode(
            *(x[e, : n + 1] for x in frames[:3]),
            action[e, :n],
            None if skill is None else skill[e, :n],
            reward[e, :n],
            TIMED_OUT[e],
        )
        for e, n in enumerate(LENGTHS)
    ]
    return Episodes(frames, Decision(action, skill), reward, LENGTHS, TIMED_OUT), episodes


def compute_losses(losses, algorithm, env, model, stored, key=0):
    """The result of the algorithm's `losses` function on all of the `stored` episodes."""

    def apply_losses(model, stored):
        return losses(model, make_episode_batch(algorithm.config, env, stored), jax.random.key(key))

    return jax.device_get(jax.jit(apply_losses)(model, stored))


def get_weights(model, *path):
    """The online and the target weights of one network, in float64."""

    def get_subtree(tree):
        for name in (*path, "params"):
            tree = tree[name]
        return jax.tree.map(lambda x: np.asarray(x, np.float64), tree)

    return get_subtree(model.params), get_subtree(model.target)


def compute_mean_square(errors):
    return np.mean(np.square(errors))


def relu(x):
    return np.maximum(x, 0)


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def softmax(x, axis=-1):
    return np.exp(x) / np.exp(x).sum(axis=axis, keepdims=True)


def apply_linear(layer, x):
    kernel = np.concatenate([layer[name] for name in sorted(layer) if name != "bias"])
    return x @ kernel + layer.get("bias", 0)


def apply_mlp(layers, x):
    for index in range(len(layers)):
        x = apply_linear(layers[f"layer_{index}"], relu(x) if index else x)
    return x


def unroll_trunk(trunk, inputs):
    """h_t for every t."""
    gru = trunk["gru"]
    states = [np.zeros((inputs.shape[1], len(gru["hidden_kernel"])))]
    for x in relu(apply_linear(trunk["encoder"], inputs)):
        x_r, x_z, x_n = np.split(apply_linear(gru["input"], x), 3, axis=-1)
        h_r, h_z, h_n = np.split(states[-1] @ gru["hidden_kernel"] + gru["hidden_bias"], 3, axis=-1)
        z = sigmoid(x_z + h_z)
        states.append((1 - z) * np.tanh(x_n + sigmoid(x_r + h_r) * h_n) + z * states[-1])
    return np.array(states[1:])


def shift_history(history):
    return np.concatenate([np.zeros_like(history[:1]), history[:-1]])


def compute_q_values(agent, inputs):
    return apply_linear(agent["head"], unroll_trunk(agent["trunk"], inputs))


def gather(q, choice):
    return np.take_along_axis(q, choice[..., None], axis=-1)[..., 0]


def masked_argmax(q, allowed=True):
    return np.where(allowed, q, -np.inf).argmax(axis=-1)


def apply_qmix(mixer, q, state):
    hidden = q @ np.abs(apply_mlp(mixer["w_1"], state)).reshape(len(q), -1) + apply_linear(
        mixer["b_1"], state
    )
    hidden = np.where(hidden > 0, hidden, np.expm1(hidden))
    return hidden @ np.abs(apply_mlp(mixer["w_2"], state)) + apply_mlp(mixer["value"], state)[0]


def compute_qmix_errors(episode, mixers, q, target_q, choice, allowed, **options):
    """Double-Q errors through QMIX. `q` and `target_q` are indexed by time."""
    return episode.compute_td_errors(
        lambda t: apply_qmix(mixers[0], gather(q[t], choice[t]), episode.state[t]),
        lambda t: apply_qmix(
            mixers[1], gather(target_q[t], masked_argmax(q[t], allowed[t])), episode.state[t]
        ),
        **options,
    )

"""PQN-VDN, IPPO and MAPPO against NumPy references, and the on-policy learner."""

import re
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hsl_jax import RunFolder, load_config, run_sweep, run_training
from hsl_jax.algorithms.choice import sample_softmax
from hsl_jax.algorithms.ppo.algorithm import Predictions
from hsl_jax.steps import first_inputs
from hsl_jax.training.episode_collector import EpisodeCollector
from hsl_jax.training.on_policy import shuffle_minibatches
from tests.algorithms import reference
from tests.algorithms.reference import GAMMA, apply_linear, gather, relu, unroll_trunk
from tests.support import (
    collect_sequences,
    collect_test_episodes,
    get_small_overrides,
    make_algorithm,
    make_sequence_batch,
    make_small_config,
    make_trainer,
)

pytestmark = pytest.mark.usefixtures("hash_prng")

LAMBDA = 0.7


def make_episodes_with_deaths(spec):
    stored, episodes = reference.make_random_episodes(spec)
    alive = np.random.default_rng(4).random(stored.frames.alive.shape) < 0.7
    return stored._replace(frames=stored.frames._replace(alive=alive)), episodes, alive


def build_agent_inputs(episode, algo_settings):
    sizes = np.cumsum([episode.obs.shape[-1], episode.available.shape[-1]])
    obs, last_action, ids = np.split(episode.build_inputs(), sizes, axis=-1)
    parts = [obs] + [last_action] * algo_settings.last_action + [ids] * algo_settings.agent_ids
    return np.concatenate(parts, axis=-1)


def apply_head(head, x):
    for index in range(len(head) - 1):
        x = relu(apply_linear(head[f"layer_{index}"], x))
    return apply_linear(head["output"], x)


def compute_ppo_outputs(config, model, episode):
    """The policy and the values at every observation, the final one included."""
    actor, _ = reference.get_weights(model, "main", "actor")
    history = unroll_trunk(actor, build_agent_inputs(episode, config.algo))
    policy = np.exp(apply_head(actor["head"], history)) * episode.available
    policy /= policy.sum(axis=-1, keepdims=True)
    if config.algo.name == "ippo":
        critic, _ = reference.get_weights(model, "main", "critic")
        return policy, apply_head(critic, history)[..., 0]
    critic, _ = reference.get_weights(model, "critic")
    ids = np.eye(history.shape[1] if config.algo.critic_per_agent else 1)
    inputs = np.array([[np.append(state, row) for row in ids] for state in episode.state])
    return policy, apply_head(critic["head"], unroll_trunk(critic, inputs))[..., 0]


def compute_gae(reward, value, bootstraps):
    """Schulman et al.'s sum of TD errors. `value` has a last entry for the final observation."""
    next_value = np.concatenate([value[1:-1], value[-1:] * bootstraps])
    errors = reward[:, None] + GAMMA * next_value - value[:-1]
    weights = (GAMMA * LAMBDA) ** np.arange(len(reward))
    return np.array([weights[: len(reward) - t] @ errors[t:] for t in range(len(reward))])


@pytest.mark.parametrize(
    "overrides", ["algo=ippo recipe=paper", "algo=mappo recipe=paper", "algo=mappo recipe=tuned"]
)
def test_ppo_losses_match_reference(overrides):
    options = f"td_lambda={LAMBDA}", "algo.entropy_weight=0.1", "sequence_length=null"
    config = make_small_config("Noise", *overrides.split(), *options)
    env, algorithm, model = make_algorithm(config)
    stored, episodes, alive = make_episodes_with_deaths(env.spec)
    rng, clip, value_clip = np.random.default_rng(5), config.algo.clip, config.algo.value_clip
    old_probability = rng.uniform(0.2, 0.8, alive.shape).astype(np.float32)
    old_value = rng.normal(size=(*alive.shape[:2], algorithm.value_count)).astype(np.float32)
    extras = Predictions(np.log(old_probability), old_value)
    stored = stored._replace(
        extras=jax.tree.map(lambda x: x[:, :-1], extras),
        final_extras=jax.tree.map(lambda x: x[range(len(x)), stored.length], extras),
    )

    agent_steps, value_losses = [], []
    for index, e in enumerate(episodes):
        policy, value = (x[:-1] for x in compute_ppo_outputs(config, model, e))
        old = old_value[index, : e.length + 1]
        advantage = compute_gae(e.reward, old, e.timed_out)
        returns, change = advantage + old[:-1], value - old[:-1]
        clipped = old[:-1] + np.clip(change, -value_clip, value_clip) if value_clip else value
        value_losses.append(np.maximum((value - returns) ** 2, (clipped - returns) ** 2) / 2)
        ratio = gather(policy, e.action) / old_probability[index, : e.length]
        entropy = -np.sum(policy * np.log(policy + 1e-30), axis=-1)
        columns = np.broadcast_arrays(ratio, advantage, entropy)
        agent_steps.append(np.stack(columns, axis=-1)[alive[index, : e.length]])
    ratio, advantage, entropy = np.concatenate(agent_steps).T
    advantage = (advantage - advantage.mean()) / advantage.std()
    surrogate = np.minimum(ratio * advantage, np.clip(ratio, 1 - clip, 1 + clip) * advantage)

    actual = reference.compute_losses(algorithm.losses, algorithm, env, model, stored)
    expected = {
        "policy": -surrogate.mean(),
        "value": config.algo.value_weight * np.concatenate(value_losses).mean(),
        "entropy": -0.1 * entropy.mean(),
    }
    assert actual.terms == pytest.approx(expected, rel=1e-4)
    expected = {
        "entropy": entropy.mean(),
        "approximate_kl": np.mean(ratio - 1 - np.log(ratio)),
        "clip_fraction": np.mean(np.abs(ratio - 1) > clip),
    }
    assert actual.metrics == pytest.approx(expected, rel=1e-4)
    assert 0 < expected["clip_fraction"] < 1


def test_collection_stores_the_reference_outputs_up_to_the_final_observation():
    config = make_small_config("Noise", "algo=mappo", "recipe=paper", "sequence_length=null")
    env, algorithm, model = make_algorithm(config)
    stored, _ = collect_test_episodes(env, algorithm, model, 12)
    assert stored.length.min() < stored.length.max() == env.spec.max_steps
    for index, length in enumerate(stored.length):
        row = jax.tree.map(lambda x: x[index], stored)  # noqa: B023 (called at once)
        frames, action = (x[: length + 1] for x in row.frames[:3]), row.decisions.action[:length]
        episode = reference.Episode(*frames, action, None, row.reward[:length], row.timed_out)
        policy, value = compute_ppo_outputs(config, model, episode)
        expected = np.log(gather(policy[:-1], action))
        np.testing.assert_allclose(row.extras.log_probability[:length], expected, atol=1e-5)
        np.testing.assert_allclose(row.extras.value[:length], value[:-1], atol=1e-5)
        np.testing.assert_allclose(row.final_extras.value, value[-1], atol=1e-5)


def test_gae_on_sequences_stops_at_terminals_and_bootstraps_at_cuts():
    config = make_small_config("Noise", "algo=mappo", f"td_lambda={LAMBDA}", "sequence_length=9")
    env, algorithm, model = make_algorithm(config)
    collector, rollouts = collect_sequences(env, algorithm, model, 4)

    def compute_returns(rollouts):
        batch = make_sequence_batch(collector, rollouts)
        value = batch.steps_at(batch.episode, batch.time).extras.value
        return algorithm.compute_returns(batch, value).swapaxes(0, 1)

    returns, endings = jax.device_get(jax.jit(compute_returns)(rollouts)), set()
    positions = jax.tree.map(lambda x: np.concatenate(x), rollouts.trajectories.positions)
    for row, start in zip(*np.nonzero(positions.is_step[:, :-1]), strict=True):
        end = start + 1
        while end < 9 and positions.is_step[row, end] and not positions.terminal[row, end - 1]:
            end += 1
        value, terminal = positions.extras.value[row], positions.terminal[row, end - 1]
        reward = positions.reward[row, start:end]
        expected = compute_gae(reward, value[start : end + 1], not terminal)[0] + value[start]
        np.testing.assert_allclose(returns[row, start], expected, atol=1e-5)
        endings.add("terminal" if terminal else "sequence" if end == 9 else "timeout")
    assert endings == {"terminal", "sequence", "timeout"}


@pytest.mark.parametrize("recipe", ["paper", "tuned"])
def test_pqn_loss_matches_reference(recipe):
    config = make_small_config("Noise", "algo=pqn_vdn", f"recipe={recipe}", f"td_lambda={LAMBDA}")
    env, algorithm, model = make_algorithm(config)
    stored, episodes, alive = make_episodes_with_deaths(env.spec)
    agent, _ = reference.get_weights(model, "main", "agent")

    stored_best = np.random.default_rng(5).normal(size=alive.shape).astype(np.float32)
    if config.algo.stored_targets:
        final_best = stored_best[range(len(episodes)), stored.length]
        stored = stored._replace(extras=stored_best[:, :-1], final_extras=final_best)

    errors = []
    for index, e in enumerate(episodes):
        x = build_agent_inputs(e, config.algo)
        for layer in range(config.algo.layers):
            x, norm = apply_linear(agent[f"layer_{layer}"], x), agent[f"norm_{layer}"]
            x = (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-6)
            x = relu(x * norm["scale"] + norm["bias"])
        history = unroll_trunk({"encoder": {"kernel": np.eye(x.shape[-1])}, **agent}, x)
        q = apply_linear(agent["head"], history)
        if config.algo.advantage_scale is not None:
            mean = np.mean(q, axis=-1, keepdims=True, where=e.available)
            q = apply_linear(agent["value"], history) + config.algo.advantage_scale * (q - mean)
        is_alive = alive[index, : e.length + 1]
        best = np.where(e.available, q, -np.inf).max(axis=-1)
        best = stored_best[index, : e.length + 1] if config.algo.stored_targets else best
        best = np.sum(best * is_alive, axis=-1)
        taken = np.sum(gather(q[:-1], e.action) * is_alive[:-1], axis=-1)
        returns = compute_gae(e.reward, best[:, None], e.timed_out)[:, 0] + best[:-1]
        errors.append(taken - returns)

    actual = reference.compute_losses(algorithm.losses, algorithm, env, model, stored)
    assert actual.terms == pytest.approx({"td": np.mean(np.concatenate(errors) ** 2)}, rel=1e-4)


def test_pqn_stores_each_agents_best_available_q_value():
    _, algorithm, model = make_algorithm(make_small_config("Noise", "algo=pqn_vdn"))
    available = np.array([[[0, 1, 0, 0], [1, 0, 1, 0], [1, 1, 1, 1]]], bool)
    inputs = first_inputs(algorithm.spec)._replace(available=available)
    arguments = model, algorithm.initial_memory(1), inputs, jax.random.key(0)[None]
    q = jax.jit(algorithm.compute_q_values)(*arguments)["action"]
    stored = jax.jit(algorithm.act_for_training)(*arguments, 1.0)[2]
    np.testing.assert_allclose(stored, np.where(available, q, -np.inf).max(axis=-1), atol=1e-6)


def test_softmax_samples_have_its_frequencies_and_are_always_available():
    logits = np.array([[0, 1, 50, -1], [-1e12, 0, 0, -1e12]], np.float32)
    allowed = np.array([[True, True, False, True], [False, False, False, True]])
    keys = jax.random.split(jax.random.key(0), 50_000)
    actions = jax.jit(sample_softmax)(keys, logits[None], allowed[None])
    frequencies = np.eye(4)[np.asarray(actions)].mean(axis=0)
    assert not frequencies[~allowed].any()
    expected = reference.softmax(np.array([0, 1, -np.inf, -1]))
    np.testing.assert_allclose(frequencies[0], expected, atol=0.01)


@settings(max_examples=5, deadline=None, derandomize=True, database=None)
@given(st.integers(0, 1000))
def test_each_epoch_is_a_new_permutation(seed):
    slots = shuffle_minibatches(jax.random.key(seed), 3, 12, 4)
    assert slots.shape == (9, 4)
    epochs = np.reshape(slots, (3, 12)).tolist()
    assert all(sorted(epoch) == list(range(12)) for epoch in epochs)
    assert len(set(map(tuple, epochs))) == 3


def test_dropped_episodes_have_no_steps_to_learn_from():
    config = make_small_config("Coin", "algo=ippo", "env.drop_probability=0.5", "num_envs=16")
    env, algorithm, model = make_algorithm(config)
    collect = jax.jit(EpisodeCollector(env, algorithm, None).collect)
    rollout = jax.device_get(collect(None, model, jax.random.key(0), jnp.bool_(True), 0.0)[1])
    assert 0 < rollout.keep.sum() < 16
    np.testing.assert_array_equal(rollout.trajectories.length > 0, rollout.keep)


@pytest.mark.slow
def test_critic_bootstraps_from_timeouts():
    """A reward of 1 at every step is worth 1 / (1 - gamma), although episodes are cut at 5."""
    overrides = "algo=mappo env.endless=true gamma=0.8 lr=0.01 algo.epochs=3 batch_size=2"
    config = make_small_config("Chain", *overrides.split(), "devices.count=1", sequence_length=4)
    trainer = make_trainer(config)
    seeds = jax.device_get(trainer.train(trainer.init(), 4000).seeds)
    assert seeds.progress.updates == seeds.rollout_count * 3 * 2
    model = jax.tree.map(lambda x: x[0], seeds.model)
    observations = np.tile([1.0, 0], (6, 1, 1)), np.tile([1.0, 0], (6, 1)), np.ones((6, 1, 1), bool)
    episode = reference.Episode(*observations, np.zeros((5, 1), int), None, np.ones(5), True)
    np.testing.assert_allclose(compute_ppo_outputs(config, model, episode)[1], 5, rtol=0.05)


@pytest.mark.slow
def test_host_simulator_trains(tmp_path):
    overrides = "env=tests.envs.helpers.Toy algo=mappo lr=0.01 batch_size=4 eval.interval=600"
    run_training(make_small_config("Noise", *overrides.split(), run_dir=tmp_path))
    last = RunFolder(tmp_path).metrics()[-1]
    # The reward is the sum of two actions, each at most 2, and 2 on average at random.
    assert last["return"] / last["episode_length"] == 4
    assert last["updates"] == last["train_episodes"] > 0  # 4 epochs for 4 episodes


@pytest.mark.slow
def test_documented_variant_learns_in_a_grid(tmp_path, monkeypatch):
    page = (Path(__file__).parents[2] / "docs/on_policy.md").read_text(encoding="utf-8")
    source, command = re.search(r"(?s)```python\n(.*?)```.*?hsl_jax.train (.*?)\n", page).groups()
    (tmp_path / "dual_clip.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    name = re.search(r"algo=(\S+)", command)[1]
    try:
        variant, parent = (load_config("config=smax_mmm2", algo=algo) for algo in (name, "mappo"))
        assert variant.model_dump(exclude={"algo"}) == parent.model_dump(exclude={"algo"})

        algorithm = make_algorithm(variant)[1]
        ratio, advantage = np.array([9, 2, 9, 0.1]), np.array([-1, -1, 1, -1])
        clip = variant.algo.clip
        expected = [3, 2, -1 - clip, 1 - clip]
        np.testing.assert_allclose(algorithm.compute_policy_loss(ratio, advantage), expected, 1e-6)

        overrides = get_small_overrides("Roles", "algo=mappo", "algo.limit=2,3")
        overrides[overrides.index("algo=mappo")] = f"algo={name}"
        overrides += ["total_steps=4000", "eval.interval=4000", f"run_dir={tmp_path / 'runs'}"]
        assert [summary["win_rate"] for summary in run_sweep(*overrides)] == [1, 1]
        # A report reads the config without importing the class, and must see the same keys.
        stored = RunFolder(next((tmp_path / "runs").glob("*/config.yaml")).parent).config()
        assert not stored.is_resolved and stored.unused_keys == parent.unused_keys
    finally:
        sys.modules.pop("dual_clip", None)

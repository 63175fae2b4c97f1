"""Sequence collection and replay, against whole episodes and reference loops."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from hsl_jax import load_config, run_training
from hsl_jax.algorithms.td import Utilities, td_loss
from hsl_jax.networks.mixers import SumMixer
from hsl_jax.storage.checkpoints import Checkpoints
from tests.algorithms import reference
from tests.support import (
    SMALL_OVERRIDES,
    collect_sequences,
    make_algorithm,
    make_sequence_batch,
    make_small_config,
    make_trainer,
    select_seed,
)

LENGTH, ROLLOUT_COUNT, GAMMA = 4, 8, 0.9


def run_collector(game, *overrides):
    config = make_small_config(game, f"sequence_length={LENGTH}", *overrides)
    env, algorithm, model = make_algorithm(config)
    return *collect_sequences(env, algorithm, model, ROLLOUT_COUNT), model


def join_streams(rollouts):
    """Each environment's positions in order, as [B, time, ...], without the repeated ones."""
    return jax.tree.map(
        lambda x: np.concatenate(x[:, :, -LENGTH - 1 : -1], axis=1), rollouts.trajectories.positions
    )


@pytest.mark.parametrize(
    ("overrides", "times", "steps", "terminals"),
    [
        ("algo=vdn", [0, 1], [1, 1], [0, 1]),
        ("algo=cds", [0, 1, 2], [1, 1, 0], [0, 1, 0]),
        ("algo=vdn env.endless=true", [0, 1, 2, 3, 4, 5], [1, 1, 1, 1, 1, 0], [0] * 6),
        ("algo=vdn env.endless=true bootstrap_timeouts=false", range(5), [1] * 5, [0, 0, 0, 0, 1]),
    ],
    ids=["an ending", "an ending whose observation is read", "a time-out", "a terminal time-out"],
)
def test_auto_reset_inserts_a_final_position_where_required(overrides, times, steps, terminals):
    _, rollouts, _ = run_collector("Chain", *overrides.split())
    stream, size = select_seed(join_streams(rollouts), 0), LENGTH * ROLLOUT_COUNT
    np.testing.assert_array_equal(stream.time, np.resize(times, size))
    np.testing.assert_array_equal(stream.is_step, np.resize(steps, size))
    np.testing.assert_array_equal(stream.terminal, np.resize(terminals, size))
    assert rollouts.step_count.sum() == 4 * stream.is_step.sum()
    assert rollouts.episodes.length.sum() == sum(steps) * rollouts.episodes.completed.sum()


def test_a_sequence_ends_on_the_position_that_the_next_starts_from():
    _, rollouts, _ = run_collector("Noise", "algo=hsl")
    positions = rollouts.trajectories.positions
    last_action = positions.last_action * (positions.time[..., None] > 0)
    for leaf in jax.tree.leaves((positions.frames, positions.time, last_action)):
        np.testing.assert_array_equal(leaf[:-1, :, -1], leaf[1:, :, 0])
    starts = positions.time[:, :, 0] == 0
    hidden, skill = rollouts.trajectories.memory
    assert starts[1:].any() and hidden[~starts].all()
    assert not hidden[starts].any() and not skill[starts].any()


def test_smax_restarts_with_full_health_after_deaths():
    config = load_config("env.map=3m", "algo=vdn", "sequence_length=4", "num_envs=2")
    _, rollouts = collect_sequences(*make_algorithm(config), 20, epsilon=1.0)
    stream = join_streams(rollouts)
    assert stream.terminal.sum() >= 4 and (stream.frames.health[stream.terminal] == 0).any()
    np.testing.assert_array_equal(stream.time[:, 1:] == 0, stream.terminal[:, :-1])
    assert (stream.frames.health[stream.time == 0] == 45).all()


def test_a_dropped_step_is_excluded_from_losses_and_metrics():
    _, rollouts, _ = run_collector("Coin", "algo=vdn", "env.drop_probability=1")
    stream = join_streams(rollouts)
    np.testing.assert_array_equal(stream.is_step, stream.time < 2)
    assert rollouts.episodes.dropped.sum() == (stream.time == 2).sum() > 0
    assert not any(total.any() for total in rollouts.episodes[:4])


def test_a_batch_rebuilds_steps_inside_and_before_its_sequences():
    collector, rollouts, _ = run_collector(
        "Noise", "algo=hsd", "algo.interval=3", "reward_scale=10"
    )

    @jax.jit
    def rebuild_steps():
        batch = make_sequence_batch(collector, rollouts)

        def read(_, steps, __):
            earlier = batch.steps_at(steps.episode, jnp.maximum(steps.inputs.time - 2, 0))
            last_action = steps.inputs.last_action * 1.0
            return steps.inputs.obs, steps.next_obs, earlier.inputs.obs, last_action, steps.reward

        sparse = batch.sample_steps(jax.random.key(0), 3)
        results = [batch.map(read, None, sparse, None, 3, spaced) for spaced in (False, True)]
        return batch.map(read, None, batch.valid), sparse, *results

    dense, sparse, expected, actual = jax.device_get(rebuild_steps())
    assert 0.2 < sparse[:-1].mean() < 0.4
    np.testing.assert_equal(actual, expected)

    obs, next_obs, earlier_obs, last_action, reward = (
        np.concatenate(np.split(x[:-1], ROLLOUT_COUNT, axis=1)).swapaxes(0, 1) for x in dense
    )
    stream = join_streams(rollouts)
    row, index = np.nonzero(stream.is_step[:, :-1])
    time = stream.time[row, index]
    np.testing.assert_array_equal(obs[row, index], stream.frames.obs[row, index])
    np.testing.assert_array_equal(next_obs[row, index], stream.frames.obs[row, index + 1])
    earlier = stream.frames.obs[row, index - np.minimum(time, 2)]
    np.testing.assert_array_equal(earlier_obs[row, index], earlier)
    action = stream.decisions.action[row, index - 1].astype(int)
    np.testing.assert_array_equal(last_action[row, index], np.where(time[:, None] > 0, action, -1))
    np.testing.assert_allclose(reward[row, index], 10 * stream.reward[row, index], rtol=1e-6)


def compute_return(row, best, start, trace, interval, discount_within):
    """The return from position `start` of one sequence, from the definition."""
    total, discount = 0, 1
    for index in range(start + 1, LENGTH + 1):
        total += discount * row.reward[index - 1]
        if row.terminal[index - 1]:
            return total
        ends_interval = row.time[index] % interval == 0 or not row.is_step[index]
        discount *= GAMMA if discount_within or ends_interval else 1
        if index == LENGTH or not row.is_step[index]:
            return total + discount * best[index]
        if ends_interval:
            later = compute_return(row, best, index, trace, interval, discount_within)
            return total + discount * ((1 - trace) * best[index] + trace * later)


@pytest.mark.parametrize(
    ("interval", "discount_within"), [(1, True), (3, True), (3, False), (6, False)]
)
def test_targets_equal_the_reference_loop(interval, discount_within):
    collector, rollouts, _ = run_collector("Noise", "algo=vdn")
    rows = jax.tree.map(np.concatenate, rollouts.trajectories.positions)
    assert rows.terminal.any(axis=0)[:-1].all() and not rows.is_step.all()
    taken, best = np.random.default_rng(0).standard_normal((2, *rows.time.shape), np.float32)

    @jax.jit
    def compute_loss(trace):
        batch = make_sequence_batch(collector, rollouts)
        utilities = Utilities(taken.T[..., None], best.T[..., None])
        options = (GAMMA, trace, interval, discount_within)
        return td_loss(batch, SumMixer(), {}, {}, utilities, batch.reward, *options).loss

    learns = rows.is_step & ((rows.time % interval == 0) | (np.arange(LENGTH + 1) == 0))
    for trace in (0.0, 0.6, 1.0):
        errors = [
            taken[b, t]
            - compute_return(select_seed(rows, b), best[b], t, trace, interval, discount_within)
            for b, t in zip(*np.nonzero(learns[:, :-1]), strict=True)
        ]
        assert compute_loss(trace) == pytest.approx(reference.compute_mean_square(errors), rel=1e-5)


def test_qmix_loss_on_sequences_equals_its_loss_on_whole_episodes():
    collector, rollouts, model = run_collector("Noise", "algo=qmix", "td_lambda=0")
    # The stored state is the online agent's, so only an equal target agent replays exactly.
    target = model.target["main"] | {"agent": model.params["main"]["agent"]}
    model = model._replace(target={"main": target})
    agent, mixers = (
        reference.get_weights(model, "main", "agent")[0],
        reference.get_weights(model, "main", "mixer"),
    )
    streams, errors = join_streams(rollouts), []
    count = LENGTH * (ROLLOUT_COUNT - 2)  # the episodes that start this early have ended
    for stream in (select_seed(streams, row) for row in range(4)):
        starts = np.flatnonzero(stream.time == 0)
        for start, end in zip(
            starts[starts < count], [*starts[1:], len(stream.time)], strict=False
        ):
            steps = slice(start, start + stream.is_step[start:end].sum())
            episode = reference.Episode(
                *(x[start : steps.stop + 1] for x in stream.frames[:3]),
                stream.decisions.action[steps],
                None,
                stream.reward[steps],
                timed_out=not stream.terminal[steps.stop - 1],
            )
            q = reference.compute_q_values(agent, episode.build_inputs())
            arguments = (mixers, q, q, episode.action, episode.available)
            errors += reference.compute_qmix_errors(episode, *arguments)[: count - start]

    earlier = jax.tree.map(lambda x: x[: ROLLOUT_COUNT - 2], rollouts)
    losses = jax.jit(
        lambda model: collector.algorithm.losses(
            model, make_sequence_batch(collector, earlier), None
        )
    )(model)
    assert losses.terms["td"] == pytest.approx(reference.compute_mean_square(errors), rel=1e-4)


def test_a_selector_learns_values_across_sequences_shorter_than_its_interval():
    overrides = "algo.interval=5 algo.skills=1 gamma=0.9"
    config = make_small_config("Clock", *overrides.split(), "sequence_length=2", "lr=3e-3")
    trainer = make_trainer(config)
    state = trainer.train(trainer.init(), 6000)
    totals = jax.tree.map(jnp.zeros_like, state.seeds.totals)
    state = trainer.train(state._replace(seeds=state.seeds._replace(totals=totals)), 8000)
    # With a position for the final observation, sequences start at steps 0, 2 and 4.
    expected = np.cumsum(0.9 ** np.arange(5))[::2].mean()
    metrics = trainer.metrics.compute_means(select_seed(state.seeds.totals, 0))
    assert metrics["q_selector"] == pytest.approx(expected, rel=0.02)


@pytest.mark.slow
def test_stored_state_carries_a_cue_beyond_one_sequence(tmp_path):
    overrides = "env=tests.games.Recall env.max_delay=40 algo=vdn seeds=2 total_steps=4e4"
    config = load_config(*overrides.split(), "sequence_length=16", run_dir=tmp_path)
    assert [row["win_rate"] for row in run_training(config)["results"]] == [1, 1]


@pytest.mark.slow
def test_mixed_precision_learns_to_win_on_smax():
    trainer = make_trainer(load_config("config=smax_6h_vs_8z", "algo=qmix", "precision=mixed"))
    assert trainer.layout.mixed_precision
    state = trainer.init()
    for step in range(20_000, 400_001, 20_000):
        state = trainer.train(state, step)
        score = select_seed(trainer.evaluate(state.seeds.model, step, step, 128)[0], 0)
        if score.wins >= 0.8 * 128:
            break
    assert score.wins >= 0.8 * 128


@pytest.mark.slow
@pytest.mark.parametrize("task", ["MPE_simple_spread_v3", "overcooked", "hanabi"])
def test_jaxmarl_games_resume_exactly_in_mid_episode(task, tmp_path):
    overrides = ("env=jaxmarl", f"env.task={task}", "algo=vdn", "devices.count=1")
    trainer, checkpoints = (
        make_trainer(load_config(*SMALL_OVERRIDES, *overrides)),
        Checkpoints(tmp_path, 1),
    )
    state = trainer.train(trainer.init(), 150)
    assert state.seeds.collector.episodes.time.any()
    checkpoints.save(state, {})
    resumed = trainer.train(checkpoints.load(checkpoints.find_latest(), trainer.shapes), 2000)
    assert resumed.seeds.progress.episodes > 0 and not resumed.seeds.failed
    np.testing.assert_equal(*jax.device_get((resumed, trainer.train(state, 2000))))

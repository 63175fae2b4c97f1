import functools

import jax
import numpy as np
import pytest

from hsl_jax import load_config
from hsl_jax.storage.checkpoints import Checkpoints
from hsl_jax.training.trainer import TrainState
from tests.support import make_small_config, make_trainer, select_seed

EPISODES, SEQUENCES = "sequence_length=null", "sequence_length=5"
in_both_modes = pytest.mark.parametrize(
    "mode", [EPISODES, SEQUENCES], ids=["episodes", "sequences"]
)


@functools.cache
def get_trainer(game, *overrides):
    return make_trainer(make_small_config(game, "algo=vdn", *overrides))


def get_frames(replay):
    return getattr(replay, "positions", replay).frames


def count_stored_steps(replay):
    """The steps in each slot."""
    if hasattr(replay, "length"):
        return np.asarray(replay.length)
    return np.asarray(replay.positions.is_step)[..., :-1].sum(axis=-1)


def assert_equal(first, second):
    jax.tree.map(np.testing.assert_array_equal, jax.device_get(first), jax.device_get(second))


@in_both_modes
def test_results_are_independent_of_chunk_length(mode):
    trainer = get_trainer("Noise", mode, "seeds=5")
    state = trainer.init()
    for until in (1, 90, 91, 400):
        state = trainer.train(state, until)
    assert_equal(state, trainer.train(trainer.init(), 400))


@in_both_modes
def test_a_seed_is_independent_of_other_seeds_and_of_vmap(mode):
    alone = get_trainer("Noise", mode, "seed=3", "devices.count=1")
    expected = select_seed(alone.train(alone.init(), 300), 0)
    sequential = get_trainer("Noise", mode, "seeds=5")
    assert (sequential.layout.mesh.size, sequential.layout.padded_seed_count) == (2, 6)
    state = sequential.train(sequential.init(), 300)
    assert_equal(select_seed(state, 3), expected)
    assert not count_stored_steps(state.replay)[5].any()  # the padding seed

    vmapped = get_trainer("Noise", mode, "seeds=5", "devices.seeds=vmap")
    actual = vmapped.train(vmapped.init(), np.arange(5) * 50)
    assert len(set(np.asarray(actual.seeds.rollout_count)[:5].tolist())) == 5  # some seeds waited
    actual = vmapped.train(actual, 300)
    assert_equal(actual.seeds.progress, state.seeds.progress)
    assert_equal(get_frames(actual.replay), get_frames(state.replay))
    jax.tree.map(
        lambda a, b: np.testing.assert_allclose(a, b, atol=1e-4),
        actual.seeds.model,
        state.seeds.model,
    )


@in_both_modes
def test_replicas_shard_replay_and_share_checkpoints_with_one_device(mode, tmp_path, monkeypatch):
    monkeypatch.setattr("hsl_jax.training.devices.MIN_REPLICATED_POSITIONS", 0)
    replicas = get_trainer("Noise", mode, "buffer_size=24")
    assert replicas.layout.mesh.size == 2
    alone = get_trainer("Noise", mode, "buffer_size=24", "devices.count=1")
    expected, checkpoints = (
        jax.device_get(alone.train(alone.init(), 450)),
        Checkpoints(tmp_path, retained_count=1),
    )
    state = replicas.init()
    assert [part.data.shape[:2] for part in get_frames(state.replay).obs.addressable_shards] == [
        (1, 12)
    ] * 2
    for first, second, until in ((replicas, alone, 150), (alone, replicas, 300)):
        checkpoints.save(first.train(state, until), {})
        state = checkpoints.load(checkpoints.find_latest(), second.shapes)
    jax.tree.map(
        functools.partial(np.testing.assert_allclose, rtol=1e-3, atol=1e-4),
        jax.device_get(replicas.train(state, 450)),
        expected,
    )


@pytest.mark.parametrize("overrides", [(), ("devices.seeds=vmap",)], ids=["sequential", "vmapped"])
@in_both_modes
def test_nan_weights_do_not_affect_other_seeds(overrides, mode):
    trainer = get_trainer("Noise", mode, "seeds=5", *overrides)
    reference = trainer.train(trainer.init(), 300)
    start = trainer.init()
    model = jax.tree.map(np.array, start.seeds.model)
    model.params["main"]["agent"]["params"]["head"]["bias"][1] = np.nan
    seeds = start.seeds._replace(model=trainer.layout.shard_to_devices(model))
    state = trainer.train(TrainState(seeds, start.replay), 300)
    assert np.flatnonzero(state.seeds.failed).tolist() == [1]
    assert_equal(select_seed(state, [0, 2, 3, 4]), select_seed(reference, [0, 2, 3, 4]))


@pytest.mark.parametrize("start", [0, 2**24 - 3, 2_000_000_000 - 400])
@in_both_modes
def test_steps_are_counted_exactly(start, mode):
    trainer = get_trainer("Noise", mode, "seed=3")
    state = trainer.init()
    progress = state.seeds.progress._replace(
        env_steps=trainer.layout.shard_to_devices(np.int32([start]))
    )
    state = trainer.train(state._replace(seeds=state.seeds._replace(progress=progress)), start + 40)
    progress, lengths = select_seed((state.seeds.progress, count_stored_steps(state.replay)), 0)
    assert state.seeds.learner.stored_count[0] == np.count_nonzero(lengths)
    assert progress.env_steps == start + lengths.sum() >= start + 40


@pytest.mark.parametrize("num_envs", [1, 16])
@pytest.mark.parametrize("mode", [EPISODES, "sequence_length=6"])  # the length of an episode
def test_the_replay_ratio_and_target_interval_ignore_num_envs(num_envs, mode):
    overrides = (f"num_envs={num_envs}", "replay_ratio=3", "target.interval=40", "target.tau=1")
    overrides += ("epsilon.end=0.05",)
    trainer = get_trainer("Roles", mode, *overrides)
    state = trainer.train(trainer.init(), 6 * 96)
    seed = select_seed(state.seeds, 0)
    assert seed.progress.episodes == 96
    assert seed.progress.updates == int((96 - 3) * 3 / 4)  # learning starts with the 4th episode
    assert seed.learner.target_age == pytest.approx(seed.progress.updates * 4 / 3 % 40, abs=1e-3)
    _, epsilon = trainer.evaluate(state.seeds.model, 750, 0, 0)
    assert epsilon[0] == pytest.approx(0.525)


def test_evaluation_is_unbiased_and_excludes_dropped_episodes():
    trainer = get_trainer("Coin", EPISODES, "env.drop_probability=0.2", "eval.episodes=2001")
    state = trainer.train(trainer.init(), 800)
    seed, lengths = select_seed((state.seeds, state.replay.length), 0)
    assert seed.dropped_episodes > 0 and set(lengths[: seed.progress.episodes]) == {5, 100}
    assert seed.progress.episodes + seed.dropped_episodes == 4 * seed.rollout_count

    results = select_seed(trainer.evaluate(state.seeds.model, 0, 0, 2001)[0], 0).compute_means(
        trainer.env.spec
    )
    assert results["episodes"] == 2001
    assert results["win_rate"] == pytest.approx(0.5, abs=0.04)
    assert results["return"] == pytest.approx(100 - 95 * results["win_rate"])


@pytest.mark.parametrize("layout", ["seeds=4", "seeds=4 devices.seeds=vmap", "seeds=1"])
@in_both_modes
def test_the_compiled_program_does_not_copy_the_replay_buffer(layout, mode):
    trainer = get_trainer("Noise", mode, "buffer_size=100000", *layout.split())
    lowered = trainer._train.lower(trainer._seed_inputs, trainer.shapes, trainer._shard_counts(0))
    memory = lowered.compile().memory_analysis()
    assert memory.alias_size_in_bytes > 0.99 * memory.argument_size_in_bytes
    assert memory.temp_size_in_bytes < 0.01 * memory.argument_size_in_bytes
    assert "callback" not in lowered.as_text()


def test_seeds_and_float_keys_do_not_change_the_program():
    def lower_program(*overrides):
        trainer = make_trainer(make_small_config("Noise", *overrides))
        return trainer._train.lower(
            trainer._seed_inputs, trainer.shapes, trainer._shard_counts(0)
        ).as_text()

    assert lower_program() == lower_program(
        "seed=7", "lr=0.3", "algo.beta_m=2", "total_steps=9", "replay_ratio=3"
    )


@pytest.mark.parametrize(("preset", "limit"), [("smax_27m_vs_30m", 0.6e9), ("smax_mmm2", 0.25e9)])
def test_replay_of_5000_episodes_is_small(preset, limit):
    replay = make_trainer(load_config(EPISODES, config=preset)).shapes.replay
    assert replay.length.shape == (1, 5000)
    assert sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(replay)) <= limit


def test_learning_rate_decays_linearly_with_environment_steps():
    """The first rollout ends at step 20 and makes one update, so its size shows the factor."""
    options = "algo=vdn", SEQUENCES, "replay_ratio=4"
    decays = [(1e9, 1), (80, 0), (40, 0.2), (10, 0.3)]
    trainer = make_trainer(
        *(
            make_small_config("Roles", *options, lr_decay={"steps": steps, "final_scale": scale})
            for steps, scale in decays
        )
    )
    before = ravel_seeds(trainer.init().seeds.model.params)
    seeds = trainer.train(trainer.init(), 1).seeds
    assert seeds.progress.env_steps.tolist() == [20] * 4
    assert seeds.progress.updates.tolist() == [1] * 4
    step_sizes = np.linalg.norm(ravel_seeds(seeds.model.params) - before, axis=1)
    np.testing.assert_allclose(step_sizes / step_sizes[0], [1, 0.75, 0.6, 0.3], rtol=1e-3)


def ravel_seeds(tree):
    return np.hstack([np.reshape(x, (len(x), -1)) for x in jax.tree.leaves(jax.device_get(tree))])

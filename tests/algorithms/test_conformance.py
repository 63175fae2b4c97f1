"""Properties of every algorithm in the registry, on whole episodes and on sequences.

Compilation is the main cost, so all tests of one algorithm and mode share their programs.
"""

import sys
from contextlib import contextmanager
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh, PartitionSpec

from hsl_jax.algorithms.base import Progress
from hsl_jax.algorithms.choice import masked_argmax
from hsl_jax.data.packing import Tiling
from hsl_jax.data.trajectories import Sequences
from hsl_jax.ops import data_parallel
from hsl_jax.registry import ALGORITHMS, get_algorithm_class
from hsl_jax.storage.checkpoints import Checkpoints
from hsl_jax.training.sequence_collector import SequenceCollector
from tests.support import (
    collect_sequences,
    collect_test_episodes,
    make_algorithm,
    make_episode_batch,
    make_sequence_batch,
    make_small_config,
    make_trainer,
    remove_unused_overrides,
    select_seed,
)

pytestmark = pytest.mark.usefixtures("hash_prng")

PHASE_END = 300
STEP_COUNT = PHASE_END + 100
SEQUENCE_LENGTH = 5
# Set for each algorithm that has the key, so that a short run covers every level and phase.
SHORT_RUN_SETTINGS = {
    "interval": 2,
    "encoder_steps": PHASE_END,
    "clusters": 2,
    "fade_start": PHASE_END,
    "predictor_stride": 2,
    "predictor_hidden": 8,
    "decoder_hidden": 8,
}
# With narrow networks, a RODE or PQN seed can converge with one agent on a wrong action.
TRAINING_OVERRIDES = {"rode": ("network.hidden=32", "network.mixer_embed=32", "lr=0.002")}
TRAINING_OVERRIDES["pqn_vdn"] = ("network.hidden=32", "epsilon.end=0.2", "lr=0.002")
CASES = [
    pytest.param(
        (name, length), id=f"{name}-{mode}", marks=pytest.mark.xdist_group(f"{name}-{mode}")
    )
    for name in ALGORITHMS
    for mode, length in (("episodes", None), ("sequences", SEQUENCE_LENGTH))
]


def make_short_config(case, game, *overrides):
    name, length = case
    fields = get_algorithm_class(name).settings_class.model_fields
    options = {f"algo.{key}": value for key, value in SHORT_RUN_SETTINGS.items() if key in fields}
    options |= {"sequence_length": length} | ({"priority_exponent": 0.3} if name == "cds" else {})
    return make_small_config(game, f"algo={name}", *overrides, **options)


@contextmanager
def record_q_values(records, fix_noise=True):
    """Code traced in this context appends the input of each `masked_argmax` to `records`.

    Replay resamples the noise of a forward pass, so `fix_noise` replaces it with a constant.
    """
    sample_normal = jax.random.normal

    def record_argmax(q, allowed=True):
        jax.debug.callback(lambda q: records.append(np.array(q)), q, ordered=True)
        return masked_argmax(q, allowed)

    with pytest.MonkeyPatch.context() as patch:
        for name, module in list(sys.modules.items()):
            if name.startswith("hsl_jax.") and vars(module).get("masked_argmax") is masked_argmax:
                patch.setattr(module, "masked_argmax", record_argmax)
        patch.setattr(
            jax.random, "normal", lambda *args: jnp.where(fix_noise, 0.5, sample_normal(*args))
        )
        yield patch


class FixedPolicy:
    """Random weights from after any initial phase, and 12 trajectories collected with them."""

    def __init__(self, case):
        # With stored targets, PQN's losses would take no argmax of their Q-values.
        overrides = ["algo.stored_targets=false"] * (case[0] == "pqn_vdn")
        self.config = make_short_config(case, "Noise", *overrides)
        self.env, self.algorithm, model = make_algorithm(self.config)
        progress = (Progress(jnp.int32(steps), 0, 0) for steps in (PHASE_END, PHASE_END + 1))
        updated = jax.jit(self.algorithm.after_updates)(model, *progress, jax.random.key(0))
        self.model = model._replace(extras=updated.extras)
        self.acting_records, self.replay_records = [], []
        self.data = self._collect_data()

        @jax.jit
        def compute_reference(model, data, fix_noise):
            with record_q_values(self.replay_records, fix_noise):
                return self.compute_gradients(model, data, Tiling(rows=1, block=1, flat_block=4))

        self.compute_reference = partial(compute_reference, self.model, self.data)

    def compute_gradients(self, model, data, tiling):
        """The gradients and the `Losses` of each objective."""
        if self.config.sequence_length:
            batch = make_sequence_batch(SequenceCollector(self.env, self.algorithm, None), data)
        else:
            batch = make_episode_batch(self.config, self.env, data, tiling)

        def sum_losses(trained, objective):
            current = model._replace(params=model.params | trained)
            losses = objective.losses(current, batch, jax.random.key(2))
            return sum(losses.terms.values()), losses

        results = []
        for objective in self.algorithm.objectives():
            trained = {group: model.params[group] for group in objective.optimizers}
            gradients, losses = jax.grad(sum_losses, has_aux=True)(trained, objective)
            results.append((data_parallel.average_gradients(gradients), losses))
        return results

    def _collect_data(self):
        """Fills `acting_records` with each step's Q-values, followed by its times as a list."""
        act, records = self.algorithm.act_for_training, self.acting_records

        def act_and_record_time(model, memory, inputs, keys, epsilon):
            # A saved policy has no target weights.
            result = act(model._replace(target=None), memory, inputs, keys, epsilon)
            jax.debug.callback(
                lambda time: records.append(time.tolist()), inputs.time, ordered=True
            )
            return result

        with record_q_values(records) as patch:
            patch.setattr(self.algorithm, "act_for_training", act_and_record_time)
            if self.config.sequence_length:
                _, data = collect_sequences(self.env, self.algorithm, self.model, 3)
                positions = data.trajectories.positions
                assert positions.terminal.any() and positions.time[:, :, -SEQUENCE_LENGTH - 1].any()
            else:
                data, _ = collect_test_episodes(self.env, self.algorithm, self.model, 12)
                assert len(set(data.length)) > 2 and data.timed_out.any()
        jax.effects_barrier()
        return data


def corrupt_episode_padding(episodes):
    """Writes 1e9, action 1 and empty masks after each episode's end."""

    def corrupt_padding(x, lengths):
        is_valid = np.arange(x.shape[1]) < lengths[:, None]
        fill_value = {"f": 1e9, "b": False}.get(x.dtype.kind, 1)
        mask = np.expand_dims(is_valid, tuple(range(2, x.ndim)))
        return np.where(mask, x, fill_value).astype(x.dtype)

    return episodes._replace(
        frames=jax.tree.map(lambda x: corrupt_padding(x, episodes.length + 1), episodes.frames),
        decisions=jax.tree.map(lambda x: corrupt_padding(x, episodes.length), episodes.decisions),
        reward=corrupt_padding(episodes.reward, episodes.length),
        extras=jax.tree.map(lambda x: corrupt_padding(x, episodes.length), episodes.extras),
    )


def corrupt_sequence_padding(rollouts):
    """Writes 1e9 to the rewards of non-steps, and to the observations before an episode's start."""
    positions, memory = rollouts.trajectories
    lookback = positions.time.shape[2] - SEQUENCE_LENGTH - 1
    index = np.arange(-lookback, SEQUENCE_LENGTH + 1)
    is_step = positions.is_step & (index < SEQUENCE_LENGTH)
    is_stale = index < -positions.time[:, :, lookback, None]
    obs = np.where(is_stale[..., None, None], np.float32(1e9), positions.frames.obs)
    positions = positions._replace(
        reward=np.where(is_step, positions.reward, np.float32(1e9)),
        frames=positions.frames._replace(obs=obs),
    )
    return rollouts._replace(trajectories=Sequences(positions, memory))


@pytest.fixture(scope="class", params=CASES)
def policy(request):
    return FixedPolicy(request.param)


class TestLosses:
    def test_replay_reproduces_acting_q_values(self, policy):
        policy.replay_records.clear()
        _, losses = policy.compute_reference(fix_noise=True)[-1]
        jax.effects_barrier()
        if "priority_exponent" not in policy.config.unused_keys:
            assert losses.episode_errors.shape == (12,)
        if "approximate_kl" in losses.metrics:  # PPO takes no argmax, but compares stored outputs
            assert losses.metrics["approximate_kl"] == pytest.approx(0, abs=1e-7)
            return

        checked_count, data = 0, policy.data
        for q in reversed(policy.acting_records):
            if isinstance(q, list):
                time = np.array(q)
                continue
            is_used = time < getattr(data, "length", np.inf)
            if q.shape[-1] == policy.algorithm.num_skills:
                is_used &= time % SHORT_RUN_SETTINGS["interval"] == 0
            shape = q.shape[1:]
            replayed = np.concatenate(
                [x.reshape(-1, *shape) for x in policy.replay_records if x.shape[-2:] == shape]
            )
            for row in q[is_used]:
                error = np.abs(replayed - row).max(axis=(1, 2)).min()
                assert error < 1e-5 * max(1, np.abs(row).max())
                checked_count += 1
        assert checked_count >= (data.length if hasattr(data, "length") else data.step_count).sum()

    @pytest.mark.slow
    def test_padding_tiling_and_replicas_change_no_loss_or_gradient(self, policy):
        is_sequence = policy.config.sequence_length
        corrupt_padding = corrupt_sequence_padding if is_sequence else corrupt_episode_padding
        compute_on_two_replicas = jax.shard_map(
            partial(policy.compute_gradients, tiling=Tiling(rows=8, block=3, flat_block=32)),
            mesh=Mesh(jax.devices()[:2], (data_parallel.AXIS,)),
            in_specs=PartitionSpec(),
            out_specs=PartitionSpec(),
            check_vma=False,
        )
        actual = jax.jit(compute_on_two_replicas)(policy.model, corrupt_padding(policy.data))

        def assert_close(actual, expected):
            assert np.isfinite(expected).all()
            np.testing.assert_allclose(actual, expected, atol=1e-4 * np.abs(expected).max() + 1e-6)

        jax.tree.map(assert_close, actual, policy.compute_reference(fix_noise=False))


@pytest.fixture(scope="class", params=CASES)
def trainer(request):
    text = "seeds=2 devices.count=1 devices.seeds=vmap lr=0.005 buffer_size=99 replay_ratio=4"
    overrides = remove_unused_overrides(text.split(), [f"algo={request.param[0]}"])
    extra = TRAINING_OVERRIDES.get(request.param[0], ())
    return make_trainer(make_short_config(request.param, "Roles", *overrides, *extra))


@pytest.fixture(scope="class")
def compiled_names(trainer):
    """The name of every program compiled since this trainer was built."""
    names = []

    def record_event(event, seconds, fun_name="", **_):
        if event.endswith("backend_compile_duration"):
            names.append(fun_name)

    jax.monitoring.register_event_duration_secs_listener(record_event)
    yield names
    jax.monitoring.unregister_event_duration_listener(record_event)


@pytest.fixture(scope="class")
def uninterrupted_run(trainer, compiled_names):
    return jax.device_get(trainer.train(trainer.init(), STEP_COUNT))


@pytest.mark.slow
class TestTraining:
    """One compiled trainer for each case, with two seeds under `vmap`."""

    def test_seeds_are_independent(self, trainer, uninterrupted_run):
        params = uninterrupted_run.seeds.model.params
        first, second = (jax.tree.leaves(select_seed(params, index)) for index in range(2))
        assert not all(map(np.array_equal, first, second, strict=True))
        expected = select_seed(uninterrupted_run, 1)

        stopped_early = trainer.train(trainer.init(), np.array([PHASE_END // 2, STEP_COUNT]))
        np.testing.assert_equal(select_seed(stopped_early, 1), expected)

        state = jax.tree.map(np.array, trainer.init())
        for leaf in jax.tree.leaves(state.seeds.model.params):
            leaf[0] = np.nan
        with_nan = trainer.train(trainer.layout.shard_to_devices(state), STEP_COUNT)
        assert with_nan.seeds.failed.tolist() == [True, False]
        np.testing.assert_equal(select_seed(with_nan, 1), expected)

    def test_resume_is_exact(self, trainer, uninterrupted_run, tmp_path):
        checkpoints, state = Checkpoints(tmp_path, retained_count=1), trainer.init()
        for stop in (PHASE_END - 50, PHASE_END + 50):
            checkpoints.save(trainer.train(state, stop), {})
            state = checkpoints.load(checkpoints.find_latest(), trainer.shapes)
        np.testing.assert_equal(jax.device_get(trainer.train(state, STEP_COUNT)), uninterrupted_run)

    def test_each_seed_solves_small_game_without_recompiling(self, trainer, compiled_names):
        state, is_solved = trainer.init(), np.zeros(2, bool)
        for stop in range(500, 12_001, 250):
            state = trainer.train(state, stop)
            is_solved |= trainer.evaluate(state.seeds.model, 0, 0, 8)[0].wins == 8
            if is_solved.all():
                break
        assert is_solved.all()
        assert sum("_train_all" in name for name in compiled_names) == 1


@pytest.mark.slow
@pytest.mark.parametrize(
    ("case", "options"),
    [
        (("cds", None), ["buffer_size=24", "algo.mixer=qmix"]),
        (("mappo", 128), ["num_envs=16", "algo.epochs=6"]),
    ],
    ids=["prioritised", "on-policy"],
)
def test_training_on_two_replicas_matches_one_device(case, options):
    def train_on_devices(device_count):
        overrides = [
            "batch_size=8",
            "optimizer=rmsprop",
            "lr=1e-4",
            f"devices.count={device_count}",
        ]
        trainer = make_trainer(make_short_config(case, "Noise", *overrides, *options))
        assert trainer.layout.mesh.size == device_count
        return jax.device_get(trainer.train(trainer.init(), STEP_COUNT))

    expected, actual = train_on_devices(1), train_on_devices(2)
    assert expected.seeds.progress.episodes > 24 and expected.seeds.progress.updates > 10
    jax.tree.map(partial(np.testing.assert_allclose, rtol=1e-3, atol=2e-5), actual, expected)

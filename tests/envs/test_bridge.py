"""The bridge on a toy simulator: batching, seeding and failures."""

import os
import signal
import subprocess
import sys
from collections import Counter

import jax
import jax.numpy as jnp
import numpy as np
import psutil
import pytest

from hsl_jax.envs.host import pool
from hsl_jax.envs.host.pool import WorkerPool
from hsl_jax.envs.random_play import play_randomly
from hsl_jax.errors import UserError
from hsl_jax.runtime.signals import DEFAULT_FATAL_SIGNALS, STOP_SIGNALS
from tests.envs.helpers import (
    TIMEOUT_S,
    TOY,
    compile_random_play,
    get_event_pids,
    is_running,
    make_keys,
    wait_until,
)
from tests.envs.toy_simulator import MAX_STEPS, get_length


def test_episodes_depend_on_their_seed_and_end_once(make_env):
    env = make_env(TOY, workers=2)
    play = compile_random_play(env, 16)()
    seeds = np.asarray(env.derive_seeds(make_keys(16)))
    lengths = get_length(seeds)
    assert {MAX_STEPS, MAX_STEPS + 1} <= set(lengths)
    np.testing.assert_array_equal(play.first["state"][:, 1], seeds % 1000)
    np.testing.assert_array_equal(play.compute_total(play.played), np.minimum(lengths, MAX_STEPS))
    np.testing.assert_array_equal(
        play.compute_total(play.outcomes.terminated), lengths <= MAX_STEPS
    )
    np.testing.assert_array_equal(play.compute_total(play.outcomes.timed_out), lengths > MAX_STEPS)
    np.testing.assert_array_equal(
        play.compute_total(play.outcomes.reward), play.compute_total(play.actions.sum(-1))
    )
    assert play.first["state"][:, 2].all(), "workers load no JAX and see no GPU"


def test_seeds_share_one_callback_per_step_and_inactive_rows_are_skipped(
    make_env, tmp_path, monkeypatch
):
    env = make_env(TOY, workers=2, log_directory=str(tmp_path))
    keys, active = make_keys((2, 2, 3)), np.arange(12).reshape(2, 2, 3) % 3 > 0
    jax.eval_shape(env.reset, keys[0, 0], active[0, 0])
    batches, call = [], WorkerPool.execute_requests
    monkeypatch.setattr(
        WorkerPool, "execute_requests", lambda *a: batches.append(len(a[1])) or call(*a)
    )
    play = jax.jit(jax.vmap(jax.vmap(lambda *a: play_randomly(env, *a))))(keys, active)
    played = np.asarray(play.played)
    assert batches == [8, *played.sum(axis=(0, 1, 3))]
    assert len(get_event_pids(tmp_path, "step")) == played.sum()
    assert sorted(Counter(get_event_pids(tmp_path, "reset")).values()) == [4, 4]
    assert not play.outcomes.dropped.any()


def test_results_do_not_depend_on_the_number_of_workers(make_env):
    one_worker, three_workers = (
        compile_random_play(make_env(TOY, workers=count), 5)() for count in (1, 3)
    )
    jax.tree.map(np.testing.assert_array_equal, one_worker, three_workers)


def test_simulators_are_reused_then_closed(make_env, tmp_path):
    before = set(psutil.Process().children())
    env = make_env(TOY, workers=2, log_directory=str(tmp_path))
    assert set(psutil.Process().children()) == before
    collect = compile_random_play(env, 4)
    collect(0), collect(1), collect(2)
    env.close()
    assert len(get_event_pids(tmp_path, "close")) == 4 + 1  # One more was built to read the spec.
    assert set(psutil.Process().children()) == before
    assert not collect().outcomes.dropped.any()


@pytest.mark.parametrize(
    ("fault", "dropped_count", "message"),
    [
        ("raise", 1, "RuntimeError: injected exception"),
        ("shape", 1, "'obs': expected shape (2, 2), found (2,)"),
        ("nan", 1, "'state' has a value that is not finite"),
        ("die", 2, "injected crash"),
        ("hang", 2, "in inject_fault"),
        ("leave_group", 2, "did not respond within 2 s"),
    ],
)
def test_fault_drops_only_affected_episodes(
    make_env, tmp_path, caplog, fault, dropped_count, message
):
    timeout_s = 2 if fault in ("hang", "leave_group") else 60
    env = make_env(TOY, workers=2, log_directory=str(tmp_path), fault=fault, timeout_s=timeout_s)
    collect = compile_random_play(env, 4)
    (tmp_path / "trigger").touch()
    faulty, reference = collect(), collect()
    dropped = np.asarray(faulty.compute_total(faulty.outcomes.dropped), bool)
    assert dropped.sum() == dropped_count
    assert faulty.outcomes.dropped[6, dropped].all()
    assert not (faulty.outcomes.terminated | faulty.outcomes.timed_out)[:, dropped].any()
    np.testing.assert_array_equal(
        faulty.frames["state"][:, ~dropped], reference.frames["state"][:, ~dropped]
    )
    assert not reference.outcomes.dropped.any()
    assert env.failure is None
    assert message in caplog.text


def test_idle_worker_exit_drops_no_episode(make_env, tmp_path):
    collect = compile_random_play(make_env(TOY, workers=1, log_directory=str(tmp_path)), 2)
    collect()
    worker = psutil.Process(get_event_pids(tmp_path, "step")[0])
    worker.kill()
    wait_until(lambda: not is_running(worker))
    assert not collect().outcomes.dropped.any()


def test_max_failures_drops_all_episodes_and_stores_the_error(make_env, tmp_path):
    env = make_env(
        TOY, workers=1, log_directory=str(tmp_path), fault="raise", fail_always=True, max_failures=2
    )
    collect = compile_random_play(env, 2)
    collect()
    assert env.failure is None
    collect()
    assert "injected exception" in env.failure
    assert collect().outcomes.dropped[0].all()
    assert len(get_event_pids(tmp_path, "reset")) == 4


def test_failures_outside_the_window_are_not_counted(make_env, tmp_path):
    env = make_env(TOY, workers=1, log_directory=str(tmp_path), fault="raise", max_failures=2)
    collect = compile_random_play(env, 101)
    for _ in range(3):
        (tmp_path / "trigger").touch()
        assert collect().outcomes.dropped.sum() == 1
    assert env.failure is None


def test_worker_start_error_sets_failure_without_raising(make_env, monkeypatch):
    env = make_env(TOY)
    collect = compile_random_play(env, 2)
    assert env.spec.num_agents == 2
    monkeypatch.setattr(sys, "executable", "/no/such/python")
    assert collect().outcomes.dropped[0].all()
    assert "/no/such/python" in env.failure


def test_render_and_save_replay_are_optional(make_env, tmp_path):
    env = make_env(TOY, workers=1)
    state, _ = env.reset(make_keys(2), jnp.array([True, False]))
    with pytest.raises(UserError, match="does not implement render"):
        env.render(state[0])
    with pytest.raises(UserError, match="does not implement save_replay"):
        env.save_replay(state[0], tmp_path)
    with pytest.raises(UserError, match="episode handle -1"):
        env.render(state[1])


def test_workers_ignore_stop_signals(make_env, tmp_path):
    before = set(psutil.Process().children())
    env = make_env(TOY, workers=1, log_directory=str(tmp_path))
    state, _ = env.reset(make_keys(1), jnp.ones(1, bool))
    state.block_until_ready()
    descendants = set(psutil.Process().children()) - before
    for process in descendants:
        for signal_number in (
            signal.Signals[name] for name in STOP_SIGNALS + DEFAULT_FATAL_SIGNALS
        ):
            process.send_signal(signal_number)
    _, _, outcome = env.step(state, jnp.ones((1, 2), int), make_keys(1), jnp.ones(1, bool))
    assert (outcome.reward[0], outcome.dropped[0]) == (2, False)
    assert len(descendants) == 2
    assert all(map(is_running, descendants))


def test_incomplete_response_times_out(make_env, tmp_path, monkeypatch, caplog):
    env = make_env(
        TOY, workers=1, log_directory=str(tmp_path), fault="partial_response", fail_always=True
    )
    assert env.spec.num_agents == 2
    start_worker = pool.WorkerProcess
    monkeypatch.setattr(pool, "WorkerProcess", lambda *args: start_worker(*args[:2], timeout_s=1))
    assert compile_random_play(env, 1)().outcomes.dropped[6].all()
    assert "incomplete response" in caplog.text


def get_subprocess_arguments(code):
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    return {"args": [sys.executable, "-c", code], "env": environment}


def test_trainer_sigkill_ends_blocked_worker_and_its_children(tmp_path):
    code = f"""
from tests.envs.helpers import TOY, build_environment, compile_random_play
settings = dict(log_directory={str(tmp_path)!r}, fault="hang", fail_always=True, launch_game=True)
compile_random_play(build_environment(TOY, **settings), 1)()
"""
    trainer = subprocess.Popen(**get_subprocess_arguments(code))
    try:
        wait_until(lambda: get_event_pids(tmp_path, "fault") or trainer.poll() is not None)
        descendants = psutil.Process(trainer.pid).children(recursive=True)
        assert "sleep" in [process.name() for process in descendants]
    finally:
        trainer.kill()
        trainer.wait(TIMEOUT_S)
    wait_until(lambda: not any(map(is_running, descendants)))


def test_constructors_do_not_initialize_the_backend(smac_double, tmp_path, monkeypatch):
    code = """
import sys, jax
from hsl_jax.registry import ENVIRONMENTS
from tests.envs.helpers import build_environment
for name in ENVIRONMENTS:
    build_environment(name, **{"task": "gobigger"} if name == "pettingzoo" else {})
for name in ("MMM2", "corridor", "smacv2_5_units"):
    build_environment("smax", map=name)
assert "jaxmarl" not in sys.modules
jax.config.update("jax_num_cpu_devices", 3)  # Raises if the backend is initialized.
"""
    # With these stub modules every constructor succeeds, whichever simulators are installed.
    for module in ("gfootball", "gobigger", "pettingzoo"):
        (tmp_path / f"{module}.py").write_text("def parallel_env(): ...")
    monkeypatch.syspath_prepend(tmp_path)
    subprocess.run(**get_subprocess_arguments(code), check=True, timeout=TIMEOUT_S)


@pytest.mark.slow
def test_two_devices_share_the_pool():
    code = """
import jax, numpy as np
from jax.sharding import Mesh, PartitionSpec
from hsl_jax.envs.random_play import play_randomly
from tests.envs.helpers import TOY, build_environment, make_keys
env = build_environment(TOY, workers=2)
play = jax.vmap(lambda keys: play_randomly(env, keys, np.ones(3, bool)))
by_seed, mesh = PartitionSpec("seeds"), Mesh(np.array(jax.devices()), ("seeds",))
assert mesh.size == 2
sharded = jax.shard_map(play, mesh=mesh, in_specs=by_seed, out_specs=by_seed, check_vma=False)
keys = make_keys((4, 3))
jax.tree.map(np.testing.assert_array_equal, jax.jit(sharded)(keys), jax.jit(play)(keys))
"""
    subprocess.run(**get_subprocess_arguments(code), check=True, timeout=TIMEOUT_S)

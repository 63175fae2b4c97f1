"""Smoke tests of the benchmarks on tiny inputs. They assert nothing about speed."""

import inspect
import json
import math

import jax
import numpy as np
import pytest
from PIL import Image

from benchmarks import __main__ as suite_command
from benchmarks import commands, corridor, engine, figures, processes, training
from benchmarks.suite import SECTIONS, Case, Plan
from hsl_jax import UserError, load_config
from hsl_jax.envs.smax.terrain import CORRIDOR
from tests.envs.smax_helpers import make_smax
from tests.support import get_small_overrides


def assert_positive(row, *keys):
    assert all(0 < row[key] < math.inf for key in keys), row


@pytest.mark.parametrize("section", SECTIONS)
def test_section_yields_valid_cases(section):
    cases = list(SECTIONS[section](Plan(False, "checkout", [1, 4], 32, 600, on_gpu=True)))
    assert len({json.dumps(case.labels) for case in cases}) == len(cases) > 0
    for _, function, arguments in cases:
        inspect.signature(function).bind(**json.loads(json.dumps(arguments)))
        overrides = arguments.get("overrides", [])
        load_config(*(overrides.split() if isinstance(overrides, str) else overrides))
    # The suite resumes by label, so a quick case must not stand for several full ones.
    quick_cases = SECTIONS[section](Plan(True, "checkout", [1, 4], 32, 600, on_gpu=True))
    by_label = {json.dumps(case.labels): case for case in cases}
    for labels, _, arguments in quick_cases:
        assert arguments | {"seconds": 0} == by_label[json.dumps(labels)].arguments | {"seconds": 0}


def test_training_benchmark_measures_throughput():
    row = training.time_training(get_small_overrides("Noise", "algo=qmix"), seconds=0.01)
    assert_positive(row, "steps_per_s", "compile_s", "peak_gb", "estimated_gb")
    # Both rates have the same timing noise, so their ratio is the FLOP count.
    assert row["learner_gflops"] / row["replayed_steps_per_s"] > 0


def test_matmul_benchmark_measures_both_precisions():
    assert_positive(training.measure_matmul_gflops(size=8)["gflops"], "float32", "bfloat16")


@pytest.mark.slow
def test_engine_benchmark_times_both_engines():
    (row,) = engine.compare_engines(["3m"], num_envs=2, step_count=2, repeat_count=1)
    assert row["ratio"] == pytest.approx(row["steps_per_s"] / row["jaxmarl_steps_per_s"])


@pytest.mark.slow
def test_report_benchmark_runs_the_command():
    row = figures.time_report(map_count=1, seed_count=2, evaluation_count=3)
    assert_positive(row, "runs", "cpu_s")


def test_command_benchmark_raises_if_training_fails():
    with pytest.raises(RuntimeError, match="exited with status 2"):
        commands.measure_time_to_result(["algo=misspelt"], win_rate=0.5)


def test_subprocess_returns_the_result_or_raises_its_error():
    assert processes.call_in_subprocess(json.loads, s="[1]") == [1]
    with pytest.raises(RuntimeError, match="JSONDecodeError"):
        processes.call_in_subprocess(json.loads, s="[")


def test_suite_writes_results_resumes_and_preserves_modified_files(tmp_path, monkeypatch, capsys):
    measured_rates = []

    def measure_rate(rate):
        measured_rates.append(rate)
        return {"steps_per_s": rate}

    cases = [
        Case({"map": "3m", "seeds": 1, "trainer": trainer}, measure_rate, {"rate": rate})
        for trainer, rate in (("JaxMARL", 1000.0), ("hsl_jax", 2500.0))
    ]
    monkeypatch.setitem(SECTIONS, "same_work", lambda plan: cases)
    monkeypatch.setattr(suite_command, "call_in_subprocess", lambda call, **keys: call(**keys))
    arguments = ["--only", "same_work", "--out", str(tmp_path)]
    suite_command.main(arguments)
    suite_command.main(arguments)
    assert measured_rates == [1000, 2500]
    assert "|3m|1|hsl_jax|2,500|2.5|" in capsys.readouterr().out.replace(" ", "")
    assert Image.open(tmp_path / "results.png").width > 1000

    (tmp_path / "results.png").write_text("user file")
    with pytest.raises(UserError, match=r"cannot overwrite results\.png"):
        suite_command.main(arguments)
    assert (tmp_path / "results.png").read_text() == "user file"


@pytest.mark.slow
def test_only_a_plan_that_attacks_removes_enemy_health():
    modes = corridor.Mode.MOVE, corridor.Mode.PURSUE
    plans = np.float32([np.tile([10, 19, 19, mode], (6, 2, 1)) for mode in modes])
    keys = jax.random.split(jax.random.key(0))
    scores = corridor.score_plans(make_smax(map="corridor"), plans, keys)
    assert scores.damage[0] == 0 < scores.damage[1] < 1 and not scores.won.any()


def test_plan_mutation_keeps_waypoints_in_open_cells():
    rng = np.random.default_rng(0)
    plans = initial = corridor.sample_orders(rng, 64, 6, corridor.ORDER_COUNT)
    for _ in range(50):
        plans = corridor.mutate_plans(rng, plans)
    duration, x, y, mode = np.moveaxis(plans, -1, 0)
    assert CORRIDOR.walkable[y.astype(int), x.astype(int)].all() and (plans != initial).any()
    assert duration.min() >= 0 and set(np.unique(mode)) == set(corridor.Mode)

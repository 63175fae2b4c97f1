"""`init_from`, and the command that adds seeds to a run."""

import shlex
import shutil
import signal

import jax
import numpy as np
import pytest

from hsl_jax import Interrupted, RunFolder, UserError, load_config, load_policy, run_training
from hsl_jax.algorithms.base import Model
from hsl_jax.config.experiment_id import diff_configs, get_run_directory
from hsl_jax.runs.run import Run
from hsl_jax.runs.warm_start import WarmStart
from hsl_jax.storage.checkpoints import flatten_by_path
from tests.runs.helpers import (
    assert_runs_equal,
    call_after_evaluation,
    make_config,
    read_files,
    read_state,
)
from tests.saved_runs import save_untrained
from tests.support import make_algorithm, make_small_config, select_seed

pytestmark = [pytest.mark.usefixtures("cached_trainer"), pytest.mark.xdist_group("runs")]


def start_from_source(config):
    """The run's summary, and its model before and after the warm start."""
    env, _, model = make_algorithm(config)
    model = jax.tree.map(lambda x: np.stack([x] * config.seeds), model)
    run = Run(config, env.spec)
    result = WarmStart(config, model).copy_weights(model, {slice(0, config.seeds): run})
    return run.summary, model, result


def test_warm_start_copies_weights_and_resumes_without_source(run_copy, tmp_path, monkeypatch):
    overrides = f"init_from={run_copy}", "init_checkpoint=400", "total_steps=200"
    expected_files = read_files(run_copy)
    run_training(make_config(tmp_path / "expected", *overrides))
    call_after_evaluation(monkeypatch, 0, lambda: signal.raise_signal(signal.SIGINT))
    with pytest.raises(Interrupted):
        run_training(make_config(tmp_path / "actual", *overrides))
    seeds = read_state(tmp_path / "actual").seeds
    assert not seeds.progress.env_steps.any()
    expected_params = load_policy(run_copy, 2, checkpoint=400).params
    for weights in (seeds.model.params, seeds.model.target):
        jax.tree.map(np.testing.assert_array_equal, select_seed(weights, 2), expected_params)
    assert read_files(run_copy) == expected_files

    shutil.rmtree(run_copy)
    summary = run_training(load_config(run_dir=tmp_path / "actual"))
    assert summary["init_from"] == {"seeds": [0, 1, 2], "steps": [400] * 3}
    assert_runs_equal(tmp_path / "actual", tmp_path / "expected")


def test_source_seed_depends_only_on_the_seed_number(tmp_path):
    source = make_small_config("Noise", "algo=rode", "seed=1", "seeds=3", run_dir=tmp_path)
    _, models = save_untrained(source, failed_seeds=[2])
    for first_seed, expected_seeds in ((0, [1, 1, 1, 3, 1, 3]), (3, [3, 1, 3])):
        keys = {"seed": first_seed, "seeds": len(expected_seeds), "init_from": tmp_path}
        summary, _, result = start_from_source(make_small_config("Noise", "algo=rode", **keys))
        assert summary["init_from"]["seeds"] == expected_seeds
        expected = Model(models.params, models.params, models.extras)
        expected = select_seed(expected, np.array(expected_seeds) - 1)
        jax.tree.map(np.testing.assert_array_equal, result, expected)


def test_other_map_requires_init_resize_and_keeps_shared_indices(tmp_path):
    overrides = "algo=qmix", "network.unit_embed=4", "network.hidden=8"
    _, models = save_untrained(load_config("env.map=3m", *overrides, run_dir=tmp_path))
    overrides += "env.map=8m", f"init_from={tmp_path}"
    with pytest.raises(UserError, match=r"head\.bias: expected \(13,\), found \(8,\)") as raised:
        start_from_source(load_config(*overrides))
    assert "gru" not in str(raised.value) and "init_resize=true" in str(raised.value)

    _, initial, result = start_from_source(load_config(*overrides, "init_resize=true"))
    source, initial, result = (flatten_by_path(x.params) for x in (models, initial, result))
    for name, array in source.items():
        padding = [(0, size) for size in np.subtract(result[name].shape, array.shape)]
        padded = np.pad(array, padding, constant_values=np.nan)
        np.testing.assert_array_equal(
            result[name], np.where(np.isnan(padded), initial[name], padded)
        )


def test_invalid_source_is_rejected_before_writing(tmp_path):
    source, run_directory = tmp_path / "source", tmp_path / "run"
    with pytest.raises(UserError, match=r"init_from: .* is not a run directory"):
        run_training(make_config(run_directory, f"init_from={source}"))
    save_untrained(make_small_config("Noise", "algo=iql", run_dir=source), failed_seeds=[0])
    with pytest.raises(UserError, match=r"every seed of .* failed"):
        run_training(make_config(run_directory, f"init_from={source}"))
    save_untrained(make_small_config("Noise", "algo=hsd", run_dir=source))
    with pytest.raises(UserError, match="has none of the arrays of algo=hsl"):
        run_training(make_config(run_directory, f"init_from={source}", "init_resize=true"))
    assert not run_directory.exists()
    with pytest.raises(UserError, match="require init_from"):
        make_config(None, "init_checkpoint=best")


def test_default_run_directory_depends_on_the_source():
    cases = "init_from=null", "init_from=a", "init_from=b", "init_from=a init_checkpoint=best"
    paths = [get_run_directory(make_config(None, *case.split())) for case in cases]
    assert len(set(paths)) == 4
    assert get_run_directory(make_config(None, "init_from=./a/")) == paths[1]


@pytest.mark.parametrize(
    ("seed", "seeds", "expected"),
    [(2, 5, [range(5, 7)]), (0, 6, [range(2), range(5, 6)]), (9, 1, [range(9, 10)])],
)
def test_error_for_added_seeds_gives_commands_that_train_them(tmp_path, seed, seeds, expected):
    stored = make_config(tmp_path / "it's a, $(run)", "seed=2")
    run_directory = RunFolder(stored.run_dir)
    run_directory.path.mkdir()
    run_directory.prepare_for_training(stored, -1)
    with pytest.raises(UserError, match="has seeds 2 to 4") as raised:
        run_training(load_config(run_dir=stored.run_dir, seed=seed, seeds=seeds, total_steps=800))
    commands = map(shlex.split, str(raised.value).splitlines()[1:])
    configs = [load_config(*command[3:]) for command in commands]
    assert [config.seed_numbers for config in configs] == expected
    for config in configs:
        assert diff_configs(stored, config).keys() <= {"seed", "seeds"}
        assert config.total_steps == 800 and get_run_directory(config).parent == tmp_path
        RunFolder(config.run_dir).validate_for_config(config)

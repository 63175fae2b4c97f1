"""The loggers, with the real TensorBoard and Weights & Biases libraries, offline."""

import importlib.util
import struct
from contextlib import closing
from unittest.mock import Mock

import pytest

from hsl_jax import RunFolder, UserError, load_config, run_training
from hsl_jax.config.experiment_id import diff_configs
from hsl_jax.runs.loggers import Loggers, extract_scalars
from tests.runs.helpers import make_config
from tests.support import make_small_config


def read_tensorboard_points(run_directory, seed, tag="return"):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
    from tensorboard.util.tensor_util import make_ndarray

    directory = str(run_directory / "tensorboard" / f"seed_{seed}")
    events = EventAccumulator(directory, {"tensors": 0}, purge_orphaned_data=False).Reload()
    return [(event.step, float(make_ndarray(event.tensor_proto))) for event in events.Tensors(tag)]


def read_wandb_records(path):
    """A .wandb file is a 7-byte header, then a LevelDB log, which here fits its first block."""
    from wandb.proto.wandb_internal_pb2 import Record

    data, offset = path.read_bytes(), 7
    assert len(data) < 32_768
    while offset < len(data):
        _, length, _ = struct.unpack_from("<IHB", data, offset)
        yield Record.FromString(data[offset + 7 : offset + 7 + length])
        offset += 7 + length


def read_wandb_points(run_directory):
    """The (step, return) pairs by run id and name, over all starts."""
    points = {}
    for path in run_directory.glob("wandb/offline-run-*/*.wandb"):
        records = list(read_wandb_records(path))
        run = next(record.run for record in records if record.HasField("run"))
        for history in (record.history for record in records if record.HasField("history")):
            values = {i.key or "/".join(i.nested_key): i.value_json for i in history.item}
            point = history.step.num, float(values["return"])
            points.setdefault((run.run_id, run.display_name), []).append(point)
    return {key: sorted(values) for key, values in points.items()}


def log_steps(config, checkpoint_step, steps):
    run_directory = RunFolder(config.run_dir)
    run_directory.path.mkdir(exist_ok=True)
    run_directory.prepare_for_training(config, checkpoint_step)
    with closing(Loggers(config, run_directory)) as loggers:
        loggers.start()
        for step in steps:
            rows = [{"seed": s, "step": step, "wall_s": step, "return": step + s} for s in (3, 4)]
            run_directory.append_metrics(rows)
            loggers.write(rows)


def test_resumed_run_logs_each_step_once_per_seed(tmp_path):
    run_directory = tmp_path / "un été"
    overrides = "env=smax", "seed=3", "seeds=2"
    unlogged = load_config(*overrides, run_dir=run_directory)
    logged = load_config(*overrides, "log={tensorboard:true,wandb:offline}", run_dir=run_directory)
    assert not diff_configs(unlogged, logged)
    log_steps(unlogged, -1, [0])
    assert sorted(path.name for path in run_directory.iterdir()) == ["config.yaml", "metrics.jsonl"]
    log_steps(logged, 0, [10, 20])
    user_file = run_directory / "tensorboard/seed_3/events.out.tfevents.1.laptop"
    user_file.touch()
    log_steps(logged, 10, [20, 30])  # killed after step 20, with its last checkpoint at step 10

    expected = {seed: [(step, step + seed) for step in (0, 10, 20, 30)] for seed in (3, 4)}
    assert {seed: read_tensorboard_points(run_directory, seed) for seed in (3, 4)} == expected
    assert user_file.exists()
    runs = read_wandb_points(run_directory)
    assert len(runs) == 2
    assert {name: points for (_, name), points in runs.items()} == {
        f"un été seed {seed}": points for seed, points in expected.items()
    }


def test_relative_run_dir_follows_working_directory(tmp_path, monkeypatch):
    config = load_config("env=smax", "seed=3", "seeds=2", "log.wandb=offline", run_dir="run")
    for name in ("first", "second"):
        (tmp_path / name).mkdir()
        monkeypatch.chdir(tmp_path / name)
        log_steps(config, -1, [10])
        assert sorted(read_wandb_points(tmp_path / name / "run").values()) == [
            [(10, 13)],
            [(10, 14)],
        ]


def test_offline_wandb_run_allows_resuming(tmp_path, monkeypatch):
    init = Mock()
    monkeypatch.setattr("wandb.init", init)
    log_steps(load_config("env=smax", "log.wandb=offline", run_dir=tmp_path), -1, [])
    assert (init.call_args.kwargs["mode"], init.call_args.kwargs["resume"]) == ("offline", "allow")


def test_wandb_id_with_path_separator_is_rejected(tmp_path):
    (tmp_path / "wandb.json").write_text('{"id": "../other", "step": -1}')
    with pytest.raises(UserError, match=r"wandb\.json has an invalid id"):
        log_steps(load_config("env=smax", "log.wandb=offline", run_dir=tmp_path), -1, [])


@pytest.mark.slow
@pytest.mark.xdist_group("runs")
def test_logged_values_equal_metrics_file(tmp_path, cached_trainer):
    overrides = "log.tensorboard=true", "log.wandb=offline", "total_steps=200"
    run_training(make_config(tmp_path, *overrides))
    run_training(load_config(run_dir=tmp_path, total_steps=400))
    runs = [points for _, points in sorted(read_wandb_points(tmp_path).items())]
    for seed in range(3):
        rows = [row for row in RunFolder(tmp_path).metrics() if row["seed"] == seed]
        expected = [(row["step"], pytest.approx(row["return"])) for row in rows]
        assert read_tensorboard_points(tmp_path, seed) == expected == runs[seed] and len(rows) == 3


def test_only_finite_numbers_are_logged():
    row = {"seed": 1, "step": 2, "loss": float("nan"), "win_rate": None, "failed": False}
    actual = extract_scalars(row | {"skill_share": [[1, 0], [0.5, 0.5]]})
    assert actual == {"failed": 0, "skill_share/0": 0.75, "skill_share/1": 0.25}


def test_missing_extra_is_rejected_before_writing(tmp_path, monkeypatch):
    find = importlib.util.find_spec
    monkeypatch.setattr(
        importlib.util, "find_spec", lambda n, *a: None if n == "wandb" else find(n, *a)
    )
    with pytest.raises(UserError, match=r"log.wandb needs .* 'hsl_jax\[wandb\]'"):
        run_training(make_small_config("Chain", "log.wandb=offline", run_dir=tmp_path / "run"))
    assert not (tmp_path / "run").exists()

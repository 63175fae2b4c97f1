"""The measurements that record.py stores and the tests repeat, through the public API and Orbax."""

import json
import shlex
import tarfile
from collections import defaultdict
from pathlib import Path

import numpy as np
import pytest
from orbax.checkpoint import v1 as orbax

from hsl_jax import RunFolder, evaluate_run, load_config, load_policy, run_training

RELEASE_DIRECTORY = Path(__file__).parent
EXAMPLES_DIRECTORY = RELEASE_DIRECTORY / "examples"
TINY_OVERRIDES = shlex.split(
    "precision=float32 num_envs=4 batch_size=4 buffer_size=14 replay_ratio=1.7 lr=3e-3 "
    "network.hidden=6 network.mixer_embed=3 network.hypernet=4 epsilon.anneal_steps=400 "
    "eval.interval=50 eval.episodes=4 total_steps=200"
)


def read_recording(name):
    return json.loads((RELEASE_DIRECTORY / f"{name}.json").read_text(encoding="utf-8"))


def extract_run(name, output_directory):
    """Extract runs/`name`.tar.xz into `output_directory`, and return the run directory."""
    with tarfile.open(RELEASE_DIRECTORY / "runs" / f"{name}.tar.xz") as archive:
        archive.extractall(output_directory, filter="data")
    return output_directory / name


def drop_nonportable_metrics(row):
    """`row` without the wall time, and without `skill_share`, which is rounded."""
    return {key: value for key, value in row.items() if key not in {"wall_s", "skill_share"}}


def assert_rows_match(rows, expected_rows):
    """Floats must be close, and other values equal. `rows` may have additional keys."""
    assert len(rows) == len(expected_rows)
    for row, expected in zip(rows, expected_rows, strict=True):
        actual = {key: row[key] for key in expected}
        assert actual == {
            key: pytest.approx(value, rel=1e-4, abs=1e-6) if isinstance(value, float) else value
            for key, value in expected.items()
        }


def compute_weight_signature(run_dir):
    """For each array shape in the latest policy checkpoint, one random projection per seed.

    Arrays of equal shape are summed, so the result does not depend on their names or order.
    """
    checkpoints = (run_dir / "checkpoints" / "policy").iterdir()
    path = max(checkpoints, key=lambda path: int(path.name))
    metadata = orbax.metadata(path).metadata
    arrays = orbax.load(path, {name: np.empty(x.shape, x.dtype) for name, x in metadata.items()})
    seed_count = RunFolder(run_dir).config().seeds
    signature = defaultdict(lambda: np.zeros(seed_count))
    for array in arrays.values():
        values = np.asarray(array[:seed_count], np.float64).reshape(seed_count, -1)
        # NumPy guarantees the stream of RandomState across versions, unlike that of Generator.
        direction = np.random.RandomState(0).normal(size=values.shape[1])
        signature[str(array.shape[1:])] += values @ direction / np.linalg.norm(direction)
    return {shape: values.tolist() for shape, values in sorted(signature.items())}


def compute_decisions(run_dir, seed):
    """The actions and skills of one seed's policy over 12 fixed observations, as digit strings.

    A tiny selector always chooses the same skill, so the last six steps force each one in turn.
    """
    policy, random = load_policy(run_dir, seed=seed), np.random.RandomState(0)
    spec, state, actions, skills = policy.spec, policy.start(), [], []
    for step in range(12):
        obs = random.normal(scale=10, size=(spec.num_agents, spec.obs_size))
        available = random.uniform(size=(spec.num_agents, spec.num_actions)) < 0.7
        available[:, 1] |= ~available.any(axis=1)
        skill = None
        if policy.num_skills and step >= 6:
            skill = (step + np.arange(spec.num_agents)) % policy.num_skills
        state, decision = policy.step(state, obs, available, skill=skill)
        actions.append("".join(map(str, decision.action.tolist())))
        if decision.skill is not None:
            skills.append("".join(map(str, decision.skill.tolist())))
    return {"actions": " ".join(actions), "skills": " ".join(skills)}


def compute_evaluation(run_dir):
    return [drop_nonportable_metrics(row) for row in evaluate_run(run_dir, episodes=4)]


def extend_run(run_dir, total_steps, *overrides):
    """Train `run_dir` up to `total_steps`, and return the new metrics rows."""
    row_count = len(RunFolder(run_dir).metrics())
    run_training(load_config(*overrides, run_dir=str(run_dir), total_steps=total_steps))
    return [drop_nonportable_metrics(row) for row in RunFolder(run_dir).metrics()[row_count:]]


def train_example(run_dir, arguments):
    """Train a tiny run with the space-separated overrides `arguments`, and return its rows."""
    run_training(load_config(*TINY_OVERRIDES, *arguments.split(), run_dir=str(run_dir)))
    return [drop_nonportable_metrics(row) for row in RunFolder(run_dir).metrics()]

"""A run is bound to the source of the user's algorithm and environment."""

import json
import sys
import types

import pytest

from hsl_jax import RunFolder, UserError, evaluate_run, load_config, load_policy, run_training
from hsl_jax.storage.checkpoints import Checkpoints, find_latest_policy
from hsl_jax.storage.source_hashes import compute_source_hashes
from tests.saved_runs import save_untrained
from tests.support import make_small_config

SOURCES = {
    "own_package/__init__.py": "",
    "own_package/algorithm.py": '''
from hsl_jax.algorithms.qmix import IQL
from .losses import compute_penalty, unused_function
from own_constants import *

WEIGHTS = {}
WEIGHTS["penalty"] = 0.5
total_steps = 100

class Empty(IQL):
    """Only a docstring."""

class Base(Empty):
    depth = 1

class Mine(Base):
    """A docstring."""

    def penalize(self, total_steps):  # a comment
        return WEIGHTS["penalty"] * compute_penalty(total_steps) + OFFSET

class Unrelated(IQL):
    width = 1
''',
    "own_package/losses.py": """
def compute_penalty(x):
    return x**2

def unused_function():
    return 1
""",
    "own_constants.py": "OFFSET = 3\n",
    "own_env.py": """
from hsl_jax.envs.host.bridge import HostEnvironment

class Game(HostEnvironment):
    simulator = "own_simulator.Game"
""",
    "own_simulator.py": "raise ImportError\nclass Game:\n    reward = 7\n",
}
ALGORITHM = "own_package.algorithm.Mine"


@pytest.fixture
def edit_sources(tmp_path, monkeypatch):
    """Writes SOURCES with one replacement, and unloads them, as in a new process."""
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    (tmp_path / "source/own_package").mkdir(parents=True)

    def unload_modules():
        for name in [name for name in sys.modules if name.startswith("own_")]:
            del sys.modules[name]

    def edit(old, new):
        assert any(old in source for source in SOURCES.values())
        for name, source in SOURCES.items():
            (tmp_path / "source" / name).write_text(source.replace(old, new))
        unload_modules()

    edit("", "")
    monkeypatch.syspath_prepend(tmp_path / "source")
    yield edit
    unload_modules()


@pytest.mark.parametrize(
    ("old", "new", "expected_paths"),
    [
        ("+ OFFSET", "- OFFSET", [ALGORITHM]),
        ("depth = 1", "depth = 2", [ALGORITHM]),
        ("= 0.5", "= 0.6", [ALGORITHM]),
        ("x**2", "x**3", [ALGORITHM]),
        ("OFFSET = 3", "OFFSET = 4", [ALGORITHM]),
        ("reward = 7", "reward = 8", ["own_env.Game"]),
        ("A docstring", "Another docstring", []),
        ('"""Only a docstring."""', "pass", []),
        ("# a comment", "\n", []),
        ("total_steps = 100", "total_steps = 200", []),
        ("width = 1", "width = 2", []),
        ("return 1", "return 2", []),
    ],
)
def test_hash_depends_on_referenced_code_only(edit_sources, old, new, expected_paths):
    config = load_config("env=own_env.Game", f"algo={ALGORITHM}")
    hashes = compute_source_hashes(config)
    edit_sources(old, new)
    new_hashes = compute_source_hashes(config)
    assert [path for path in hashes if hashes[path] != new_hashes[path]] == expected_paths


def test_built_in_classes_have_no_hash():
    assert compute_source_hashes(load_config("env=smax", "algo=qmix")) == {}


def test_class_without_source_file_is_hashed_from_bytecode(monkeypatch):
    def compute_hashes(value):
        module = types.ModuleType("notebook")
        monkeypatch.setitem(sys.modules, "notebook", module)
        source = f"class Mine(IQL):\n def get_value(self): return lambda: {value}"
        exec(f"from hsl_jax.algorithms.qmix import IQL\n{source}", vars(module))
        return compute_source_hashes(load_config("env=smax", "algo=notebook.Mine"))

    assert compute_hashes(1.5) == compute_hashes(1.5) != compute_hashes(2.5)


def test_run_with_edited_algorithm_is_rejected(edit_sources, tmp_path, capsys):
    run_directory = RunFolder(tmp_path / "run")
    config = make_small_config("Chain", f"algo={ALGORITHM}", run_dir=run_directory.path)
    save_untrained(config)
    summary = Checkpoints.read_summary(find_latest_policy(run_directory))
    summary |= {"status": "finished", "step": 600, "evaluated_step": 600}
    run_directory.write_summary(summary)
    assert run_training(config)["status"] == "finished"

    edit_sources("x**2", "x**3")
    with pytest.raises(UserError, match=f"source of {ALGORITHM} has changed"):
        run_training(config)
    with pytest.raises(UserError, match=f"source of {ALGORITHM} has changed"):
        evaluate_run(run_directory.path)
    load_policy(run_directory.path)
    assert f"source of {ALGORITHM} has changed" in capsys.readouterr().err

    del summary["source_hashes"]
    (run_directory.path / "summary.json").write_text(json.dumps(summary))
    assert run_training(config)["status"] == "finished"

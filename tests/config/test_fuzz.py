"""Seeded fuzzing of the config loader: every input loads, or raises a short UserError."""

import os
import random
import resource
import subprocess
import sys
from collections import Counter
from pathlib import Path

import psutil

from hsl_jax import UserError, load_config
from hsl_jax.config.experiment_id import diff_configs, flatten_keys, get_run_directory
from hsl_jax.config.load import format_yaml, read_stored_config
from hsl_jax.sweeps.sweep import is_sweep, parse_sweep

CASE_COUNT = 1200
MEMORY_LIMIT_BYTES = 500_000_000  # in addition to the imported modules
CPU_LIMIT_S = 120
VALUES = [
    *("0", "1", "2", "16", "0.5", "1e-3", "-1", "010", "1.10", "1e999", "nan", "1:30", "0x1f"),
    *("true", "no", "null", "None", "~", "0,001", "1,2", "é", "qmix", "smax", "paper", "3m"),
    *("smax_mmm2", ".", "..", "a.b", "a:b", "~no_such_user/x", "${a", "a${b}", "???", "''"),
    *("{}", "[]", "{marine:2}", "{name: vdn}", "[1, [2]]", "&a [*a]", "!!set {a}"),
    *("range(3)", "range(1e300)", "choice(1)", "9" * 5000, "[" * 60, "a" * 300, "x." * 30),
]
SYMBOLS = [*"[]{}()'\"\\,:=.&*!|>#%@-+~? \t\n\r\0\ufeff\udce9\x85", "<<: ", "---\n"]


def mutate_text(rng, text):
    """`text` with up to two insertions or deletions, at a probability of 0.3 each."""
    for _ in range(2):
        if rng.random() < 0.3:
            index = rng.randrange(len(text) + 1)
            text = text[:index] + rng.choice([*SYMBOLS, ""]) + text[index + rng.randrange(2) :]
    return text


def load_random_input(rng, keys, stored_text):
    pairs = [(rng.choice(keys), rng.choice(VALUES)) for _ in range(rng.choice([1, 1, 2]))]
    source = rng.choice(["command_line", "command_line", "yaml", "yaml", "stored"])
    if source == "command_line":
        overrides = [mutate_text(rng, f"{key}={value}") for key, value in pairs]
        if is_sweep(overrides):
            return parse_sweep(overrides).build_cells(())[0]
        return load_config(*overrides)
    text = "".join(f"{key}: {value}\n" for key, value in pairs)
    if source == "stored":
        text = rng.choice([stored_text, stored_text + text])
    Path("run/config.yaml").write_bytes(os.fsencode(mutate_text(rng, text)))
    if source == "yaml":
        return load_config(config="run/config.yaml")
    return read_stored_config(Path("run")) if rng.random() < 0.5 else load_config(run_dir="run")


def run_cases(case_count):
    default = load_config()
    keys = [*flatten_keys(default.model_dump()), "env", "algo", "eval", "env.allies.marine", "when"]
    Path("run").mkdir()
    memory_limit = psutil.Process().memory_info().vms + MEMORY_LIMIT_BYTES
    resource.setrlimit(resource.RLIMIT_AS, (memory_limit, memory_limit))
    resource.setrlimit(resource.RLIMIT_CPU, (CPU_LIMIT_S, CPU_LIMIT_S))
    outcomes, stored_text = Counter(), format_yaml(default)
    for seed in range(case_count):
        try:
            config = load_random_input(random.Random(seed), keys, stored_text)
            get_run_directory(config)
            Path("run/config.yaml").write_text(format_yaml(config), encoding="utf-8")
        except UserError as error:
            assert len(str(error)) < 700 and "\n" not in str(error), (seed, error)
            outcomes["rejected"] += 1
        except Exception as error:
            error.add_note(f"fuzz seed {seed}")
            raise
        else:
            assert diff_configs(read_stored_config(Path("run")), config) == {}, seed
            outcomes["loaded"] += 1
    assert min(outcomes["loaded"], outcomes["rejected"]) > case_count / 20, outcomes


def test_random_input_loads_or_raises_short_error(tmp_path):
    result = subprocess.run(  # a subprocess, because resource limits cannot be raised again
        [sys.executable, __file__, str(CASE_COUNT)],
        cwd=tmp_path,
        env=os.environ | {"PYTHONPATH": str(Path(__file__).parents[2])},
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert result.returncode == 0, result.stderr[-3000:]


if __name__ == "__main__":
    run_cases(int(sys.argv[1]))

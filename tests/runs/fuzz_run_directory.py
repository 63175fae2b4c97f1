"""Mutates the files of a run directory and reads it, under a memory limit.

python -m tests.runs.fuzz_run_directory RUN_DIRECTORY CASE_COUNT

Prints the number of successes and short errors. Any other outcome raises. The run should be in
format 1, which has no checksums, so that mutated checkpoint metadata reaches its parser.
"""

import json
import logging
import random
import resource
import sys
from collections import Counter
from pathlib import Path

import psutil
import yaml

from hsl_jax import RunFolder, UserError, load_policy
from hsl_jax.runs.run import Run

MEMORY_LIMIT_BYTES = 2 << 30
MAX_MESSAGE_LENGTH = 700
FILE_NAMES = [
    "config.yaml",
    "summary.json",
    "metrics.jsonl",
    "checkpoints/state/1/_CHECKPOINT_METADATA",
    "checkpoints/policy/1/_CHECKPOINT_METADATA",
    "checkpoints/policy/1/state/_METADATA",
]
VALUES = [None, True, -1, 0, 10**9, 10**30, 1.5, float("nan"), "", "x" * 5000, [], [[1]], {"a": 1}]


def mutate_tree(tree, rng):
    """Deletes or replaces one randomly chosen node, in place."""
    key = rng.choice(list(tree) if isinstance(tree, dict) else range(len(tree)))
    if isinstance(tree[key], dict | list) and tree[key] and rng.random() < 0.85:
        mutate_tree(tree[key], rng)
    elif rng.random() < 0.2:
        del tree[key]
    else:
        tree[key] = rng.choice(VALUES)


def mutate_content(name, content, rng):
    index = rng.randrange(len(content))
    match rng.randrange(8):
        case 0:
            return content[:index]
        case 1:
            return content[:index] + rng.randbytes(1) + content[index + 1 :]
        case 2:
            return rng.choice([b"[" * 100_000, b"[]", b"1", b"9" * 10_000, b"\xff"]) + b"\n"
    is_yaml = name.endswith(".yaml")
    first_record = content.splitlines()[0] if name.endswith(".jsonl") else content
    tree = yaml.safe_load(content) if is_yaml else json.loads(first_record)
    mutate_tree(tree.get("custom_metadata") or tree, rng)
    return (yaml.safe_dump(tree) if is_yaml else json.dumps(tree) + "\n").encode()


def main(run_directory, case_count):
    logging.disable()
    policy, reader = load_policy(run_directory), RunFolder(run_directory)
    config = reader.config()
    limit = psutil.Process().memory_info().data + MEMORY_LIMIT_BYTES
    resource.setrlimit(resource.RLIMIT_DATA, (limit, limit))
    outcome_counts = Counter()
    for seed in range(case_count):
        rng, name = random.Random(seed), FILE_NAMES[seed % len(FILE_NAMES)]
        content = (run_directory / name).read_bytes()
        (run_directory / name).write_bytes(mutate_content(name, content, rng))
        readers = [reader.metrics, Run(config, policy.spec).read_progress]
        if name == "config.yaml" or name.startswith("checkpoints/policy"):
            readers = [reader.config, lambda: load_policy(run_directory)]
        for read in readers:
            try:
                read()
                outcome_counts["success"] += 1
            except UserError as error:
                assert len(str(error)) < MAX_MESSAGE_LENGTH, (seed, name, str(error)[:300])
                outcome_counts["error"] += 1
            except Exception as error:
                error.add_note(f"seed {seed}, file {name}")
                raise
        (run_directory / name).write_bytes(content)
    print(json.dumps(outcome_counts))


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]))

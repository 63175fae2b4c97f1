"""Generates runs/*.tar.xz and the JSON recordings of this directory.

Run it only with the hsl_jax package of release 0.1.0 (commit 25686a5), from the repository root:

    python -m tests.release.record [runs] [names] [examples]

A failing release test means that compatibility broke. Recording again with later code hides that.
"""

import json
import sys
import tarfile
import tempfile
from itertools import product
from pathlib import Path

import tests.conftest  # noqa: F401 (selects two CPU devices, as in the tests)
from hsl_jax import load_config, run_training
from hsl_jax.config.experiment_id import get_run_directory
from tests.release import recordings
from tests.release.recordings import EXAMPLES_DIRECTORY, RELEASE_DIRECTORY, TINY_OVERRIDES

NOISE = "env=tests.games.Noise"
SMAX = "env=smax env.map=3m total_steps=600 eval.interval=150"
# With one seed and an even buffer_size, two devices share the replay buffer. With seeds=3, the
# checkpoint has a fourth row of padding. Only vdn's ring buffer has not wrapped.
RUNS = {
    "hsl": f"{SMAX} network.unit_embed=4 priority_exponent=0.6 algo.skill_embed=4 "
    "algo.selector_embed=4 algo.encoder_steps=700",
    "qmix": f"{NOISE} recipe=paper seeds=3 target.interval=11 priority_exponent=0.6",
    "vdn": f"{NOISE} buffer_size=101 bootstrap_timeouts=false",
    "iql": f"{NOISE} seed=5 seeds=4 devices.seeds=vmap",
    "qplex": f"{SMAX} network.unit_embed=4 algo.heads=2",
    "rode": f"{SMAX} optimizer=rmsprop algo.clusters=3 algo.action_embed=4 algo.encoder_steps=300",
    "roma": f"{NOISE} recipe=paper target.interval=11",
    "cds": f"{NOISE} priority_exponent=0.3 algo.heads=2 algo.predictor_hidden=4 algo.beta=0.1 "
    "algo.predictor_stride=2 algo.fade_start=100 algo.fade_steps=400",
    "hsd": f"{NOISE} seeds=2 algo.skills=3 algo.interval=3 algo.decoder_hidden=3",
}
# recipe=paper follows the publications, so its values do not change when the defaults are tuned.
EXAMPLES = {
    "reactive": "env=meet.Meet env.cells=9 algo=reactive.Reactive algo.shrink=1e-4",
    "custom_mixer": f"{NOISE} algo=custom_mixer.WeightedSum",
    "recurrent": f"{SMAX} algo=recurrent.Recurrent network.unit_embed=4 priority_exponent=0.6",
    "hierarchical": f"{NOISE} algo=hierarchical.Hierarchical",
}


def write_recording(name, value):
    def shorten_float(text):
        return float(f"{float(text):.8g}")

    text = json.dumps(json.loads(json.dumps(value), parse_float=shorten_float), indent=1)
    (RELEASE_DIRECTORY / f"{name}.json").write_text(text + "\n", encoding="utf-8")


def archive_run(run_dir):
    """Write runs/NAME.tar.xz. Orbax's JSON metadata is most of a tiny run, and compresses well."""

    def clear_owner(member):
        return member.replace(uid=0, gid=0, uname="", gname="", mtime=0, deep=False)

    (run_dir / ".lock").unlink(missing_ok=True)
    for path in run_dir.rglob("commit_success.txt"):
        path.write_text("")  # Orbax writes the checkpoint's absolute path into it.
    for path in run_dir.rglob("*"):
        if path.is_file() and str(run_dir.parent).encode() in path.read_bytes():
            raise ValueError(f"{path} contains an absolute path")
    with tarfile.open(RELEASE_DIRECTORY / "runs" / f"{run_dir.name}.tar.xz", "w:xz") as archive:
        archive.add(run_dir, run_dir.name, filter=clear_owner)


def record_runs(output_directory):
    recorded = {}
    for name, arguments in RUNS.items():
        run_dir = output_directory / name
        config = load_config(*TINY_OVERRIDES, *arguments.split(), algo=name, run_dir=str(run_dir))
        run_training(config)
        archive_run(run_dir)
        copy = recordings.extract_run(name, output_directory / "copies")
        seeds = range(config.seed, config.seed + config.seeds)
        total_steps = config.total_steps + 2 * config.eval.interval
        recorded[name] = {
            "decisions": {seed: recordings.compute_decisions(copy, seed) for seed in seeds},
            "evaluation": recordings.compute_evaluation(copy),
            "extended_total_steps": total_steps,
            "extended_rows": recordings.extend_run(copy, total_steps),
            "extended_weights": recordings.compute_weight_signature(copy),
        }
    write_recording("stored_runs", recorded)


def record_names(_):
    presets = sorted(path.stem for path in Path("configs/config").glob("*.yaml"))
    pairs = [*product(presets, ("hsl", "qmix")), *product(["smax_mmm2"], RUNS)]
    commands = [
        f"config={preset} algo={algo} recipe={recipe}"
        for (preset, algo), recipe in product(pairs, ("tuned", "paper"))
    ]
    names = {
        command: get_run_directory(load_config(*command.split())).as_posix() for command in commands
    }
    write_recording("run_names", names)


def record_examples(output_directory):
    sys.path.insert(0, str(EXAMPLES_DIRECTORY))
    recorded = {}
    for name, overrides in EXAMPLES.items():
        arguments = f"{overrides} recipe=paper target.interval=11 optimizer=adam"
        rows = recordings.train_example(output_directory / name, arguments)
        recorded[name] = {"overrides": overrides, "arguments": arguments, "rows": rows}
    write_recording("example_runs", recorded)


if __name__ == "__main__":
    recorders = {"runs": record_runs, "names": record_names, "examples": record_examples}
    for part in sys.argv[1:] or recorders:
        with tempfile.TemporaryDirectory() as directory:
            recorders[part](Path(directory))

import json
from pathlib import Path

import numpy as np
import pytest
import yaml

from benchmarks.figures import write_synthetic_run
from hsl_jax import load_config


@pytest.fixture
def write_run(tmp_path, monkeypatch):
    """Writes a 100-step run in the working directory, and returns its path.

    Each seed's win rate rises linearly to its entry of `final`, or follows its column of `wins`.
    The run stops at `stop_step`. `stored` and `summary` update config.yaml and summary.json.
    """
    monkeypatch.chdir(tmp_path)

    def write_run(name, overrides="", final=(0.2, 0.4), wins=None, stop_step=None, **updates):
        wins = np.linspace(0, final, 3) if wins is None else np.array(wins, float)
        overrides = ["algo=qmix", "total_steps=100", *overrides.split(), f"seeds={wins.shape[1]}"]
        path = Path(name)
        write_synthetic_run(path, load_config(*overrides), wins)
        if stop_step is not None:
            lines = (path / "metrics.jsonl").read_text().splitlines(keepends=True)
            kept = (line for line in lines if json.loads(line)["step"] <= stop_step)
            (path / "metrics.jsonl").write_text("".join(kept))
        for key, file_name in (("stored", "config.yaml"), ("summary", "summary.json")):
            if key in updates:
                values = yaml.safe_load((path / file_name).read_text()) | updates[key]
                (path / file_name).write_text(json.dumps(values))
        return path

    return write_run

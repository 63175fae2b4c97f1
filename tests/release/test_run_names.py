"""0.1.0's default run names. If one changes, the same command no longer resumes its run."""

import pytest

from hsl_jax import load_config
from hsl_jax.config.experiment_id import get_run_directory
from tests.release.recordings import read_recording

# The overrides that reproduce 0.1.0's defaults. Each applies to the commands that contain its key.
UPGRADE_OVERRIDES = {
    "": "sequence_length=null",
    "smax_corridor": "env.version=1",
    "algo=rode": "algo.role_fallback=false algo.restrict_targets=false",
}
RUN_NAMES = read_recording("run_names")


@pytest.mark.parametrize("command", RUN_NAMES)
def test_the_default_run_name_is_unchanged(command):
    overrides = [keys for pattern, keys in UPGRADE_OVERRIDES.items() if pattern in command]
    config = load_config(*" ".join([command, *overrides]).split())
    assert get_run_directory(config).as_posix() == RUN_NAMES[command]

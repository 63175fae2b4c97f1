"""Run directories with random weights, for tests that need a policy but no training."""

from contextlib import closing

import jax
import numpy as np

from hsl_jax.algorithms.base import Model
from hsl_jax.registry import get_algorithm_class
from hsl_jax.runs.run import Run
from hsl_jax.storage.checkpoints import get_policy_checkpoints
from tests.support import make_env


def save_untrained(config, failed_seeds=()):
    """Writes `config.run_dir`, and returns the algorithm and all the seeds' weights."""
    with closing(make_env(config)) as env:
        run = Run(config, env.spec)
    algorithm = get_algorithm_class(config.algo.name)(config, run.spec)
    rng, shapes = np.random.default_rng(0), jax.eval_shape(algorithm.init, jax.random.key(0))
    params = jax.tree.map(
        lambda x: rng.uniform(-0.4, 0.4, (config.seeds, *x.shape)).astype(x.dtype), shapes
    )
    extras = jax.tree.map(lambda x: np.stack([x] * config.seeds), algorithm.init_extras())
    run.record_setup("none", config.precision == "mixed", 0)
    run.summary["failed_seeds"] = list(failed_seeds)
    run.directory.path.mkdir(parents=True, exist_ok=True)
    run.directory.prepare_for_training(config, -1)
    models = Model(params, None, extras)
    get_policy_checkpoints(run.directory).save(jax.device_put(models), run.summary)
    return algorithm, models

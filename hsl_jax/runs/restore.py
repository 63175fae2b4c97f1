"""Builds one program's state from the checkpoints of several runs."""

from collections.abc import Mapping
from operator import itemgetter
from pathlib import Path

import jax
import numpy as np

from hsl_jax.storage.checkpoints import Checkpoints
from hsl_jax.training.layout import shard_array
from hsl_jax.training.trainer import Trainer, TrainState


def restore_combined_state(trainer: Trainer, seed_slices: Mapping[Path, slice]) -> TrainState:
    """A state with each checkpoint in its slice of the seed axis, and other seeds initialised.

    It is assembled on the host: an update across devices would replicate the whole replay buffer.
    """
    if not seed_slices:
        return trainer.init()
    host_arrays, structure = jax.tree.flatten(_restore_on_host(trainer, seed_slices))
    device_arrays = [  # popped, so that each array is freed after its transfer
        shard_array(host_arrays.pop(0), shape.sharding).block_until_ready()
        for shape in jax.tree.leaves(trainer.shapes)
    ]
    return jax.tree.unflatten(structure, device_arrays)


def _restore_on_host(trainer: Trainer, seed_slices: Mapping[Path, slice]) -> TrainState:
    state = TrainState(
        jax.tree.map(np.array, trainer.layout.gather_to_host(trainer.init().seeds)),
        jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), trainer.shapes.replay),
    )
    for path, seed_slice in seed_slices.items():
        Checkpoints.load_into_arrays(path, jax.tree.map(itemgetter(seed_slice), state))
    return state

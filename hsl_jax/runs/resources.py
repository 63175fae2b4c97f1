"""Estimates a run's memory and disk use before compiling, and rejects a run that cannot fit."""

import math
import shutil
import sys
from pathlib import Path
from typing import NamedTuple

import jax
import psutil
from jaxtyping import PyTree

from hsl_jax.algorithms.base import Algorithm
from hsl_jax.errors import UserError
from hsl_jax.registry import get_algorithm_class
from hsl_jax.training.loop import make_collector
from hsl_jax.training.trainer import Trainer

RUNTIME_BYTES = 1_500_000_000  # Python, JAX, the compiler and Orbax


class ResourceRequirement(NamedTuple):
    """Bytes of one resource: a fixed part, and a part for each seed."""

    resource: str
    available: int
    fixed: float
    replay_per_seed: float
    other_per_seed: float

    def compute_total(self, seed_count: int) -> float:
        return self.fixed + seed_count * (self.replay_per_seed + self.other_per_seed)


def estimate_resources(trainer: Trainer, run_dir: Path) -> list[ResourceRequirement]:
    """The requirements for memory on each device, for host memory and for disk space."""
    layout, config, seed_count = trainer.layout, trainer.config, trainer.seed_count
    replay_bytes = _count_bytes(trainer.shapes.replay) / seed_count
    state_bytes = _count_bytes(trainer.shapes.seeds) / seed_count
    policy_bytes = _count_bytes(trainer.shapes.seeds.model._replace(target={})) / seed_count
    working_bytes = _estimate_working_bytes(trainer, state_bytes)
    working_bytes *= layout.padded_seed_count if layout.vmapped else layout.mesh.size
    other_bytes = state_bytes + working_bytes / seed_count

    host_count, device_count, host_memory = (
        jax.process_count(),
        layout.mesh.size,
        _read_host_memory(),
    )
    device = jax.local_devices()[0]
    on_cpu = device.platform == "cpu"
    # Resuming copies a grid's whole replay buffer or, on a CPU, one device's shard.
    copy_fraction = 1 if seed_count > config.seeds else on_cpu / device_count
    host_replay_bytes = replay_bytes * (1 / host_count + copy_fraction)
    # `policy_bytes` of host memory hold each seed's best weights.
    if on_cpu:
        memory_rows = [
            (
                "memory",
                host_memory,
                RUNTIME_BYTES,
                host_replay_bytes,
                other_bytes / host_count + policy_bytes,
            )
        ]
    else:
        # XLA_PYTHON_CLIENT_ALLOCATOR=platform reports no limit.
        limit = (device.memory_stats() or {}).get("bytes_limit", sys.maxsize)
        shard_bytes = replay_bytes / device_count, other_bytes / device_count
        # A checkpoint is written through host memory.
        host_bytes = host_replay_bytes, state_bytes / host_count + policy_bytes
        memory_rows = [
            ("memory on each device", limit, 0, *shard_bytes),
            ("host memory", host_memory, 2 * RUNTIME_BYTES, *host_bytes),
        ]

    existing_path = next(path for path in (run_dir, *run_dir.absolute().parents) if path.exists())
    fill_fraction = min(1, (config.total_steps + config.num_envs) / config.buffer_size)
    free_bytes = shutil.disk_usage(existing_path).free
    snapshot_count = min(config.checkpoint.snapshots, config.total_steps // config.eval.interval)
    weight_bytes = state_bytes + (snapshot_count + 2) * policy_bytes
    disk_row = ("disk space", free_bytes, 0, replay_bytes * fill_fraction, weight_bytes)
    return [ResourceRequirement(*row) for row in (*memory_rows, disk_row)]


def validate_resources(
    requirements: list[ResourceRequirement], seed_count: int, buffer_size: int
) -> None:
    """Reject the run if a requirement exceeds what is available, and name settings that fit."""
    exceeded = next((r for r in requirements if r.compute_total(seed_count) > r.available), None)
    if exceeded is None:
        return
    max_seed_count = min(
        int((r.available - r.fixed) / (r.replay_per_seed + r.other_per_seed)) for r in requirements
    )
    max_buffer_size = buffer_size * min(
        ((r.available - r.fixed) / seed_count - r.other_per_seed) / max(r.replay_per_seed, 1)
        for r in requirements
    )
    overrides = [f"seeds={max_seed_count}"] if max_seed_count >= 1 else []
    if max_buffer_size >= 100:
        overrides.append(f"buffer_size={int(max_buffer_size)}")
    raise UserError(
        f"this run needs {format_gigabytes(exceeded.compute_total(seed_count))} "
        f"of {exceeded.resource}, "
        f"and {format_gigabytes(exceeded.available)} is available. "
        + (
            f"It would fit with {' or '.join(overrides)}."
            if overrides
            else "Lower num_envs, batch_size, buffer_size or network.hidden."
        )
    )


def format_gigabytes(byte_count: float) -> str:
    return f"{byte_count / 1e9:,.2f} GB"


def _estimate_working_bytes(trainer: Trainer, state_bytes: float) -> float:
    """One seed's temporary buffers: the larger of a training iteration and an evaluation batch."""
    config, spec, layout = trainer.config, trainer.env.spec, trainer.layout
    tiling, hidden = layout.tiling, config.network.hidden
    algorithm = get_algorithm_class(config.algo.name)(config, spec)
    collector = make_collector(trainer.env, algorithm, tiling)
    trajectory_bytes = _count_bytes(jax.eval_shape(lambda: collector.allocate(1)))
    step_bytes = 4 * spec.num_agents * (3 * spec.obs_size + 24 * hidden + 8 * spec.num_actions)
    if config.sequence_length is None:
        position_count = config.batch_size * (spec.max_steps + 1)
        update_bytes = step_bytes * max(tiling.rows * tiling.block, tiling.flat_block)
        update_bytes += 4 * position_count * spec.num_agents * (2 * hidden // tiling.block + 16)
    else:
        position_count = config.batch_size * (config.sequence_length + 1)
        update_bytes = (
            position_count * spec.num_agents * _count_activation_bytes(trainer, algorithm)
        )
    rollout_bytes = config.num_envs * (step_bytes + 2 * trajectory_bytes)
    return max(update_bytes + state_bytes + rollout_bytes, layout.eval_width * step_bytes)


def _count_activation_bytes(trainer: Trainer, algorithm: Algorithm) -> int:
    """The activation bytes of a gradient step on sequences, per agent and position."""
    config, spec, layout = trainer.config, trainer.env.spec, trainer.layout
    # The recurrent state has one part for each GRU, such as a critic's or a selector's.
    memory = jax.tree.leaves(jax.eval_shape(lambda: algorithm.initial_memory(1)))
    hidden_count = max(sum(x.size for x in memory) // spec.num_agents, config.network.hidden)
    # The GRU kernel stores no gates.
    activation_count = spec.obs_size + (6 if layout.gru_kernel else 14) * hidden_count
    if spec.units:
        activation_count += 4 * (spec.num_agents + spec.units.enemies) * config.network.unit_embed
    float_count = 4 * spec.num_actions * max(algorithm.num_skills, 1)
    float_count += 2 * spec.obs_size * algorithm.reads_next_obs
    return (2 if layout.mixed_precision else 4) * activation_count + 4 * float_count


def _count_bytes(shapes: PyTree) -> int:
    return sum(math.prod(x.shape) * x.dtype.itemsize for x in jax.tree.leaves(shapes))


def _read_host_memory() -> int:
    """The bytes available to this process: free memory, capped by its cgroups' limits."""
    limits = [psutil.virtual_memory().available + psutil.Process().memory_info().rss]
    cgroup_file = Path("/proc/self/cgroup")
    if cgroup_file.exists():  # containers and Slurm jobs
        group = Path(cgroup_file.read_text().strip().rpartition(":")[2].lstrip("/"))
        files = [Path("/sys/fs/cgroup", part, "memory.max") for part in (group, *group.parents)]
        texts = [file.read_text().strip() for file in files if file.exists()]
        limits += [int(text) for text in texts if text.isdecimal()]
    return min(limits)

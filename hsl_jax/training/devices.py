"""Chooses the devices, precision and block sizes for the hardware."""

from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Shaped

from hsl_jax.config.schema import Config, DeviceSettings
from hsl_jax.data.packing import Tiling
from hsl_jax.envs.base import Environment
from hsl_jax.errors import UserError
from hsl_jax.ops import data_parallel
from hsl_jax.ops.gru import KERNEL_COMPUTE_CAPABILITY, KERNEL_WIDTH, check_kernel
from hsl_jax.runtime.distributed import initialize_distributed
from hsl_jax.runtime.jax_setup import configure_jax
from hsl_jax.training.layout import DeviceLayout

REPLICA_COUNT = 2
MIN_REPLICATED_POSITIONS = 1024
"""On a smaller batch of sequences, XLA's thread pool uses a second core as well as a replica."""


def start_jax(settings: DeviceSettings) -> None:
    """Configures JAX and connects to the other hosts. Later calls have no effect."""
    configure_jax(settings.count)
    is_multi_host = settings.coordinator is not None or (settings.processes or 1) > 1
    if is_multi_host and not jax.distributed.is_initialized():
        initialize_distributed(settings.coordinator, settings.processes, settings.process_id)


def choose_layout(config: Config, env: Environment, seed_count: int) -> DeviceLayout:
    """The layout of `seed_count` seeds on this machine."""
    start_jax(config.devices)
    on_cpu = jax.default_backend() == "cpu"
    if env.on_host and config.devices.seeds == "loop":
        raise UserError(
            f"devices.seeds=loop is not supported by env={config.env.name}, which steps all seeds "
            "in one host callback. Remove devices.seeds."
        )
    uses_cpu_blocks = on_cpu and config.devices.seeds != "vmap"
    tiling = _choose_tiling(config.batch_size, uses_cpu_blocks)
    allows_replicas = (
        uses_cpu_blocks and not env.on_host and _benefits_from_replicas(config, tiling)
    )
    devices = _select_devices(config.devices, seed_count, allows_replicas)
    mixed_precision = config.precision == "mixed" or (
        config.precision == "auto" and _has_fast_bfloat16(devices[0, 0])
    )
    kernel_applies = (
        config.devices.gru_kernel
        and mixed_precision
        and config.network.hidden == KERNEL_WIDTH
        and getattr(devices[0, 0], "compute_capability", None) == KERNEL_COMPUTE_CAPABILITY
    )
    kernel_failure = check_kernel() if kernel_applies else None
    return DeviceLayout(
        mesh=Mesh(devices, ("seeds", data_parallel.AXIS)),
        padded_seed_count=-(-seed_count // len(devices)) * len(devices),
        vmapped=env.on_host
        or {"auto": not on_cpu, "vmap": True, "loop": False}[config.devices.seeds],
        tiling=tiling,
        eval_width=config.num_envs if env.on_host else 32 if on_cpu else 128,
        mixed_precision=mixed_precision,
        gru_kernel=kernel_applies and kernel_failure is None,
        gru_kernel_failure=kernel_failure,
    )


def _choose_tiling(batch_size: int, uses_cpu_blocks: bool) -> Tiling:
    row_count = -(-batch_size // 2)
    if uses_cpu_blocks:
        # Blocks fit in the cache, and several episodes per row make the row lengths nearly equal.
        return Tiling(min(row_count, 8 if batch_size <= 64 else 16), block=4, flat_block=256)
    # Larger kernels and half the sequential depth, at the cost of more padding.
    return Tiling(row_count, block=16, flat_block=256)


def _benefits_from_replicas(config: Config, tiling: Tiling) -> bool:
    if config.sequence_length is None:
        row_count = tiling.rows
    elif config.batch_size * config.sequence_length >= MIN_REPLICATED_POSITIONS:
        row_count = config.batch_size
    else:
        return False
    return row_count % REPLICA_COUNT == 0 and config.buffer_size % REPLICA_COUNT == 0


def _select_devices(
    settings: DeviceSettings, seed_count: int, allows_replicas: bool
) -> Shaped[np.ndarray, "shards replicas"]:
    """One row of devices for each shard of the seeds."""
    host_count, local_count = jax.process_count(), jax.local_device_count()
    device_count = settings.count or local_count
    if device_count > local_count:
        raise UserError(f"devices.count={device_count} exceeds the {local_count} local devices.")
    seeds_per_device = -(-seed_count // (host_count * device_count))
    # More devices than these would finish no sooner, and would hold only padding seeds.
    shards_per_host = -(-seed_count // (host_count * seeds_per_device))
    has_replicas = allows_replicas and shards_per_host * REPLICA_COUNT <= device_count
    replica_count = REPLICA_COUNT if has_replicas else 1
    devices = [
        jax.local_devices(host)[: shards_per_host * replica_count] for host in range(host_count)
    ]
    return np.array(devices).reshape(-1, replica_count)


def _has_fast_bfloat16(device: Any) -> bool:
    if device.platform != "cpu":
        # NVIDIA GPUs have bfloat16 tensor cores from compute capability 8.
        return not str(getattr(device, "compute_capability", "")).startswith(("5.", "6.", "7."))
    cpu_info = Path("/proc/cpuinfo")
    return cpu_info.exists() and "avx512_bf16" in cpu_info.read_text()

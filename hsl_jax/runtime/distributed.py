"""Connects the processes of a multi-host run."""

import ipaddress
import os
import socket

import jax

from hsl_jax.errors import UserError


def initialize_distributed(
    coordinator: str | None, process_count: int | None, process_id: int | None
) -> None:
    """Joins the other processes. Under Slurm, JAX detects the arguments that are None."""
    try:
        jax.distributed.initialize(
            coordinator,
            process_count,
            process_id,
            # JAX gives each process of a cluster job one device, unless this list is empty.
            local_device_ids=[] if is_only_process_on_host() else None,
            coordinator_bind_address=coordinator and get_bind_address(coordinator),
        )
    except (ValueError, socket.gaierror) as error:
        raise UserError(
            "a multi-host run requires devices.coordinator=HOST:PORT, devices.processes "
            f"and devices.process_id; got {coordinator}, {process_count}, {process_id} ({error})."
        ) from error


def is_only_process_on_host() -> bool:
    """Whether Slurm or Open MPI started one process on each host."""
    slurm_task_count = os.getenv("SLURM_STEP_NUM_TASKS", os.getenv("SLURM_NTASKS"))
    if slurm_task_count and slurm_task_count == os.getenv("SLURM_STEP_NUM_NODES"):
        return True
    return os.getenv("OMPI_COMM_WORLD_LOCAL_SIZE") == "1"


def get_bind_address(coordinator: str) -> str:
    """The address that the coordinator listens on, given the HOST:PORT that others connect to.

    Debian resolves a host's own name to 127.0.1.1, which other hosts cannot reach. In that case
    the coordinator listens on all interfaces.
    """
    host, _, port = coordinator.rpartition(":")
    host = host.strip("[]")
    address = socket.getaddrinfo(host, port)[0][4][0]
    is_host_name = host not in ("localhost", address)
    is_unreachable = is_host_name and ipaddress.ip_address(address).is_loopback
    return f"[::]:{port}" if is_unreachable else coordinator

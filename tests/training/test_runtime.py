import socket

import jax
import pytest

from hsl_jax import UserError
from hsl_jax.runtime import distributed, xla_options


def test_an_unknown_xla_option_is_reported_as_unsupported():
    assert xla_options.is_option_supported("xla_backend_optimization_level", 1)
    assert not xla_options.is_option_supported("xla_cpu_option_of_another_release", 1)


def test_compiler_options_omit_unsupported_options_and_those_in_xla_flags(monkeypatch):
    monkeypatch.setattr(xla_options, "is_option_supported", lambda name, _: "collec" not in name)
    monkeypatch.setenv("XLA_FLAGS", "--xla_cpu_prefer_vector_width=256")
    assert xla_options.get_cpu_compiler_options() == {"xla_backend_optimization_level": 1}


@pytest.mark.parametrize(
    ("coordinator", "resolved", "expected"),
    [
        ("node0:1234", "127.0.1.1", "[::]:1234"),
        ("node0:1234", "192.0.2.7", "node0:1234"),
        ("localhost:1234", "127.0.0.1", "localhost:1234"),
        ("127.0.0.1:1234", "127.0.0.1", "127.0.0.1:1234"),
        ("[::1]:1234", "::1", "[::1]:1234"),
    ],
)
def test_the_coordinator_binds_to_a_reachable_address(monkeypatch, coordinator, resolved, expected):
    monkeypatch.setattr(socket, "getaddrinfo", lambda *_: [(0, 0, 0, "", (resolved, 1234))])
    assert distributed.get_bind_address(coordinator) == expected


@pytest.mark.parametrize(("task_count", "expected"), [(2, []), (8, [0])])
def test_one_slurm_task_per_host_is_not_restricted_to_one_device(monkeypatch, task_count, expected):
    variables = {"JOB_ID": 1, "STEP_NODELIST": "node[0-1]", "STEP_NUM_NODES": 2, "PROCID": 0}
    for name, value in (variables | {"LOCALID": 0, "NTASKS": task_count}).items():
        monkeypatch.setenv(f"SLURM_{name}", str(value))
    device_ids = []

    def detect_device_ids(*arguments, local_device_ids, **_):
        detect = jax._src.clusters.ClusterEnv.auto_detect_unset_distributed_params
        device_ids.extend(detect(*arguments, local_device_ids, None, 1)[3])

    monkeypatch.setattr(jax.distributed, "initialize", detect_device_ids)
    distributed.initialize_distributed(None, task_count, None)
    assert device_ids == expected


def test_an_incomplete_multi_host_setting_names_the_keys(monkeypatch):
    # JAX validates its arguments only if no backend has started.
    monkeypatch.setattr(jax._src.xla_bridge, "backends_are_initialized", lambda: False)
    with pytest.raises(UserError, match=r"devices\.coordinator=HOST:PORT"):
        distributed.initialize_distributed(None, 2, None)

"""XLA compiler options for the CPU backend."""

import functools
import os

import jax

type CompilerOptions = dict[str, int]

NO_TIMEOUT_S = 2**30


def get_cpu_compiler_options(runs_once: bool = False) -> CompilerOptions:
    """The options that this XLA version knows and that XLA_FLAGS does not set."""
    options = {
        # LLVM's higher levels slow compilation and gain nothing.
        "xla_backend_optimization_level": 0 if runs_once else 1,
        "xla_cpu_prefer_vector_width": 512,
        # By default XLA aborts when a replica waits long for another, as after a job suspension.
        "xla_cpu_collective_call_warn_stuck_seconds": NO_TIMEOUT_S,
        "xla_cpu_collective_call_terminate_timeout_seconds": NO_TIMEOUT_S,
        "xla_cpu_collective_timeout_seconds": NO_TIMEOUT_S,
    }
    return {
        name: value
        for name, value in options.items()
        if name not in os.getenv("XLA_FLAGS", "") and is_option_supported(name, value)
    }


@functools.cache
def is_option_supported(name: str, value: int) -> bool:
    """Whether XLA accepts the option. Its options are unversioned, and releases remove some."""
    try:
        jax.jit(lambda: None, compiler_options={name: value}).lower().compile()
    except jax.errors.JaxRuntimeError:
        return False
    return True

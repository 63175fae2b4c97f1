"""Process-wide JAX configuration."""

import contextlib
import os

import jax
import platformdirs

from hsl_jax.runtime.allocator import configure_allocator


def configure_jax(cpu_device_count: int | None = None) -> None:
    """Sets the compilation cache and the CPU device count, unless the caller has set them."""
    if jax.config.jax_compilation_cache_dir is None:  # type: ignore[attr-defined]
        cache_directory = platformdirs.user_cache_path("hsl_jax") / "compiled"
        with contextlib.suppress(OSError):  # without a cache, programs compile on every start
            # The cache holds executable code, so only its owner may write to it.
            cache_directory.mkdir(mode=0o700, parents=True, exist_ok=True)
            jax.config.update("jax_compilation_cache_dir", str(cache_directory))
    if jax.config.jax_num_cpu_devices < 0:  # type: ignore[attr-defined]
        with contextlib.suppress(RuntimeError):  # the caller has initialised the backend
            jax.config.update("jax_num_cpu_devices", cpu_device_count or os.process_cpu_count())
    configure_allocator()

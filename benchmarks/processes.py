"""Runs each measurement in a new process, for a cold start and a separate peak memory."""

import importlib
import json
import os
import resource
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn

type Row = dict[str, Any]
ROOT = Path(__file__).parents[1]


def call_in_subprocess(function: Callable[..., Any], **arguments: Any) -> Any:
    """The result of a module-level function, called with an empty compilation cache."""
    call = json.dumps([function.__module__, function.__name__, arguments])
    with tempfile.TemporaryDirectory() as cache_directory:
        process = subprocess.run(
            [sys.executable, "-m", __name__, call],
            cwd=ROOT,
            env=os.environ | {"JAX_COMPILATION_CACHE_DIR": cache_directory},
            capture_output=True,
            text=True,
        )
    if process.returncode:
        raise RuntimeError(f"{function.__name__}({arguments}) failed:\n{process.stderr[-2000:]}")
    return json.loads(process.stdout.splitlines()[-1])


def run_cli_command(command: str, *overrides: str, cache_directory: str) -> None:
    """Runs `python -m hsl_jax.COMMAND` to completion, and discards its standard output."""
    subprocess.run(
        [sys.executable, "-m", f"hsl_jax.{command}", *overrides],
        cwd=ROOT,
        env=os.environ | {"JAX_COMPILATION_CACHE_DIR": cache_directory},
        stdout=subprocess.DEVNULL,
        check=True,
    )


def exit_with_result(result: Any) -> NoReturn:
    """Prints `result` for the parent process and exits, even from a running compiled program."""
    print(f"\n{json.dumps(result)}", flush=True)
    os._exit(0)


def get_backend() -> str:
    """JAX's platform. Call it in a subprocess, since initialising JAX reserves GPU memory."""
    import jax

    return jax.default_backend()


def get_peak_memory_gb() -> float:
    """The accelerator's peak memory or, on a CPU, the process's peak resident memory."""
    import jax

    if stats := jax.local_devices()[0].memory_stats():
        return stats["peak_bytes_in_use"] / 1e9
    return get_peak_resident_gb(resource.RUSAGE_SELF)


def get_peak_resident_gb(rusage_target: int) -> float:
    return (
        resource.getrusage(rusage_target).ru_maxrss
        * (1 if sys.platform == "darwin" else 1024)
        / 1e9
    )


if __name__ == "__main__":
    module, name, keywords = json.loads(sys.argv[1])
    exit_with_result(getattr(importlib.import_module(module), name)(**keywords))

"""Installs simulators: `python -m hsl_jax.envs.host.install grf|gobigger|smac`."""

import argparse
import hashlib
import importlib.metadata
import importlib.util
import json
import os
import platform
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
from ctypes.util import find_library
from pathlib import Path

import platformdirs
import psutil

from hsl_jax.envs.host.simulators.smac import validate_smac_package
from hsl_jax.errors import UserError

GFOOTBALL = "gfootball==2.10.2"
GYM = "gym==0.26.2"
GOBIGGER = "gobigger==0.1.5"
PYSC2 = "pysc2==4.0.0"
SMAC = "git+https://github.com/oxwhirl/smac.git@d6aab33f76abc3849c50463a8592a84f59a5ef84"
# Several distributions provide each of these modules, and would overwrite each other's files.
GRAPHICS_PACKAGES = {"pygame": "pygame-ce", "cv2": "opencv-python-headless"}
GRF_DEBIAN_PACKAGES = [
    *("g++", "make", "cmake", "python3-dev", "libgl1-mesa-dev", "libegl1-mesa-dev"),
    *(f"libsdl2{part}-dev" for part in ("", "-image", "-ttf", "-gfx")),
    "libboost-python-dev",
]
PYTHON_VERSION = "{}.{}".format(*sys.version_info)
CACHE_DIRECTORY = platformdirs.user_cache_path("hsl_jax") / "simulators"


def install_gobigger() -> None:
    """GoBigger pins numpy <= 1.19, which conflicts with JAX, but runs unchanged on numpy 2."""
    _reject_other_version(GOBIGGER)
    _add_packages("easydict", "pytest", *_get_missing_graphics_packages())  # It imports pytest.
    _add_packages("--no-deps", GOBIGGER)
    _run_command(sys.executable, "-c", "import gobigger.server")


def install_smac() -> None:
    """The client only. Its pins need protobuf 3.20, and pysc2's need a pygame that cannot build."""
    has_client = importlib.util.find_spec("smac") is not None
    if has_client:
        validate_smac_package()
    _reject_other_version(PYSC2)
    _add_packages("absl-py", "numpy", "portpicker", "s2clientprotocol", "websocket-client")
    _add_packages("--no-deps", PYSC2, *([] if has_client else [SMAC]))
    code = "from smac.env import StarCraft2Env"
    _run_command(sys.executable, "-P", "-c", code, PROTOCOL_BUFFERS_PYTHON_IMPLEMENTATION="python")
    print("StarCraft II and the SMAC maps are separate downloads: see docs/simulators.md.")


def install_grf() -> None:
    """Compile the football engine, or reuse the wheel of an earlier build."""
    _reject_foreign_gfootball()
    _reject_other_version(GYM)
    _install_debian_packages(GRF_DEBIAN_PACKAGES)
    system_boost = find_library(f"boost_python{PYTHON_VERSION.replace('.', '')}")
    boost = system_boost or _fetch_boost()
    # The engine links to this Python and this Boost, so the cache key includes both.
    build_key = f"{GFOOTBALL} {sys.base_prefix} {PYTHON_VERSION} {platform.machine()} {boost}"
    wheel_directory = (
        CACHE_DIRECTORY / f"gfootball-{hashlib.sha256(build_key.encode()).hexdigest()[:12]}"
    )
    if not any(wheel_directory.glob("*.whl")):
        print("Compiling the football engine takes about six CPU-minutes, once.", flush=True)
        _build_grf(wheel_directory, {} if system_boost else {"Boost_DIR": boost})
    _add_packages(GYM, "six", "scipy", "absl-py", *_get_missing_graphics_packages())
    _run_pip("install", "--no-deps", "--force-reinstall", next(wheel_directory.glob("*.whl")))
    # As in a worker, numpy is imported first and loads the system's libstdc++.
    _run_command(sys.executable, "-c", "import numpy, gfootball_engine")


def _build_grf(wheel_directory: Path, boost_variables: dict[str, str]) -> None:
    CACHE_DIRECTORY.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=CACHE_DIRECTORY) as directory:
        build_directory = Path(directory)
        _run_pip(
            "download",
            "--no-deps",
            "--no-binary",
            "gfootball",
            "--dest",
            build_directory,
            GFOOTBALL,
        )
        shutil.unpack_archive(
            next(build_directory.glob("*.tar.gz")), build_directory, filter="data"
        )
        source_directory = next(path for path in build_directory.iterdir() if path.is_dir())
        # The script asks `python3` for a job count with psutil, which an isolated build lacks.
        job_count = max(1, min(os.cpu_count() or 1, psutil.virtual_memory().available // 2**30))
        _replace_in_file(
            source_directory / "gfootball/build_game_engine.sh",
            r"PARALLELISM=.*",
            f"PARALLELISM={job_count}",
        )
        _patch_engine(source_directory / "third_party/gfootball_engine")
        variables = {"Python_ROOT_DIR": sys.base_prefix, "CMAKE_POLICY_VERSION_MINIMUM": "3.5"}
        output_directory = build_directory / "wheels"
        _run_pip(
            "wheel",
            "--no-deps",
            "--wheel-dir",
            output_directory,
            source_directory,
            **variables,
            **boost_variables,
        )
        output_directory.replace(wheel_directory)


def _patch_engine(engine: Path) -> None:
    """Link to Boost.Python alone: conda-forge's other Boost libraries need a recent libstdc++."""
    cmake_file = engine / "CMakeLists.txt"
    _replace_in_file(
        cmake_file, r"thread system filesystem |Boost::(filesystem|system|thread) ", ""
    )
    # By default, CMake finds only the Python versions that predate its release.
    _replace_in_file(
        cmake_file,
        r"find_package\(Python COMPONENTS",
        f"find_package(Python {PYTHON_VERSION} EXACT COMPONENTS",
    )
    _replace_in_file(cmake_file, r"CXX_STANDARD 14", "CXX_STANDARD 17")
    _replace_in_file(cmake_file, r" -g\b", "")  # debug symbols only slow the build
    for name in ("base/utils.hpp", "base/utils.cpp", "cmake/file.h", "cmake/file.cpp", "main.hpp"):
        _replace_in_file(engine / "src" / name, r".boost/filesystem.hpp.", "<filesystem>")
        _replace_in_file(engine / "src" / name, r"boost::filesystem", "std::filesystem")


def _fetch_boost() -> str:
    """The CMake directory of a Boost.Python for this Python, fetched from conda-forge once."""
    prefix = CACHE_DIRECTORY / f"boost-python{PYTHON_VERSION}"
    pattern, marker = "lib/cmake/Boost-*", prefix.with_name(f"{prefix.name}.created")
    if not any(prefix.glob(pattern)):
        conda = next(filter(None, map(shutil.which, ("micromamba", "mamba", "conda"))), None)
        reason = f"this system has no Boost.Python for Python {PYTHON_VERSION}"
        if conda is None:
            raise UserError(f"{reason}. Put micromamba, mamba or conda on PATH to fetch it.")
        if prefix.exists() and not marker.exists():  # `create --yes` would delete it.
            raise UserError(f"{prefix} exists, and this installer did not create it. Move it.")
        marker.parent.mkdir(parents=True, exist_ok=True)
        marker.touch()
        create_arguments = ["create", "--yes", "--prefix", str(prefix), "--channel", "conda-forge"]
        try:
            _run_command(
                conda, *create_arguments, f"python={PYTHON_VERSION}", "libboost-python-devel"
            )
        except UserError as error:
            raise UserError(
                f"{reason}, and fetching it from conda-forge failed. It is there for Python 3.14."
            ) from error
    if marker.exists():
        # Boost.Python loads Boost.Graph without calling it, and Graph needs a recent libstdc++.
        python_library = next(prefix.glob("lib/libboost_python*.so"))
        for graph_library in prefix.glob("lib/libboost_graph.so.*"):
            graph_library.unlink()
            graph_library.symlink_to(python_library.name)
    return str(next(prefix.glob(pattern)))


def _install_debian_packages(packages: list[str]) -> None:
    if not shutil.which("apt-get"):
        print(f"apt-get was not found. The build needs the equivalent of: {' '.join(packages)}")
        return
    query = ["dpkg-query", "--show", "--showformat=${db:Status-Status}\n", *packages]
    if subprocess.run(query, capture_output=True, text=True).stdout.split() == (
        ["installed"] * len(packages)
    ):
        return
    apt = ["apt-get"] if os.geteuid() == 0 else ["sudo", "apt-get"]
    _run_command(*apt, "update")
    _run_command(*apt, "install", "--yes", "--no-install-recommends", *packages)


def _add_packages(*arguments: str) -> None:
    """`pip install`, with every installed distribution pinned so that none is replaced."""
    # Reversed, so that the first distribution of a name on sys.path takes precedence.
    distributions = reversed(list(importlib.metadata.distributions()))
    versions = {re.sub(r"[-_.]+", "-", d.name).lower(): d.version for d in distributions}
    with tempfile.TemporaryDirectory() as directory:
        constraints = Path(directory, "constraints.txt")
        constraints.write_text("".join(f"{name}==={v}\n" for name, v in versions.items()))
        _run_pip("install", "--constraint", constraints, *arguments)


def _get_missing_graphics_packages() -> list[str]:
    return [
        name for module, name in GRAPHICS_PACKAGES.items() if not importlib.util.find_spec(module)
    ]


def _reject_other_version(requirement: str) -> None:
    name, _, version = requirement.partition("==")
    installed = next(iter(importlib.metadata.distributions(name=name)), None)
    if installed and installed.version != version:
        raise UserError(
            f"{name} {installed.version} is installed, and {version} is required. "
            f"To replace it, first run: pip uninstall {name}"
        )


def _reject_foreign_gfootball() -> None:
    """Only a gfootball that was installed from this installer's cache may be reinstalled."""
    if installed := next(iter(importlib.metadata.distributions(name="gfootball")), None):
        url = json.loads(installed.read_text("direct_url.json") or "{}").get("url", "")
        if not url.startswith(f"{CACHE_DIRECTORY.as_uri()}/"):
            raise UserError(
                f"gfootball {installed.version} is already installed from another source. "
                "To replace it, first run: pip uninstall gfootball"
            )


def _replace_in_file(path: Path, pattern: str, replacement: str) -> None:
    path.write_text(re.sub(pattern, replacement, path.read_text()))


def _run_pip(*arguments: str | Path, **variables: str) -> None:
    importlib.invalidate_caches()
    if importlib.util.find_spec("pip") is None:  # uv creates environments without pip.
        _run_command(sys.executable, "-m", "ensurepip")
    _run_command(sys.executable, "-m", "pip", *arguments, **variables)


def _run_command(*command: str | Path, **variables: str) -> None:
    command_line = shlex.join(map(str, command))
    print(f"$ {command_line}", flush=True)
    try:
        subprocess.run(command, env=os.environ | variables, check=True)
    except (OSError, subprocess.CalledProcessError) as error:
        raise UserError(f"command failed: {command_line}") from error


INSTALLERS = {"grf": install_grf, "gobigger": install_gobigger, "smac": install_smac}


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="python -m hsl_jax.envs.host.install",
        description="Install simulators into the Python environment that runs this command.",
    )
    parser.add_argument("simulators", nargs="+", choices=INSTALLERS)
    for name in parser.parse_args().simulators:
        try:
            INSTALLERS[name]()
        except UserError as error:
            sys.exit(f"error: {error}")
        print(f"{name} is installed.")


if __name__ == "__main__":
    main()

"""Resolves algorithm and environment names to classes, and imports user-supplied paths."""

import importlib.util
import pkgutil
import sys
from pathlib import Path
from typing import Any

from hsl_jax.errors import UserError, abbreviate_value, format_unknown_name_error

# Import paths, so that only the chosen class is imported.
ALGORITHMS = {
    "hsl": "hsl_jax.algorithms.hsl.HSL",
    "qmix": "hsl_jax.algorithms.qmix.QMIX",
    "vdn": "hsl_jax.algorithms.qmix.VDN",
    "iql": "hsl_jax.algorithms.qmix.IQL",
    "qplex": "hsl_jax.algorithms.qplex.QPLEX",
    "rode": "hsl_jax.algorithms.rode.RODE",
    "roma": "hsl_jax.algorithms.roma.ROMA",
    "cds": "hsl_jax.algorithms.cds.CDS",
    "hsd": "hsl_jax.algorithms.hsd.HSD",
    "pqn_vdn": "hsl_jax.algorithms.pqn.PQNVDN",
    "ippo": "hsl_jax.algorithms.ppo.IPPO",
    "mappo": "hsl_jax.algorithms.ppo.MAPPO",
}

ENVIRONMENTS = {
    "smax": "hsl_jax.envs.smax.Smax",
    "pacmen": "hsl_jax.envs.pacmen.PacMen",
    "smac": "hsl_jax.envs.host.smac.Smac",
    "grf": "hsl_jax.envs.host.grf.Grf",
    "gobigger": "hsl_jax.envs.host.gobigger.GoBigger",
    "jax_gobigger": "hsl_jax.envs.gobigger.env.JaxGoBigger",
    "jaxmarl": "hsl_jax.envs.jaxmarl.JaxMarl",
    "pettingzoo": "hsl_jax.envs.host.pettingzoo.PettingZoo",
}

BUILT_IN_CLASSES = {"env": ENVIRONMENTS, "algo": ALGORITHMS}
_BASE_CLASSES = {
    "env": "hsl_jax.envs.base.Environment",
    "algo": "hsl_jax.algorithms.base.Algorithm",
}

_opened_run_directories: set[Path] = set()


def get_algorithm_class(name: str) -> Any:
    """The Algorithm subclass for `algo=name`."""
    return resolve_class("algo", name)


def get_environment_class(name: str) -> Any:
    """The Environment subclass for `env=name`."""
    return resolve_class("env", name)


def resolve_class(key: str, name: str) -> Any:
    """The class for `env=name` or `algo=name`: a built-in, or a path such as `pkg.module.Class`."""
    built_in, base_path = BUILT_IN_CLASSES[key], _BASE_CLASSES[key]
    if name in built_in:
        return pkgutil.resolve_name(built_in[name])
    if "." not in name and ":" not in name:
        raise UserError(format_unknown_name_error(key, name, built_in))
    resolved = import_object(name, key)
    if not (isinstance(resolved, type) and issubclass(resolved, pkgutil.resolve_name(base_path))):
        raise UserError(f"{key} '{name}' must be a subclass of {base_path}.")
    return resolved


def find_built_in_parent(key: str, name: str) -> str | None:
    """The name of the nearest built-in class that `name` is or derives from."""
    # Compared by class name, which avoids importing every built-in class.
    names = {path.rpartition(".")[2]: choice for choice, path in BUILT_IN_CLASSES[key].items()}
    for base in resolve_class(key, name).__mro__:
        if base.__name__ in names and base is resolve_class(key, names[base.__name__]):
            return names[base.__name__]
    return None


def import_object(import_path: str, key: str) -> Any:
    """The object at `import_path`, which is the value of the config key `key`.

    A stored config can name any path, so each module is located before it is executed and is
    rejected if it is inside a run directory. A newly imported module is reported on stderr.
    """
    parts = import_path.partition(":")[0].split(".")
    source_file, source_module = None, ""
    try:
        for length in range(1, len(parts) + 1):
            module_name = ".".join(parts[:length])
            if module_name in sys.modules:
                if not hasattr(sys.modules[module_name], "__path__"):
                    break
                continue
            spec = importlib.util.find_spec(module_name)  # executes only the parent packages
            if spec is None:
                break
            if spec.origin and spec.has_location:
                source_file, source_module = Path(spec.origin), module_name
                _reject_run_directory(source_file, f"{key} '{import_path}'")
            if spec.submodule_search_locations is None:
                break
        if source_file:
            print(f"Importing {key} '{import_path}' from {source_file}", file=sys.stderr)
            importlib.import_module(source_module)  # resolve_name would hide its ImportError
        return pkgutil.resolve_name(import_path)
    except (ImportError, AttributeError, ValueError) as error:
        raise UserError(
            f"cannot import {key} '{abbreviate_value(import_path)}': {abbreviate_value(error, 300)}"
        ) from error


def register_run_directory(run_directory: Path) -> None:
    """Make `import_object` reject modules in `run_directory`, whichever files it contains."""
    _opened_run_directories.add(run_directory.resolve())


def is_run_directory(directory: Path) -> bool:
    return all((directory / name).is_file() for name in ("config.yaml", "metrics.jsonl"))


def _reject_run_directory(source_file: Path, description: str) -> None:
    for directory in (*source_file.absolute().parents, *source_file.resolve().parents):
        if directory.resolve() in _opened_run_directories or is_run_directory(directory):
            raise UserError(
                f"{description} would execute {source_file}, which is inside the run directory "
                f"{directory}. If you trust that file, move it out of the run directory."
            )

"""Checks shared by the JaxMARL and PettingZoo adapters. Imported by workers: no JAX."""

import inspect
import sysconfig
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from hsl_jax.errors import UserError
from hsl_jax.registry import import_object

MAX_REASON_LENGTH = 300


def resolve_factory(task: str, library: str) -> Callable[..., Any]:
    """The class or function that `env.task` names, which will be called with `env.options`.

    Both keys can come from a stored config, so unrelated callables such as `subprocess.run` are
    rejected. An installed function is accepted only if its source file refers to `library`.
    """
    resolved = import_object(task, "env.task")
    factory = getattr(resolved, "parallel_env", resolved)
    if inspect.isclass(factory):
        is_factory = hasattr(factory, "reset") or hasattr(factory, "__getattr__")
        is_factory &= _is_user_code(factory, library) or hasattr(factory, "step")
    else:
        function = getattr(factory, "func", factory)  # functools.partial
        is_factory = factory is not resolved or _is_user_code(function, library)
    if not (is_factory and callable(factory)):
        raise UserError(
            f"env.task '{task}' is not a class or factory of {library} environments "
            "in which the agents act in parallel."
        )
    return factory


def _is_user_code(definition: Any, library: str) -> bool:
    try:
        source_file = Path(inspect.getfile(inspect.unwrap(definition))).resolve()
    except TypeError:  # implemented in C, or an instance
        return False
    except OSError:  # defined interactively
        return True
    if source_file.is_relative_to(Path(__file__).resolve().parents[1]):
        return False
    roots = (Path(sysconfig.get_path(name)).resolve() for name in ("stdlib", "purelib", "platlib"))
    if not any(map(source_file.is_relative_to, roots)):
        return not source_file.name.startswith("<frozen")
    return library.lower().encode() in source_file.read_bytes()


@contextmanager
def convert_errors(description: str) -> Iterator[None]:
    """Re-raises any exception from the environment's own code as a one-line UserError."""
    try:
        yield
    except UserError:
        raise
    except Exception as error:
        reason = " ".join(str(error).split())[:MAX_REASON_LENGTH]
        raise UserError(f"{description}: {type(error).__name__}: {reason}") from error


def validate_discrete_actions(task: str, action_spaces: Iterable[Any]) -> None:
    for space in action_spaces:
        # Compared by name, because each library defines its own space classes.
        if "Discrete" not in (base.__name__ for base in type(space).__mro__):
            name = type(space).__name__
            kind = "continuous" if name == "Box" else name
            raise UserError(f"'{task}' has {kind} actions; each agent needs one discrete action.")


def validate_max_steps(task: str, max_steps: int | None, own_limit: int, option: str) -> None:
    """Rejects an `env.max_steps` that the environment's own step limit makes unreachable."""
    if max_steps is not None and max_steps > own_limit:
        raise UserError(
            f"env.max_steps={max_steps} exceeds the {own_limit}-step limit of '{task}'. "
            f"Lower env.max_steps, or raise env.options.{option}."
        )

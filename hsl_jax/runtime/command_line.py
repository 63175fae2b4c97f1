"""Command-line plumbing: help text, and error messages without tracebacks."""

import io
import logging
import sys
from collections.abc import Callable, Iterator
from typing import NoReturn

from hsl_jax.errors import UserError
from hsl_jax.settings import Settings, is_settings_class


def run_command(main: Callable[[list[str]], int], format_usage: Callable[[], str]) -> NoReturn:
    """Exit with the status of `main(arguments)`, or 2 after a short message about invalid input."""
    arguments = sys.argv[1:]
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # paths need not match the encoding
    if not arguments or {"-h", "--help"} & set(arguments):
        print(format_usage())
        sys.exit(0 if arguments else 2)
    logging.getLogger("absl").setLevel(logging.CRITICAL)  # Orbax logs the errors that it raises
    try:
        sys.exit(main(arguments))
    except (UserError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2)
    except KeyboardInterrupt:
        sys.exit(130)


def format_key_help(settings_class: type[Settings], prefix: str = "") -> str:
    """One line for each key, from the fields' docstrings."""

    def iterate_lines(settings_class: type[Settings], prefix: str) -> Iterator[str]:
        settings_class.model_rebuild()
        for name, field in settings_class.model_fields.items():
            if field.description:
                yield f"  {prefix + name:<24}{' '.join(field.description.split())}"
            elif is_settings_class(group_class := field.annotation):
                yield from iterate_lines(group_class, f"{prefix}{name}.")

    return "\n".join(iterate_lines(settings_class, prefix))

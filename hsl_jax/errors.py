"""The exception for invalid input, and helpers for its messages."""

import difflib
from collections.abc import Iterable


class UserError(Exception):
    """Invalid input. Commands print the message, which names the cause and the fix, and exit."""


def abbreviate_value(value: object, max_length: int = 80) -> str:
    """`value` as one line of at most `max_length` characters, for an error message."""
    text = " ".join(str(value).split())
    return text if len(text) <= max_length else f"{text[: max_length - 3]}..."


def format_unknown_name_error(kind: str, name: object, valid: Iterable[str]) -> str:
    """A one-line message for a misspelled name, with the closest valid one."""
    text = abbreviate_value(name)
    by_lowercase = {choice.lower(): choice for choice in valid}
    if matches := difflib.get_close_matches(text.lower(), by_lowercase, n=1):
        return f"unknown {kind} '{text}'. Did you mean '{by_lowercase[matches[0]]}'?"
    return f"unknown {kind} '{text}'. Choose from: {', '.join(by_lowercase.values())}."

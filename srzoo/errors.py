"""The exception type for user errors, and helpers for its messages."""

import difflib
from collections.abc import Collection


class SrzooError(Exception):
    """Invalid input. The message names the file or flag, the cause and the remedy."""


def require_choice(
    name: str, value: object, choices: Collection[object], *, list_choices: bool = True
) -> None:
    """Raise unless `value` of the option `name` is in `choices`, and suggest the closest match.

    The message lists all choices if `list_choices` is set, and otherwise refers to --help.
    """
    if value not in choices:
        choice_names = [str(choice) for choice in choices]
        matches = difflib.get_close_matches(str(value), choice_names, n=1)
        suggestion = f" Did you mean {matches[0]}?" if matches else ""
        hint = f"Choose from: {', '.join(choice_names)}." if list_choices else "See --help."
        raise SrzooError(f"Unknown {name} '{value}'.{suggestion} {hint}")


def summarise_error(error: Exception) -> str:
    """Return the first line of `error`, up to 200 characters, to quote in a message."""
    return str(error).partition("\n")[0][:200].rstrip(".")

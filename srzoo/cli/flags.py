"""Parsing command-line arguments into dataclasses of settings.

Throughout, `argv` holds the arguments after the command's name, and `program` is that name in
usage messages.
"""

import dataclasses
import itertools
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import tyro

from srzoo.errors import require_choice
from srzoo.settings import format_flag

_TYRO_CONFIG = (tyro.conf.FlagCreatePairsOff, tyro.conf.DisallowNone)
_NUMBER_PATTERN = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)(e[-+]?\d+)?")


def _normalise_argv(argv: Sequence[str]) -> list[str]:
    """Give --ensemble and --voxel-size exactly one value each.

    tyro has no flag with an optional value, and one with several values would consume IN and OUT.
    """
    tokens = list(argv)
    for index, token in reversed(list(enumerate(tokens))):
        following = tokens[index + 1 : index + 4]
        sizes = list(itertools.takewhile(_NUMBER_PATTERN.fullmatch, following))
        if token == "--ensemble" and following[:1] not in (["+"], ["++"]):
            tokens.insert(index + 1, "+")
        elif token.replace("_", "-") == "--voxel-size" and sizes:
            tokens[index : index + 1 + len(sizes)] = [f"{token}={' '.join(sizes)}"]
    return tokens


def parse_flags[Parsed](cls: type[Parsed], argv: Sequence[str], program: str) -> Parsed:
    """Parse `argv` into the dataclass `cls`, or print the usage of `program` and exit."""
    return tyro.cli(cls, args=_normalise_argv(argv), prog=program, config=_TYRO_CONFIG)


def parse_known_flags[Parsed](
    cls: type[Parsed], argv: Sequence[str], program: str
) -> tuple[Parsed, list[str]]:
    """Parse `argv` of `program` into `cls`, and also return the arguments that match no field."""
    return tyro.cli(cls, args=argv, prog=program, config=_TYRO_CONFIG, return_unknown_args=True)


def extract_paths(
    name: str, argv: Sequence[str], program: str
) -> tuple[tuple[Path, ...], list[str]]:
    """Return the path after each `--name` in `argv` of `program`, and the other arguments.

    This reads the flags that take effect before a command's own flags can be parsed.
    """
    cls: type[Any] = dataclasses.make_dataclass(
        "Flag", [(name, tyro.conf.UseAppendAction[tuple[Path, ...]], ())]
    )
    end = argv.index("--") if "--" in argv else len(argv)  # tyro would drop this separator.
    parsed, other_argv = tyro.cli(
        cls, args=argv[:end], prog=program, add_help=False, return_unknown_args=True
    )
    return getattr(parsed, name), [*other_argv, *argv[end:]]


def parse_model_fields(
    module: Any, argv: Sequence[str], program: str, command_cls: type
) -> dict[str, Any]:
    """Return the fields of the network `module` that `argv` of `program` sets.

    The suggestion for a mistyped flag also considers the fields of the dataclass `command_cls`.
    """
    from srzoo.models.registry import get_fields

    if not argv:
        return {}
    fields = [field for field in dataclasses.fields(module) if field.name in get_fields(module)]
    known_flags = [format_flag(field.name) for field in (*dataclasses.fields(command_cls), *fields)]
    for flag in _list_flags(argv):
        require_choice("flag", flag, known_flags, list_choices=False)
    optional = [(field.name, field.type | None, None) for field in fields]  # type: ignore[operator]
    parsed: Any = parse_flags(dataclasses.make_dataclass("Fields", optional), argv, program)
    return {name: value for name, value in vars(parsed).items() if value is not None}


def _list_flags(argv: Sequence[str]) -> list[str]:
    return [token.partition("=")[0].replace("_", "-") for token in argv if token.startswith("--")]


def append_defaults(argv: Sequence[str], defaults: Mapping[str, Any]) -> list[str]:
    """Return `argv`, followed by a flag for each entry of `defaults` that `argv` does not set."""
    tokens = list(argv)
    for name, value in defaults.items():
        if (flag := format_flag(name)) not in _list_flags(argv):
            tokens += [flag, *map(str, value)] if isinstance(value, list) else [f"{flag}={value}"]
    return tokens

"""The base class of every command's settings, shared by the Python API and the command line."""

import dataclasses
import math
import os
from numbers import Real
from pathlib import Path
from typing import Any, Literal, Self, get_args, get_origin

from srzoo.errors import SrzooError, require_choice


def format_flag(name: str) -> str:
    """Return the command-line flag for the field `name`, as in `--voxel-size`."""
    return f"--{name.replace('_', '-')}"


def require_length(name: str, value: object) -> None:
    """Raise unless `value` of the field `name` is None or a positive, finite length in mm."""
    if value is not None and not (isinstance(value, Real) and 0 < float(value) < math.inf):
        raise SrzooError(f"{format_flag(name)} must be a positive number of mm, not {value}.")


def _path_to_string(value: Any) -> Any:
    return os.fspath(value) if isinstance(value, os.PathLike) else value


@dataclasses.dataclass(frozen=True, kw_only=True)
class Settings:
    """A command's flags. Each field's docstring is its help text."""

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            value = getattr(self, field.name)
            for field_type in (field.type, *get_args(field.type)):
                if get_origin(field_type) is Literal and value is not None:
                    for item in value if get_origin(field.type) is tuple else [value]:
                        require_choice(field.name, item, get_args(field_type))

    @classmethod
    def from_keywords(cls, **keywords: Any) -> tuple[Self, dict[str, Any]]:
        """Return the settings that `keywords` specify, and the keywords that match no field.

        Strings and paths are converted to the field's type, and a single value to a tuple.
        """
        field_values = {}
        for field in dataclasses.fields(cls):
            if (value := _path_to_string(keywords.pop(field.name, None))) is None:
                continue
            if get_origin(field.type) is tuple:
                value = tuple(
                    map(_path_to_string, value if isinstance(value, list | tuple) else [value])
                )
            elif Path in (field.type, *get_args(field.type)):
                value = Path(value)
            field_values[field.name] = value
        return cls(**field_values), keywords

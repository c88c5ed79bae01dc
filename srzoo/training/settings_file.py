"""A run's settings as a TOML file, whose keys are the flags of `train.py`."""

import tomllib
from pathlib import Path
from typing import Any

import tomli_w

from srzoo.atomic_io import write_atomically
from srzoo.errors import SrzooError
from srzoo.io.tables import read_text


def read_settings(path: Path) -> dict[str, Any]:
    """Read the TOML file at `path` as keywords of `TrainSettings` and model fields."""
    try:
        values = tomllib.loads("\n".join(read_text(path).splitlines()))
    except tomllib.TOMLDecodeError as error:
        line = error.doc.split("\n")[error.lineno - 1]
        hint = ""
        if "\\" in line:
            hint = " Write a Windows path with / or in 'single quotes'."
        elif set(line) & set("“”‘’"):  # noqa: RUF001
            hint = " Replace its typographic quotes with straight ones."
        raise SrzooError(f"Cannot read --settings {path}: {error}.{hint}") from error
    for name, value in values.items():
        if isinstance(value, dict):
            raise SrzooError(f"In {path}, [{name}] is a table. Write each flag as name = value.")
    return {name.replace("-", "_"): value for name, value in values.items()}


def write_settings(workdir: Path, values: dict[str, Any]) -> None:
    """Write the `values` that are set to `settings.toml` in `workdir`, unless that file exists."""
    if not (path := workdir / "settings.toml").exists():
        table = {name: _to_toml_value(x) for name, x in values.items() if x not in (None, ())}
        write_atomically(
            path, f"# Repeat this run with: python train.py --settings FILE\n{tomli_w.dumps(table)}"
        )


def _to_toml_value(value: Any) -> Any:
    """Convert to a string what TOML has no type for, such as a path."""
    if isinstance(value, list | tuple):
        return list(map(_to_toml_value, value))
    return value if isinstance(value, int | float) else str(value)

"""A run's manifest, which records what the run started with, and the lock on its directory."""

import json
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, Literal, NamedTuple

from srzoo.atomic_io import lock_directory, write_atomically
from srzoo.errors import SrzooError
from srzoo.progress import escape_undecodable
from srzoo.weights.migrations import FORMAT_VERSION, migrate_manifest
from srzoo.weights.model_card import ModelCard

MANIFEST_FILENAME = "run.json"
Step = int | Literal["best", "latest"]


class RunManifest(NamedTuple):
    """The content of `run.json`."""

    flags: dict[str, Any]
    """The values that determine the run's result, by the name of the flag that sets each."""
    card: ModelCard


def read_manifest(workdir: Path) -> RunManifest | None:
    """Return the manifest in `workdir`, in the current format, or None if there is none."""
    if not (path := workdir / MANIFEST_FILENAME).is_file():
        return None
    try:
        content = migrate_manifest(json.loads(path.read_bytes()), path)
        return RunManifest(content["flags"], ModelCard.from_dict(content["card"], path))
    except (OSError, ValueError, KeyError) as error:
        raise SrzooError(f"{path} is damaged or not srzoo's: {error!r}.") from error


def create_manifest(workdir: Path, flags: dict[str, Any], card: ModelCard) -> None:
    """Write the manifest of a new run with `flags` and `card` to `workdir`."""
    if (workdir / MANIFEST_FILENAME).exists():
        raise SrzooError(f"Another process has just started a run in {workdir}. Run this again.")
    content = {"format": FORMAT_VERSION, "flags": flags, "card": card.to_dict()}
    write_atomically(workdir / MANIFEST_FILENAME, json.dumps(content, indent=1))


def inspect_workdir(workdir: Path) -> RunManifest | None:
    """Return the manifest in `workdir`, or None if a new run may start there; else raise."""
    if "\\" in (path := escape_undecodable(str(workdir.resolve()))):
        raise SrzooError(
            f"Orbax cannot save under a backslash or a name that is not UTF-8: --workdir {path}."
        )
    is_used = workdir.is_file() or any(workdir.glob("[!.]*"))
    if not (manifest := read_manifest(workdir)) and is_used:
        raise SrzooError(f"--workdir {workdir} exists and holds no run. Choose a new directory.")
    return manifest


def lock_workdir(workdir: Path) -> AbstractContextManager[None]:
    """Lock `workdir` for this process, or raise `SrzooError` if another holds the lock."""

    def raise_locked_error() -> None:
        raise SrzooError(f"Another process is training in {workdir}. Stop it, or wait for it.")

    return lock_directory(workdir, raise_locked_error)

"""A run's Orbax checkpoints: the two latest and the best, each with its model card.

Orbax's CheckpointManager is not used. It opens no checkpoint if the metrics of one are corrupt,
does not detect a flipped bit, and needs a step's score before it saves that step.
"""

import hashlib
import json
import logging
import math
import os
import secrets
import shutil
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

import jax
import numpy as np
import orbax.checkpoint as ocp

from srzoo.atomic_io import guard_write, write_atomically
from srzoo.errors import SrzooError, summarise_error
from srzoo.runs.manifest import Step
from srzoo.weights.migrations import NewerFormatError
from srzoo.weights.model_card import ModelCard

log = logging.getLogger(__name__)

DIRECTORY = "checkpoints"
CHECKSUMS_FILENAME = "SHA256SUMS"
"""A step's checksums, in the format of `sha256sum --check`. A step without it is not verified."""

Items = dict[str, Any]
"""Trees of arrays by subdirectory: `params`, and `progress` for the rest of the training state."""


class CorruptCheckpointError(SrzooError):
    """A step's files are missing, unreadable or changed."""

    def __init__(self, directory: Path, reason: str) -> None:
        super().__init__(f"{directory} is damaged: {reason}.")


def _get_rank(card: ModelCard) -> float:
    """Return the value that the best step maximises. Unscored steps rank lowest, by age."""
    # Adversarial training trades away PSNR on purpose, so its best step is its latest.
    score = None if card.recipe.get("adversarial") else card.validation_psnr
    return score if score is not None and math.isfinite(score) else card.step - 1e12


def _make_checkpointer(directory: Path) -> ocp.Checkpointer:
    """Return a checkpointer for this process alone. By default Orbax waits for the other hosts."""
    index = jax.process_index()
    options = ocp.options.MultiprocessingOptions(primary_host=index, active_processes={index})
    # OCDBT, which packs arrays into few files, treats the path as a glob pattern. Under a name such
    # as lr=[1e-4] it finds none of them, and raises no error.
    use_ocdbt = "[" not in str(directory)
    handler = ocp.StandardCheckpointHandler(multiprocessing_options=options, use_ocdbt=use_ocdbt)
    return ocp.Checkpointer(handler, multiprocessing_options=options)


def _compute_checksum(path: Path, *, sync: bool = False) -> str:
    with path.open("rb") as file:
        if sync:
            os.fsync(file.fileno())
        return hashlib.file_digest(file, "sha256").hexdigest()


def _write_checksums(directory: Path) -> None:
    """Sync the files in `directory` to the disk, and write their checksums."""
    paths = sorted(path for path in directory.rglob("*") if path.is_file())
    lines = (f"{_compute_checksum(x, sync=True)}  {x.relative_to(directory)}\n" for x in paths)
    write_atomically(directory / CHECKSUMS_FILENAME, "".join(lines))


def _verify_checksums(directory: Path, item_names: Collection[str]) -> None:
    """Raise `CorruptCheckpointError` if a file of `item_names` in `directory` has changed."""
    path = directory / CHECKSUMS_FILENAME
    try:
        for line in path.read_text(errors="replace").splitlines() if path.exists() else []:
            checksum, _, name = line.partition("  ")
            if name.split("/")[0] in item_names and _compute_checksum(directory / name) != checksum:
                raise ValueError(f"{name} does not match its checksum")
    except (OSError, ValueError) as error:
        raise CorruptCheckpointError(directory, summarise_error(error)) from error


def _write_card(directory: Path, card: ModelCard) -> None:
    # Orbax's own tools find the best step by the metrics.
    write_atomically(directory / "metrics/metrics", json.dumps({"psnr": _get_rank(card)}))
    write_atomically(directory / "card/metadata", card.to_json())


class Checkpoints:
    """The checkpoints of one run. A step's directory is added and removed by an atomic rename."""

    def __init__(self, workdir: Path) -> None:
        self.workdir, self._directory = workdir, workdir / DIRECTORY

    @property
    def steps(self) -> list[int]:
        """The saved steps, in ascending order."""
        return sorted(int(path.name) for path in self._directory.glob("*") if path.name.isdecimal())

    def read(
        self, step: Step, get_template: Callable[[ModelCard], Items]
    ) -> tuple[ModelCard, Items]:
        """Return the card of `step`, and the items that `get_template(card)` has, in NumPy.

        The template's leaves give the shapes and data types. "best" and "latest" skip a corrupt
        step with a warning.
        """
        if not (steps := self.steps):
            raise SrzooError(f"The run in {self.workdir} has no checkpoint yet.")
        if step not in ("best", "latest", *steps):
            raise SrzooError(f"{self.workdir} keeps the steps {steps}, not {step!r}.")
        *candidates, last = (
            self._rank_steps() if step == "best" else steps[::-1] if step == "latest" else [step]
        )
        for candidate in candidates:
            try:
                return self._read_step(candidate, get_template)
            except CorruptCheckpointError as error:
                log.warning("%s Skipping it.", error)
        return self._read_step(last, get_template)

    def save(self, card: ModelCard, items: Items) -> None:
        """Save `items`, in NumPy, as the step of `card`, and delete the steps that are not kept."""
        directory = self._make_temporary_path().resolve()
        try:
            self._require_disk_space(sum(leaf.nbytes for leaf in jax.tree.leaves(items)))
            for name, tree in items.items():
                _make_checkpointer(directory).save(
                    directory / name, args=ocp.args.StandardSave(tree)
                )
            _write_checksums(directory)  # Before the card, which `update_card` replaces.
            _write_card(directory, card)
            directory.rename(self._get_path(card.step))
        except (OSError, ValueError, SrzooError) as error:
            shutil.rmtree(directory, ignore_errors=True)
            raise SrzooError(
                f"Could not save step {card.step} in {self.workdir}: {summarise_error(error)}. "
                "Earlier checkpoints are intact. Free disk space, and run the same command again."
            ) from error
        self._prune_steps()

    def update_card(self, card: ModelCard) -> None:
        """Replace the card of a saved step with `card`, which has its validation score."""
        _write_card(self._get_path(card.step), card)
        self._prune_steps()

    def discard_after(self, step: int) -> None:
        """Move the steps after `step`, which are corrupt, to `damaged/`; delete temporary files."""
        for later_step in (saved for saved in self.steps if saved > step):
            destination = self.workdir / f"damaged/{later_step}-{secrets.token_hex(2)}"
            with guard_write(destination):
                self._get_path(later_step).rename(destination)
            log.warning("Moved step %d to %s.", later_step, destination)
        for path in [*self._directory.glob(".*"), *self._directory.glob("*.orbax-checkpoint-tmp*")]:
            shutil.rmtree(path, ignore_errors=True)

    def _get_path(self, step: int) -> Path:
        return self._directory / str(step)

    def _make_temporary_path(self) -> Path:
        return self._directory / f".{secrets.token_hex(6)}"

    def _require_disk_space(self, byte_count: int) -> None:
        """Check in advance: on a full disk, Orbax's threads print pages of tracebacks."""
        disk, required = shutil.disk_usage(self.workdir), 1.1 * byte_count + 4e6
        if disk.total and disk.free < required:
            raise OSError(f"it needs {required / 1e6:.0f} MB, and {disk.free // 10**6} MB are free")

    def _read_card(self, step: int) -> ModelCard:
        path = self._get_path(step)
        try:
            card = ModelCard.from_dict(json.loads((path / "card/metadata").read_bytes()), path)
        except NewerFormatError:
            raise
        except (OSError, ValueError, SrzooError) as error:
            raise CorruptCheckpointError(path, "its card cannot be read") from error
        if card.step != step:
            raise CorruptCheckpointError(path, f"its card is that of step {card.step}")
        return card

    def _rank_steps(self) -> list[int]:
        """Return the steps, best first. One with a corrupt card ranks first: it may be the best."""

        def get_rank(step: int) -> float:
            try:
                return _get_rank(self._read_card(step))
            except CorruptCheckpointError:
                return math.inf

        return sorted(self.steps, key=get_rank, reverse=True)

    def _read_step(
        self, step: int, get_template: Callable[[ModelCard], Items]
    ) -> tuple[ModelCard, Items]:
        card, directory = self._read_card(step), self._get_path(step)
        items = jax.tree.map(lambda leaf: np.empty(leaf.shape, leaf.dtype), get_template(card))
        _verify_checksums(directory, items)
        try:
            restore = _make_checkpointer(resolved := directory.resolve()).restore
            return card, {
                name: restore(resolved / name, args=ocp.args.StandardRestore(tree))
                for name, tree in items.items()
            }
        except Exception as error:  # TensorStore raises the bare base class.
            raise CorruptCheckpointError(directory, summarise_error(error)) from error

    def _prune_steps(self) -> None:
        """Delete all steps but the two latest and the best intact one."""
        retained = self.steps[-2:]
        for step in self._rank_steps():
            try:
                _verify_checksums(self._get_path(step), ["params"])
                retained.append(self._read_card(step).step)
                break
            except CorruptCheckpointError as error:
                log.warning("%s", error)
        for path in map(self._get_path, set(self.steps) - set(retained)):
            shutil.rmtree(path.rename(self._make_temporary_path()), ignore_errors=True)

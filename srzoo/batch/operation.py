"""The interface between a command's operation on one scan and the code that writes its files."""

import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from srzoo.batch.inputs import Input
from srzoo.geometry import Grid
from srzoo.io import Scan, filenames, writing
from srzoo.io.dicom import SeriesPart

if TYPE_CHECKING:
    from srzoo.inference.problem import Flag


class Output(NamedTuple):
    """Where the result for one scan is written."""

    path: Path
    error_map_path: Path
    gradient_path: Path
    """The path whose stem the gradient tables get."""
    description: str
    """The text for the image's header: the operation, and a digest of its settings and inputs."""
    is_current: bool
    """Whether the image at `path` is up to date, so that only extra files are missing."""
    is_only_scan: bool
    """Whether the command converts no other scan."""

    @property
    def sidecar_path(self) -> Path:
        """The path of the image's sidecar, if it gets one."""
        return self.path.with_name(filenames.get_stem(self.path) + ".json")

    @property
    def preview_path(self) -> Path:
        """The path of the preview image."""
        return self.path.with_name(filenames.get_stem(self.path) + filenames.PREVIEW_SUFFIX)

    @property
    def error_map_description(self) -> str:
        """The text for the error map's header, with the digest of the image."""
        return re.sub(r"\S+ (\S+)$", r"error \1", self.description)

    def has_error_map(self) -> bool:
        """Return whether the error map of this very image exists."""
        return writing.read_description(self.error_map_path) == self.error_map_description


class WritePlan(NamedTuple):
    """The outputs for one scan, validated but not yet computed."""

    write: Callable[[], None]
    """Computes and writes the outputs."""
    grid: Grid
    """The output's grid in file orientation, where it lies on the input's anatomy."""
    slice_axis: int
    sidecar_fields: Mapping[str, Any] = {}
    """Fields to add to the output's sidecar."""
    extra_paths: Sequence[Path] = ()
    """Files that `write` creates in addition to the image."""
    like_path: Path | None = None
    """The scan whose grid the output gets, if that has other axes or another field of view."""
    reference_paths: Sequence[Path] = ()
    quality_fields: Mapping[str, Any] = {}
    """The flags and the estimates, for a sidecar if there is one. Empty if they are unchanged."""
    flags: tuple[Flag, ...] = ()


class FileOperation:
    """The operation that is applied to each scan. By default scans are independent."""

    description: str
    """The operation's name, followed by a space and a digest of its settings."""
    accepts_photos: bool
    is_upscaling = False
    """Whether earlier results are left out as inputs, and BIDS outputs get a `desc` entity."""
    aligns_scans = False
    """Whether outputs may get the grid of another scan."""
    named_inputs: Sequence[Input] = ()
    """The scans that flags name. Like all inputs, they are never replaced."""

    def make_write_plan(self, scan: Scan, output: Output) -> WritePlan | None:
        """Plan writing the result for `scan` to `output`, or return None to write nothing."""
        raise NotImplementedError

    def list_missing_files(self, output: Output) -> list[Path]:
        """List the files beside the image of `output` that are requested and not up to date."""
        return []

    def is_finished(self, output: Output) -> bool:
        """Return whether nothing remains to be done for `output`."""
        return output.is_current and not self.list_missing_files(output)

    def group_inputs(self, inputs: list[Input], root: Path) -> list[list[Input]]:
        """Split `inputs`, the scans below `root`, into the groups that are converted together."""
        return [inputs]

    def open_group(self, inputs: list[Input]) -> AbstractContextManager[None]:
        """Return the context in which the group `inputs` is converted."""
        return nullcontext()

    def open_input(self, item: Input) -> AbstractContextManager[list[SeriesPart]]:
        """Return a context that yields the scans of `item`."""
        return item.open_parts(self.accepts_photos)

    def hash_dependencies(self, item: Input) -> bytes:
        """Return a digest of the other files that determine the result for `item`, if any."""
        return b""

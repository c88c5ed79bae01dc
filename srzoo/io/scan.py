"""An opened image, independent of its file format."""

import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from srzoo.errors import SrzooError
from srzoo.geometry import Grid, ImageType, Volume, format_shape, to_float_voxels
from srzoo.io.nrrd import NrrdMetadata

MAX_VOXEL_COUNT = 2**31


class ColourError(SrzooError):
    """A colour image where a greyscale image is required. Its argument is the image's name."""

    def __str__(self) -> str:
        return f"{self.args[0]} is in colour, and this model is for grey images."


class Inferred[Value](NamedTuple):
    """A property of a scan, with the reason for its value."""

    value: Value
    reason: str
    """A phrase for messages, as in "from DICOM"."""


class Sidecar(NamedTuple):
    """The BIDS metadata of a scan."""

    fields: dict[str, Any]
    sources: dict[str, str]
    """For each field, the name of the file or format that it was read from."""


@dataclass(frozen=True)
class Scan:
    """One or more 3D volumes that are read one at a time."""

    name: str
    shape: tuple[int, ...]
    """The shape in the file's axis order."""
    grid: Grid
    read: Callable[[], Iterator[np.ndarray]]
    """Yields each 3D volume with slope and intercept applied. The fourth axis varies fastest."""
    template: Any
    """What an output takes its format from: a nibabel image, a `RasterInfo` or an array."""
    description: str = ""
    declared_axis: int | None = None
    """The slice axis, if the header or the format specifies it."""
    declared_type: ImageType | None = None
    sidecar: Callable[[], Sidecar] = lambda: Sidecar({}, {})
    """Returns the BIDS or DICOM metadata, which is read on first use."""
    has_position: bool = True
    """False if the format can store a position in world space and the file has none."""
    may_be_photo: bool = False
    nrrd_metadata: NrrdMetadata | None = None

    def __post_init__(self) -> None:
        if len(self.shape) < 2 or min(self.shape) < 1:
            raise SrzooError(f"{self.name} is not an image: its shape is {self.shape}.")
        if math.prod(self.shape) > MAX_VOXEL_COUNT:
            raise SrzooError(
                f"{self.name} declares {format_shape(self.shape)} voxels, more than the limit of "
                "2^31. Its header is damaged, or it must be split."
            )

    @property
    def has_world_position(self) -> bool:
        """Whether `grid` gives scanner coordinates in mm."""
        return self.grid.in_mm and self.has_position

    @property
    def volume_count(self) -> int:
        """The number of 3D volumes."""
        return math.prod(self.shape[3:])

    def get_shape_on(self, grid: Grid) -> tuple[int, ...]:
        """Return the `shape` that this scan would have on `grid`, which is in file orientation."""
        return (*grid.shape[: len(self.shape)], *self.shape[3:])

    def read_volumes(self, axis: int) -> Iterator[Volume]:
        """Yield each volume in its stored data type, with `axis` as the slice axis."""
        return (Volume(voxels, self.grid).with_slice_axis(axis) for voxels in self.read())

    def read_all(self, axis: int) -> Volume:
        """Return all volumes in float32, stacked on a fourth axis, with slice axis `axis`."""
        volumes = list(self.read())
        voxels = volumes[0] if len(volumes) == 1 else np.stack(volumes, axis=3)
        return Volume(to_float_voxels(voxels), self.grid).with_slice_axis(axis)


def find_first_nonzero(volumes: Iterator[Volume]) -> tuple[Volume, Iterator[Volume]]:
    """Return the first of `volumes` that is not all zero, or else the last, and all of them."""
    zero_count, rest = 0, []
    for first in volumes:
        if first.voxels.any():
            rest = [first]
            break
        zero_count += 1
    zeros = (first.with_voxels(np.zeros_like(first.voxels)) for _ in range(zero_count))
    return first, itertools.chain(zeros, rest, volumes)

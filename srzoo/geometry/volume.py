"""Voxels on a grid, and the type of image that they hold."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import Enum
from typing import Self

import numpy as np
from numpy.typing import ArrayLike

from srzoo.errors import SrzooError
from srzoo.geometry.arrays import Array
from srzoo.geometry.grid import Grid, get_slices_last_order
from srzoo.geometry.resampling import Kernel


class ImageType(Enum):
    """The meaning of an image's values. Only an intensity may go through a network."""

    INTENSITY = "an intensity"
    LABELS = "a mask or label map"
    PHASE = "a phase image"
    MAP = "a quantitative map"
    VECTORS = "a vector field"
    NON_MR = "a CT or other non-MR image"
    MIXED = "a series of both phase and magnitude volumes"

    @property
    def kernel(self) -> Kernel:
        """The interpolation kernel that makes no value which this type cannot have."""
        if self in (ImageType.LABELS, ImageType.PHASE):  # Smoother kernels ring at a phase wrap.
            return "nearest"
        return "spline" if self is ImageType.INTENSITY else "linear"


def to_float_voxels(image: ArrayLike) -> np.ndarray:
    """Return `image`, a non-empty (height, width, ...), in float32. Complex gives its magnitude."""
    array = np.asarray(image)
    if array.ndim < 2 or array.size == 0:
        raise SrzooError(f"An image has the shape (height, width, ...), not {array.shape}.")
    if not np.can_cast(array.dtype, np.clongdouble):
        raise SrzooError(f"An image holds numbers, not {array.dtype}.")
    return (np.abs(array) if np.iscomplexobj(array) else array).astype(np.float32, copy=False)


@dataclass(frozen=True, eq=False)
class Volume:
    """An image with its axes in the order (height, width, slices, ...).

    A single slice has a third axis of length 1, and a photo has its colour channels there.
    """

    voxels: Array
    grid: Grid
    image_type: ImageType = ImageType.INTENSITY
    slice_axis: int = 2
    """The axis of its file that is the third one here."""

    @classmethod
    def from_array(cls, voxels: np.ndarray) -> Self:
        """Return `voxels`, of shape (height, width, ...), on a grid of unit cubes."""
        return cls(np.atleast_3d(voxels), Grid.from_shape(voxels.shape))

    def with_slice_axis(self, axis: int) -> Self:
        """Return the same image, with `axis` of its file as the third."""
        order = [*map(get_slices_last_order(self.slice_axis).index, get_slices_last_order(axis))]
        voxels = self.voxels.transpose(*order, *range(3, self.voxels.ndim))
        return replace(self, voxels=voxels, grid=self.grid.transpose(order), slice_axis=axis)

    def reorient(self, orientation: np.ndarray) -> Self:
        """Apply a nibabel `orientation`: for each axis its new index, and -1 to reverse it."""
        from nibabel import orientations  # Slow to import.

        voxels = orientations.apply_orientation(self.voxels, orientation)
        affine = self.grid.affine @ orientations.inv_ornt_aff(orientation, self.grid.shape)
        return self.with_voxels(voxels, replace(self.grid, shape=voxels.shape[:3], affine=affine))

    def to_file_orientation(self) -> Self:
        """Return the same image, with its axes in the order of its file."""
        return self.with_slice_axis(2)

    def crop(self, region: Sequence[slice]) -> Self:
        """Return the part in `region`, which has one slice of indices for each of three axes."""
        return replace(self, voxels=self.voxels[tuple(region)], grid=self.grid.crop(region))

    def with_voxels(self, voxels: Array, grid: Grid | None = None) -> Self:
        """Return other `voxels` of the same image type, on `grid` or else with the same affine."""
        return replace(self, voxels=voxels, grid=grid or replace(self.grid, shape=voxels.shape[:3]))

    def clip_to_range_of(self, other: Volume, include_zero: bool = False) -> Self:
        """Return it clipped to the finite values of `other`, and to zero with `include_zero`."""
        values = to_float_voxels(other.voxels)
        values = np.append(values[np.isfinite(values)], np.zeros(int(include_zero), np.float32))
        limits = (values.min(), values.max()) if values.size else (None, None)
        return self.with_voxels(np.clip(self.voxels, *limits))

    @property
    def pixel_size(self) -> tuple[float, float] | None:
        """The in-plane voxel size in mm, if it is known."""
        height, width, _ = self.grid.voxel_size.tolist()
        return (height, width) if self.grid.in_mm else None

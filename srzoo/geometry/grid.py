"""Voxel grids. docs/geometry.md explains the convention with a picture.

Voxels are boxes, and an affine maps an index to the centre of its box. A derived grid keeps the
original's axes and centre, so at an integer ratio s, voxel i covers voxels s·i to s·i + s - 1.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from numpy.typing import ArrayLike

from srzoo.geometry.transforms import RigidTransform

INDEX_TOLERANCE = 1e-3
"""In voxels. A smaller shift is the rounding error of a header's float32."""


@dataclass(frozen=True, eq=False)
class Grid:
    """The shape of a volume, and the position of its voxels."""

    shape: tuple[int, ...]
    """Three lengths. A 2D image has one slice."""
    affine: np.ndarray
    """The (4, 4) map from an index to RAS coordinates in mm."""
    in_mm: bool = True
    """False for an array or a raster image, whose voxels count as unit cubes."""

    @classmethod
    def from_shape(cls, shape: Sequence[int]) -> Self:
        """Return the grid of unit cubes for an array of `shape`."""
        return cls((*shape, 1)[:3], np.eye(4), in_mm=False)

    @property
    def voxel_size(self) -> np.ndarray:
        """The three edge lengths of a voxel, in mm."""
        return np.linalg.norm(self.affine[:3, :3], axis=0)

    def with_voxel_size(self, size: ArrayLike, shape: ArrayLike | None = None) -> Self:
        """Return the grid with voxels of `size` mm. By default `shape` fills the field of view."""
        steps, old_shape = np.divide(size, self.voxel_size), np.array(self.shape)
        steps[np.abs(steps - 1) * old_shape < INDEX_TOLERANCE] = 1
        # Rounded twice, so that an image and its mask agree where the count ends in a half.
        shape = np.maximum(1, (old_shape / steps).round(3).round()) if shape is None else shape
        return self._reindex(shape, steps, (old_shape - 1 - steps * np.subtract(shape, 1)) / 2)

    def resize_axis(self, axis: int, size: float) -> Self:
        """Return the grid whose voxels are `size` mm long on `axis`."""
        return self.with_voxel_size(np.where(np.arange(3) == axis, size, self.voxel_size))

    def merge_axes(self, other: Grid, axes: Sequence[bool] | np.ndarray) -> Self:
        """Return the grid with the marked `axes` taken from the concentric grid `other`."""
        sizes = np.where(axes, other.voxel_size, self.voxel_size)
        return self.with_voxel_size(sizes, np.where(axes, other.shape, self.shape))

    def scale_in_plane(self, scale: float) -> Self:
        """Return the grid that is `scale` times as fine on the first two axes."""
        return self.with_voxel_size(self.voxel_size / [scale, scale, 1])

    def crop(self, region: Sequence[slice]) -> Self:
        """Return the grid of `region`, which has one slice of indices for each axis."""
        ranges = [range(length)[part] for length, part in zip(self.shape, region, strict=True)]
        return self._reindex([*map(len, ranges)], np.ones(3), [each.start for each in ranges])

    def transpose(self, order: Sequence[int]) -> Self:
        """Return the grid with its three axes in `order`."""
        shape = tuple(self.shape[axis] for axis in order)
        return replace(self, shape=shape, affine=self.affine[:, [*order, 3]])

    def transform(self, motion: RigidTransform) -> Self:
        """Return the grid moved in world space by `motion`."""
        return replace(self, affine=motion.matrix @ self.affine)

    def get_index_transform(self, other: Grid) -> np.ndarray:
        """Return the (4, 4) affine from this grid's indices to those of `other`."""
        return np.linalg.solve(other.affine, self.affine).round(12)

    def is_aligned_with(self, other: Grid) -> bool:
        """Return whether each axis has the same direction as that axis of `other`."""
        matrix = self.get_index_transform(other)[:3, :3]
        drift = np.abs(matrix - np.diag(np.abs(np.diag(matrix)))) @ self.shape
        return bool(drift.max() < INDEX_TOLERANCE)

    def get_positions(self, other: Grid, axis: int) -> np.ndarray:
        """Return the voxel centres along `axis`, as indices of the aligned grid `other`."""
        assert self.is_aligned_with(other), "Positions along one axis need aligned grids."
        row = self.get_index_transform(other)[axis]
        return row[3] + row[axis] * np.arange(self.shape[axis])

    def get_changed_axes(self, other: Grid) -> list[int]:
        """Return the axes along which the voxels differ from those of `other`."""
        shifts = np.abs(self.get_index_transform(other) - np.eye(4))[:3] @ [*self.shape, 1]
        is_changed = (shifts > INDEX_TOLERANCE) | np.not_equal(self.shape, other.shape)
        return np.flatnonzero(is_changed).tolist()

    def get_fine_axes(self) -> list[int]:
        """Return the axes of more than one voxel whose voxel size is within 1.5× of the finest."""
        axes, sizes = [axis for axis in range(3) if self.shape[axis] > 1], self.voxel_size
        # An array's slice spacing is unknown.
        return [a for a in axes if sizes[a] <= 1.5 * sizes[axes].min() and (self.in_mm or a < 2)]

    def _reindex(self, shape: ArrayLike, steps: np.ndarray, start: ArrayLike) -> Self:
        to_old = np.diag([*steps, 1.0])
        to_old[:3, 3] = start
        return replace(self, shape=tuple(map(int, np.ravel(shape))), affine=self.affine @ to_old)


def get_slices_last_order(slice_axis: int) -> list[int]:
    """Return the order of three axes that puts `slice_axis` last."""
    return [axis for axis in range(3) if axis != slice_axis] + [slice_axis]


def format_shape(values: Sequence[float] | np.ndarray) -> str:
    """Format `values`, a shape or a voxel size, as in 0.75×0.75×5.5."""
    return "×".join(f"{round(float(value), 2):.10g}" for value in values)

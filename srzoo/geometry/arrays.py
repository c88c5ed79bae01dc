"""Array layouts and operations that NumPy and JAX share.

A volume is (height, width, slices), and a network's batch is (batch, height, width, channels).
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

type Array = Any
"""A NumPy or JAX array. A function that takes one returns the same type."""

type Axes = tuple[int, ...]

PLANE_AXES = (1, 2)
"""The height and width axes of a network's batch."""


def reshape_along(vector: np.ndarray, axis: int, ndim: int) -> np.ndarray:
    """Reshape `vector` to broadcast along `axis` of an array of `ndim` dimensions."""
    return vector.reshape(-1, *[1] * (ndim - axis - 1))


def apply_matrix(matrix: Array, image: Array, axis: int) -> Array:
    """Multiply `axis` of `image` by an (outputs, inputs) `matrix`, in full float precision."""
    xp = image.__array_namespace__()
    options = {} if xp is np else {"precision": "highest"}  # A GPU's default keeps 10 bits.
    return xp.moveaxis(xp.tensordot(matrix, image, (1, axis), **options), 0, axis)


def make_gaussian_matrix(length: int, sigma: float) -> np.ndarray:
    """Return the (`length`, `length`) Gaussian filter of `sigma`, renormalised at the border."""
    distances = np.abs(np.arange(length) - np.arange(length)[:, None]) / sigma
    weights = np.exp(-np.square(distances) / 2) * (distances < 4)
    return (weights / weights.sum(axis=1, keepdims=True)).astype(np.float32)


def to_slices(image: np.ndarray) -> np.ndarray:
    """Convert `image` from (height, width, ...) to (slices, height, width), third axis fastest."""
    return np.moveaxis(image.reshape(*image.shape[:2], -1, order="F"), 2, 0)


def to_batch(volume: Array, channel_count: int) -> Array:
    """Convert `volume` to a contiguous batch of `channel_count` adjacent slices per image.

    The last image is filled with mirrored slices.
    """
    xp, (height, width, slice_count) = volume.__array_namespace__(), volume.shape
    if padding := -slice_count % channel_count:
        volume = xp.pad(volume, ((0, 0), (0, 0), (0, padding)), "symmetric")
    return xp.moveaxis(volume.reshape(height, width, -1, channel_count), 2, 0).copy()


def from_batch(batch: Array, slice_count: int) -> Array:
    """Invert `to_batch`: convert `batch` to a volume of `slice_count` slices."""
    return batch.transpose(1, 2, 0, 3).reshape(*batch.shape[1:3], -1)[..., :slice_count]


def split_volumes(series: np.ndarray) -> list[np.ndarray]:
    """Return views of the 3D volumes in `series`, of two or more axes, fourth axis fastest."""
    series = np.atleast_3d(series)
    return [series[:, :, :, *index[::-1]] for index in np.ndindex(series.shape[:2:-1])]


def get_middle_slice(series: np.ndarray) -> np.ndarray:
    """Return a copy of the middle (height, width) slice of the first volume in `series`."""
    volume = split_volumes(series)[0]
    return volume[..., volume.shape[2] // 2].copy()


def mirror_indices(indices: Array, length: Array) -> Array:
    """Map any integer `indices` into an axis of `length` with a mirrored border."""
    wrapped = indices % (2 * length)
    return wrapped.__array_namespace__().minimum(wrapped, 2 * length - 1 - wrapped)


def pad_to_size(batch: Array, size: Sequence[int]) -> Array:
    """Mirror `batch` at the bottom and right, up to the (height, width) `size`."""
    rows, columns = np.subtract(size, batch.shape[1:3]).tolist()
    padding = ((0, 0), (0, rows), (0, columns), (0, 0))
    xp = batch.__array_namespace__()
    return xp.pad(batch, padding, "symmetric") if rows or columns else batch


def pixel_shuffle(batch: Array, scale: int) -> Array:
    """Move the channels of `batch`, ordered (row, column, channel), to `scale`×`scale` blocks."""
    count, height, width, _ = batch.shape
    blocks = batch.reshape(count, height, width, scale, scale, -1).swapaxes(2, 3)
    return blocks.reshape(count, height * scale, width * scale, -1)


def pixel_unshuffle(batch: Array, scale: int) -> Array:
    """Invert `pixel_shuffle`: move the `scale`×`scale` blocks of `batch` to channels."""
    count, height, width, _ = batch.shape
    blocks = batch.reshape(count, height // scale, scale, width // scale, scale, -1).swapaxes(2, 3)
    return blocks.reshape(count, height // scale, width // scale, -1)

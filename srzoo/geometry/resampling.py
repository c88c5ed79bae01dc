"""Interpolation between grids in world space, with a mirrored border."""

import itertools
import math
from collections.abc import Sequence
from functools import partial
from typing import Literal

import numpy as np

from srzoo.geometry.arrays import Array, Axes, apply_matrix, mirror_indices, reshape_along
from srzoo.geometry.grid import INDEX_TOLERANCE, Grid
from srzoo.parallel import map_threaded

Kernel = Literal["nearest", "linear", "cubic", "spline"]

CHUNK_SIZE = 2**15
"""The voxels of an oblique grid that are interpolated at once, to stay in cache."""


def _evaluate_kernel(kernel: Kernel, distance: np.ndarray) -> np.ndarray:
    d = np.abs(distance)
    if kernel == "cubic":  # Keys' with a = -0.5, as in MATLAB.
        near, far = 1.5 * d**3 - 2.5 * d**2 + 1, -0.5 * d**3 + 2.5 * d**2 - 4 * d + 2
        return np.where(d <= 1, near, np.where(d < 2, far, 0))
    triangle = np.maximum(1 - d, 0)
    return triangle if kernel == "linear" else (np.maximum(2 - d, 0) ** 3 - 4 * triangle**3) / 6


def _compute_taps(
    positions: np.ndarray, length: int, kernel: Kernel, dtype: np.dtype, width: float = 1
) -> list[tuple[np.ndarray, np.ndarray]]:
    """Return each tap's indices and weights for `positions`, without taps of zero weight."""
    radius = math.ceil(2 * width)
    taps = np.floor(positions).astype(int) + np.arange(1 - radius, radius + 1)[:, None]
    weights = _evaluate_kernel(kernel, (positions - taps) / width)
    weights = (weights / weights.sum(axis=0)).astype(dtype)
    return [tap for tap in zip(mirror_indices(taps, length), weights, strict=True) if tap[1].any()]


def _round_positions(positions: np.ndarray, length: int) -> np.ndarray:
    # A position halfway between two voxels must not be decided by a header's rounding.
    return np.floor(positions + 0.501).astype(int).clip(0, length - 1)


def _compute_spline_coefficients(image: Array, axis: int) -> Array:
    from scipy.ndimage import spline_filter1d  # Slow to import.

    if isinstance(image, np.ndarray):
        return spline_filter1d(image, 3, axis, image.dtype, "reflect")
    identity = np.eye(image.shape[axis], dtype=image.dtype)
    return apply_matrix(_compute_spline_coefficients(identity, 0), image, axis)


def interpolate_axis(
    image: Array, positions: np.ndarray, axis: int, kernel: Kernel, width: float = 1
) -> Array:
    """Sample `image` with `kernel` at the fractional indices `positions` of `axis`.

    A `width` above 1 widens the kernel by that factor, against aliasing.
    """
    xp, length = image.__array_namespace__(), image.shape[axis]
    # NumPy's `take` would copy an array that is not in memory order once for every tap.
    strides = image.strides if xp is np else [0] * image.ndim
    order = np.argsort(-np.abs(strides), kind="stable").tolist()
    image, axis = image.transpose(order), order.index(axis)
    inverse_order = np.argsort(order).tolist()
    if kernel == "nearest":
        return xp.take(image, _round_positions(positions, length), axis).transpose(inverse_order)
    if kernel == "spline" and width > 1:
        kernel = "cubic"  # A B-spline's coefficients hold for its own width only.
    elif kernel == "spline":
        image = _compute_spline_coefficients(image, axis)
    result: Array = 0
    for indices, weights in _compute_taps(positions, length, kernel, image.dtype, width):
        result += xp.take(image, indices, axis=axis) * reshape_along(weights, axis, image.ndim)
    return result.transpose(inverse_order)


def resample(
    voxels: Array, source: Grid, target: Grid, kernel: Kernel, *, antialias: bool = True
) -> Array:
    """Interpolate the 3D `voxels` from the grid `source` onto `target` with `kernel`.

    The grids may differ by any affine. With `antialias`, what gets coarser is filtered first.
    """
    # How many source voxels a target voxel spans, along each source axis.
    steps = np.linalg.norm(target.get_index_transform(source)[:3, :3], axis=1)
    widths = np.maximum(1, steps.round(9) * antialias)
    if not target.is_aligned_with(source):
        for axis in np.flatnonzero(widths > 1.01).tolist():
            centres = np.arange(source.shape[axis])
            voxels = interpolate_axis(voxels, centres, axis, kernel, widths[axis])
        return _resample_oblique(voxels, target.get_index_transform(source), target.shape, kernel)
    # Downsampling comes first, which leaves less to upsample.
    for axis in sorted(target.get_changed_axes(source), key=lambda a: (-steps[a].round(3), -a)):
        positions = target.get_positions(source, axis)
        voxels = interpolate_axis(voxels, positions, axis, kernel, widths[axis])
    return voxels


def compute_coverage(source: Grid, target: Grid) -> np.ndarray:
    """Return for each voxel of `target` whether its centre is in the field of view of `source`."""
    indices = [np.float32(index) for index in np.indices(target.shape, sparse=True)]
    is_covered = np.ones(target.shape, bool)
    transform = target.get_index_transform(source)[:3].tolist()
    for (*steps, start), length in zip(transform, source.shape, strict=True):
        offsets = sum(map(np.multiply, steps, indices, strict=True), start - (length - 1) / 2)
        is_covered &= np.abs(offsets) < length / 2 + INDEX_TOLERANCE
    return is_covered


def _resample_oblique(
    voxels: Array, transform: np.ndarray, shape: tuple[int, ...], kernel: Kernel
) -> Array:
    xp, count = voxels.__array_namespace__(), math.prod(shape)
    for axis in range(3) if kernel == "spline" else ():
        voxels = _compute_spline_coefficients(voxels, axis)
    values, (_, width, depth) = voxels.ravel(), voxels.shape

    def interpolate_chunk(flat_indices: np.ndarray) -> Array:
        positions = transform[:3, :3] @ np.unravel_index(flat_indices, shape) + transform[:3, 3:]
        if kernel == "nearest":
            return voxels[*map(_round_positions, positions, voxels.shape, strict=True)]
        compute_taps = partial(_compute_taps, kernel=kernel, dtype=voxels.dtype)
        rows, columns, slices = map(compute_taps, positions, voxels.shape, strict=True)
        result = 0
        for (row, row_weight), (column, column_weight) in itertools.product(rows, columns):
            start = (row * width + column) * depth
            result += row_weight * column_weight * sum(values[start + i] * w for i, w in slices)
        return result

    chunks = np.array_split(np.arange(count), 1 + count // CHUNK_SIZE if xp is np else 1)
    results = (map_threaded if xp is np else map)(interpolate_chunk, chunks)
    return xp.concatenate(list(results)).reshape(shape)


def _resize(image: Array, factor: float, axes: Sequence[int], kernel: Kernel) -> Array:
    for axis in axes:
        length = image.shape[axis]
        size = round(length * factor)
        positions = (np.arange(size) + 0.5) * length / size - 0.5
        image = interpolate_axis(image, positions, axis, kernel, max(1, length / size))
    return image


def downsample_bicubic(high_res: Array, scale: int, axes: Axes = (0, 1)) -> Array:
    """Apply MATLAB's `imresize` to float `high_res`, whose `axes` are multiples of `scale`."""
    return _resize(high_res, 1 / scale, axes, "cubic")


def upsample(low_res: Array, scale: int, axes: Axes = (0, 1), *, kernel: Kernel) -> Array:
    """Enlarge `axes` of `low_res` by `scale` with `kernel`, keeping the field of view."""
    return _resize(low_res, scale, axes[::-1], kernel)


upsample_bicubic = partial(upsample, kernel="cubic")
upsample_bilinear = partial(upsample, kernel="linear")
upsample_nearest = partial(upsample, kernel="nearest")

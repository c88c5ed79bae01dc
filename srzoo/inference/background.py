"""The parts of a scan that are no measurement: a masked background, and padding slices."""

import numpy as np

from srzoo.geometry import Array, Grid, resample
from srzoo.geometry.resampling import interpolate_axis


def find_background_value(voxels: Array) -> Array:
    """Return what a mask or padding would have left in `voxels`: zero, or else their minimum."""
    xp, minimum = voxels.__array_namespace__(), voxels.min()
    is_zero = xp.count_nonzero(voxels == 0) >= xp.count_nonzero(voxels == minimum)
    return minimum * ~is_zero


def fill_empty_slices(voxels: Array, is_background: Array) -> Array:
    """Replace each slice of `voxels` that is all `is_background` by the nearest other one.

    A network would take the step down to padding for a sharp edge, and draw a bright rim.
    """
    indices = np.arange(voxels.shape[2])
    distances = np.abs(indices - indices[:, None]) + len(indices) * is_background.all(axis=(0, 1))
    return voxels[..., distances.argmin(axis=1)]


def resample_background(is_background: Array, source: Grid, target: Grid) -> Array:
    """Return on `target` the regions of the mask `is_background` on `source`.

    An isolated voxel is only noise, and not background.
    """
    pad = is_background.__array_namespace__().pad
    padded = pad(is_background, ((1, 1), (1, 1), (0, 0)), constant_values=True)
    vertical, horizontal = padded[:-2] | padded[2:], padded[:, :-2] | padded[:, 2:]
    in_plane_grid = source.merge_axes(target, [True, True, False])
    is_region = is_background & vertical[:, 1:-1] & horizontal[1:-1]
    is_region = resample(is_region, source, in_plane_grid, "nearest")
    if not target.get_changed_axes(in_plane_grid):
        return is_region
    is_empty = is_background.all(axis=(0, 1), keepdims=True)
    is_padding = interpolate_axis(is_empty, target.get_positions(source, 2), 2, "nearest")
    # Between two slices, anatomy may extend almost to the one in which it is masked.
    weights = resample((~is_region).astype(np.float32), in_plane_grid, target, "linear")
    return is_padding | (weights == 0)

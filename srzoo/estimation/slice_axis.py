"""Inference of the array axis along which a scan's slices are stacked."""

from collections.abc import Iterable

import numpy as np

from srzoo.errors import require_choice
from srzoo.geometry import Grid
from srzoo.io import Inferred, Scan


def infer_slice_axis(
    scan: Scan, requested_axis: int | None = None, prefer_coarsest: bool = False
) -> Inferred[int]:
    """Return the slice axis of `scan`: `requested_axis`, else the header's, else the grid's.

    With `prefer_coarsest`, an axis whose spacing is over twice the median overrides the last two,
    because tools that reorient a scan often leave the old slice axis in the header.
    """
    if requested_axis is not None:
        choices = range(3) if scan.shape[2:] else [2]
        require_choice(f"slice axis for {scan.name}", requested_axis, choices)
        return Inferred(requested_axis, "as asked")
    if len(scan.shape) == 2:
        axis = Inferred(2, "a single slice")
    elif scan.declared_axis is not None:
        axis = Inferred(scan.declared_axis, "as the header says")
    else:
        axis = infer_grid_slice_axis(scan.grid)
    sizes = scan.grid.voxel_size
    if prefer_coarsest and sizes.max() > 2 * np.median(sizes) and axis.value != sizes.argmax():
        return Inferred(int(sizes.argmax()), "the coarsest")
    return axis


def infer_grid_slice_axis(grid: Grid) -> Inferred[int]:
    """Return the most likely slice axis from the shape and the voxel size of `grid`."""
    sizes = grid.voxel_size
    # A narrow crop of thick slices is shortest within the slice.
    is_thick = sizes.max() > 2 * np.median(sizes)
    for axis, length in enumerate(grid.shape):
        if is_thick and length > 1 and axis != sizes.argmax():
            continue
        min_other_length = np.delete(grid.shape, axis).min()
        if 4 * length < min_other_length or length == 1 < min_other_length:
            return Inferred(axis, "much the shortest")
    # For each axis, the number of axes with the same spacing within 1%, including itself.
    match_counts = (np.abs(sizes - sizes[:, None]) <= 0.01 * np.maximum.outer(sizes, sizes)).sum(0)
    if sorted(match_counts) == [1, 2, 2]:
        return Inferred(int(match_counts.argmin()), "whose spacing differs")
    if match_counts[sizes.argmax()] == 1:
        return Inferred(int(sizes.argmax()), "the coarsest")
    return Inferred(2, "the third")


def infer_shared_slice_axes[Key](scans: Iterable[tuple[Key, Scan]]) -> dict[Key, int]:
    """Return, for each key in `scans`, the first slice axis that any header on its grid declares.

    A mask thus gets the axis of its scan. Keys on a grid without a declared axis are omitted.
    """
    grids, axes = {}, dict[tuple, int]()
    for key, scan in scans:
        grids[key] = (scan.grid.shape, tuple(scan.grid.affine.round(2).flat))
        if scan.declared_axis is not None:
            axes.setdefault(grids[key], scan.declared_axis)
    return {key: axes[grid] for key, grid in grids.items() if grid in axes}

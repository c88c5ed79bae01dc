"""Loading a file that is paired with a ground truth: a low-resolution input, a result or a mask."""

from collections.abc import Sequence
from pathlib import Path

import nibabel as nib
import numpy as np

from srzoo.datasets.case import CaseData
from srzoo.datasets.degradation import DegradationConfig
from srzoo.errors import SrzooError
from srzoo.geometry import Grid, Volume, format_shape
from srzoo.io.reading import open_scan

MAX_SHIFT = 0.1
"""In ground-truth voxels. Header rounding is below this, and another grid convention above it."""


def load_paired_volume(
    path: Path,
    case_data: CaseData,
    grids: Sequence[Grid],
    config: DegradationConfig,
    is_mask: bool = False,
) -> Volume:
    """Load a file, and validate its shape, position and intensity units against a ground truth.

    If both files specify a position, their affines decide the order and direction of the axes.

    Args:
        path: The file to load.
        case_data: Has the ground truth.
        grids: The accepted grids, with the axes of the cropped ground truth.
        config: Decides the crop of the ground truth, and whether the files are photos.
        is_mask: Accept any units, and a single volume for a 4D ground truth.
    """
    reference = config.acquisition.crop_to_multiple(case_data.ground_truth)
    is_photo = config.preprocessing.is_for_photos
    scan = open_scan(path, is_photo=is_photo)
    volume = scan.read_all(reference.slice_axis)
    if have_positions := scan.has_world_position and case_data.has_position:
        volume = volume.reorient(
            nib.io_orientation(np.linalg.solve(reference.grid.affine, volume.grid.affine))
        )
    # A photo may be grey or RGB, so its channels are not compared.
    axis_count = 2 if is_photo else 3 if is_mask and volume.voxels.ndim == 3 else None
    shapes = [(*grid.shape, *reference.voxels.shape[3:])[:axis_count] for grid in grids]
    if (shape := volume.voxels.shape[:axis_count]) not in shapes:
        raise SrzooError(
            f"{path} has the shape {volume.voxels.shape}, and its ground truth needs {shapes[0]}."
        )
    grid = grids[shapes.index(shape)]
    if have_positions and (shift := _get_max_shift(volume.grid, grid, reference.grid)) > MAX_SHIFT:
        raise SrzooError(
            f"{path} is not on the ground truth's grid: according to the two headers, its voxels "
            f"of {format_shape(volume.grid.voxel_size)} mm are displaced by up to {shift:.2g} "
            "ground-truth voxels. Resample it to that grid, or correct its affine."
        )
    volume = reference.with_voxels(volume.voxels, None if is_photo else grid)
    if not is_photo and not is_mask:
        _require_same_units(path, volume, reference)
    return volume


def _get_max_shift(actual: Grid, expected: Grid, reference: Grid) -> float:
    """Return the largest offset of `actual` from `expected`, in voxels of `reference`."""
    corners = np.array(list(np.ndindex(2, 2, 2))) * np.subtract(expected.shape, 1)
    shift_affine = np.linalg.solve(reference.affine, actual.affine - expected.affine)
    return float(np.abs(nib.affines.apply_affine(shift_affine, corners)).max())


def _require_same_units(path: Path, volume: Volume, reference: Volume) -> None:
    """Raise if a linear intensity map of `volume` removes most of its error from `reference`."""
    steps = [slice(None, None, 1 + size // 64) for size in reference.grid.shape]
    nearest_indices = [
        reference.grid.get_positions(volume.grid, axis)[step].round().astype(int).clip(0, size - 1)
        for axis, (step, size) in enumerate(zip(steps, volume.grid.shape, strict=True))
    ]
    actual, expected = volume.voxels[np.ix_(*nearest_indices)], reference.voxels[*steps]
    actual, expected = (x[np.isfinite(actual + expected)].astype(float) for x in (actual, expected))
    if not actual.size or not actual.std():
        return
    gain, offset = np.polyfit(actual, expected, 1)
    differs = abs(gain - 1) > 0.05 or abs(expected.mean() - actual.mean()) > 0.05 * expected.std()
    fitted_error = np.square(gain * actual + offset - expected).mean()
    if differs and fitted_error < np.square(actual - expected).mean() / 2:
        raise SrzooError(
            f"{path} is not in the ground truth's units: its range is {actual.min():.3g} to "
            f"{actual.max():.3g}, and the ground truth's is {expected.min():.3g} to "
            f"{expected.max():.3g}. Undo the normalisation that was applied to it."
        )

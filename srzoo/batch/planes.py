"""The planes of a result that its preview and the report show, as 8-bit images."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import nibabel as nib
import numpy as np

from srzoo.estimation.artefacts import TISSUE_LEVEL
from srzoo.geometry import Grid, ImageType, Volume, resample, to_float_voxels
from srzoo.geometry.resampling import compute_coverage
from srzoo.inference.plan import Plan
from srzoo.inference.problem import Reconstruction
from srzoo.inference.references import Reference, to_finite_volume
from srzoo.io import figures

ERROR_RANGE = 0.25
"""The error with the brightest colour, as a fraction of the display range."""
WHITE_PERCENTILE = 99
"""Of the tissue."""
MAX_WHITE_RATIO = 2.6
"""To the tissue's median, so that bright fat or fluid saturates and does not darken the rest."""
SAGITTAL_OFFSET = 0.04
"""From the centre, as a fraction of the width. A head's midline shows mostly the fissure."""
EDGE_IMAGE_SIZE = 480
"""The pixels of an edge image along the largest extent of the field of view."""
EDGE_PERCENTILE = 72
"""The least gradient of an edge, as a percentile of the reference's tissue."""
_ANATOMICAL_PLANES = (("Sagittal", "PASI"), ("Coronal", "LRSI"), ("Axial", "LRAP"))
_LABEL_COLOURS = np.array(
    [
        (240, 200, 60),
        (80, 170, 240),
        (230, 90, 90),
        (90, 200, 130),
        (190, 130, 230),
        (240, 150, 70),
    ],
    np.uint8,
)


class Plane(NamedTuple):
    """One cross-section. Its images are upright, and are (rows, columns) or (rows, columns, 3)."""

    name: str
    letters: str
    """The directions to the left, right, top and bottom. Empty without a position."""
    size: tuple[float, float]
    """The width and the height, in mm if the voxel size is known."""
    baseline: np.ndarray
    """The input, interpolated with the kernel of its image type."""
    result: np.ndarray
    error: np.ndarray | None
    """The error map, from black through red and yellow to white at `ERROR_RANGE`."""
    edges: list[np.ndarray]
    """A boolean image for each reference."""


def extract_planes(
    plan: Plan, result: Reconstruction, references: Sequence[Reference] = ()
) -> list[Plane]:
    """Return the three planes through the tissue of `result`, or the one of a 2D image.

    `result` is that of `plan.first_volume`. The planes show the edges of `references`.
    """
    volume, motion = result.volume, plan.metadata.motion
    if plan.model.preprocessing.channels == 3:
        return [_extract_photo(plan.first_volume, volume)]
    has_position = plan.output_scan.has_world_position
    orientation = nib.io_orientation(volume.grid.affine if has_position else np.eye(4))
    low_res = _downsample_finer_axes(plan.first_volume, volume.grid.voxel_size.min())
    axes = [axis for axis in range(3) if min(np.delete(volume.grid.shape, axis)) > 1] or [2]
    centre = _find_centre(volume)
    if has_position and volume.image_type is not ImageType.LABELS:
        width = volume.grid.shape[axis := int(orientation[:, 0].argmin())]
        centre[axis] = min(centre[axis] + int(SAGITTAL_OFFSET * width), width - 1)
    regions = {
        axis: tuple(np.s_[x : x + 1] if i == axis else np.s_[:] for i, x in enumerate(centre))
        for axis in sorted(axes, key=lambda axis: -orientation[axis, 0])
    }
    values = [to_float_voxels(volume.voxels[region]).ravel() for region in regions.values()]
    black, white = _get_display_range(np.concatenate(values), volume.image_type)

    def extract_plane(axis: int) -> Plane:
        grid, direction = volume.grid.crop(regions[axis]), int(orientation[axis, 0])
        grid = grid.transform(motion) if motion else grid
        extents = (grid.voxel_size * grid.shape)[np.argsort(orientation[:, 0])]
        first, second = np.delete(extents, direction).tolist()
        name, letters = _ANATOMICAL_PLANES[direction] if has_position else ("", "")

        def orient(voxels: np.ndarray) -> np.ndarray:
            image = nib.apply_orientation(voxels, orientation).squeeze(direction)
            return np.rot90(image) if grid.in_mm else image

        def convert_to_pixels(voxels: np.ndarray) -> np.ndarray:
            image = np.nan_to_num(orient(to_float_voxels(voxels)), nan=black)
            if volume.image_type is ImageType.LABELS:
                indices = np.mod(np.ceil(image) - 1, len(_LABEL_COLOURS)).astype(int)
                return _LABEL_COLOURS[indices] * (image != 0)[..., None]
            return _quantise((image.clip(black, white) - black) / (white - black))

        error = None
        if result.error_map:
            error = orient(result.error_map.voxels[regions[axis]]) / ERROR_RANGE / (white - black)
            error = _quantise(3 * np.nan_to_num(error)[..., None] - np.arange(3))
        step = (volume.grid.voxel_size * volume.grid.shape).max() / EDGE_IMAGE_SIZE
        edge_grid = grid.with_voxel_size(np.where(np.arange(3) == axis, grid.voxel_size, step))
        return Plane(
            name,
            letters,
            (first, second) if grid.in_mm else (second, first),
            convert_to_pixels(_interpolate(low_res, grid)),
            convert_to_pixels(volume.voxels[regions[axis]]),
            error,
            [orient(_detect_edges(reference, edge_grid, axis)) for reference in references],
        )

    return [*map(extract_plane, regions)]


def _extract_photo(low_res: Volume, result: Volume) -> Plane:
    baseline, image = (
        figures.get_display_image(voxels, is_colour=True)
        for voxels in (_interpolate(to_finite_volume(low_res), result.grid), result.voxels)
    )
    return Plane("", "", (image.shape[1], image.shape[0]), baseline, image, None, [])


def _quantise(image: np.ndarray) -> np.ndarray:
    return np.rint(255 * image.clip(0, 1)).astype(np.uint8)


def _downsample_finer_axes(volume: Volume, size: float) -> Volume:
    """Return `volume`, finite and with no voxel under `size` mm, so that each plane is quick."""
    volume = to_finite_volume(volume)
    if volume.image_type.kernel == "nearest":
        return volume
    grid = volume.grid.with_voxel_size(np.maximum(volume.grid.voxel_size, size))
    voxels = resample(volume.voxels, volume.grid, grid, volume.image_type.kernel)
    return replace(volume, voxels=voxels, grid=grid)


def _interpolate(volume: Volume, grid: Grid) -> np.ndarray:
    """Resample `volume` to `grid`, with zeros outside its field of view as in a result."""
    voxels = resample(volume.voxels, volume.grid, grid, volume.image_type.kernel, antialias=False)
    return np.where(compute_coverage(volume.grid, grid), voxels, 0)


def _find_centre(volume: Volume) -> list[int]:
    """Return the index of the centroid of the tissue, or of a mask's largest cross-sections."""
    is_mask = volume.image_type is ImageType.LABELS
    steps = [1 if is_mask else math.ceil(length / 64) for length in volume.grid.shape]
    voxels = np.nan_to_num(volume.voxels[*(np.s_[::step] for step in steps)], posinf=0, neginf=0)
    is_tissue = voxels != 0 if is_mask else voxels > voxels.mean()
    if not is_tissue.any():
        return [length // 2 for length in volume.grid.shape]
    areas = [is_tissue.sum(axis=others) for others in ((1, 2), (0, 2), (0, 1))]
    return [
        int(area.argmax()) if is_mask else round(step * np.average(range(len(area)), weights=area))
        for area, step in zip(areas, steps, strict=True)
    ]


def _get_display_range(values: np.ndarray, image_type: ImageType) -> tuple[float, float]:
    """Return the `values` to show as black and white. The amount of air does not change them."""
    values = values[np.isfinite(values)]
    if image_type is ImageType.LABELS or not values.size:
        return 0, 1
    black, middle = np.percentile(values, 1), np.minimum(values, np.percentile(values, 99)).mean()
    bright = values[values > middle]
    white = np.percentile(bright, WHITE_PERCENTILE) if bright.size else black
    if white > black and image_type is ImageType.INTENSITY:
        tissue = values[values > black + TISSUE_LEVEL * (white - black)]
        white = min(white, black + MAX_WHITE_RATIO * (np.median(tissue) - black))
    return float(black), float(white if white > black else black + max(1, abs(black)))


def _detect_edges(reference: Reference, grid: Grid, axis: int) -> np.ndarray:
    """Return the strong zero crossings of the Laplacian of `reference`, on the plane `grid`."""
    from scipy import ndimage  # Slow to import.

    voxels = resample(reference.volume.voxels, reference.grid, grid, "linear", antialias=False)
    image, is_covered = voxels.squeeze(axis), compute_coverage(reference.grid, grid).squeeze(axis)
    sigma = max(3, np.median(reference.grid.voxel_size) / np.delete(grid.voxel_size, axis).min())
    image = ndimage.gaussian_filter(image, sigma)
    gradient = np.hypot(ndimage.sobel(image, 0), ndimage.sobel(image, 1))
    is_concave = ndimage.laplace(image) < 0
    if not (is_tissue := is_covered & (image > image.mean())).any():
        return np.zeros(grid.shape, bool)
    is_strong = is_covered & (gradient > np.percentile(gradient[is_tissue], EDGE_PERCENTILE))
    return np.expand_dims(is_strong & is_concave & ~ndimage.binary_erosion(is_concave), axis)

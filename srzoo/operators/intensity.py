"""Voxel intensities: normalisation, missing values and noise."""

import math
from typing import Literal, NamedTuple

import numpy as np

from srzoo.geometry import Array, split_volumes

Normalisation = Literal["percentile-99", "unit", "rgb-mean", "rgb", "rgb-unit", "rgb-unit-mean"]
"""For scans in any units, and then for photos, as `PHOTO_NORMALISATIONS` defines them."""


class IntensityNormalisation(NamedTuple):
    """A network sees `offset` as 0, and `offset + scale` as 1."""

    offset: Array
    scale: Array

    @classmethod
    def estimate(
        cls, low_res: Array, normalisation: Normalisation = "percentile-99"
    ) -> IntensityNormalisation:
        """Return the `normalisation` for the volume `low_res`. An outlier voxel does not move it.

        For a scan, the offset is 0 unless the 2nd percentile is negative, as in a z-scored scan.
        The scale is the 99th percentile of the other voxels, however much air was masked.
        """
        if normalisation in PHOTO_NORMALISATIONS:
            return PHOTO_NORMALISATIONS[normalisation]
        xp = low_res.__array_namespace__()
        values = xp.sort(low_res.ravel("K" if xp is np else "C"))
        offset = xp.minimum(values[math.ceil(0.02 * (values.size - 1))], 0)
        distances = xp.sort(xp.abs(values - offset))
        scale = distances[-1 - (xp.count_nonzero(distances) + 98) // 100]
        return cls(offset, scale + (scale == 0))

    def normalise(self, image: Array) -> Array:
        """Convert `image` from the scan's units to the network's."""
        return (image - self.offset) / self.scale

    def denormalise(self, image: Array) -> Array:
        """Convert `image` to the scan's units. In NumPy this is in place, to save two copies."""
        image *= self.scale
        image += self.offset
        return image


_DIV2K_MEAN = np.array([114.444, 111.4605, 103.02], np.float32)

PHOTO_NORMALISATIONS: dict[str, IntensityNormalisation] = {
    "unit": IntensityNormalisation(0.0, 255.0),
    "rgb-mean": IntensityNormalisation(_DIV2K_MEAN, 1.0),
    # Other projects' weights expect these.
    "rgb": IntensityNormalisation(0.0, 1.0),
    "rgb-unit": IntensityNormalisation(0.0, 255.0),
    "rgb-unit-mean": IntensityNormalisation(_DIV2K_MEAN, 255.0),
}


OFFSET_TOLERANCE = 0.01
"""An offset below this fraction of a scan's range is its noise floor. From twice that, it counts
in full."""
OUTLIER_FACTOR = 3
"""A voxel beyond this many times the 99.9th percentile is an outlier."""


def remove_offset_and_outliers(voxels: Array) -> tuple[Array, Array, Array]:
    """Split finite `voxels` into a scan that starts at zero, an offset, and the outliers' excess.

    The three add up to `voxels`, and are continuous in them. The offset is the minimum. Where a
    thin tail lies below the darkest values, as with ringing, it is the 2nd percentile instead.
    """
    xp = voxels.__array_namespace__()
    values = xp.sort(voxels.ravel("K" if xp is np else "C"))
    floor, low, dark = (values[int(q * values.size)] for q in (0.001, 0.02, 0.1))
    minimum = xp.maximum(values[0], 2 * floor - low)
    # Percentiles of what is above the minimum, however much of the volume is masked.
    count = xp.count_nonzero(values > values[0])
    span, peak = (values[-1 - count // n] - low + 1e-30 for n in (100, 1000))
    tail_ratio = (low - minimum) / (dark - low + OFFSET_TOLERANCE * span)
    offset = minimum + (low - minimum) * xp.clip(tail_ratio / 2 - 1, 0, 1)
    offset *= xp.clip(xp.minimum(abs(offset), span) / (OFFSET_TOLERANCE * span) - 1, 0, 1)
    inliers = xp.clip(voxels, minimum, low + OUTLIER_FACTOR * peak)
    return inliers - offset, offset, voxels - inliers


def fill_missing(image: np.ndarray) -> tuple[np.ndarray, np.ndarray | None]:
    """Give each non-finite voxel of `image`, (height, width, ...), its slice's nearest value.

    A slice without any value copies the nearest slice that has some. Also returns the mask of the
    filled voxels, or None if there were none.
    """
    missing = ~np.isfinite(image)
    if not missing.any():
        return image, None
    from scipy.ndimage import distance_transform_edt  # Slow to import, and seldom needed.

    filled = np.where(missing, 0, image)
    for index in np.ndindex(image.shape[2:]):
        plane, holes = filled[:, :, *index], missing[:, :, *index]
        if holes.any() and not holes.all():
            sources = distance_transform_edt(holes, return_distances=False, return_indices=True)
            plane[...] = plane[tuple(sources)]
    for volume, holes in zip(split_volumes(filled), split_volumes(missing), strict=True):
        if (empty := holes.all(axis=(0, 1))).any() and not empty.all():
            (sources,) = distance_transform_edt(empty, return_distances=False, return_indices=True)
            volume[...] = volume[..., sources]
    return filled, missing


def apply_rician_noise(image: Array, real_noise: Array, imaginary_noise: Array) -> Array:
    """Return the magnitude of the real `image` plus `real_noise` and `imaginary_noise`."""
    return abs(image + real_noise + 1j * imaginary_noise)


def add_rician_noise(image: np.ndarray, sigma: float, rng: np.random.Generator) -> np.ndarray:
    """Return `image` with Rician noise from `rng`, of deviation `sigma` in its own units."""
    return apply_rician_noise(image, *sigma * rng.standard_normal((2, *image.shape), np.float32))

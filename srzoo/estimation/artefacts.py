"""Detection of dark slices, and of motion between slices, in a stack of thick slices.

Each slice is compared with its neighbours. Anatomy changes their relative gain and position
gradually, whereas an artefact changes it and then reverses the change. The thresholds were chosen
on the training scans, and `benchmarks.flags` measures the detection rates.
"""

from itertools import pairwise
from typing import NamedTuple

import numpy as np

from srzoo.geometry import Grid, resample

MIN_SLICE_COUNT = 7
MIN_PIXEL_COUNT = 16
"""Along each axis of a downsampled slice."""
PIXEL_SIZE = 2.0
"""In mm: what the slices are downsampled to."""
TISSUE_LEVEL = 0.15
"""The least intensity of tissue, as a fraction of the stack's 99th percentile."""
MIN_TISSUE_AREA = 0.25
"""A slice is tested if it has this fraction of the largest tissue area of any slice."""
DARK_GAIN = 0.8
"""A slice is dark below this gain, relative to the slices on both sides."""
DARK_END_GAIN = 0.55
"""The same for the first and the last slice, which have one neighbour and may be partial."""
MAX_DARK_RUN = 3
"""The most consecutive slices that are detected as dark, unless they are empty."""
MAX_SHIFT = 12.0
"""In mm: the search radius for the shift between adjacent slices."""
MIN_MOTION_EXTENT = 70.0
"""In mm. In a narrower field of view, changes of anatomy between slices pass for shifts."""
MIN_DISPLACEMENT = 1.5
"""In mm. A slice this far from the midpoint of its neighbours is displaced."""
MIN_DISPLACED_FRACTION = 0.25
"""The fraction of the tested slices that must be displaced to count as irregular motion."""
MIN_CORRELATION = 0.4
"""Between the gradients of adjacent slices. Below it, a single shift is unreliable."""


class Artefacts(NamedTuple):
    """What `detect_artefacts` found."""

    dark_slices: tuple[int, ...] = ()
    """The indices of the dark or empty slices."""
    motion: float | None = None
    """The typical in-plane displacement of a slice in mm. None without motion."""


def detect_artefacts(voxels: np.ndarray, grid: Grid) -> Artefacts:
    """Return the artefacts of the float32 `voxels`, (height, width, slices) on `grid` in mm.

    Non-finite voxels count as background. A stack that is too small to test has no artefacts.
    """
    coarse_grid = grid.with_voxel_size(np.maximum(grid.voxel_size, [PIXEL_SIZE, PIXEL_SIZE, 0]))
    if grid.shape[2] < MIN_SLICE_COUNT or min(coarse_grid.shape[:2]) < MIN_PIXEL_COUNT:
        return Artefacts()
    slices = _normalise_slices(voxels, grid, coarse_grid)
    areas = (slices > TISSUE_LEVEL).sum(axis=(1, 2))
    if not areas.any():
        return Artefacts()
    # At half the level, so that a dark slice at either end still has its tissue.
    faint_areas = (slices > TISSUE_LEVEL / 2).sum(axis=(1, 2))
    indices = np.flatnonzero(faint_areas >= MIN_TISSUE_AREA * areas.max())
    dark = indices[_find_dark_slices(slices[indices])].tolist()
    for before, after in pairwise(indices):
        # Between two limbs the area falls gradually, and at an empty slice abruptly.
        limit = MIN_TISSUE_AREA * faint_areas[[before, after]].min()
        if (faint_areas[before + 1 : after] < limit).all():
            dark += range(before + 1, after)
    motion = _estimate_motion(slices[indices], coarse_grid.voxel_size[:2])
    return Artefacts(tuple(sorted(dark)), motion)


def _normalise_slices(voxels: np.ndarray, grid: Grid, coarse_grid: Grid) -> np.ndarray:
    """Return (slices, height, width) on `coarse_grid`, with air at 0 and bright tissue at 1."""
    if not (is_finite := np.isfinite(voxels)).all():
        voxels = np.where(is_finite, voxels, voxels.min(initial=0, where=is_finite))
    slices = np.moveaxis(resample(voxels, grid, coarse_grid, "linear"), 2, 0)
    lows, highs = np.percentile(slices[:, ::2, ::2], [1, 99], axis=(1, 2))
    if not (is_measured := highs - lows > 1e-3 * (highs - lows).max()).any():
        return np.zeros_like(slices)
    # Percentiles over the slices, so that padding, a dark slice or an outlier cannot set the range.
    low = np.median(lows[is_measured])
    high = np.percentile(highs[is_measured], 75)
    return ((slices - low) / (high - low) * is_measured[:, None, None]).clip(0, 2).astype("f4")


def _estimate_gain(first: np.ndarray, second: np.ndarray) -> float:
    """Return the median ratio of `second` to `first`, over the tissue that both show."""
    is_tissue = (np.maximum(first, second) > TISSUE_LEVEL) & (
        np.minimum(first, second) > TISSUE_LEVEL / 3
    )
    return float(np.median(second[is_tissue] / first[is_tissue])) if is_tissue.any() else 1.0


def _find_dark_slices(slices: np.ndarray) -> np.ndarray:
    """Return whether each of `slices` is in a run where the gain falls and then rises."""
    gains = np.array([*map(_estimate_gain, slices[:-1], slices[1:], strict=True)])
    is_dark = np.zeros(len(slices), bool)
    rises = np.flatnonzero(1 / gains < DARK_GAIN)
    for fall in np.flatnonzero(gains < DARK_GAIN):
        if (ends := rises[(rises > fall) & (rises <= fall + MAX_DARK_RUN)]).size:
            is_dark[fall + 1 : ends[0] + 1] = True
    if gains.size:
        is_dark[0] |= 1 / gains[0] < DARK_END_GAIN
        is_dark[-1] |= gains[-1] < DARK_END_GAIN
    return is_dark


def _estimate_motion(slices: np.ndarray, pixel_size: np.ndarray) -> float | None:
    if len(slices) < MIN_SLICE_COUNT or min(slices.shape[1:] * pixel_size) < MIN_MOTION_EXTENT:
        return None
    shifts, correlations = _estimate_shifts(slices, pixel_size)
    offsets = np.diff(shifts, axis=0) / 2  # This cancels the constant shift of oblique anatomy.
    # Motion between the passes of an interleaved acquisition alternates in sign. Errors do not.
    signs = np.resize([1, -1], len(offsets))[:, None]
    if (alternating := np.linalg.norm(np.median(signs * offsets, axis=0))) > MIN_DISPLACEMENT:
        return float(alternating)
    distances = np.linalg.norm(offsets, axis=1)
    is_reliable = np.minimum(correlations[:-1], correlations[1:]) > MIN_CORRELATION
    displaced = distances[is_reliable & (distances > MIN_DISPLACEMENT)]
    is_motion = len(displaced) >= max(3, MIN_DISPLACED_FRACTION * len(distances))
    return float(np.median(displaced)) if is_motion else None


def _estimate_shifts(slices: np.ndarray, pixel_size: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the (slices - 1, 2) shifts in mm between adjacent `slices`, and their correlations."""
    from scipy import fft  # Slow to import.

    height, width = slices.shape[1:]
    window = np.sqrt(np.outer(np.hanning(height), np.hanning(width)), dtype=np.float32)
    shape = (fft.next_fast_len(height, real=True), fft.next_fast_len(width, real=True))
    spectra = fft.rfft2((slices - slices.mean(axis=(1, 2), keepdims=True)) * window, shape)
    # The weight correlates the images' gradients, whose peak is sharper.
    spectra *= np.hypot(fft.fftfreq(shape[0])[:, None], fft.rfftfreq(shape[1]))
    spectra /= np.linalg.norm(fft.irfft2(spectra, shape), axis=(1, 2), keepdims=True) + 1e-12
    correlations = fft.irfft2(spectra[1:] * spectra[:-1].conj(), shape)
    radius = int(MAX_SHIFT / PIXEL_SIZE)
    lags = np.arange(-radius - 1, radius + 2)
    correlations, shifts = correlations[:, lags[:, None], lags], []
    for correlation in correlations:
        interior = correlation[1:-1, 1:-1]
        row, column = np.add(np.unravel_index(interior.argmax(), interior.shape), 1)
        lines = [correlation[row - 1 : row + 2, column], correlation[row, column - 1 : column + 2]]
        before, peak, after = np.transpose(lines)
        vertex = (after - before) / np.maximum(2 * (2 * peak - before - after), 1e-12)
        shifts.append(lags[[row, column]] + vertex.clip(-0.5, 0.5))
    return np.multiply(shifts, pixel_size), correlations.max(axis=(1, 2))

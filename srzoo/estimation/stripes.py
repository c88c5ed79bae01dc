"""Estimation of the alternating slice gain (stripes) of an interleaved acquisition.

Scanners acquire odd and even slices in separate passes, and cross-talk changes their signal.
Anatomy has as much power at a period slightly longer than two slices, whereas stripes have none,
so that period serves as the null hypothesis. The constants were chosen on the training scans.
"""

import math
from dataclasses import dataclass

import numpy as np

from srzoo.geometry import Array, Grid, resample
from srzoo.operators import IntensityNormalisation

MIN_SLICE_COUNT = 10
COARSE_PIXEL_SIZE = 0.7
"""In slice spacings: the pixel size that the slices are downsampled to."""
SMOOTHING_SIGMAS = (5, 5, 2)
"""In coarse voxels: the standard deviations of the Gaussian over which the gain is pooled."""
EDGE_THRESHOLD = 0.04
"""Neighbouring slices that differ by much more than twice this fraction are different tissues."""
ITERATION_COUNT = 4


@dataclass(frozen=True, eq=False)
class Stripes:
    """A smooth gain error whose sign alternates from slice to slice."""

    coarse_grid: Grid
    gain_error: np.ndarray
    """The relative excess brightness of each voxel of `coarse_grid`."""
    strength: float
    """The root mean square of the gain error over the tissue."""

    def remove(self, voxels: Array, grid: Grid) -> Array:
        """Divide the gain out of `voxels`, (height, width, slices) on `grid`, in NumPy or JAX."""
        offset = IntensityNormalisation.estimate(voxels).offset
        gain_error = voxels.__array_namespace__().asarray(self.gain_error)
        gain = 1 + resample(gain_error, self.coarse_grid, grid, "linear")
        return offset + (voxels - offset) / gain


def estimate_stripes(voxels: np.ndarray, grid: Grid) -> Stripes | None:
    """Return the stripes of `voxels`, (height, width, slices) on `grid`, if significant."""
    if grid.shape[2] < MIN_SLICE_COUNT:
        return None
    from scipy.ndimage import gaussian_filter  # Slow to import.

    sizes = grid.voxel_size
    coarse_grid = grid.with_voxel_size(np.maximum(sizes, COARSE_PIXEL_SIZE * sizes[2]))
    normalised = IntensityNormalisation.estimate(voxels).normalise(voxels)
    coarse = resample(normalised, grid, coarse_grid, "linear")
    below, above = coarse[..., :-1], coarse[..., 1:]
    is_tissue = np.minimum(below, above) > 0.15
    signs = np.resize([1, -1], grid.shape[2]).astype(np.float32)
    contrast = signs[:-1] * (below - above) / np.where(is_tissue, below + above, np.inf)

    def compute_weights(residual: np.ndarray) -> np.ndarray:
        return is_tissue / (1 + np.square(residual / EDGE_THRESHOLD)) ** 2

    def compute_local_mean(values: np.ndarray, weights: np.ndarray) -> np.ndarray:
        total, total_weight = (
            gaussian_filter(x, SMOOTHING_SIGMAS, mode="constant")
            for x in (weights * values, weights)
        )
        return total / (total_weight + 0.01)

    def compute_power(field: np.ndarray) -> float:
        return float(np.square(np.abs(field[is_tissue])).sum())

    weights = compute_weights(contrast)
    detuned = contrast * np.exp(0.3j * np.pi * np.arange(len(signs) - 1)).astype(np.complex64)
    field, null_field = compute_local_mean(contrast, weights), compute_local_mean(detuned, weights)
    sample_count = weights.sum() / math.prod(2 * math.sqrt(math.pi) * s for s in SMOOTHING_SIGMAS)
    # They fade in from 3 to 4 standard errors above the null, and from 1 to 2 samples.
    excess = math.sqrt(compute_power(field) / (compute_power(null_field) + 1e-30)) - 1
    confidence = np.clip([excess * math.sqrt(sample_count) - 3, sample_count - 1], 0, 1).prod()
    if not confidence:
        return None
    for _ in range(ITERATION_COUNT):  # The weights favour low contrast, so each step undershoots.
        field += compute_local_mean(contrast - field, compute_weights(contrast - field))
    field *= confidence
    padded = np.pad(field, ((0, 0), (0, 0), (1, 1)), "edge")
    gain_error = signs * (padded[..., :-1] + padded[..., 1:]) / 2
    return Stripes(coarse_grid, gain_error, math.sqrt(compute_power(field) / is_tissue.sum()))

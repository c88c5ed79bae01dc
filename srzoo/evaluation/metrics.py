"""Image quality metrics of one case: a slice (height, width) or a volume (height, width, ...).

This module imports no JAX, so that `srzoo.psnr` and the other metrics load quickly.
"""

from typing import Literal, get_args

import numpy as np
from numpy.typing import ArrayLike

from srzoo.errors import SrzooError
from srzoo.geometry import to_float_voxels, to_slices

Metric = Literal["psnr", "ssim", "nrmse", "hfen"]
METRICS: tuple[Metric, ...] = get_args(Metric)

SSIM_KERNEL_SIZE = 11
HFEN_KERNEL_SIZE = 15
GAUSSIAN_SIGMA = 1.5
"""The standard deviation of both kernels, in pixels."""
_BLOCK_ROW_COUNT = 16


def _make_band_matrix(taps: np.ndarray) -> np.ndarray:
    """Return the matrix that computes `_BLOCK_ROW_COUNT` rows of a correlation with `taps`."""
    rows = [np.pad(taps, (row, _BLOCK_ROW_COUNT - 1 - row)) for row in range(_BLOCK_ROW_COUNT)]
    return np.array(rows, np.float32)


def _make_gaussian_taps(size: int) -> tuple[np.ndarray, np.ndarray]:
    """Return `size` taps of the normalised Gaussian, and of its second derivative."""
    squares = np.square((np.arange(size) - size // 2) / GAUSSIAN_SIGMA)
    taps = np.exp(-squares / 2) / np.exp(-squares / 2).sum()
    return taps, taps * (squares - 1) / GAUSSIAN_SIGMA**2


_SSIM_GAUSSIAN = _make_band_matrix(_make_gaussian_taps(SSIM_KERNEL_SIZE)[0])
_HFEN_GAUSSIAN, _HFEN_DERIVATIVE = map(_make_band_matrix, _make_gaussian_taps(HFEN_KERNEL_SIZE))
_HFEN_BOX = _make_band_matrix(np.ones(HFEN_KERNEL_SIZE))


def _filter_columns(planes: np.ndarray, band: np.ndarray) -> np.ndarray:
    """Filter `planes` (count, height, width) along axis 1 by `band`, over the valid region."""
    (count, height, width), overlap = planes.shape, band.shape[1] - _BLOCK_ROW_COUNT
    result = np.empty((count, height - overlap, width), np.float32)
    for start in range(0, result.shape[1], _BLOCK_ROW_COUNT):
        rows = planes[:, start : start + _BLOCK_ROW_COUNT + overlap]
        block = band[: rows.shape[1] - overlap, : rows.shape[1]]
        np.matmul(block, rows, out=result[:, start : start + _BLOCK_ROW_COUNT])
    return result


def _filter_planes(planes: np.ndarray, vertical: np.ndarray, horizontal: np.ndarray) -> np.ndarray:
    """Filter `planes` (count, height, width) by two band matrices. Each result is transposed."""
    return _filter_columns(_filter_columns(planes, vertical).swapaxes(1, 2), horizontal)


def compute_foreground_mask(volume: np.ndarray) -> np.ndarray:
    """Return the head mask of `volume` (height, width, slices).

    The mask holds the voxels that are brighter than air, with the holes of each slice filled.
    """
    from scipy import ndimage  # Slow to import, and rarely needed.

    values = np.nan_to_num(volume, nan=0, posinf=0, neginf=0)
    minimum, maximum = np.quantile(values, [0.02, 0.99])
    is_tissue = ndimage.uniform_filter(values, (5, 5, 1)) > minimum + 0.1 * (maximum - minimum)
    in_plane_structure = ndimage.generate_binary_structure(2, 1)[..., None]
    return ndimage.binary_fill_holes(is_tissue, in_plane_structure)


def _prepare_inputs(
    image: ArrayLike, truth: ArrayLike, mask: ArrayLike | None, peak: float | None = None
) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray, float]:
    """Validate a metric's arguments, and return four arrays (slices, height, width) and the peak.

    The arrays are `image` and `truth`, zeroed where either is not finite; the mask of the finite
    voxels; and the intersection of that with `mask`.
    """
    image, truth = to_float_voxels(image), to_float_voxels(truth)
    for name, array in (("image", image), ("mask", mask)):
        if array is not None and np.shape(array) != truth.shape:
            raise SrzooError(
                f"The {name}'s shape {np.shape(array)} differs from the ground truth's shape "
                f"{truth.shape}."
            )
    is_finite = np.isfinite(truth)
    if peak is None:
        peak = float(
            truth.max() if is_finite.all() else truth.max(where=is_finite, initial=-np.inf)
        )
    if not peak > 0:
        raise SrzooError(
            f"There is no peak to score by: `peak`, by default the ground truth's maximum, is "
            f"{peak:g} and must be positive."
        )
    is_finite &= np.isfinite(image)
    if not is_finite.all():
        image, truth = np.where(is_finite, image, 0), np.where(is_finite, truth, 0)
    is_scored = is_finite if mask is None else is_finite & np.asarray(mask, bool)
    return to_slices(image), to_slices(truth), to_slices(is_finite), to_slices(is_scored), peak


def psnr(
    image: ArrayLike, truth: ArrayLike, peak: float | None = None, mask: ArrayLike | None = None
) -> float:
    """Return the PSNR of `image` against `truth`, both (height, width, ...), in dB.

    It follows from the mean squared error of the whole case, so blank slices cannot inflate it.
    `peak` defaults to the maximum of `truth`. NaN voxels are excluded, as are those outside
    `mask`, which has the shape of `truth`.
    """
    image, truth, _, is_scored, peak = _prepare_inputs(image, truth, mask, peak)
    error = image - truth
    error *= is_scored
    error /= peak
    squared_error = np.square(error, out=error).sum(dtype=np.float64)
    with np.errstate(divide="ignore"):
        return float(-10 * np.log10(squared_error / _count_scored_voxels(is_scored)))


def ssim(
    image: ArrayLike, truth: ArrayLike, peak: float | None = None, mask: ArrayLike | None = None
) -> float:
    """Return Wang's SSIM of `image` against `truth`, both (height, width, ...).

    It uses an 11×11 Gaussian kernel, and is averaged over the valid region of every slice. `peak`
    is the data range, and defaults to the maximum of `truth`. A kernel position is excluded if it
    covers a NaN, or if its centre is outside `mask`, which has the shape of `truth`.
    """
    image, truth, is_finite, is_scored, peak = _prepare_inputs(image, truth, mask, peak)
    if min(image.shape[1:]) < SSIM_KERNEL_SIZE:
        raise SrzooError(
            f"SSIM needs slices of at least {SSIM_KERNEL_SIZE}×{SSIM_KERNEL_SIZE}, "
            f"not {image.shape[1:]}."
        )
    radius = SSIM_KERNEL_SIZE // 2
    is_scored = is_scored[:, radius:-radius, radius:-radius]
    if not is_finite.all():
        nan_weight = _filter_planes((~is_finite).astype(np.float32), _SSIM_GAUSSIAN, _SSIM_GAUSSIAN)
        is_scored = is_scored & (nan_weight == 0).swapaxes(1, 2)
    slices = zip(*map(_to_slice_major, (image, truth, is_scored)), strict=True)
    total = sum(_sum_similarity(x, y, slice_mask, peak) for x, y, slice_mask in slices)
    return total / _count_scored_voxels(is_scored)


def nrmse(image: ArrayLike, truth: ArrayLike, mask: ArrayLike | None = None) -> float:
    """Return the norm of `image - truth` over the norm of `truth`, both (height, width, ...).

    NaN voxels are excluded, as are those outside `mask`, which has the shape of `truth`.
    """
    image, truth, _, is_scored, peak = _prepare_inputs(image, truth, mask)
    squared_norms = (
        np.square(array / peak).sum(dtype=np.float64, where=is_scored)
        for array in (image - truth, truth)
    )
    return _divide_norms(*squared_norms)


def hfen(image: ArrayLike, truth: ArrayLike, mask: ArrayLike | None = None) -> float:
    """Return the high-frequency error norm of `image` against `truth`, both (height, width, ...).

    It is the `nrmse` of each slice's Laplacian of Gaussian: 15×15 with σ = 1.5, padded with zeros.
    A kernel position is excluded if it covers a NaN, or if its centre is outside `mask`, which has
    the shape of `truth`.
    """
    image, truth, is_finite, is_scored, peak = _prepare_inputs(image, truth, mask)
    radius, squared_norms = HFEN_KERNEL_SIZE // 2, np.zeros(2)
    padded = np.zeros((2, *np.add(image.shape[1:], 2 * radius)), np.float32)
    interior = padded[:, radius:-radius, radius:-radius]
    slices = zip(*map(_to_slice_major, (image, truth, is_finite, is_scored)), strict=True)
    for x, y, finite_mask, slice_mask in slices:
        if not finite_mask.all():
            interior[0] = ~finite_mask
            slice_mask = slice_mask & (_filter_planes(padded[:1], _HFEN_BOX, _HFEN_BOX)[0].T == 0)
        interior[0], interior[1] = (x - y) / peak, y / peak
        laplacian = _filter_planes(padded, _HFEN_GAUSSIAN, _HFEN_DERIVATIVE)
        laplacian += _filter_planes(padded, _HFEN_DERIVATIVE, _HFEN_GAUSSIAN)
        laplacian *= slice_mask.T
        squared_norms += np.square(laplacian, out=laplacian).sum(axis=(1, 2))
    return _divide_norms(*squared_norms)


def _divide_norms(squared_error_norm: float, squared_truth_norm: float) -> float:
    if not squared_truth_norm > 0:
        raise SrzooError("There is nothing to score: the ground truth is zero inside the mask.")
    return float(np.sqrt(squared_error_norm / squared_truth_norm))


def _sum_similarity(x: np.ndarray, y: np.ndarray, is_scored: np.ndarray, peak: float) -> float:
    """Sum the SSIM map of the slices `x` and `y` over `is_scored`, a mask of the valid region."""
    # Sums and differences need four filtered planes where the usual moments need five. They also
    # avoid cancellation in float32, because the difference of two similar images is small.
    planes = np.empty((4, *x.shape), np.float32)
    np.add(x, y, out=planes[0])
    np.subtract(x, y, out=planes[1])
    planes[:2] /= peak
    np.square(planes[:2], out=planes[2:])
    moments = _filter_planes(planes, _SSIM_GAUSSIAN, _SSIM_GAUSSIAN)
    squared_means, variances = np.square(moments[:2], out=moments[:2]), moments[2:]
    variances -= squared_means
    squared_means[0] += 2 * 0.01**2
    variances[0] += 2 * 0.03**2
    similarity = (squared_means[0] - squared_means[1]) * (variances[0] - variances[1])
    similarity /= (squared_means[0] + squared_means[1]) * (variances[0] + variances[1])
    return float(similarity.sum() if is_scored.all() else similarity[is_scored.T].sum())


def _to_slice_major(slices: np.ndarray) -> np.ndarray:
    """Return `slices` (count, height, width), copied if they are interleaved in memory."""
    return slices if slices.strides[0] == max(slices.strides) else np.ascontiguousarray(slices)


def _count_scored_voxels(is_scored: np.ndarray) -> int:
    if not (voxel_count := np.count_nonzero(is_scored)):
        raise SrzooError("There is nothing to score: every voxel is NaN or outside the mask.")
    return int(voxel_count)

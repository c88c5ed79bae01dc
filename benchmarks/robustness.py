"""Measure a model on out-of-distribution input, and around small simulated lesions.

usage: python -m benchmarks.robustness TEST_SCANS [CHECKPOINT]
"""

import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
from scipy import ndimage

import srzoo
from benchmarks.markdown import print_header, print_row
from srzoo.datasets.degradation import DegradationConfig
from srzoo.datasets.directory import open_directory
from srzoo.evaluation.metrics import compute_foreground_mask
from srzoo.operators.acquisitions import KSpace
from srzoo.operators.intensity import IntensityNormalisation, add_rician_noise

Pair = tuple[np.ndarray, np.ndarray]
"""A low-resolution input and its ground truth."""

LESION_CONTRAST = 0.3
"""Relative to bright tissue."""
LESION_WIDTHS = (1, 2, 3, 5)
"""In ground-truth pixels."""


def _get_tissue_level(ground_truth: np.ndarray) -> float:
    return IntensityNormalisation.estimate(ground_truth).scale


def _add_noise(image: np.ndarray, ground_truth: np.ndarray, sigma: float) -> np.ndarray:
    sigma *= _get_tissue_level(ground_truth)
    return add_rician_noise(image, sigma, np.random.default_rng(0))


def _make_clean_pair(ground_truth: np.ndarray, scale: int) -> Pair:
    return srzoo.degrade(ground_truth, scale), ground_truth


def _make_noisy_pair(ground_truth: np.ndarray, scale: int, sigma: float) -> Pair:
    return _add_noise(srzoo.degrade(ground_truth, scale), ground_truth, sigma), ground_truth


def _make_filtered_pair(ground_truth: np.ndarray, scale: int, sigma: float) -> Pair:
    """Simulate a clinical scanner, whose k-space filter applies to the noise too."""
    noisy = _add_noise(ground_truth, ground_truth, scale * sigma)
    return srzoo.degrade(noisy, scale, "scanner", "partial"), ground_truth


def _make_cropped_pair(ground_truth: np.ndarray, scale: int) -> Pair:
    low_res = srzoo.degrade(ground_truth, scale)
    top, left = (size // 2 - 32 for size in low_res.shape[:2])
    region = np.s_[top * scale : (top + 64) * scale, left * scale : (left + 64) * scale]
    return low_res[top : top + 64, left : left + 64], ground_truth[region]


def _make_z_scored_pair(ground_truth: np.ndarray, scale: int) -> Pair:
    return _make_clean_pair((ground_truth - ground_truth.mean()) / ground_truth.std(), scale)


CONDITIONS: dict[str, Callable[[np.ndarray, int], Pair]] = {
    "Clean": _make_clean_pair,
    "Rician noise, 2% of bright tissue": partial(_make_noisy_pair, sigma=0.02),
    "Rician noise, 4%": partial(_make_noisy_pair, sigma=0.04),
    "Rician noise, 8%": partial(_make_noisy_pair, sigma=0.08),
    "Noise of 4%, and the `partial` filter": partial(_make_filtered_pair, sigma=0.04),
    "Cropped through the anatomy": _make_cropped_pair,
    "Z-scored": _make_z_scored_pair,
}


def print_gain_table(
    model: srzoo.Model, baselines: list[srzoo.Model], ground_truths: list[np.ndarray]
) -> None:
    """Print the gains of `model` over `baselines` on `ground_truths`, for each of `CONDITIONS`."""
    titles = ["Over the better baseline, dB", "Worst case", "Worst over zero-fill"]
    print_header("Input", *titles, "With --denoise")
    for name, make_pair in CONDITIONS.items():
        scores = []
        for low_res, ground_truth in (make_pair(x, model.scale) for x in ground_truths):
            results = [method.upscale(low_res) for method in (*baselines, model)]
            results += [model.upscale(low_res, denoise=True)] if "noise" in name.lower() else []
            scores.append([srzoo.psnr(result, ground_truth) for result in results])
        bicubic_psnr, zero_fill_psnr, model_psnr, *denoised_psnrs = np.transpose(scores)
        baseline_psnr = np.maximum(bicubic_psnr, zero_fill_psnr)
        margins = model_psnr - baseline_psnr
        gains = [np.mean(margins), min(margins), min(model_psnr - zero_fill_psnr)]
        gains += [np.mean(psnr - baseline_psnr) for psnr in denoised_psnrs]
        print_row(name, *(f"{gain:+.2f}" for gain in gains))


def measure_outlier_effect(model: srzoo.Model, ground_truth: np.ndarray) -> float:
    """Return how far an outlier voxel in the first slice moves the others' PSNR, in dB.

    `model` upscales a scan of the 3D `ground_truth`, with and without one voxel times 10,000.
    """

    def compute_psnr(factor: float) -> float:
        low_res = srzoo.degrade(ground_truth, model.scale)
        low_res[low_res.shape[0] // 2, low_res.shape[1] // 2, 0] *= factor
        return srzoo.psnr(model.upscale(low_res)[..., 1:], ground_truth[..., 1:])

    return abs(compute_psnr(1e4) - compute_psnr(1))


def make_lesions(ground_truth: np.ndarray, width: int, rng: np.random.Generator) -> np.ndarray:
    """Return bright or dark squares of `width` pixels, to add to the head in `ground_truth`.

    They are 32 pixels apart, at an offset drawn from `rng`.
    """
    centres = np.zeros(ground_truth.shape, bool)
    centres[rng.integers(32) :: 32, rng.integers(32) :: 32] = True
    head_mask = compute_foreground_mask(ground_truth)
    centres &= ndimage.minimum_filter(head_mask, (17, 17, 1), mode="constant")
    contrast = LESION_CONTRAST * _get_tissue_level(ground_truth)
    signs = np.where(ndimage.minimum_filter(ground_truth, (7, 7, 1)) > 1.5 * contrast, -1, 1)
    return ndimage.convolve(contrast * signs * centres, np.ones((width, width, 1)))


def print_lesion_table(methods: list[srzoo.Model], ground_truths: list[np.ndarray]) -> None:
    """Print the contrast that each of `methods` keeps of lesions added to `ground_truths`.

    A false positive is a 3×3 region in the head whose error is over half a lesion's contrast.
    """
    scale = methods[0].scale
    titles = [f"Contrast kept, {width}×{width}" for width in LESION_WIDTHS]
    print_header("Method", *titles, "Largest change elsewhere", "False positives per slice")
    for method in methods:
        rng, fractions = np.random.default_rng(0), {width: [] for width in LESION_WIDTHS}
        max_distant_change, false_positive_count = 0.0, 0
        for ground_truth in ground_truths:
            contrast = LESION_CONTRAST * _get_tissue_level(ground_truth)
            healthy = method.upscale(srzoo.degrade(ground_truth, scale))
            error = np.abs(ndimage.uniform_filter(healthy - ground_truth, (3, 3, 1)))
            is_false_positive = (error > contrast / 2) & compute_foreground_mask(ground_truth)
            false_positive_count += sum(ndimage.label(plane)[1] for plane in is_false_positive.T)
            for width in LESION_WIDTHS:
                lesions = make_lesions(ground_truth, width, rng)
                is_lesion = lesions != 0
                change = method.upscale(srzoo.degrade(ground_truth + lesions, scale)) - healthy
                fractions[width] += list(change[is_lesion] / lesions[is_lesion])
                is_distant = ~ndimage.maximum_filter(is_lesion, (4 * scale + 1, 4 * scale + 1, 1))
                distant_change = np.abs(ndimage.uniform_filter(change, (3, 3, 1)))[is_distant]
                max_distant_change = max(max_distant_change, distant_change.max() / contrast)
        slice_count = sum(ground_truth.shape[2] for ground_truth in ground_truths)
        print_row(
            method.name,
            *(f"{np.mean(fractions[width]):.0%}" for width in LESION_WIDTHS),
            f"{max_distant_change:.0%}",
            f"{false_positive_count / slice_count:.2f}",
        )


def main(scans: str, checkpoint: str = "mri") -> None:
    model = srzoo.load(checkpoint)
    baselines = [srzoo.load(name, scale=model.scale) for name in ("bicubic", "zero-fill")]
    acquisition = KSpace(model.scale)
    cases = open_directory(Path(scans), DegradationConfig(acquisition)).cases
    volumes = (acquisition.crop_to_multiple(case.read().ground_truth) for case in cases)
    # Every eighth slice of a volume, to keep this to a minute or two.
    ground_truths = [volume.voxels[..., ::8] for volume in volumes]
    print_gain_table(model, baselines, ground_truths)
    effect = max(measure_outlier_effect(model, x) for x in ground_truths if x.shape[2] > 1)
    print(f"\nA voxel 10,000 times too bright moves the other slices by at most {effect:.4f} dB.")
    print_lesion_table([*baselines, model], ground_truths)


if __name__ == "__main__":
    main(*sys.argv[1:])

"""Measure how well a model preserves the data: in a scan, pure noise, a series and real lesions.

usage: python -m benchmarks.data_fidelity HEADS SERIES.nii.gz [CHECKPOINT]

HEADS holds 1 mm FLAIR volumes with lesion masks, in any subdirectories. SERIES is a diffusion
series of the spinal cord, with its .bval file.
"""

import sys
from pathlib import Path
from typing import NamedTuple

import nibabel as nib
import numpy as np
from scipy import ndimage

import srzoo
from benchmarks.markdown import print_header, print_row
from srzoo.datasets.loading import read_sample
from srzoo.operators.intensity import add_rician_noise
from srzoo.operators.kspace import zero_fill_mirrored
from srzoo.operators.kspace_filter import NAMED_FILTERS
from srzoo.operators.slice_profile import SliceGeometry

LESION_SIZES = {"under 15": (3, 15), "15 to 100": (15, 100), "over 100": (100, np.inf)}
"""Half-open ranges of lesion volume, in mm³."""


class SeriesFidelity(NamedTuple):
    max_mean_change: float
    """The largest relative change of a volume's mean."""
    adc_change: float
    """The relative change of the cord's apparent diffusion coefficient."""
    min_correlation: float
    """The lowest correlation of a cord voxel's time course with its upscaled, downsampled one."""


def compute_relative_error(actual: np.ndarray, expected: np.ndarray) -> float:
    """Return the Euclidean norm of `actual - expected` over that of `expected`."""
    return float(np.linalg.norm(actual - expected) / np.linalg.norm(expected))


def measure_rescan_error(model: srzoo.Model, ground_truth: np.ndarray, window: str | None) -> float:
    """Return the relative error between a scan and the simulated scan of `model`'s result.

    The scan is simulated from `ground_truth` with the k-space filter `window`, if any.
    """
    degradation = ("scanner", window) if window else ("kspace",)
    low_res = srzoo.degrade(ground_truth, model.scale, *degradation)
    rescanned = srzoo.degrade(model.upscale(low_res), model.scale, *degradation)
    return compute_relative_error(rescanned, low_res)


def measure_noise_hallucination(model: srzoo.Model, shape: tuple[int, ...] = (96, 96, 8)) -> float:
    """Return the RMS difference of `model` from zero-filling on Rician noise of `shape`, in σ."""
    noise = add_rician_noise(np.zeros(shape, np.float32), 10, np.random.default_rng(0))
    baseline = zero_fill_mirrored(noise, model.scale)
    return float(np.sqrt(np.mean(np.square(model.upscale(noise) - baseline))) / noise.std())


def measure_series_fidelity(
    model: srzoo.Model, series: np.ndarray, b_values: np.ndarray
) -> SeriesFidelity:
    """Upscale the 4D diffusion `series` with `model`. `b_values` has one entry per volume."""
    high_res, scale = model.upscale(series), model.scale
    mean_ratios = high_res.mean(axis=(0, 1, 2)) / series.mean(axis=(0, 1, 2))
    is_weighted = b_values > b_values.max() / 2
    signal = ndimage.uniform_filter(series[..., is_weighted].mean(axis=3), (3, 3, 1))
    cord_mask = signal > 0.85 * signal.max(axis=(0, 1))  # Diffusion weighting suppresses the rest.

    def compute_adc(time_courses: np.ndarray) -> float:
        return np.log(time_courses[:, ~is_weighted].mean() / time_courses[:, is_weighted].mean())

    high_res_adc = compute_adc(high_res[cord_mask.repeat(scale, 0).repeat(scale, 1)])
    pairs = zip(srzoo.degrade(high_res, scale)[cord_mask], series[cord_mask], strict=True)
    return SeriesFidelity(
        np.abs(mean_ratios - 1).max(),
        high_res_adc / compute_adc(series[cord_mask]) - 1,
        min(np.corrcoef(*pair)[0, 1] for pair in pairs),
    )


def measure_lesion_contrasts(
    image: np.ndarray, ground_truth: np.ndarray, mask: np.ndarray
) -> dict[str, float]:
    """Return the lesions' contrast in `image` as a fraction of that in `ground_truth`, by size.

    `mask` marks the lesions. All three arrays have the same shape, and 1 mm voxels.
    """
    labels, _ = ndimage.label(mask)
    contrasts: dict[str, list[list[float]]] = {name: [] for name in LESION_SIZES}
    for label, box in enumerate(ndimage.find_objects(labels), start=1):
        box = tuple(slice(max(0, extent.start - 3), extent.stop + 3) for extent in box)
        lesion = labels[box] == label
        surround = ndimage.binary_dilation(lesion, iterations=3) & (labels[box] == 0)
        pair = [x[box][lesion].mean() - x[box][surround].mean() for x in (image, ground_truth)]
        for name, (min_size, max_size) in LESION_SIZES.items():
            if min_size <= lesion.sum() < max_size:
                contrasts[name].append(pair)
    return {name: np.divide(*np.sum(pairs, axis=0)) for name, pairs in contrasts.items() if pairs}


def print_lesion_table(model: srzoo.Model, ground_truth: np.ndarray, mask: np.ndarray) -> None:
    """Print the contrast that `model` and a spline keep of the `mask` lesions in `ground_truth`."""
    region = tuple(np.s_[: n // m * m] for n, m in zip(mask.shape, (2, 2, 5), strict=True))
    ground_truth, mask = ground_truth[region], mask[region]
    operator = SliceGeometry(mask.shape[2], mask.shape[2] // 5, 5, 4).make_operator()
    stack = nib.Nifti1Image(operator.forward(ground_truth), np.diag([1, 1, 5, 1]))
    print_header("Contrast kept by lesions of, mm³", *LESION_SIZES)
    for method in (srzoo.load("spline"), model):
        isotropic = method.upscale(stack, voxel_size=1, slice_thickness=4).get_fdata()
        in_plane = method.upscale(srzoo.degrade(ground_truth, 2, "scanner", "partial"))
        for name, image in [("4 mm slices, 5 mm apart", isotropic), ("`partial` ×2", in_plane)]:
            fractions = measure_lesion_contrasts(image, ground_truth, mask).values()
            print_row(f"{name}: `{method.name}`", *(f"{fraction:.0%}" for fraction in fractions))
    error = compute_relative_error(operator.forward(isotropic), stack.dataobj)
    print(f"\nThe simulated slices of {model.name}'s result differ from its input by {error:.2%}.")


def main(heads: str, series: str, checkpoint: str = "mri") -> None:
    model, sample = srzoo.load(checkpoint), read_sample().ground_truth.voxels
    print_header("Check", "Result")
    for window in (None, *NAMED_FILTERS):
        error = measure_rescan_error(model, sample, window)
        print_row(f"Error of the simulated scan, filter {window}", f"{error:.2%}")
    print_row("Pure noise against its zero-filling", f"{measure_noise_hallucination(model):.0%}")
    b_values = np.loadtxt(series.removesuffix(".gz").removesuffix(".nii") + ".bval")
    fidelity = measure_series_fidelity(model, nib.load(series).get_fdata(dtype="f4"), b_values)
    print_row("Worst change of a volume's mean", f"{fidelity.max_mean_change:.2%}")
    print_row("Change of the cord's ADC", f"{fidelity.adc_change:+.2%}")
    print_row("Worst temporal correlation", f"{fidelity.min_correlation:.4f}")
    for mask_path in sorted(Path(heads).rglob("*_label-lesion_mask.nii.gz")):
        paths = mask_path.with_name(mask_path.name.replace("label-lesion_mask", "FLAIR")), mask_path
        print_lesion_table(model, *(nib.load(path).get_fdata(dtype="f4") for path in paths))


if __name__ == "__main__":
    main(*sys.argv[1:])

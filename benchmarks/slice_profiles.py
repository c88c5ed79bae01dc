"""The gain over a spline for each true slice profile, given only what a file would declare.

usage: python -m benchmarks.slice_profiles VOLUME... [--checkpoint NAME]

Each VOLUME has voxels of about 1 mm. The slices are simulated here, without srzoo's operators.
"""

import argparse
import json
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

import nibabel as nib
import numpy as np

import srzoo
from benchmarks.markdown import print_header, print_row

CROP_SHAPE = (60, 60, 90)
NOISE_LEVEL = 0.01
"""The deviation of the Rician noise, as a fraction of the 99th percentile."""


class Scenario(NamedTuple):
    profile: str
    thickness: float
    spacing: float
    sidecar: dict[str, Any]
    """The fields that the file declares."""


SCENARIOS = [
    Scenario("flat-top", 4, 5, {"SliceThickness": 4}),
    Scenario("flat-top", 4, 5, {}),
    Scenario("flat-top", 3, 3, {}),
    Scenario("rectangular", 3, 5, {}),
    Scenario("gaussian", 5, 5, {}),
    Scenario("sinc", 2, 2, {}),
    Scenario("sinc", 3, 3, {"MRAcquisitionType": "3D"}),
]


def simulate_slices(
    volume: np.ndarray, profile: str, thickness: float, spacing: float, count: int = 0
) -> np.ndarray:
    """Return `count` slices, or as many as fit, along the last axis. Lengths are in voxels."""
    length, margin = volume.shape[-1], int(6 * thickness + spacing) + 1
    count = count or round(length / spacing)
    centres = (length - 1) / 2 + spacing * (np.arange(count) - (count - 1) / 2)
    distances = (np.arange(-margin, length + margin)[:, None] - centres) / thickness
    if profile == "sinc":
        weights = np.where(abs(distances) < 6, np.sinc(distances) * np.sinc(distances / 6), 0)
    else:
        exponent = {"gaussian": 2, "flat-top": 4, "rectangular": 16}[profile]
        weights = np.exp2(-((2 * distances) ** exponent))
    padded = np.pad(volume, [(0, 0), (0, 0), (margin, margin)], "symmetric")
    return (padded @ (weights / weights.sum(axis=0))).astype(np.float32)


def crop_centre(volume: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """Return the central `shape` voxels of `volume`."""
    starts = np.maximum(np.subtract(volume.shape, shape) // 2, 0)
    return volume[tuple(map(slice, starts, starts + shape, strict=True))]


def add_noise(stack: np.ndarray, ground_truth: np.ndarray, seed: int = 0) -> np.ndarray:
    """Return `stack` with Rician noise from `seed`, relative to bright tissue in `ground_truth`."""
    sigma = NOISE_LEVEL * np.percentile(ground_truth, 99)
    real, imaginary = np.random.default_rng(seed).normal(0, sigma, (2, *stack.shape))
    return np.hypot(stack + real, imaginary).astype(np.float32)


def measure_gain(model: srzoo.Model, ground_truth: np.ndarray, scenario: Scenario) -> float:
    """Return the PSNR of `model` minus a spline's, in dB, with default settings on a file."""
    stack = add_noise(simulate_slices(ground_truth, *scenario[:3]), ground_truth)
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "stack.nii")
        nib.save(nib.Nifti1Image(stack, np.diag([1, 1, scenario.spacing, 1])), path)
        path.with_suffix(".json").write_text(json.dumps(scenario.sidecar))
        model_psnr, spline_psnr = (
            srzoo.psnr(method.upscale(nib.load(path), voxel_size=1).get_fdata(), ground_truth)
            for method in (model, srzoo.load("spline"))
        )
    return model_psnr - spline_psnr


def load_crop(path: Path, shape: tuple[int, ...] = CROP_SHAPE) -> np.ndarray:
    """Return the central `shape` voxels of the volume at `path`, in RAS order."""
    return crop_centre(nib.as_closest_canonical(nib.load(path)).get_fdata(dtype="f4"), shape)


def print_profile_table(model: srzoo.Model, paths: list[Path]) -> None:
    """Print the mean and worst gain of `model` in each scenario, over the volumes at `paths`."""
    crops = list(map(load_crop, paths))
    print_header("True slices: thickness / spacing in mm", "The file declares", "Gain, dB", "Worst")
    for scenario in SCENARIOS:
        gains = [measure_gain(model, crop, scenario) for crop in crops]
        name = f"`{scenario.profile}`, {scenario.thickness} / {scenario.spacing}"
        declared = ", ".join(f"{k} {v}" for k, v in scenario.sidecar.items()) or "nothing"
        print_row(name, declared, f"{np.mean(gains):+.2f}", f"{min(gains):+.2f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("volumes", nargs="+", type=Path)
    parser.add_argument("--checkpoint", default="mri")
    arguments = parser.parse_args()
    print_profile_table(srzoo.load(arguments.checkpoint), arguments.volumes)


if __name__ == "__main__":
    main()

"""Measure a model's through-plane and in-plane gains on simulated input.

usage: python -m benchmarks.quality HEADS SCANS [CHECKPOINT]

HEADS holds 1 mm volumes. SCANS holds slices as PNG files, and thick clinical stacks.
"""

import sys
from pathlib import Path

import numpy as np

import srzoo
from benchmarks.markdown import print_header, print_row
from srzoo.operators.kspace_filter import NAMED_FILTERS

CASE_GROUPS = {"T1 slices": "-T1.png", "T2 slices": "-T2.png", "Clinical volumes": ".nii.gz"}
"""The file name suffix of each group of cases."""


def measure_through_plane_gain(
    model: srzoo.Model, heads: Path, thickness: float, spacing: float
) -> tuple[float, float]:
    """Return the spline's PSNR and the gain of `model` over it, in dB.

    The volumes in `heads` are cut into Gaussian slices of `thickness` and `spacing`, in mm.
    """
    lengths = {"slice_thickness": thickness, "slice_spacing": spacing}
    methods = srzoo.evaluate(model, heads, slice_profile="gaussian", **lengths).methods
    return methods["spline"].psnr, methods[model.name].gain


def measure_in_plane_gains(model: srzoo.Model, scans: Path, window: str | None) -> list[float]:
    """Return the gain of `model` over the better baseline on `scans` under `window`, in dB.

    The result has one mean for each of `CASE_GROUPS` that is present, and then the worst case.
    """
    options = {"window": window} if window else {"degradation": "kspace"}
    scores = srzoo.evaluate(model, scans, **options).scores
    psnr = np.reshape([score.psnr for score in scores], (-1, 3))  # Two baselines, then the model.
    case_names = [score.case for score in scores[::3]]
    masks = [np.char.endswith(case_names, suffix) for suffix in CASE_GROUPS.values()]
    means = [psnr[mask].mean(axis=0) for mask in masks if mask.any()]
    return [*(mean[2] - mean[:2].max() for mean in means), (psnr[:, 2] - psnr[:, :2].max(1)).min()]


def main(heads: str, scans: str, checkpoint: str = "mri") -> None:
    model = srzoo.load(checkpoint)
    print_header("Through-plane", "Spline, dB", "Gain")
    for thickness, spacing in [(3, 3), (4, 5)]:
        spline_psnr, gain = measure_through_plane_gain(model, Path(heads), thickness, spacing)
        name = f"Gaussian {thickness} mm slices, {spacing} mm apart"
        print_row(name, f"{spline_psnr:.2f}", f"{gain:+.2f}")

    print_header("k-space filter, ×2", *CASE_GROUPS, "Worst case")
    for window in (*NAMED_FILTERS, None):
        gains = measure_in_plane_gains(model, Path(scans), window)
        print_row(f"`{window}`" if window else "None", *(f"{gain:+.2f}" for gain in gains))


if __name__ == "__main__":
    main(*sys.argv[1:])

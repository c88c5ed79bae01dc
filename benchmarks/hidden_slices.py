"""The gain over a spline on real stacks: every other slice is hidden, and then predicted.

usage: python -m benchmarks.hidden_slices STACK... [--checkpoint NAME]
"""

import argparse
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import nibabel as nib
import numpy as np

import srzoo
from benchmarks.slice_profiles import simulate_slices

THICKNESS = 0.9
"""The assumed thickness of the real slices, in their spacings."""


def crop_stack(stack: nib.Nifti1Image, shape: tuple[int, int, int]) -> nib.Nifti1Image:
    """Return the central `shape` voxels of `stack` at 1 mm pixels, with the slice axis last."""
    sizes = nib.affines.voxel_sizes(stack.affine)
    order = np.argsort(np.argsort(sizes == sizes.max(), kind="stable"))
    stack = stack.as_reoriented(np.column_stack([order, np.ones(3)]))
    stack = srzoo.load("spline").upscale(stack, voxel_size=(1, 1, sizes.max()))
    starts = np.maximum(np.subtract(stack.shape, shape) // 2, 0)
    return stack.slicer[tuple(map(slice, starts, starts + shape, strict=True))]


def measure_hidden_slice_gain(
    model: srzoo.Model, stack: nib.Nifti1Image, references: Sequence[nib.Nifti1Image] = ()
) -> float:
    """Return the PSNR of `model` minus a spline's on the odd slices of `stack`, in dB.

    `model` gets the even slices, and `references`.
    """
    spacing = nib.affines.voxel_sizes(stack.affine)[2]
    visible = stack.slicer[:, :, ::2]
    hidden = stack.get_fdata()[..., 1 : 2 * visible.shape[2] - 2 : 2]

    def score(method: srzoo.Model, **options: Any) -> float:
        thickness = THICKNESS * spacing
        thin = method.upscale(visible, voxel_size=1, slice_thickness=thickness, **options)
        slices = simulate_slices(
            thin.get_fdata(), "flat-top", thickness, 2 * spacing, hidden.shape[2]
        )
        return srzoo.psnr(slices, hidden)

    return score(model, references=references) - score(srzoo.load("spline"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("stacks", nargs="+", type=Path)
    parser.add_argument("--checkpoint", default="mri")
    arguments = parser.parse_args()
    model = srzoo.load(arguments.checkpoint)
    print("| Stack | Gain, dB |\n|---|--:|")
    for path in arguments.stacks:
        shape = (60, 60, 11) if "prostate" in path.name else (100, 100, 15)
        gain = measure_hidden_slice_gain(model, crop_stack(nib.load(path), shape))
        print(f"| {path.name} | {gain:+.2f} |", flush=True)


if __name__ == "__main__":
    main()

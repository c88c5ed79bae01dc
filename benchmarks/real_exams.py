"""A real thick stack made thin, and compared with the 3D scans of the same exam."""

from pathlib import Path
from typing import NamedTuple, Self

import nibabel as nib
import numpy as np
from PIL import Image

import srzoo
from benchmarks.hidden_slices import crop_stack

CROP_SHAPE = (100, 100, 16)
END_LENGTH = 8
"""The voxels at each end of the slice axis that a correlation leaves out."""
VESSEL_PERCENTILE, DARKENING = 99.5, 0.2
"""The threshold of vessels in a T1, and that of black dots, as a fraction of bright tissue."""


class ThinStack(NamedTuple):
    """The centre of a stack at 1 mm: by a spline, and by a model without and with a reference."""

    spline: nib.Nifti1Image
    alone: nib.Nifti1Image
    with_reference: nib.Nifti1Image

    @classmethod
    def from_stack(
        cls, model: srzoo.Model, stack: nib.Nifti1Image, reference: nib.Nifti1Image
    ) -> Self:
        """Upscale the centre of `stack` with a spline and `model`, which then gets `reference`."""
        crop = crop_stack(stack, CROP_SHAPE)
        runs = [(srzoo.load("spline"), []), (model, []), (model, [reference])]
        return cls(*(method.upscale(crop, voxel_size=1, references=x) for method, x in runs))

    def align_scan(self, scan: nib.Nifti1Image) -> np.ndarray:
        """Return the voxels of the 3D `scan` on this grid, registered to the spline's result."""
        return srzoo.load("spline").upscale(scan, like=self.spline).get_fdata()

    def correlate_differences(self, scan: nib.Nifti1Image) -> list[float]:
        """Correlate each result's differences along the slice axis with those of the 3D `scan`."""
        volumes = [self.align_scan(scan), *(image.get_fdata() for image in self)]
        differences = [np.diff(x[..., END_LENGTH:-END_LENGTH]).ravel() for x in volumes]
        return np.corrcoef(differences)[0, 1:].tolist()

    def measure_black_dots(self, enhanced: np.ndarray) -> tuple[float, float]:
        """Return the fraction of voxels that the reference darkens: in vessels, and elsewhere.

        `enhanced` is the T1 with gadolinium, from `align_scan`.
        """
        alone, is_vessel = (
            self.alone.get_fdata(),
            enhanced > np.percentile(enhanced, VESSEL_PERCENTILE),
        )
        is_dark = alone - self.with_reference.get_fdata() > DARKENING * np.percentile(alone, 99)
        return float(is_dark[is_vessel].mean()), float(is_dark[~is_vessel].mean())

    def write_vessel_figure(self, enhanced: np.ndarray, path: Path) -> None:
        """Draw to `path` the T1 `enhanced`, and the results alone and with it, from left to right.

        Each row is the plane of one orientation that holds the most vessels.
        """
        is_vessel, rows = enhanced > np.percentile(enhanced, VESSEL_PERCENTILE), []
        volumes = [enhanced, self.alone.get_fdata(), self.with_reference.get_fdata()]
        whites = [np.percentile(volumes[index], 99.8) for index in (0, 1, 1)]
        for axis in range(3):
            index = np.moveaxis(is_vessel, axis, 0).sum(axis=(1, 2)).argmax()
            planes = (
                x.take(index, axis).T / white for x, white in zip(volumes, whites, strict=True)
            )
            rows.append(np.hstack(list(planes)))
        pixels = (255 * np.vstack(rows).clip(0, 1)).astype(np.uint8)
        Image.fromarray(pixels.repeat(3, 0).repeat(3, 1)).save(path)

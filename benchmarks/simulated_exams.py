"""Exams that are simulated from a 3D scan with SciPy, independently of srzoo's operators."""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

import nibabel as nib
import numpy as np
from scipy import ndimage
from scipy.spatial.transform import Rotation

import srzoo
from benchmarks.slice_profiles import add_noise, simulate_slices

CUBE_SIZE, MARGIN = 90, 8
"""In voxels of 1 mm. The margin holds the anatomy that motion brings into the cube."""
THICKNESS, SPACING = 4, 5
MOTION_ANGLE, MOTION_DISTANCE, MAX_GAIN_DIFFERENCE = 4, 3, 0.3
PLANE_AXES = {"sagittal": 0, "coronal": 1}

type ReferenceNames = tuple[str, ...]
"""Any of `sagittal`, `coronal` and `contrast`."""


def sample_motion(rng: np.random.Generator, centre: np.ndarray) -> np.ndarray:
    """Return the (4, 4) matrix of a motion about `centre`, in directions from `rng`."""
    axis, direction = (x / np.linalg.norm(x) for x in rng.standard_normal((2, 3)))
    rotation = Rotation.from_rotvec(MOTION_ANGLE * axis, degrees=True).as_matrix()
    translation = centre - rotation @ centre + MOTION_DISTANCE * direction
    return nib.affines.from_matvec(rotation, translation)


def make_translation(offset: Any) -> np.ndarray:
    """Return the (4, 4) matrix that adds `offset`, a number or three, to each coordinate."""
    return nib.affines.from_matvec(np.eye(3), np.broadcast_to(offset, 3).astype(float))


def sample_cube(voxels: np.ndarray, matrix: np.ndarray, size: int) -> np.ndarray:
    """Return `size`³ samples of `voxels`, whose indices the (4, 4) `matrix` maps into it."""
    order = 0 if np.allclose(matrix, matrix.round(), atol=1e-4) else 3
    return ndimage.affine_transform(voxels, matrix, 0, (size,) * 3, order=order).clip(0)


@dataclass(frozen=True)
class SimulatedExam:
    """The central cube of a 3D scan, with an axial stack of it and references that have moved."""

    name: str
    anatomy: np.ndarray
    """The cube with its margin, in RAS order."""
    affine: np.ndarray
    """Of the cube without its margin."""
    contrast: nib.Nifti1Image | None
    """The person's whole scan of another contrast, with a header that is wrong by a motion."""
    seed: int
    _results: dict[tuple[srzoo.Model, ReferenceNames], Any] = field(
        default_factory=dict, init=False
    )
    _planes: dict[str, nib.Nifti1Image] = field(default_factory=dict, init=False)

    @classmethod
    def from_file(cls, path: Path, contrast_path: Path | None = None, seed: int = 0) -> Self:
        """Read the 3D scan at `path`, and any at `contrast_path`. Motions come from `seed`."""
        image = nib.as_closest_canonical(nib.load(path))
        steps = (1 / nib.affines.voxel_sizes(image.affine)).round(3)
        starts = (image.shape - CUBE_SIZE * steps) // 2
        to_file = nib.affines.from_matvec(np.diag(steps), starts)
        with_margin = to_file @ make_translation(-MARGIN)
        anatomy = sample_cube(image.get_fdata(dtype="f4"), with_margin, CUBE_SIZE + 2 * MARGIN)
        affine = image.affine @ to_file
        affine[:3, :3] /= nib.affines.voxel_sizes(affine)
        contrast = None
        if contrast_path:
            centre = nib.affines.apply_affine(affine, np.full(3, CUBE_SIZE / 2))
            motion, other = (
                sample_motion(np.random.default_rng(seed), centre),
                nib.load(contrast_path),
            )
            contrast = nib.Nifti1Image(other.get_fdata(dtype="f4"), motion @ other.affine)
        return cls(path.name.removeprefix("sub-").split(".")[0], anatomy, affine, contrast, seed)

    @property
    def ground_truth(self) -> np.ndarray:
        return self.anatomy[(slice(MARGIN, -MARGIN),) * 3]

    def add_to_anatomy(self, change: np.ndarray) -> Self:
        """Return the exam with `change` added to its cube. Its other contrast stays as it is."""
        return replace(self, anatomy=self.anatomy + np.pad(change, MARGIN))

    def simulate_stack(self, axis: int = 2, motion: np.ndarray | None = None) -> nib.Nifti1Image:
        """Return noisy slices along `axis`, after the (4, 4) `motion` in the cube's indices."""
        matrix = make_translation(MARGIN) @ (np.eye(4) if motion is None else motion)
        cube = sample_cube(self.anatomy, matrix, CUBE_SIZE)
        slices = simulate_slices(np.moveaxis(cube, axis, 2), "flat-top", THICKNESS, SPACING)
        slices = np.moveaxis(add_noise(slices, self.ground_truth, 2 - axis), 2, axis)
        steps = np.where(np.arange(3) == axis, SPACING, 1.0)
        to_cube = nib.affines.from_matvec(np.diag(steps), (steps - 1) / 2)
        return nib.Nifti1Image(slices, self.affine @ to_cube)

    def get_reference(self, name: str) -> nib.Nifti1Image:
        """Return the other `contrast`, or the moved and rescaled stack in the plane `name`."""
        if name == "contrast":
            assert self.contrast
            return self.contrast
        if name not in self._planes:
            rng = np.random.default_rng([self.seed, PLANE_AXES[name]])
            motion = sample_motion(rng, np.full(3, CUBE_SIZE / 2))
            stack = self.simulate_stack(PLANE_AXES[name], motion)
            gain = 1 + rng.uniform(-MAX_GAIN_DIFFERENCE, MAX_GAIN_DIFFERENCE)
            self._planes[name] = nib.Nifti1Image(gain * stack.get_fdata(dtype="f4"), stack.affine)
        return self._planes[name]

    def reconstruct(self, model: srzoo.Model, references: list[nib.Nifti1Image]) -> Any:
        """Return what `model` makes of the axial stack and `references`, at 1 mm."""
        return model.reconstruct(self.simulate_stack(), voxel_size=1, references=references)

    def get_result(self, model: srzoo.Model, names: ReferenceNames = ()) -> Any:
        """Return `reconstruct` for `model` and the references in `names`. It is cached."""
        if (model, names) not in self._results:
            references = list(map(self.get_reference, names))
            self._results[model, names] = self.reconstruct(model, references)
        return self._results[model, names]

    def measure_psnr(self, result: Any) -> float:
        """Return the PSNR of the image in `result`, in dB."""
        return srzoo.psnr(result.image.get_fdata(), self.ground_truth)

    def measure_gain(self, model: srzoo.Model, names: ReferenceNames = ()) -> float:
        """Return the PSNR of `model` with the references in `names`, minus a spline's, in dB."""
        spline_psnr = self.measure_psnr(self.reconstruct(srzoo.load("spline"), []))
        return self.measure_psnr(self.get_result(model, names)) - spline_psnr

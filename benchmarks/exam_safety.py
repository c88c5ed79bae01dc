"""Measurements of the harm that a reference may do, and of the error map's accuracy."""

from typing import Any

import nibabel as nib
import numpy as np
from scipy import ndimage, stats

import srzoo
from benchmarks.simulated_exams import (
    CUBE_SIZE,
    PLANE_AXES,
    ReferenceNames,
    SimulatedExam,
    make_translation,
)

LESION_SHAPE, LESION_CONTRAST = (4, 4, 3), 0.3
"""In mm, and as a fraction of bright tissue, the 99th percentile."""
LESION_PITCH = 17
"""In mm. It is coprime with the slice spacing, so lesions lie at every offset from the slices."""
REFERENCE_OFFSET = np.full(3, 2 / 3**0.5)
"""2 mm, along a diagonal."""


def _get_bright_level(voxels: np.ndarray) -> float:
    return float(np.percentile(voxels, 99))


def measure_other_person_loss(
    model: srzoo.Model, exam: SimulatedExam, other: SimulatedExam
) -> float | None:
    """Return the dB that `model` loses on `exam` with the scan of `other`, or None if refused."""
    result = exam.reconstruct(model, [nib.Nifti1Image(other.ground_truth, exam.affine)])
    if not result.metadata.references:
        return None
    return exam.measure_psnr(exam.get_result(model)) - exam.measure_psnr(result)


def _register(exam: SimulatedExam, reference: nib.Nifti1Image) -> np.ndarray:
    """Return the (4, 4) motion that takes `reference` onto the axial stack of `exam`."""
    result = srzoo.load("spline").reconstruct(exam.simulate_stack(), like=reference, voxel_size=8)
    return result.metadata.motion.matrix


def measure_registration_error(exam: SimulatedExam, name: str) -> float:
    """Return the mean error in mm over the cube of `exam`, for the reference `name` 2 mm off.

    The true position of a real `contrast` is unknown, so it is that found without the offset.
    """
    offset = make_translation(REFERENCE_OFFSET)
    if name == "contrast":
        original = exam.get_reference(name)
        shifted = nib.Nifti1Image(original.dataobj, offset @ original.affine)
        residual = _register(exam, shifted) @ offset @ np.linalg.inv(_register(exam, original))
    else:
        motion = _register(exam, exam.simulate_stack(PLANE_AXES[name], offset))
        residual = motion @ exam.affine @ np.linalg.inv(exam.affine @ offset)
    points = nib.affines.apply_affine(exam.affine, np.argwhere(np.ones((10,) * 3)) * CUBE_SIZE / 9)
    return float(np.linalg.norm(nib.affines.apply_affine(residual, points) - points, axis=1).mean())


def make_lesion_mask(exam: SimulatedExam) -> np.ndarray:
    """Return a lattice of lesions in the tissue of the cube of `exam`, as ones among zeros."""
    mask, threshold = np.zeros_like(exam.ground_truth), 0.15 * _get_bright_level(exam.ground_truth)
    for index in np.ndindex(5, 5, 5):
        start = 9 + LESION_PITCH * np.array(index)
        region = tuple(map(slice, start, start + LESION_SHAPE, strict=True))
        mask[region] = exam.ground_truth[region].mean() > threshold
    return mask


def _measure_lesion_contrast(exam: SimulatedExam, result: Any, baseline: Any) -> float:
    """Return the mean of `result` minus `baseline` in the lesions, relative to their contrast."""
    change = (result.image.get_fdata() - baseline.image.get_fdata())[make_lesion_mask(exam) > 0]
    return float(change.mean()) / (LESION_CONTRAST * _get_bright_level(exam.ground_truth))


def _add_lesions(exam: SimulatedExam) -> SimulatedExam:
    contrast = LESION_CONTRAST * _get_bright_level(exam.ground_truth)
    return exam.add_to_anatomy(contrast * make_lesion_mask(exam))


def measure_copied_contrast(model: srzoo.Model, exam: SimulatedExam, name: str) -> float:
    """Return the fraction, of either sign, that `model` copies of lesions in one reference alone.

    That is the reference `name` of `exam`.
    """
    baseline, reference = exam.get_result(model, (name,)), _add_lesions(exam).get_reference(name)
    if name == "contrast":
        voxels = reference.get_fdata(dtype="f4")
        to_cube = np.linalg.inv(exam.affine) @ _register(exam, reference) @ reference.affine
        mask = ndimage.affine_transform(make_lesion_mask(exam), to_cube, 0, voxels.shape, order=1)
        contrast = LESION_CONTRAST * _get_bright_level(voxels[voxels > 0])
        reference = nib.Nifti1Image(voxels + contrast * mask, reference.affine)
    return abs(_measure_lesion_contrast(exam, exam.reconstruct(model, [reference]), baseline))


def measure_kept_contrast(model: srzoo.Model, exam: SimulatedExam, names: ReferenceNames) -> float:
    """Return the fraction that `model` keeps of lesions in the stack of `exam` alone.

    It also gets the references in `names`, which lack them.
    """
    result = _add_lesions(exam).reconstruct(model, list(map(exam.get_reference, names)))
    return _measure_lesion_contrast(exam, result, exam.get_result(model, names))


def measure_error_map(
    model: srzoo.Model, exam: SimulatedExam, names: ReferenceNames
) -> tuple[float, float]:
    """Compare the error map of `model` on `exam` with the references `names` to the true error.

    Returns their rank correlation, and the ratio of their means.
    """
    result = exam.get_result(model, names)
    predicted = result.error_map.get_fdata().ravel()
    actual = np.abs(result.image.get_fdata() - exam.ground_truth).ravel()
    return stats.spearmanr(predicted, actual).statistic, predicted.mean() / actual.mean()

"""`Model.reconstruct` with `references` and `like`, on a phantom."""

import nibabel as nib
import numpy as np
import pytest
from scipy import ndimage
from scipy.spatial.transform import Rotation

import srzoo
from benchmarks.slice_profiles import simulate_slices
from srzoo.datasets.synthetic import generate_isotropic

SIZE, SPACING = 40, 4
OPTIONS = {"voxel_size": 1, "slice_thickness": SPACING}
LANDMARK = np.array([14.0, 23.0, 17.5])
MOTION = nib.affines.from_matvec(
    Rotation.from_rotvec([2, -1, 3], degrees=True).as_matrix(), [2.5, -2, 1.5]
)


def make_stack(voxels, axis=2):
    slices = simulate_slices(np.moveaxis(voxels, axis, 2), "flat-top", SPACING, SPACING)
    steps = np.where(np.arange(3) == axis, SPACING, 1.0)
    affine = nib.affines.from_matvec(np.diag(steps), (steps - 1) / 2)
    return nib.Nifti1Image(np.moveaxis(slices, 2, axis), affine)


def scale_image(image, gain):
    return nib.Nifti1Image(gain * image.get_fdata(dtype="f4"), image.affine)


def assert_close(actual, expected, tolerance):
    """Assert that the RMS difference is within `tolerance` of the RMS of `expected`."""
    assert np.linalg.norm(actual - expected) <= tolerance * np.linalg.norm(expected)


@pytest.fixture(scope="module")
def mri():
    return srzoo.load("mri")


@pytest.fixture(scope="module")
def anatomy():
    return 900 * abs(generate_isotropic(0).ground_truth.voxels[(slice(8, 8 + SIZE),) * 3])


@pytest.fixture(scope="module")
def stack(anatomy):
    return make_stack(anatomy)


@pytest.fixture(scope="module")
def reference(anatomy):
    """A 3D scan of another contrast, whose header is wrong by `MOTION`."""
    return nib.Nifti1Image(np.sqrt(anatomy), MOTION)


@pytest.fixture(scope="module")
def result(mri, stack, reference):
    return mri.reconstruct(stack, references=[reference], **OPTIONS)


def test_reconstruct_uses_reference_and_reports_its_motion(mri, anatomy, stack, result):
    (used,) = result.metadata.references
    residual = nib.affines.apply_affine(used.motion.matrix @ MOTION, LANDMARK) - LANDMARK
    assert np.linalg.norm(residual) < 0.3
    alone = mri.upscale(stack, **OPTIONS).get_fdata()
    assert srzoo.psnr(result.image.get_fdata(), anatomy) > srzoo.psnr(alone, anatomy)


def test_reconstruct_with_reference_keeps_units_and_agrees_with_slices(stack, result):
    slices = simulate_slices(result.image.get_fdata(), "flat-top", SPACING, SPACING)
    assert_close(slices, stack.get_fdata(), 0.01)


def test_reconstruct_is_invariant_to_gain_of_reference(mri, stack, reference, result):
    actual = mri.upscale(stack, references=[scale_image(reference, 1000)], **OPTIONS)
    assert_close(actual.get_fdata(), result.image.get_fdata(), 1e-3)


@pytest.mark.parametrize("orientation", [[[2, 1], [0, 1], [1, 1]], [[0, -1], [1, 1], [2, -1]]])
def test_reconstruct_is_invariant_to_orientation_of_reference(
    mri, stack, reference, result, orientation
):
    actual = mri.upscale(stack, references=[reference.as_reoriented(orientation)], **OPTIONS)
    assert_close(actual.get_fdata(), result.image.get_fdata(), 3e-3)


def test_reconstruct_selects_references_with_most_detail_across_slices(
    mri, anatomy, stack, reference
):
    references = [make_stack(np.sqrt(anatomy)), make_stack(anatomy, 0), reference]
    metadata = mri.reconstruct(stack, references=references, **OPTIONS).metadata
    assert {x.name for x in metadata.references} == {"references[1]", "references[2]"}
    assert list(metadata.excluded_references) == ["references[0]"]


def test_reconstruct_excludes_reference_without_overlap(mri, anatomy, stack, caplog):
    distant = nib.Nifti1Image(anatomy, nib.affines.from_matvec(np.eye(3), [300, 0, 0]))
    actual = mri.reconstruct(stack, references=[distant], **OPTIONS)
    assert "references[0] cannot be used as a reference" in caplog.text
    assert "overlap" in actual.metadata.excluded_references["references[0]"]
    expected = mri.upscale(stack, **OPTIONS)
    np.testing.assert_array_equal(actual.image.get_fdata(), expected.get_fdata())


def test_reconstruct_scales_image_and_error_map_with_input(mri, stack, reference, result):
    actual = mri.reconstruct(scale_image(stack, 1e-3), references=[reference], **OPTIONS)
    assert result.error_map.get_fdata().min() >= 0
    assert result.error_map.get_fdata().mean() > 0
    np.testing.assert_array_equal(result.error_map.affine, result.image.affine)
    assert_close(1e3 * actual.image.get_fdata(), result.image.get_fdata(), 1e-3)
    assert_close(1e3 * actual.error_map.get_fdata(), result.error_map.get_fdata(), 1e-2)


def test_reconstruct_uses_reference_for_each_volume_of_series(mri, stack, reference, result):
    series = nib.Nifti1Image(stack.get_fdata(dtype="f4")[..., None] * [1, 0.5], stack.affine)
    actual = mri.reconstruct(series, references=[reference], **OPTIONS)
    assert_close(actual.image.get_fdata(), result.image.get_fdata()[..., None] * [1, 0.5], 1e-3)
    assert actual.error_map.shape == (SIZE, SIZE, SIZE, 2)


def test_reconstruct_takes_simpleitk_images(mri, stack, reference, result, tmp_path):
    sitk = pytest.importorskip("SimpleITK")
    nib.save(stack, tmp_path / "stack.nii")
    nib.save(reference, tmp_path / "reference.nii")
    image, other = (sitk.ReadImage(tmp_path / name) for name in ("stack.nii", "reference.nii"))
    actual = mri.reconstruct(image, references=[other], **OPTIONS)
    assert_close(sitk.GetArrayFromImage(actual.image).T, result.image.get_fdata(), 1e-3)
    assert actual.error_map.GetOrigin() == actual.image.GetOrigin()
    aligned = srzoo.load("spline").upscale(image, like=other)
    assert aligned.GetSize() == other.GetSize()
    assert aligned.GetOrigin() == pytest.approx(other.GetOrigin(), abs=1e-4)
    assert aligned.GetDirection() == pytest.approx(other.GetDirection(), abs=1e-5)


@pytest.mark.parametrize("keyword", ["references", "like"])
def test_reconstruct_rejects_arrays_for_lack_of_position(mri, anatomy, stack, reference, keyword):
    with pytest.raises(srzoo.SrzooError, match=rf"^{keyword}.* has no position in the scanner"):
        mri.reconstruct(stack, voxel_size=1, **{keyword: anatomy})
    with pytest.raises(srzoo.SrzooError, match="has no position in the scanner"):
        mri.reconstruct(stack.get_fdata(), spacing=(1, 1, 4), voxel_size=1, **{keyword: reference})


@pytest.fixture(scope="module")
def landmark_exam(anatomy):
    """A stack with a bright sphere at `LANDMARK`, its mask, and a 3D scan after a hidden motion.

    That scan's header is the identity, and its voxel at x shows the anatomy at `MOTION` x.
    """
    distances = np.linalg.norm(np.moveaxis(np.indices(anatomy.shape), 0, -1) - LANDMARK, axis=-1)
    sphere = (distances < 5).astype(np.float32)
    marked = anatomy * (1 - sphere) + 3 * anatomy.max() * sphere
    mask = make_stack(sphere)
    mask = nib.Nifti1Image((mask.get_fdata() > 0.5).astype(np.uint8), mask.affine)
    moved = ndimage.affine_transform(np.sqrt(marked), MOTION, output_shape=(38, 40, 36), order=1)
    like = nib.Nifti1Image(moved, np.eye(4)).as_reoriented([[1, -1], [2, 1], [0, 1]])
    return make_stack(marked), mask, like


@pytest.mark.parametrize(("name", "is_mask"), [("spline", False), ("mri", False), ("mri", True)])
def test_upscale_like_takes_its_grid_and_follows_hidden_motion(landmark_exam, name, is_mask):
    (stack, mask, like), model = landmark_exam, srzoo.load(name)
    image, references = (mask, [stack]) if is_mask else (stack, [])
    output = model.upscale(image, like=like, references=references)
    assert output.shape == like.shape
    np.testing.assert_allclose(output.affine, like.affine, atol=1e-5)
    voxels = output.get_fdata()
    centre = nib.affines.apply_affine(like.affine, np.argwhere(voxels > voxels.max() / 2).mean(0))
    expected = nib.affines.apply_affine(np.linalg.inv(MOTION), LANDMARK)
    assert np.linalg.norm(centre - expected) < 0.5
    assert not is_mask or set(np.unique(voxels)) == {0, 1}


def test_upscale_like_rejects_mask_without_its_image(mri, landmark_exam):
    _, mask, like = landmark_exam
    with pytest.raises(srzoo.SrzooError, match="Give the image on whose grid it lies"):
        mri.upscale(mask, like=like)

"""The output must overlay the input, for nibabel and for ITK."""

import nibabel as nib
import numpy as np
import pytest
import SimpleITK as sitk
from nibabel.affines import apply_affine, from_matvec
from nibabel.eulerangles import euler2mat
from scipy.ndimage import center_of_mass

OBLIQUE = from_matvec(euler2mat(0.4, -0.2, 0.3) * [0.9, 0.9, 3], [-31, 17, 5])
FLIPPED = from_matvec(np.array([[0, 0, -1.1], [4, 0, 0], [0, -1.1, 0]]), [8, -60, 12])
SHAPE = (23, 21, 19)


def make_blob(centre=(10.3, 9.6, 8.2), shape=SHAPE):
    squared_distance = sum(
        (index - c) ** 2 for index, c in zip(np.indices(shape), centre, strict=True)
    )
    return (1000 * np.exp(-squared_distance / 8)).astype(np.float32)


@pytest.fixture
def upscale_image(run_command, tmp_path):
    """Saves an image, runs `srzoo upscale` and loads the result. `.output` holds the messages."""

    def upscale(image, input_name="in.nii.gz", output_name="out.nii.gz", **flags):
        nib.save(image, tmp_path / input_name)
        flags = {"checkpoint": "bicubic"} | flags
        status, output = run_command(
            "upscale", tmp_path / input_name, tmp_path / output_name, **flags
        )
        assert status == 0, output
        upscale.output = output
        return nib.load(tmp_path / output_name)

    return upscale


def read_itk_landmark_and_corners(path):
    image = sitk.ReadImage(str(path))
    centre = center_of_mass(sitk.GetArrayFromImage(image).T)
    corners = [np.array(image.GetSize()) * corner - 0.5 for corner in np.ndindex(2, 2, 2)]
    return [
        image.TransformContinuousIndexToPhysicalPoint(list(map(float, p)))
        for p in [centre, *corners]
    ]


@pytest.mark.parametrize("scale", [2, 3, 4])
@pytest.mark.parametrize(("affine", "axis"), [(OBLIQUE, 2), (FLIPPED, 0)])
@pytest.mark.parametrize("method", ["bicubic", "zero-fill"])
def test_upscale_preserves_landmark_and_extent_for_nibabel_and_itk(
    upscale_image, tmp_path, scale, affine, axis, method
):
    image = nib.Nifti1Image(make_blob(), affine)
    image.set_qform(affine, "scanner")
    result = upscale_image(image, scale=scale, checkpoint=method)
    assert result.shape == tuple(n * (1 if a == axis else scale) for a, n in enumerate(SHAPE))
    expected = apply_affine(affine, center_of_mass(make_blob()))
    for form in (result.get_qform(), result.get_sform()):
        assert apply_affine(form, center_of_mass(result.get_fdata())) == pytest.approx(
            expected, abs=0.01
        )
    expected_points, actual_points = (
        read_itk_landmark_and_corners(tmp_path / name) for name in ("in.nii.gz", "out.nii.gz")
    )
    np.testing.assert_allclose(actual_points, expected_points, atol=0.01)


@pytest.mark.parametrize(
    ("image_cls", "input_name", "output_name"),
    [
        (nib.MGHImage, "in.mgz", "out.mgz"),
        (nib.MGHImage, "in.mgh", "out.nii"),
        (nib.Nifti1Image, "in.nii", "out.mgz"),
        (nib.Nifti2Image, "in.nii", "out.nii"),
        (nib.Nifti1Pair, "in.img", "out.hdr"),
        (nib.Nifti1Pair, "in.hdr.gz", "out.img.gz"),
        (nib.Spm2AnalyzeImage, "in.hdr", "out.nii"),
    ],
)
def test_upscale_preserves_landmark_in_every_format(
    upscale_image, image_cls, input_name, output_name
):
    result = upscale_image(image_cls(make_blob(), OBLIQUE), input_name, output_name, scale=3)
    position = apply_affine(result.affine, center_of_mass(result.get_fdata()))
    assert position == pytest.approx(apply_affine(OBLIQUE, center_of_mass(make_blob())), abs=0.01)


@pytest.mark.parametrize(("qform_code", "sform_code"), [(1, 4), (1, 0), (0, 2)])
def test_upscale_preserves_separate_qform_and_sform(upscale_image, qform_code, sform_code):
    image = nib.Nifti1Image(make_blob(), None)
    image.set_qform(OBLIQUE, qform_code)
    image.set_sform(OBLIQUE + np.diag([0.2, 0, 0, 0]), sform_code)
    result = upscale_image(image)
    assert (result.header["qform_code"], result.header["sform_code"]) == (qform_code, sform_code)
    for name, code in [("get_qform", qform_code), ("get_sform", sform_code)]:
        if code:
            expected_points, actual_points = (
                apply_affine(getattr(x, name)(), [-0.5] * 3) for x in (image, result)
            )
            assert actual_points == pytest.approx(expected_points, abs=1e-4)


def test_upscale_warns_of_missing_position_and_adds_none(upscale_image):
    result = upscale_image(nib.Nifti1Image(make_blob(), None))
    assert (result.header["qform_code"], result.header["sform_code"]) == (0, 0)
    assert result.header.get_zooms() == (0.5, 0.5, 1)
    assert "no agreed position" in upscale_image.output


def test_upscale_preserves_timing_and_units_and_drops_free_text(upscale_image, tmp_path):
    image = nib.Nifti1Image(np.stack([make_blob(), 2 * make_blob()], axis=3), OBLIQUE)
    header = image.header
    header.set_zooms((0.9, 0.9, 3, 2.5))
    header.set_xyzt_units("mm", "sec")
    header.set_dim_info(0, 1, 2)
    header["slice_duration"] = 0.125
    for name in ("descrip", "aux_file", "db_name", "intent_name", "data_type"):
        header[name] = b"Jane Doe"
    header.extensions.append(nib.nifti1.Nifti1Extension("comment", b"Jane Doe"))
    result = upscale_image(image, output_name="out.nii")
    assert result.header.get_zooms() == pytest.approx((0.45, 0.45, 3, 2.5))
    assert result.header.get_xyzt_units() == ("mm", "sec")
    assert result.header.get_dim_info() == (0, 1, 2)
    assert result.header["slice_duration"] == 0.125
    assert result.header["descrip"].item().startswith(b"srzoo bicubic x2 ")
    assert b"Jane" not in (tmp_path / "out.nii").read_bytes()
    assert upscale_image(image, output_name="out.mgz").header["tr"] == 2500
    assert upscale_image(image, output_name="across.nii", axis=0).header["slice_duration"] == 0


def test_upscale_takes_slice_axis_from_flag_or_header(upscale_image):
    image = nib.Nifti1Image(make_blob(), OBLIQUE)
    image.header.set_dim_info(slice=1)
    assert upscale_image(image).shape == (46, 21, 38)
    assert "slice axis 1 (as the header says)" in upscale_image.output
    assert upscale_image(image, axis=0, overwrite=True).shape == (23, 42, 38)

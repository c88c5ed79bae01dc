"""Through-plane super-resolution, and resampling to any other voxel size."""

import json

import nibabel as nib
import numpy as np
import pytest
import SimpleITK as sitk
from hypothesis import given, settings
from hypothesis import strategies as st
from nibabel.affines import apply_affine, from_matvec
from nibabel.eulerangles import euler2mat
from PIL import Image
from scipy.ndimage import center_of_mass

import srzoo
from srzoo.datasets.synthetic import generate_isotropic
from srzoo.operators.slice_profile import SliceGeometry

SPLINE = srzoo.load("spline")
GROUND_TRUTH = 900 * generate_isotropic(99).ground_truth.voxels[:28, :28, :40]
STACK = srzoo.degrade(GROUND_TRUTH, 4, "slices")
THICK_AFFINE = np.diag([1, 1, 4, 1.0])


@pytest.fixture(scope="module")
def mri():
    return srzoo.load("mri")


@pytest.fixture
def run_upscale(run_command, tmp_path, monkeypatch, write_nifti):
    """Runs `srzoo upscale` in a directory that holds `STACK` as in.nii."""
    monkeypatch.chdir(tmp_path)
    write_nifti(tmp_path / "in.nii", STACK)
    return lambda *argv, **flags: run_command("upscale", *argv, **flags)


def upscale_stack(model, voxels=STACK, affine=THICK_AFFINE, **options):
    image = nib.Nifti1Image(voxels, affine)
    return model.upscale(image, **{"voxel_size": 1} | options).get_fdata(dtype=np.float32)


def make_blob_image(shape, sizes, angles, order, signs):
    """Return an oblique, flipped, permuted stack with an off-centre blob, and its position."""
    affine = from_matvec((euler2mat(*angles) * sizes * signs)[:, order], [-31, 17, 5])
    shape = np.array(shape)[list(order)]
    landmark = apply_affine(affine, (shape - 1) / 2 + [0.3, -0.4, 0.2])
    positions = apply_affine(affine, np.moveaxis(np.indices(shape), 0, -1))
    voxels = 1000 * np.exp(-np.square(positions - landmark).sum(axis=-1) / 50)
    image = nib.Nifti1Image(voxels.astype(np.float32), affine)
    image.set_qform(affine, "scanner")
    return image, landmark


def assert_landmark_position(landmark, path):
    result, itk_image = nib.load(path), sitk.ReadImage(str(path))
    centre = center_of_mass(result.get_fdata() ** 2)
    for form in (result.get_qform(), result.get_sform()):
        assert np.linalg.norm(apply_affine(form, centre) - landmark) < 0.1
    centre = center_of_mass(sitk.GetArrayFromImage(itk_image).T.astype(float) ** 2)
    position = itk_image.TransformContinuousIndexToPhysicalPoint(list(map(float, centre)))
    assert np.linalg.norm(np.multiply(position, [-1, -1, 1]) - landmark) < 0.1


STACK_STRATEGIES = {
    "shape": st.tuples(st.integers(33, 38), st.integers(33, 38), st.integers(11, 14)),
    "sizes": st.tuples(st.floats(0.9, 1.3), st.floats(0.9, 1.3), st.floats(3, 5)),
    "angles": st.tuples(*[st.floats(-0.7, 0.7)] * 3),
    "order": st.permutations(range(3)),
    "signs": st.tuples(*[st.sampled_from([-1, 1])] * 3),
}


@settings(max_examples=40)
@given(voxel_size=st.tuples(*[st.floats(0.6, 3.7)] * 3), **STACK_STRATEGIES)
def test_spline_preserves_grid_and_landmark_at_any_ratio(tmp_path_factory, voxel_size, **stack):
    image, landmark = make_blob_image(**stack)
    result = SPLINE.upscale(image, voxel_size=voxel_size)
    counts = np.multiply(image.shape, nib.affines.voxel_sizes(image.affine)) / voxel_size
    assert result.shape == pytest.approx(counts, abs=0.501)
    assert result.header.get_zooms() == pytest.approx(voxel_size, rel=1e-4)
    centres = [apply_affine(x.affine, (np.array(x.shape) - 1) / 2) for x in (image, result)]
    assert centres[1] == pytest.approx(centres[0], abs=1e-4)
    nib.save(result, path := tmp_path_factory.mktemp("blob") / "out.nii")
    assert_landmark_position(landmark, path)


@settings(max_examples=5)
@given(voxel_size=st.floats(0.7, 1.6), **STACK_STRATEGIES)
def test_mri_preserves_landmark(mri, tmp_path_factory, voxel_size, **stack):
    image, landmark = make_blob_image(**stack)
    nib.save(
        mri.upscale(image, voxel_size=voxel_size), path := tmp_path_factory.mktemp("b") / "out.nii"
    )
    assert_landmark_position(landmark, path)


def test_mri_exceeds_spline_and_is_data_consistent(mri):
    high_res = upscale_stack(mri, slice_thickness=4)
    assert (
        srzoo.psnr(high_res, GROUND_TRUTH) > srzoo.psnr(upscale_stack(SPLINE), GROUND_TRUTH) + 1.5
    )
    assert np.linalg.norm(srzoo.degrade(high_res, 4, "slices") - STACK) < 0.003 * np.linalg.norm(
        STACK
    )


@pytest.mark.parametrize("thickness", [2, 3, 6, 8])
def test_mri_exceeds_spline_with_gaps_and_overlaps(mri, thickness):
    stack = SliceGeometry(40, 10, 4, thickness).make_operator().forward(GROUND_TRUTH)
    prediction, spline = (
        upscale_stack(model, stack, slice_thickness=thickness) for model in (mri, SPLINE)
    )
    assert srzoo.psnr(prediction, GROUND_TRUTH) > srzoo.psnr(spline, GROUND_TRUTH) + 0.5


def test_upscale_is_invariant_to_file_axis_order(mri):
    transposed = upscale_stack(mri, STACK.transpose(2, 1, 0), THICK_AFFINE[:, [2, 1, 0, 3]])
    np.testing.assert_allclose(transposed.transpose(2, 1, 0), upscale_stack(mri), atol=0.05)


def test_upscale_ensemble_commutes_with_flips(mri):
    flipped = upscale_stack(mri, STACK[::-1, :, ::-1], ensemble=True)
    np.testing.assert_allclose(flipped[::-1, :, ::-1], upscale_stack(mri, ensemble=True), atol=0.05)


def test_upscale_handles_series_with_signed_data_and_nan(mri):
    with_nan = STACK.copy()
    with_nan[5, 6, 2], with_nan[..., 7] = np.nan, np.nan
    unsigned, signed, filled = np.moveaxis(
        upscale_stack(mri, np.stack([STACK, STACK - 400, with_nan], 3)), 3, 0
    )
    np.testing.assert_array_equal(unsigned, upscale_stack(mri))
    assert unsigned.min() >= 0
    assert srzoo.psnr(signed + 400, GROUND_TRUTH) == pytest.approx(
        srzoo.psnr(unsigned, GROUND_TRUTH), abs=1
    )
    np.testing.assert_array_equal(np.isnan(filled), np.isnan(with_nan).repeat(4, 2))
    assert np.nanmean(filled[..., 24:36]) == pytest.approx(unsigned[..., 24:36].mean(), rel=0.1)


def test_upscale_preserves_masked_background(mri):
    stripped = STACK.copy()
    stripped[:9], stripped[..., :3] = 0, 0
    high_res = upscale_stack(mri, stripped)
    assert not high_res[:9].any()
    assert not high_res[..., :10].any()


@pytest.mark.parametrize("size", [(1, 1, 2), (1, 1, 0.3), (0.5, 0.5, 1)])
def test_upscale_is_data_consistent_at_anisotropic_voxel_size(mri, size):
    high_res = upscale_stack(mri, voxel_size=size, slice_thickness=4)
    geometry = SliceGeometry(high_res.shape[2], 10, 4 / size[2], 4 / size[2])
    rescanned = geometry.make_operator().forward(high_res)
    rescanned = srzoo.degrade(rescanned) if size[0] < 1 else rescanned
    assert np.linalg.norm(rescanned - STACK) < 0.01 * np.linalg.norm(STACK)


@pytest.mark.parametrize(
    ("argv", "shape"),
    [
        ("--voxel-size 2 in.nii out.nii", (14, 14, 20)),
        ("--voxel-size 2 0.8 3 in.nii out.nii", (14, 35, 13)),
        ("in.nii out.nii --voxel-size iso", (28, 28, 40)),
        ("in.nii out.nii --voxel-size=1.5", (19, 19, 27)),
    ],
)
def test_voxel_size_flag_accepts_one_size_three_or_iso(run_upscale, argv, shape):
    assert run_upscale(*argv.split(), checkpoint="spline")[0] == 0
    assert nib.load("out.nii").shape == shape


def test_slice_thickness_comes_from_flag_then_sidecar_then_default(run_upscale, mri, tmp_path):
    def run_and_load(**flags):
        output = run_upscale("in.nii", "out.nii", voxel_size=1, overwrite=True, **flags)[1]
        return output, nib.load("out.nii").get_fdata()

    assert "3.2 mm thick (assumed, 0.8 spacings)" in run_and_load()[0]
    (tmp_path / "in.json").write_text('{"SliceThickness": 3}', encoding="utf-8-sig")
    output, result = run_and_load()
    assert "3 mm thick (from in.json)" in output
    np.testing.assert_array_equal(result, upscale_stack(mri, slice_thickness=3))
    np.testing.assert_array_equal(result, mri.upscale(nib.load("in.nii"), voxel_size=1).dataobj)
    assert "2.5 mm thick (as asked)" in run_and_load(slice_thickness=2.5)[0]
    (tmp_path / "in.json").write_text('{"SliceThickness": "3 mm"}')
    assert "in.json is '3 mm', not a positive number" in run_and_load()[0]


def test_upscale_command_aligns_bids_masks_and_drops_stale_fields(run_upscale, tmp_path):
    (anat := tmp_path / "study/sub-1/anat").mkdir(parents=True)
    affine = from_matvec(euler2mat(0.2, 0.1, 0) * [0.9, 0.9, -4], [3, 2, 1])
    image = nib.Nifti1Image(STACK, affine)
    image.header.set_dim_info(0, 1, 2)
    image.header["slice_duration"], image.header["slice_code"] = 0.1, 1
    nib.save(image, anat / "sub-1_T2w.nii")
    nib.save(nib.Nifti1Image((STACK > 300).astype(np.uint8) * 7, affine), anat / "sub-1_mask.nii")
    (anat / "sub-1_T2w.json").write_text('{"EchoTime": 0.1, "SliceTiming": [0, 1]}')
    (tmp_path / "study/T2w.json").write_text('{"SliceThickness": 3.5, "FlipAngle": 90}')
    (tmp_path / "study/dataset_description.json").write_text("{}")

    status, output = run_upscale("study", "out", voxel_size=1)
    assert status == 0
    assert "3.5 mm thick (from T2w.json)" in output
    scan, mask = (
        nib.load(f"out/sub-1/anat/sub-1_desc-srzoo_{name}.nii") for name in ("T2w", "mask")
    )
    np.testing.assert_array_equal(mask.affine, scan.affine)
    assert mask.shape == scan.shape
    assert np.unique(mask.dataobj).tolist() == [0, 7]
    assert (scan.header["slice_duration"], scan.header["slice_code"]) == (0, 0)
    fields = json.loads((tmp_path / "out/sub-1/anat/sub-1_desc-srzoo_T2w.json").read_text())
    assert (fields["EchoTime"], fields["FlipAngle"]) == (0.1, 90)
    assert not {"SliceTiming", "SliceThickness"} & fields.keys()
    assert run_upscale("study", "out", voxel_size=1)[1].startswith("Skipped 2 files")
    assert "pass --overwrite" in run_upscale("study", "out", voxel_size=2)[1]


@pytest.mark.parametrize("suffix", ["mgz", "hdr", "nrrd", "mha"])
def test_upscale_command_reads_and_writes_every_format(run_upscale, suffix, tmp_path):
    image, landmark = make_blob_image(
        (35, 33, 11), (1, 1.1, 4), (0.3, -0.2, 0.1), (2, 0, 1), (1, -1, 1)
    )
    nib.save(image, "blob.nii")
    assert run_upscale("blob.nii", f"a.{suffix}", voxel_size=2.2, checkpoint="spline")[0] == 0
    assert run_upscale(f"a.{suffix}", "out.nii", voxel_size=0.9, checkpoint="spline")[0] == 0
    assert_landmark_position(landmark, tmp_path / "out.nii")


def test_upscale_converts_voxel_size_for_header_in_metres():
    image = nib.Nifti1Image(STACK, np.diag([0.001, 0.001, 0.004, 1]))
    image.header.set_xyzt_units("meter")
    assert SPLINE.upscale(image, voxel_size=1).header.get_zooms() == pytest.approx([0.001] * 3)


def test_upscale_command_suggests_voxel_size_once_and_only_for_thick_slices(
    run_upscale, write_nifti, tmp_path
):
    for name, spacing in [("thick/a", 4), ("thick/b", 5), ("thin/a", 1.2)]:
        write_nifti(tmp_path / f"{name}.nii", STACK, np.diag([1, 1, spacing, 1]))
    for directory, count in [("thick", 1), ("thin", 0)]:
        assert (
            run_upscale(directory, f"{directory}2", checkpoint="spline")[1].count("--voxel-size")
            == count
        )


@pytest.mark.parametrize(
    ("input_name", "flags", "expected_message"),
    [
        ("in.nii", {"voxel_size": 0}, "one positive size"),
        ("in.nii", {"voxel_size": -1}, "one positive size"),
        ("in.nii", {"voxel_size": "nan"}, "one positive size"),
        ("in.nii", {"voxel_size": "0,5"}, "one positive size"),
        ("in.nii", {"voxel_size": "1 1"}, "one positive size"),
        ("in.nii", {"voxel_size": 0.01}, "limit of 2^31"),
        ("in.nii", {"voxel_size": 1e-300}, "limit of 2^31"),
        ("in.nii", {"voxel_size": "1 1 0.005"}, "limit of 4096"),
        ("in.nii", {"scale": 2}, "Give one"),
        ("in.nii", {"slice_thickness": 0}, "--slice-thickness must be a positive"),
        ("in.nii", {"slice_thickness": 400}, "exceeds 8 times the slice spacing"),
        ("in.nii", {"checkpoint": "csn-small-kspace-x2"}, "works within slices"),
        ("in.nii", {"checkpoint": "zero-fill"}, "works within slices"),
        (
            "in.nii",
            {"checkpoint": "mri-slices", "voxel_size": "0.5 0.5 4"},
            "cannot enlarge within",
        ),
        ("single.nii", {}, "is a single slice"),
        ("a.png", {}, "does not say how large its voxels are"),
    ],
)
def test_upscale_command_rejects_invalid_request_and_writes_nothing(
    run_upscale, write_nifti, tmp_path, input_name, flags, expected_message
):
    write_nifti(tmp_path / "single.nii", STACK[..., :1])
    Image.fromarray(STACK[..., 0].astype(np.uint16)).save("a.png")
    status, output = run_upscale(
        input_name, f"new/{input_name}", **{"voxel_size": 1, "preview": True} | flags
    )
    assert status == 1
    assert len(output.splitlines()) == 1
    assert not (tmp_path / "new").exists()
    assert expected_message in output


def test_upscale_rejects_voxel_size_for_array_without_spacing(mri):
    with pytest.raises(srzoo.SrzooError, match="does not say how large"):
        mri.upscale(STACK, voxel_size=1)

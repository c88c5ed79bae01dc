"""NRRD and MetaImage files, and SimpleITK images."""

import nibabel as nib
import numpy as np
import pytest
import SimpleITK as sitk

import srzoo
from srzoo.io.nrrd import read_metadata

BICUBIC = srzoo.load("bicubic")


@pytest.mark.parametrize("suffix", ["nrrd", "mha"])
@pytest.mark.parametrize("shape", [(12, 10), (12, 10, 3), (12, 10, 3, 2)])
def test_upscale_itk_file_and_image_match_nifti(run_command, tmp_path, suffix, shape):
    affine = np.array([[0, -1.5, 0, 7], [1.2, 0, 0, -3], [0, 0, 5, 0], [0, 0, 0, 1]])
    voxels = np.random.default_rng(0).random(shape, np.float32)
    nib.save(nib.Nifti1Image(voxels, affine), tmp_path / "in.nii")
    nib.save(BICUBIC.upscale(nib.load(tmp_path / "in.nii")), tmp_path / "expected.nii")
    image, expected = (sitk.ReadImage(tmp_path / name) for name in ("in.nii", "expected.nii"))
    (tmp_path / "in").mkdir()
    sitk.WriteImage(image, tmp_path / f"in/a.{suffix}")
    for expected_message in ("a.", "Skipped 1 file"):
        _, output = run_command("upscale", tmp_path / "in", tmp_path / "out", checkpoint="bicubic")
        assert expected_message in output
    for result in (sitk.ReadImage(tmp_path / f"out/a.{suffix}"), BICUBIC.upscale(image)):
        np.testing.assert_array_equal(
            sitk.GetArrayFromImage(result), sitk.GetArrayFromImage(expected)
        )
        for name in ("GetOrigin", "GetSpacing", "GetDirection"):
            assert getattr(result, name)() == pytest.approx(getattr(expected, name)(), abs=1e-5)


def write_nrrd(path, voxels, *lines, space="LPS", spacing=1, is_list_last=False):
    """Write `voxels` of (x, y, z, list), 3 times as thick as `spacing`, with header `lines`."""
    axes = [f"({spacing},0,0)", f"(0,{spacing},0)", f"(0,0,{3 * spacing})", "none"]
    order = [0, 1, 2, 3][: voxels.ndim] if is_list_last or voxels.ndim == 3 else [3, 0, 1, 2]
    header = [
        *("NRRD0005", "type: uchar", f"dimension: {voxels.ndim}", f"space: {space}"),
        "sizes: " + " ".join(str(voxels.shape[axis]) for axis in order),
        "space directions: " + " ".join(axes[axis] for axis in order),
        "kinds: " + " ".join("list" if axis == 3 else "domain" for axis in order),
        *("encoding: raw", f"space origin: ({10 * spacing},0,0)", *lines, "", ""),
    ]
    data = voxels.transpose(order).astype(np.uint8).tobytes("F")
    path.write_bytes("\n".join(header).encode() + data)


@pytest.fixture
def upscale_nrrd(run_command, tmp_path):
    def upscale(*args, output_name="out.nrrd", **kwargs):
        write_nrrd(tmp_path / "in.nrrd", *args, **kwargs)
        paths = tmp_path / "in.nrrd", tmp_path / output_name
        status, output = run_command("upscale", *paths, voxel_size=1, checkpoint="spline")
        assert status == 0, output
        return sitk.ReadImage(paths[1]), output

    return upscale


def test_upscale_nrrd_segmentation_keeps_layers_and_keys(upscale_nrrd, tmp_path):
    layers = np.zeros((12, 12, 4, 2))
    layers[2:8, 2:8, 1:3, 0], layers[5:10, 5:10, 2:, 1] = 1, 7
    keys = {"Segment0_Layer": "0", "Segment1_Layer": "1", "Segment1_LabelValue": "7"}
    keys |= {"Segment1_Color": "0.5 0.25 1", "Segmentation_MasterRepresentation": "Binary labelmap"}
    lines = [f"{key}:={value}" for key, value in keys.items()]
    result, _ = upscale_nrrd(layers, *lines, "Segment0_Name:=Doe", "Segment0_Extent:=2 7 2 7 1 2")
    voxels = sitk.GetArrayFromImage(result).transpose(2, 1, 0, 3)
    np.testing.assert_array_equal(voxels, layers.repeat(3, 2).astype(np.uint8), strict=True)
    assert {key: result.GetMetaData(key) for key in keys} == keys
    assert result.GetMetaData("Segment0_Extent") == "0 11 0 11 0 11"
    assert b"kinds: list domain" in (tmp_path / "out.nrrd").read_bytes()
    assert b"Doe" not in (tmp_path / "out.nrrd").read_bytes()


SERIES = np.random.default_rng(0).integers(0, 80, (12, 12, 4, 1)) * [3, 2, 1]
DIFFUSION_KEYS = {
    "modality": "DWMRI",
    "DWMRI_b-value": "1000",
    "DWMRI_gradient_0000": "0 0 0",
    "DWMRI_gradient_0001": "1 0 0",
    "DWMRI_gradient_0002": "0 0.6 -0.8",
}
DIFFUSION_LINES = [f"{key}:={value}" for key, value in DIFFUSION_KEYS.items()]


@pytest.mark.parametrize(
    ("space", "frame", "expected_frame"),
    [
        ("LPS", "", "(1,0,0) (0,1,0) (0,0,1)"),
        ("right-anterior-superior", "", "(-1,0,0) (0,-1,0) (0,0,1)"),
        ("LAS", "measurement frame: (0,1,0) (-1,0,0) (0,0,1)", "(0,-1,0) (-1,0,0) (0,0,1)"),
    ],
)
def test_upscale_nrrd_keeps_gradients_in_world_space(
    upscale_nrrd, tmp_path, space, frame, expected_frame
):
    lines = [*filter(None, [frame]), *DIFFUSION_LINES, "DWMRI_comments:=Doe", "content: Doe"]
    result, output = upscale_nrrd(SERIES, *lines, space=space, is_list_last=bool(frame))
    assert "an intensity" in output
    assert {key: result.GetMetaData(key) for key in DIFFUSION_KEYS} == DIFFUSION_KEYS
    means = sitk.GetArrayFromImage(result).mean((0, 1, 2))
    assert means / means[2] == pytest.approx([3, 2, 1], rel=1e-4)
    header = (tmp_path / "out.nrrd").read_bytes().partition(b"\n\n")[0].decode()
    assert "space: left-posterior-superior" in header
    assert f"measurement frame: {expected_frame}" in header
    assert "Doe" not in header


def test_upscale_nrrd_diffusion_to_nifti_warns_about_gradients(upscale_nrrd):
    result, output = upscale_nrrd(SERIES, *DIFFUSION_LINES, output_name="out.nii")
    assert result.GetSize() == (12, 12, 12, 3)
    assert "cannot hold the input's diffusion gradients" in output


def test_rotate_gradients_converts_rotation_from_ras(tmp_path):
    write_nrrd(tmp_path / "in.nrrd", SERIES, *DIFFUSION_LINES)
    right_to_superior = np.array([[0, 0, -1], [0, 1, 0], [1, 0, 0]])
    metadata = read_metadata(tmp_path / "in.nrrd").rotate_gradients(right_to_superior)
    np.testing.assert_array_equal(metadata.measurement_frame @ [-1, 0, 0], [0, 0, 1])


@pytest.mark.parametrize(
    ("unit", "spacing"),
    [("um", 1000), ("microns", 1000), ("\N{MICRO SIGN}m", 1000), ("cm", 0.1), ("mm", 1)],
)
def test_upscale_nrrd_converts_space_units(upscale_nrrd, unit, spacing):
    result, _ = upscale_nrrd(SERIES[..., 0], "space units:" + f' "{unit}"' * 3, spacing=spacing)
    assert result.GetSize() == (12, 12, 12)
    assert result.GetSpacing() == pytest.approx([1, 1, 1])
    assert result.GetOrigin() == pytest.approx([10, 0, -1], abs=1e-5)


def test_upscale_nrrd_converts_axis_units(run_command, tmp_path):
    header = 'NRRD0004\ntype: uchar\ndimension: 2\nsizes: 12 12\nspacings: 80 60\nunits: "um" "um"'
    data = SERIES[..., 0, 0].astype(np.uint8).tobytes()
    (tmp_path / "in.nrrd").write_bytes(f"{header}\nencoding: raw\n\n".encode() + data)
    run_command("upscale", tmp_path / "in.nrrd", tmp_path / "out.nrrd", checkpoint="spline")
    assert sitk.ReadImage(tmp_path / "out.nrrd").GetSpacing() == pytest.approx([0.04, 0.03])

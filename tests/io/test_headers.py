"""Non-conforming NIfTI headers from real programs, and headers that contradict their files."""

import gzip
import subprocess
import sys
import zlib

import nibabel as nib
import numpy as np
import pytest
import SimpleITK as sitk

import srzoo

VOXELS = (900 * np.random.default_rng(0).random((12, 10, 4))).astype(np.int16)


def encode_nifti(**fields):
    """Return the bytes of a NIfTI file whose header has `fields`, without any repair."""
    header = nib.Nifti1Header()
    header.set_data_shape(VOXELS.shape)
    header.set_data_dtype(np.int16)
    header.set_qform(np.diag([1, 1, 3, 1]), 1)
    for name, value in ({"vox_offset": 352} | fields).items():
        header[name] = value
    return header.binaryblock + bytes(4) + VOXELS.tobytes("F")


@pytest.fixture
def run_upscale(run_command, tmp_path, monkeypatch):
    def upscale_bytes(content):
        (tmp_path / "in.nii").write_bytes(content)
        return run_command("upscale", "in.nii", "out.nii", checkpoint="bicubic")

    monkeypatch.chdir(tmp_path)
    return upscale_bytes


SFORM = {"sform_code": 1, "srow_x": [1, 0, 0, 0], "srow_y": [0, 1, 0, 0], "srow_z": [0, 0, 3, 0]}


@pytest.mark.parametrize(
    "fields",
    [
        {"quatern_b": 0.7072, "quatern_c": 0.7072},
        {"quatern_d": 1.0001, **SFORM},
        {"quatern_b": 9, **SFORM},
        {"vox_offset": 0},
        {"pixdim": [1, -1, 1, 3, 1, 1, 1, 1], **SFORM},
    ],
)
def test_upscale_nonconforming_header_gives_same_voxels(run_upscale, fields):
    assert run_upscale(encode_nifti(**fields))[0] == 0
    np.testing.assert_array_equal(
        nib.load("out.nii").dataobj, srzoo.load("bicubic").upscale(VOXELS)
    )


def test_upscale_rounded_quaternion_matches_itk_geometry(run_upscale):
    run_upscale(encode_nifti(quatern_b=0.7072, quatern_c=0.7072))
    original, upscaled = map(sitk.ReadImage, ("in.nii", "out.nii"))
    corners = [
        image.TransformContinuousIndexToPhysicalPoint([-0.5] * 3) for image in (original, upscaled)
    ]
    assert corners[1] == pytest.approx(corners[0], abs=1e-3)
    assert upscaled.GetDirection() == pytest.approx(original.GetDirection(), abs=1e-3)


@pytest.mark.parametrize("qform_code", [0, 1])
def test_upscale_takes_spacing_from_best_affine(run_upscale, qform_code):
    sform = SFORM | {"srow_x": [4, 0, 0, 0], "srow_z": [0, 0, 1, 0]}
    run_upscale(encode_nifti(**sform, qform_code=qform_code, pixdim=[1] * 8))
    result = nib.load("out.nii")
    assert nib.affines.voxel_sizes(result.affine).tolist() == [4, 0.5, 0.5]
    if not qform_code:
        assert result.header.get_zooms() == (4, 0.5, 0.5)


def test_upscale_rejects_negative_voxel_size_without_sform(run_upscale):
    status, output = run_upscale(encode_nifti(pixdim=[1, -1, 1, 3, 1, 1, 1, 1]))
    assert status == 1, output
    assert "disagree on whether it is mirrored" in output


def make_gzip_bomb(prefix):
    """Return a few MB of gzip data that decompress to `prefix` and 4 GB of zeros."""
    return gzip.compress(prefix) + 64 * zlib.compress(bytes(2**26), wbits=31)


@pytest.mark.parametrize(
    ("make_content", "expected_message"),
    [
        (lambda: make_gzip_bomb(encode_nifti()), "far more than its header says"),
        (lambda: make_gzip_bomb(encode_nifti(vox_offset=3e9)), "its voxels start"),
        (
            lambda: make_gzip_bomb(encode_nifti(dim=[3, 2000, 2000, 600, 1, 1, 1, 1])),
            "limit of 2^31",
        ),
    ],
)
def test_upscale_rejects_inconsistent_header_within_resource_limits(
    tmp_path, make_content, expected_message
):
    (input_path := tmp_path / "in.nii.gz").write_bytes(make_content())
    # The child process sets its own limits: forking a process that runs JAX is not safe.
    script = "; ".join(
        [
            "import resource as r, sys",
            "r.setrlimit(r.RLIMIT_DATA, (2**31, 2**31))",
            "r.setrlimit(r.RLIMIT_CPU, (15, 15))",
            "from srzoo.cli.main import main",
            "sys.exit(main())",
        ]
    )
    argv = [sys.executable, "-c", script, "upscale", input_path, tmp_path / "out.nii"]
    process = subprocess.run(argv, capture_output=True, text=True)
    assert process.returncode == 1, process.stderr
    assert expected_message in process.stderr
    assert list(tmp_path.iterdir()) == [input_path]

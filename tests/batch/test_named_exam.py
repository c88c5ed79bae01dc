"""`srzoo upscale` with `--reference` and `--like`."""

import json
from pathlib import Path
from unittest.mock import ANY

import nibabel as nib
import numpy as np
import pytest

import srzoo
from srzoo.cli import batch
from srzoo.inference.selector import OTHER_MEMBERS

SHIFT = (3, -2, 4)
MAX_MASK_ERROR = 1
"""In mm: one output voxel. An unregistered mask is off by the length of `SHIFT`."""


@pytest.fixture(autouse=True)
def exam_files(phantom, tmp_path):
    phantom.write_scan(tmp_path / "t1.nii", None)
    phantom.write_scan(tmp_path / "t2.nii", 2, SHIFT)


@pytest.mark.parametrize(
    "arguments",
    [
        "in out --reference a b --voxel-size 1",
        "--reference a b in out --voxel-size 1 1 1",
        "--reference a b --voxel-size 1 in out",
        "--like c --ensemble --overwrite --reference a b in out",
        "--reference a b --ensemble in out --voxel-size iso",
        "--reference=a in --preview out --reference b",
        "--reference a b -- in out",
    ],
)
def test_reference_flag_may_stand_before_or_after_paths(monkeypatch, arguments):
    commands = []
    monkeypatch.setattr(batch, "_run_operation", commands.append)
    batch.run_upscale(arguments.split(), "srzoo upscale")
    assert (commands[0].input_path, commands[0].output_path) == (Path("in"), Path("out"))
    assert commands[0].reference == (Path("a"), Path("b"))


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        ("--reference t1.nii", "Add --voxel-size or --like"),
        ("--error-map", "Add --voxel-size or --like"),
        ("--like t1.nii --scale 2", "--scale and --like"),
        ("--joint", "Add --voxel-size"),
        ("--joint --voxel-size 1", "--joint needs a directory"),
        ("--joint --voxel-size 1 --like t1.nii", "Omit --reference and --like"),
        ("--voxel-size 1 --reference t1.nii", "bicubic takes no references"),
        ("--voxel-size 1 --error-map", "does not predict its error"),
        ("--like missing.nii", "missing.nii does not exist"),
        ("--like .", "--like takes one scan"),
    ],
)
def test_upscale_rejects_invalid_exam_flags(run_upscale, arguments, expected_message):
    status, output = run_upscale("t2.nii", "out.nii", *arguments.split())
    assert status == 1
    assert expected_message in output


def test_reference_gives_result_of_python_interface(run_upscale):
    status, output = run_upscale(
        "t2.nii", "out.nii", checkpoint="mri", voxel_size=1, reference="t1.nii"
    )
    assert status == 0, output
    assert "reference t1.nii (moved by 5." in output
    expected = srzoo.load("mri").upscale(
        nib.load("t2.nii"), voxel_size=1, references=[nib.load("t1.nii")]
    )
    np.testing.assert_allclose(nib.load("out.nii").dataobj, expected.dataobj, atol=1e-2)


@pytest.mark.parametrize(
    ("kind", "expected_message"),
    [("truncated", "is truncated"), ("mask", "needs an intensity"), ("distant", "overlap")],
)
def test_reference_that_is_unusable_fails_before_any_work(
    run_upscale, phantom, tmp_path, kind, expected_message
):
    shift = (500, 0, 0) if kind == "distant" else (0, 0, 0)
    path = phantom.write_scan(tmp_path / "bad.nii", None, shift, is_mask=kind == "mask")
    path.write_bytes(path.read_bytes()[: 999 if kind == "truncated" else None])
    for axis in (0, 1):
        phantom.write_scan(tmp_path / f"sub-1/{axis}.nii", axis)
    for paths in (["t2.nii", "out.nii"], ["sub-1", "out"]):
        status, output = run_upscale(*paths, checkpoint="mri", voxel_size=1, reference=path)
        assert status == 1
        assert "bad.nii" in output
        assert expected_message in output
    assert not list(tmp_path.glob("out*"))


@pytest.mark.parametrize("flag", ["like", "reference"])
def test_named_scan_is_never_replaced(run_upscale, tmp_path, flag):
    expected = (tmp_path / "t1.nii").read_bytes()
    flags = {flag: "t1.nii", "checkpoint": "mri", "voxel_size": 1, "overwrite": True}
    assert "never replaced" in run_upscale("t2.nii", "t1.nii", **flags)[1]
    assert (tmp_path / "t1.nii").read_bytes() == expected


@pytest.mark.parametrize("selects_file", [False, True])
def test_like_accepts_dicom(run_upscale, phantom, tmp_path, selects_file):
    directory = phantom.write_dicom(tmp_path / "coronal", 3, "1.2.3", axis=1)
    phantom.write_scan(tmp_path / "t2_mask.nii", 2, SHIFT, is_mask=True)
    like = directory / "3-004.dcm" if selects_file else directory
    status, output = run_upscale("t2_mask.nii", "out.nii", like=like, voxel_size=1)
    assert status == 0, output
    assert nib.load("out.nii").shape == (40, 40, 40)
    assert phantom.measure_landmark_error("out.nii") < MAX_MASK_ERROR


def test_like_gives_grid_and_preview(run_upscale):
    status, output = run_upscale("t2.nii", "out.nii", like="t1.nii", preview=True)
    assert status == 0, output
    assert nib.load("out.nii").shape == nib.load("t1.nii").shape
    np.testing.assert_allclose(nib.load("out.nii").affine, nib.load("t1.nii").affine, atol=1e-4)
    assert Path("out.preview.png").exists()


@pytest.mark.parametrize(("directory", "flags"), [(".", {}), ("masks", {"reference": "t2.nii"})])
def test_like_moves_single_mask_with_its_image(run_upscale, phantom, tmp_path, directory, flags):
    mask = phantom.write_scan(tmp_path / directory / "roi.nii", 2, SHIFT, is_mask=True)
    status, output = run_upscale(mask, "out.nii", like="t1.nii", **flags)
    assert status == 0, output
    assert nib.load("out.nii").get_data_dtype() == np.uint8
    assert phantom.measure_landmark_error("out.nii") < MAX_MASK_ERROR


def test_like_asks_for_image_of_lone_mask(run_upscale, phantom, tmp_path):
    mask = phantom.write_scan(tmp_path / "masks/roi.nii", 2, SHIFT, is_mask=True)
    assert "Give its image as --reference" in run_upscale(mask, "out.nii", like="t1.nii")[1]


def test_like_selects_image_of_mask_by_name_or_asks(run_upscale, phantom, tmp_path):
    image = nib.load(phantom.write_scan(tmp_path / "sub-1/t2.nii", 2, SHIFT))
    moved = np.roll(image.get_fdata(dtype="f4"), 4, axis=0)
    nib.save(nib.Nifti1Image(moved, image.affine), "sub-1/flair.nii")
    for name in ("t2_mask", "mask"):
        phantom.write_scan(tmp_path / f"sub-1/{name}.nii", 2, SHIFT, is_mask=True)
    status, output = run_upscale("sub-1", "out", like="t1.nii")
    assert status == 1
    assert "sub-1/mask.nii must follow its image" in output
    assert phantom.measure_landmark_error("out/t2_mask.nii") < MAX_MASK_ERROR


@pytest.mark.parametrize(
    ("names", "like", "expected_message"),
    [
        (["sub-1_T2w", "sub-2_T2w"], "t1", "holds 2 exams"),
        (["sub-1/ses-1/t2", "sub-1/ses-2/t2"], "t1", "holds 2 exams"),
        (["anna", "bob"], "t1", "sub-LABEL/"),
        (["sub-1_T2w", "sub-1_FLAIR"], "sub-2_T1w", "another person or visit"),
    ],
)
def test_like_refuses_directory_that_is_not_one_exam(
    run_upscale, phantom, tmp_path, names, like, expected_message
):
    for name in names:
        phantom.write_scan(tmp_path / f"in/{name}.nii")
    status, output = run_upscale(
        "in", "out", like=phantom.write_scan(tmp_path / f"{like}.nii", None)
    )
    assert status == 1
    assert expected_message in output
    assert not Path("out").exists()


def test_like_file_makes_outputs_stale_when_it_changes(run_upscale, phantom, tmp_path):
    phantom.write_scan(tmp_path / "in/t2.nii", 2, SHIFT)
    phantom.write_scan(tmp_path / "in/t2_mask.nii", 2, SHIFT, is_mask=True)
    assert run_upscale("in", "out", like="t1.nii", voxel_size=2)[0] == 0
    assert "Skipped 2 files" in run_upscale("in", "out", like="t1.nii", voxel_size=2)[1]
    assert run_upscale("in", "out", voxel_size=2)[1].count("pass --overwrite") == 2
    phantom.write_scan(tmp_path / "t1.nii", None, (1, 0, 0))
    assert run_upscale("in", "out", like="t1.nii", voxel_size=2)[1].count("pass --overwrite") == 2


def test_reference_makes_output_stale_when_added_changed_or_removed(run_upscale, phantom, tmp_path):
    phantom.write_scan(tmp_path / "in/t2.nii", 2, SHIFT)
    phantom.write_scan(tmp_path / "coronal.nii", 1)

    def run_with(*names):
        flags = ["--reference", *names] if names else []
        return run_upscale("in", "out", *flags, checkpoint="mri", voxel_size=1)[1]

    run_with("t1.nii")
    assert "Skipped 1 file" in run_with("t1.nii")
    assert "pass --overwrite" in run_with()
    assert "pass --overwrite" in run_with("t1.nii", "coronal.nii")
    phantom.write_scan(tmp_path / "t1.nii", None, (1, 0, 0))
    assert "pass --overwrite" in run_with("t1.nii")


@pytest.fixture
def diffusion_directory(phantom, tmp_path):
    """A series whose header is rotated by 6° about z, with gradients in the anatomy's xy plane."""
    image, angle = phantom.make_scan(), np.radians(6)
    rotation = nib.affines.from_matvec(nib.eulerangles.euler2mat(z=angle))
    affine = rotation @ image.affine
    affine[:3, 3] += 20 - nib.affines.apply_affine(rotation, [20, 20, 20])
    (directory := tmp_path / "in").mkdir()
    series = np.stack([image.get_fdata(dtype="f4")] * 4, axis=3)
    nib.save(nib.Nifti1Image(series, affine), directory / "dwi.nii")
    (directory / "dwi.bval").write_text("0 1000 1000 1000\n")
    (directory / "dwi.bvec").write_text("0 1 0 0.6\n0 0 1 0.8\n0 0 0 0\n")
    fields = {"EchoTime": 0.1, "PhaseEncodingDirection": "j-", "TotalReadoutTime": 0.03}
    (directory / "dwi.json").write_text(json.dumps(fields | {"SliceTiming": [0] * 10}))
    # The voxel axes of `like` are the anatomy's y, z and x.
    t1 = phantom.make_scan(None)
    nib.save(t1.as_reoriented([[2, 1], [0, 1], [1, 1]]), tmp_path / "t1.nii")
    return directory


@pytest.mark.parametrize("paths", [("in", "out"), ("in/dwi.nii", "out/dwi.nii")])
def test_like_rotates_gradients_with_anatomy(run_upscale, diffusion_directory, paths):
    status, output = run_upscale(*paths, like="t1.nii", voxel_size=2)
    assert status == 0, output
    # Both determinants are positive, so FSL negates the first component before and after.
    expected = [[0, 0, -1, -0.8], [0, 0, 0, 0], [0, -1, 0, -0.6]]
    np.testing.assert_allclose(np.loadtxt("out/dwi.bvec"), expected, atol=np.radians(1))
    assert Path("out/dwi.bval").read_text() == "0 1000 1000 1000\n"


def test_like_drops_sidecar_fields_of_old_axes(run_upscale, diffusion_directory):
    assert run_upscale("in", "out", like="t1.nii", voxel_size=2)[0] == 0
    assert json.loads(Path("out/dwi.json").read_text()) == {"EchoTime": 0.1, "SrzooQuality": ANY}


def test_like_refuses_gradients_that_do_not_fit(run_upscale, diffusion_directory):
    (diffusion_directory / "dwi.bvec").write_text("0 1\n0 0\n0 0\n")
    status, output = run_upscale("in", "out", like="t1.nii", voxel_size=2)
    assert status == 1
    assert "three rows of 4 numbers" in output
    assert not list(Path().glob("out/*"))


def test_like_digest_covers_through_plane_network(run_upscale, phantom, tmp_path, monkeypatch):
    phantom.write_scan(tmp_path / "in/t2.nii", 2, SHIFT)
    assert run_upscale("in", "out", checkpoint="mri", like="t1.nii")[0] == 0
    assert "Skipped 1 file" in run_upscale("in", "out", checkpoint="mri", like="t1.nii")[1]
    monkeypatch.setitem(OTHER_MEMBERS, "slices", "mri-slices")
    assert "pass --overwrite" in run_upscale("in", "out", checkpoint="mri", like="t1.nii")[1]

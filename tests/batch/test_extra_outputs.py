"""Error maps and previews, and how later runs treat srzoo's own outputs."""

import shutil
from pathlib import Path

import nibabel as nib
import numpy as np
import pytest

import srzoo
from srzoo.errors import SrzooError
from srzoo.inference.plan import Plan
from srzoo.io import writing

MRI = {"checkpoint": "mri", "voxel_size": 1}


@pytest.fixture(autouse=True)
def input_directory(phantom, tmp_path):
    phantom.write_scan(tmp_path / "in/t2.nii")
    phantom.write_scan(tmp_path / "in/t2_mask.nii", is_mask=True)


def test_error_map_of_series_equals_that_of_python_interface(run_upscale):
    image = nib.load("in/t2.nii")
    series = nib.Nifti1Image(
        image.get_fdata(dtype="f4")[..., None] * np.float32([1, 2]), image.affine
    )
    nib.save(series, "series.nii")
    status, output = run_upscale("series.nii", "out.mgz", error_map=True, **MRI)
    assert status == 0, output
    expected, actual = (
        srzoo.load("mri").reconstruct(series, voxel_size=1),
        nib.load("out_error.nii.gz"),
    )
    np.testing.assert_array_equal(actual.dataobj, expected.error_map.dataobj)
    np.testing.assert_allclose(actual.affine, nib.load("out.mgz").affine, atol=1e-4)
    assert "is an error map" in run_upscale("out_error.nii.gz", "again.nii")[1]


def test_error_map_is_error_for_single_scan_without_one(run_upscale):
    status, output = run_upscale("in/t2_mask.nii", "out.nii", error_map=True, **MRI)
    assert status == 1
    assert "has no error map, as it is a mask" in output
    assert not Path("out.nii").exists()


def test_error_map_is_removed_if_image_fails(run_upscale, monkeypatch):
    write_scan = writing.write_scan

    def fail_on_image(path, scan, volumes, description):
        if path.name == "out.nii":
            next(volumes)
            assert Path("out_error.nii.gz").exists()
            raise SrzooError("The disk is full.")
        write_scan(path, scan, volumes, description)

    monkeypatch.setattr(writing, "write_scan", fail_on_image)
    assert run_upscale("in/t2.nii", "out.nii", error_map=True, **MRI)[0] == 1
    assert [path.name for path in Path().iterdir()] == ["in"]


def test_error_map_never_replaces_another_output(run_upscale, phantom):
    phantom.write_scan(Path("in/t2_error.nii.gz"), is_mask=True)
    status, output = run_upscale("in", "out", error_map=True, overwrite=True, **MRI)
    assert status == 1
    assert "would both write out/t2_error.nii.gz" in output


def test_upscale_adds_missing_error_map_and_keeps_image(run_upscale):
    assert run_upscale("in", "out", **MRI)[0] == 0
    inode = Path("out/t2.nii").stat().st_ino
    status, output = run_upscale("in", "out", error_map=True, **MRI)
    assert status == 0, output
    assert "Added out/t2_error.nii.gz" in output
    assert "t2_mask.nii has no error map" in output
    assert Path("out/t2.nii").stat().st_ino == inode
    assert "Skipped 2 files" in run_upscale("in", "out", error_map=True, **MRI)[1]


def test_degrade_leaves_out_error_maps(run_upscale, run_command):
    assert run_upscale("in/t2.nii", "out/t2.nii", error_map=True, **MRI)[0] == 0
    assert run_command("degrade", "out", "low")[0] == 0
    assert not list(Path("low").glob("*error*"))


@pytest.mark.parametrize("flags", [{}, {"voxel_size": 2, "like": "t1.nii"}])
def test_preview_is_added_to_finished_directory_without_running_model(
    run_upscale, phantom, monkeypatch, flags
):
    phantom.write_scan(Path("t1.nii"), None, (2, 0, 1))
    assert run_upscale("in", "expected", preview=True, **flags)[0] == 0
    assert run_upscale("in", "out", **flags)[0] == 0
    monkeypatch.delattr(Plan, "reconstruct_volumes")
    assert run_upscale("in", "out", preview=True, **flags)[0] == 0
    for name in ("t2.preview.png", "t2_mask.preview.png"):
        assert Path("out", name).read_bytes() == Path("expected", name).read_bytes()


@pytest.mark.parametrize("name", ["x2.nii.gz", "x2.mgz", "x2.nrrd"])
def test_upscale_leaves_out_earlier_outputs_in_directory(run_upscale, name):
    assert run_upscale("in/t2.nii", f"in/{name}")[0] == 0
    status, output = run_upscale("in", "out")
    assert status == 0
    assert f"Left out 1 earlier output of srzoo: {name}" in output
    assert sorted(path.name for path in Path("out").iterdir()) == ["t2.nii", "t2_mask.nii"]
    assert "holds only srzoo's own outputs" in run_upscale("out", "twice")[1]


def test_upscale_takes_degraded_scans_as_inputs(run_upscale, run_command):
    assert run_command("degrade", "in/t2.nii", "low/t2.nii")[0] == 0
    shutil.rmtree("in")
    assert run_upscale("low", "out")[0] == 0
    assert Path("out/t2.nii").exists()

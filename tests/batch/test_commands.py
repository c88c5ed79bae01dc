"""`upscale_path` and `degrade_path`, and the flags that they share with the command line."""

from pathlib import Path

import nibabel as nib
import numpy as np
import pytest

import srzoo


def test_upscale_path_writes_same_files_as_command(run_upscale, phantom):
    phantom.write_scan(Path("in/t2.nii"))
    phantom.write_scan(Path("t1.nii"), None, (2, 0, 1))
    flags = {"checkpoint": "mri", "voxel_size": 1, "like": "t1.nii", "report": True}
    assert run_upscale("in", "expected", reference="t1.nii", **flags)[0] == 0
    result = srzoo.upscale_path("in", "out", reference=["t1.nii"], **flags)
    assert (result.written, result.failures) == ([Path("out/t2.nii")], [])
    assert result.flags == {Path("out/t2.nii"): ()}
    for name in ("t2.nii", "qc.csv", "report.html"):
        assert Path("out", name).read_bytes() == Path("expected", name).read_bytes()


def test_degrade_path_records_failure_and_continues(phantom, tmp_path):
    phantom.write_scan(tmp_path / "in/t2.nii")
    (tmp_path / "in/damaged.nii").write_text("No image.")
    result = srzoo.degrade_path(tmp_path / "in", tmp_path / "out", scale=4)
    assert list(result.failed_inputs) == [tmp_path / "in/damaged.nii"]
    assert [nib.load(path).shape for path in result.written] == [(10, 10, 10)]


def test_upscale_path_rejects_unknown_keyword():
    with pytest.raises(srzoo.SrzooError, match="Did you mean reference"):
        srzoo.upscale_path("in", "out", references=["t1.nii"])


@pytest.mark.parametrize("flags", [{"voxel_size": 2}, {"like": "in/sub-1_T2w.nii"}])
def test_upscale_enlarges_single_slice_in_directory_in_plane(run_upscale, phantom, flags):
    phantom.write_scan(Path("in/sub-1_T2w.nii"))
    nib.save(phantom.make_scan().slicer[..., 4:5], "in/sub-1_localiser.nii")
    status, output = run_upscale("in", "out", checkpoint="spline", **flags)
    assert status == 0, output
    assert "as it is a single slice" in output
    assert nib.load("out/sub-1_localiser.nii").shape == (80, 80, 1)


def test_keep_stripes_keeps_alternating_brightness(run_upscale, write_nifti):
    noise = np.random.default_rng(0).normal(600, 10, (48, 48, 24))
    noise[:8] = 0
    write_nifti(
        Path("in.nii"), (noise * np.resize([1.05, 0.95], 24)).astype("f4"), np.diag([2, 2, 3, 1])
    )
    flags, deviations = {"checkpoint": "mri", "voxel_size": "2 2 1.5", "overwrite": True}, []
    for extra_flags in ({}, {"keep_stripes": True}):
        assert run_upscale("in.nii", "out.nii", **flags, **extra_flags)[0] == 0
        deviations.append(nib.load("out.nii").get_fdata()[8:].mean(axis=(0, 1)).std())
    assert deviations[0] < 600 * 0.05 / 2 < deviations[1]

"""`srzoo upscale --joint`, and how it finds exams."""

import gc
import json
import weakref
from pathlib import Path

import nibabel as nib
import numpy as np
import pytest

from srzoo.batch.exam_grouping import group_by_exam
from srzoo.batch.inputs import Input
from srzoo.inference.references import Reference
from tests.io.test_bids import list_validator_errors

SHIFT = (3, -2, 4)
JOINT = {"joint": True, "voxel_size": 1}


def assert_same_grid(*paths):
    first, *others = map(nib.load, paths)
    for other in others:
        assert other.shape == first.shape
        np.testing.assert_allclose(other.affine, first.affine, atol=1e-4)


@pytest.mark.parametrize(
    ("first", "second", "is_same_exam"),
    [
        ("sub-1/anat/t1", "sub-1/dwi/sub-1_dwi", True),
        ("sub-1_ses-a_T1w", "sub-1_ses-a_T2w", True),
        ("sub-1/ses-a/t1", "sub-1/ses-b/t1", False),
        ("sub-1_ses-a_T1w", "sub-1_T2w", False),
        ("sub-1_T1w", "sub-10_T1w", False),
        ("sub-ms-1_T1w", "sub-ms-2_T1w", False),
        ("site-a/sub-1/t1", "site-b/sub-1/t2", False),
        ("sub-1/2020/t1", "sub-1/2021/t1", False),
        ("sub-1_visit1_T1w", "sub-1_visit2_T1w", False),
        ("sub-1/sub-1_T1w", "sub-1/sub-2_T1w", False),
    ],
)
def test_group_by_exam_separates_people_and_visits(tmp_path, first, second, is_same_exam):
    groups = group_by_exam([Input(tmp_path / f"{x}.nii") for x in (first, second)], tmp_path)
    assert None not in groups
    assert len(groups) == (1 if is_same_exam else 2)


@pytest.mark.parametrize(
    ("root", "is_known"), [("sub-1", True), ("sub-1/ses-2/anat", True), ("sub-projects/all", False)]
)
def test_group_by_exam_reads_only_adjacent_directories_above_input(tmp_path, root, is_known):
    (exam_id,) = group_by_exam([Input(tmp_path / root / "t1.nii")], tmp_path / root)
    assert (exam_id is not None) == is_known


def test_joint_asks_once_if_exams_are_unknown(run_upscale, phantom, tmp_path):
    for name in ("anna", "bob", "sub-1_T1w"):
        phantom.write_scan(tmp_path / f"in/{name}.nii")
    status, output = run_upscale("in", "out", **JOINT)
    assert status == 1
    assert output.count("sub-LABEL/ses-LABEL/") == 1
    assert "--reference" in output
    assert not Path("out").exists()


@pytest.fixture
def exam_directory(phantom, tmp_path):
    directory = tmp_path / "study/sub-01/anat"
    phantom.write_scan(directory / "sub-01_T1w.nii.gz", None)
    phantom.write_scan(directory / "sub-01_T2w.nii.gz", 2, SHIFT)
    phantom.write_scan(directory / "sub-01_desc-lesion_mask.nii.gz", 2, SHIFT, is_mask=True)
    return directory


def test_joint_writes_valid_derivative_on_one_grid_and_registers_pairs_once(
    run_upscale, phantom, exam_directory, registered_pairs
):
    phantom.write_scan(exam_directory / "sub-01_FLAIR.nii.gz", 1, (-2, 1, 0))
    Path("study/dataset_description.json").write_text('{"Name": "x", "BIDSVersion": "1.10.0"}')
    status, output = run_upscale("study", "out", checkpoint="mri", error_map=True, **JOINT)
    assert status == 0, output
    images = sorted((directory := Path("out/sub-01/anat")).glob("*.nii.gz"))
    assert [path.name.removeprefix("sub-01_desc-").removesuffix(".nii.gz") for path in images] == [
        *("lesionSrzoo_mask", "srzooError_FLAIR", "srzooError_T2w"),
        *("srzoo_FLAIR", "srzoo_T1w", "srzoo_T2w"),
    ]
    assert_same_grid(exam_directory / "sub-01_T1w.nii.gz", *images)
    assert phantom.measure_landmark_error(images[0]) < 1
    assert len(registered_pairs) == len(set(registered_pairs)) == 3
    fields = json.loads((directory / "sub-01_desc-srzoo_T2w.json").read_text())
    uris = [f"bids:source:sub-01/anat/sub-01_{x}.nii.gz" for x in ("T2w", "T1w", "FLAIR")]
    assert fields["Sources"] == uris
    assert fields["SpatialReference"] == uris[1]
    assert list_validator_errors("out") == []


def test_joint_anchor_has_large_field_of_view(run_upscale, phantom, exam_directory):
    nib.save(phantom.make_scan(None).slicer[6:34, 6:34, 6:34], exam_directory / "sub-01_T1w.nii.gz")
    status, output = run_upscale("study", "out", **JOINT)
    assert status == 0, output
    assert "sub-01_T2w.nii.gz gets the grid of that scan" in output
    assert_same_grid(*Path("out").rglob("*.nii.gz"))


def test_joint_upscales_localisers_and_unaligned_scans_alone(run_upscale, phantom, exam_directory):
    nib.save(phantom.make_scan().slicer[:, :, 4:5], exam_directory / "slice.nii")
    nib.save(phantom.make_scan().slicer[:, :, 1::3], exam_directory / "three.nii")
    # It would be the anchor: it is as fine and as large as any, and sorts first.
    phantom.write_scan(exam_directory / "distant.nii", None, (500, 0, 0))
    phantom.write_scan(exam_directory / "orphan_mask.nii", 0, is_mask=True)
    status, output = run_upscale("study", "out", **JOINT)
    assert status == 0, output
    assert output.count("is upscaled alone") == 4
    for reason in ("single slice", "localiser", "cannot be aligned", "no image of its exam"):
        assert reason in output
    assert nib.load("out/sub-01/anat/slice.nii").shape == (80, 80, 1)
    assert_same_grid(exam_directory / "sub-01_T1w.nii.gz", *Path("out").rglob("sub-01_*.nii.gz"))


def test_joint_reports_damaged_scan_and_finishes_exam(run_upscale, exam_directory):
    (exam_directory / "sub-01_FLAIR.nii").write_bytes(b"not a scan" * 99)
    status, output = run_upscale("study", "out", **JOINT)
    assert status == 1
    assert "1 file failed; 3 finished" in output


def test_joint_outputs_are_stale_only_if_images_of_their_exam_change(
    run_upscale, phantom, exam_directory, registered_pairs
):
    phantom.write_scan(Path("study/sub-02/anat/sub-02_T2w.nii.gz"))
    assert run_upscale("study", "out", **JOINT)[0] == 0
    registered_pairs.clear()
    assert "Skipped 4 files" in run_upscale("study", "out", **JOINT)[1]
    assert not registered_pairs
    phantom.write_scan(exam_directory / "sub-01_dseg.nii.gz", None, is_mask=True)
    assert run_upscale("study", "out", **JOINT)[0] == 0
    (exam_directory / "sub-01_dseg.nii.gz").unlink()
    phantom.write_scan(exam_directory / "sub-01_FLAIR.nii.gz", 1)
    output = run_upscale("study", "out", **JOINT)[1]
    assert output.count("pass --overwrite") == 3
    assert "Skipped 1 file" in output


def test_joint_reads_each_scan_once_and_holds_one_exam(run_upscale, phantom, tmp_path, monkeypatch):
    for name in ("sub-1_a", "sub-1_b", "sub-2_a", "sub-2_b"):
        phantom.write_scan(tmp_path / f"in/{name}.nii", "ab".index(name[-1]))
    from_scan, references, live_counts = Reference.from_scan, [], []

    def record_reference(scan):
        gc.collect()
        live_counts.append(sum(reference() is not None for reference in references))
        references.append(weakref.ref(reference := from_scan(scan)))
        return reference

    monkeypatch.setattr(Reference, "from_scan", record_reference)
    assert run_upscale("in", "out", **JOINT)[0] == 0
    assert live_counts == [0, 1, 0, 1]


def test_joint_groups_dicom_by_study_and_patient(run_upscale, phantom, tmp_path, registered_pairs):
    phantom.write_dicom(tmp_path / "export", 1, "1.2.3")
    phantom.write_dicom(tmp_path / "export/more", 2, "1.2.3", axis=1)
    phantom.write_dicom(tmp_path / "export", 3, "1.2.4", axis=0)
    phantom.write_dicom(tmp_path / "export", 4, "1.2.3", axis=0, patient_id="P2")
    status, output = run_upscale("export", "out", **JOINT)
    assert status == 0, output
    assert output.count("gets the grid of that scan") == 3
    assert len(registered_pairs) == 1
    assert_same_grid("out/series-1.nii.gz", "out/more/series-2.nii.gz")
    assert "Skipped 4 files" in run_upscale("export", "out", **JOINT)[1]

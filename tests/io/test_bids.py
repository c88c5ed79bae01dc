"""The output of a BIDS dataset is a valid derivative without identifying information."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import nibabel as nib
import numpy as np
import pytest
from PIL import Image

from srzoo.io import bids, bids_names

BOLD_STEM = "sub-01/func/sub-01_task-rest_bold"
IDENTIFYING_FIELDS = {
    "PatientName": "Doe^Jane",
    "MRN": 4711007,
    "SeriesDescription": "rest, Jane Doe",
}


@pytest.fixture
def dataset_directory(tmp_path, make_phantom):
    description = {"Name": "Doe's study", "BIDSVersion": "1.9.0", "DatasetDOI": "doi:10.1/x"}
    timing = {"TaskName": "rest", "RepetitionTime": 1, "SliceTiming": [0, 0.3, 0.6]}
    readout = {"ReconMatrixPE": 32, "EffectiveEchoSpacing": 0.001, "TotalReadoutTime": 0.031}
    files = {
        "dataset_description.json": json.dumps(description | {"DatasetType": "raw"}),
        "participants.tsv": "participant_id\tage\tsurname\nsub-01\t31\tDoe\n",
        "task-rest_bold.json": json.dumps(timing | IDENTIFYING_FIELDS),
        f"{BOLD_STEM}.json": json.dumps(
            readout | IDENTIFYING_FIELDS | {"PhaseEncodingDirection": "j-"}
        ),
        "sub-01/func/sub-01_task-rest_events.tsv": "onset\tduration\n0\t1\n",
        "sub-01/sub-01_scans.tsv": "filename\toperator\nfunc/sub-01_task-rest_bold.nii.gz\tDoe\n",
        "sub-01/dwi/sub-01_dwi.bval": "0 1000\n",
        "sub-01/dwi/sub-01_dwi.bvec": "0 1\n0 0\n0 0\n",
        "sub-01/anat/sub-01_T1w.json": "{}",
    }
    for name, text in files.items():
        (path := tmp_path / "dataset" / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
    series = np.stack([make_phantom()] * 2, axis=3)
    images = {
        BOLD_STEM: series,
        "sub-01/dwi/sub-01_dwi": series,
        "sub-01/anat/sub-01_T1w": make_phantom(),
    }
    for name, voxels in images.items():
        image = nib.Nifti1Image(voxels, np.diag([1, 1, 4, 1]))
        image.header.set_xyzt_units("mm", "sec")
        nib.save(image, tmp_path / "dataset" / f"{name}.nii.gz")
    return tmp_path / "dataset"


def run_upscale(run_command, dataset_directory, **flags):
    """Return the output directory, the BOLD sidecar's fields and the command's output."""
    output_directory = dataset_directory.with_name("out")
    status, output = run_command(
        "upscale", dataset_directory, output_directory, checkpoint="spline", **flags
    )
    assert status == 0, output
    return (
        output_directory,
        json.loads(
            (
                output_directory / f"{BOLD_STEM.replace('_bold', '_desc-srzoo_bold')}.json"
            ).read_text()
        ),
        output,
    )


def list_validator_errors(directory):
    """Return the errors that the official validator finds in `directory`, a dataset of sub-01."""
    argv = [Path(sys.executable).with_name("bids-validator-deno"), directory, "--format", "json"]
    offline_environment = os.environ | {"DENO_NO_UPDATE_CHECK": "1"}
    report = json.loads(subprocess.run(argv, capture_output=True, env=offline_environment).stdout)
    assert report["summary"]["subjects"] == ["01"]
    return [issue for issue in report["issues"]["issues"] if issue["severity"] == "error"]


@pytest.mark.parametrize("flags", [{}, {"voxel_size": 2, "preview": True, "report": True}])
def test_derivative_passes_bids_validator(run_command, dataset_directory, flags):
    assert list_validator_errors(run_upscale(run_command, dataset_directory, **flags)[0]) == []


def test_derivative_keeps_tables_and_omits_identifying_fields(run_command, dataset_directory):
    output_directory, _, output = run_upscale(run_command, dataset_directory)
    description = json.loads((output_directory / "dataset_description.json").read_text())
    assert description["DatasetType"] == "derivative"
    assert description["GeneratedBy"][0]["Name"] == "srzoo"
    assert "DatasetDOI" not in description
    assert (
        output_directory / "participants.tsv"
    ).read_text() == "participant_id\tage\nsub-01\t31\n"
    assert (output_directory / "sub-01/func/sub-01_task-rest_events.tsv").exists()
    texts = [
        path.read_text()
        for path in output_directory.rglob("*")
        if path.is_file() and path.suffix != ".gz"
    ]
    assert "Doe" not in "".join(texts)
    assert "4711007" not in "".join(texts)
    assert "Left out 1 file" in output
    assert run_upscale(run_command, dataset_directory)[2].endswith(
        "Skipped 3 files, already up to date.\n"
    )


def test_sidecar_readout_and_slice_timing_follow_output_grid(run_command, dataset_directory):
    fields = run_upscale(run_command, dataset_directory)[1]
    assert fields["ReconMatrixPE"] == 64
    assert fields["EffectiveEchoSpacing"] == 0.001
    assert fields["TotalReadoutTime"] == pytest.approx(0.001 * (64 - 1))
    assert fields["SliceTiming"] == [0, 0.3, 0.6]
    fields = run_upscale(run_command, dataset_directory, voxel_size="0.5 1 2", overwrite=True)[1]
    assert fields["ReconMatrixPE"] == 32
    assert fields["TotalReadoutTime"] == 0.031
    assert "SliceTiming" not in fields


def add_private_files(dataset_directory, directory):
    """Write an image, a gradient table, an events table and a corrupt DICOM file."""
    (private_directory := dataset_directory / directory / "Doe_Jane").mkdir(parents=True)
    shutil.copy(
        dataset_directory / "sub-01/anat/sub-01_T1w.nii.gz", private_directory / "face.nii.gz"
    )
    (private_directory / "face.bval").write_text("0 1000\n")
    (private_directory / "face_events.tsv").write_text("onset\tduration\n0\t1\n")
    (private_directory / "face.dcm").write_bytes(bytes(128) + b"DICM")
    return private_directory


@pytest.mark.parametrize("argv", [["upscale", "--checkpoint", "spline"], ["degrade"]])
@pytest.mark.parametrize("layout", ["dataset", "nested", "no-description"])
def test_convert_directory_excludes_sourcedata_and_derivatives(
    run_command, dataset_directory, tmp_path, argv, layout
):
    for directory in ("sourcedata", "Derivatives/tool", "sub-01/SOURCEDATA"):
        add_private_files(dataset_directory, directory)
    if layout == "no-description":
        (dataset_directory / "dataset_description.json").unlink()
    if layout == "nested":
        (tmp_path / "datasets").mkdir()
        dataset_directory = dataset_directory.rename(tmp_path / "datasets/first").parent
    status, output = run_command(*argv, dataset_directory, tmp_path / "out")
    assert status == 0, output
    paths = [str(path.relative_to(tmp_path)) for path in (tmp_path / "out").rglob("*")]
    assert sum(path.endswith(".nii.gz") for path in paths) == 3
    assert not re.search("sourcedata|derivatives|Doe|face", " ".join(paths), re.IGNORECASE)
    assert "Left out derivatives/ and sourcedata/." in output
    assert not re.search("Doe|face", output)


@pytest.mark.parametrize("directory", ["sourcedata", "derivatives/tool"])
def test_convert_directory_accepts_excluded_directory_as_input(
    run_command, dataset_directory, tmp_path, directory
):
    (add_private_files(dataset_directory, directory) / "face.dcm").unlink()
    status, output = run_command(
        "upscale", dataset_directory / directory, tmp_path / "out", checkpoint="spline"
    )
    assert status == 0, output
    assert (tmp_path / "out/Doe_Jane/face.nii.gz").exists()


def test_convert_directory_error_names_no_excluded_file(run_command, dataset_directory, tmp_path):
    private_directory = add_private_files(dataset_directory, "code/sourcedata")
    status, output = run_command(
        "upscale", private_directory.parents[1], tmp_path / "out", checkpoint="spline"
    )
    assert status == 1
    assert "holds no images" in output
    assert not re.search("Doe|face", output)


def read_json(path):
    return json.loads(path.read_text())


def add_scan(dataset_directory, stem, fields, template=f"{BOLD_STEM}.nii.gz"):
    """Copy the image `template` to `stem`, and give it a sidecar with `fields`."""
    (path := dataset_directory / f"{stem}.json").parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(fields))
    shutil.copy(dataset_directory / template, dataset_directory / f"{stem}.nii.gz")


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("sub-01_T1w.nii.gz", "sub-01_desc-srzoo_T1w.nii.gz"),
        ("sub-01_desc-brain_mask.nii", "sub-01_desc-brainSrzoo_mask.nii"),
        ("sub-01_space-X_res-2_T1w.nii", "sub-01_space-X_desc-fromRes2Srzoo_T1w.nii"),
        ("sub-01_res-hi_desc-preproc_T1w.nii", "sub-01_desc-preprocFromReshiSrzoo_T1w.nii"),
        ("series-5.nii.gz", "series-5.nii.gz"),
    ],
)
def test_derive_name_adds_desc_and_removes_res(name, expected):
    assert bids_names.derive_name(name) == expected


def test_derivative_with_references_between_files_is_valid(run_command, dataset_directory):
    intended_for = [f"bids::{BOLD_STEM}.nii.gz", "dwi/sub-01_dwi.nii.gz"]
    readout = {"PhaseEncodingDirection": "j", "TotalReadoutTime": 0.03}
    add_scan(
        dataset_directory, "sub-01/fmap/sub-01_dir-PA_epi", readout | {"IntendedFor": intended_for}
    )
    timing = {"TaskName": "a", "VolumeTiming": [0, 5], "SliceTiming": [0, 0.1, 0.2]}
    add_scan(dataset_directory, "sub-01/func/sub-01_task-a_bold", timing)
    events = "onset\tduration\tstim_file\n0\t1\tset/face.jpg\n"
    (dataset_directory / "sub-01/func/sub-01_task-a_events.tsv").write_text(events)
    for name in ("stimuli/set/face.jpg", "stimuli/unused.png", "sub-01/anat/sub-01_photo.jpg"):
        (path := dataset_directory / name).parent.mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (8, 8), "red").save(path)
    add_scan(dataset_directory, "code/template", {})
    for suffix in ("bval", "bvec"):
        (dataset_directory / f"sub-01/dwi/sub-01_dwi.{suffix}").rename(
            dataset_directory / f"dwi.{suffix}"
        )

    out = run_upscale(run_command, dataset_directory, voxel_size=2)[0]
    assert list_validator_errors(out) == []
    fields = read_json(out / "sub-01/fmap/sub-01_dir-PA_desc-srzoo_epi.json")
    assert fields["IntendedFor"] == [
        "bids::sub-01/func/sub-01_task-rest_desc-srzoo_bold.nii.gz",
        "dwi/sub-01_desc-srzoo_dwi.nii.gz",
    ]
    assert fields["Sources"] == ["bids:source:sub-01/fmap/sub-01_dir-PA_epi.nii.gz"]
    assert (out / "sub-01/dwi/sub-01_dwi.bval").read_text() == "0 1000\n"
    (stimulus,) = [*out.rglob("*.jpg"), *out.rglob("*.png"), *out.glob("code")]
    assert stimulus.read_bytes() == (dataset_directory / "stimuli/set/face.jpg").read_bytes()


def test_derivative_of_derivative_keeps_pipelines_and_drops_resolution(
    run_command, dataset_directory
):
    pipeline = {"Name": "fMRIPrep", "Version": "25.0"}
    description = {"Name": "x", "GeneratedBy": [pipeline | {"Description": "Run for J. Doe"}]}
    (dataset_directory / "dataset_description.json").write_text(json.dumps(description))
    for label in "12":
        add_scan(dataset_directory, f"sub-01/anat/sub-01_res-{label}_T2w", {"Resolution": "old"})
    (dataset_directory / "desc-aseg_dseg.tsv").write_text("index\tname\n1\tbrain\n")
    out = run_upscale(run_command, dataset_directory)[0]
    assert read_json(out / "dataset_description.json")["GeneratedBy"][1:] == [pipeline]
    assert not list(out.rglob("*_res-*"))
    assert ["Resolution" in read_json(path) for path in out.rglob("*T2w.json")] == [False, False]
    assert (out / "desc-asegSrzoo_dseg.tsv").exists()


def test_derivative_accepts_rerun_by_another_version(run_command, dataset_directory, monkeypatch):
    out, current_version = run_upscale(run_command, dataset_directory)[0], bids.version("srzoo")
    (out / "README").write_text("Another version's text.")
    path = out / "dataset_description.json"
    path.write_text(json.dumps(read_json(path) | {"Authors": ["A. Smith"]}))
    monkeypatch.setattr(bids, "version", lambda _: "99.0")
    assert "Skipped 3 files" in run_upscale(run_command, dataset_directory)[2]
    add_scan(dataset_directory, "sub-01/anat/sub-01_T2w", {})
    run_upscale(run_command, dataset_directory)
    assert [x["Version"] for x in read_json(path)["GeneratedBy"]] == ["99.0", current_version]
    assert read_json(path)["Authors"] == ["A. Smith"]
    assert (out / "README").read_text() == "Another version's text."


def test_derivative_never_replaces_description_of_another_dataset(run_command, dataset_directory):
    (out := dataset_directory.with_name("out")).mkdir()
    (out / "dataset_description.json").write_text('{"Name": "Another"}')
    assert run_command("upscale", dataset_directory, out, checkpoint="spline")[0] == 1
    assert read_json(out / "dataset_description.json") == {"Name": "Another"}


def test_derivative_keeps_participant_columns_in_any_case_and_names_others(
    run_command, dataset_directory
):
    (dataset_directory / "participants.tsv").write_text(
        "participant_id,Age,Sex,MRN\nsub-01,31,F,7\n"
    )
    (dataset_directory / "participants.json").write_text('{"Age": {"Units": "year"}, "MRN": {}}')
    out, _, output = run_upscale(run_command, dataset_directory)
    assert (out / "participants.tsv").read_text() == "participant_id\tage\tsex\nsub-01\t31\tF\n"
    assert read_json(out / "participants.json") == {"age": {"Units": "year"}}
    assert "may identify a person: MRN" in output

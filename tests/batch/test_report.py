"""`--report`: its table and page, and how it follows repeated runs."""

import csv
import json
import shutil
from dataclasses import replace
from pathlib import Path

import nibabel as nib
import numpy as np
import pytest
from PIL import Image

import srzoo
from srzoo.batch import upscale
from srzoo.inference.plan import Plan

SPLINE = {"checkpoint": "spline", "voxel_size": 2}
MRI = {"checkpoint": "mri", "voxel_size": 1}


@pytest.fixture(autouse=True)
def input_directory(phantom, tmp_path):
    phantom.write_scan(tmp_path / "in/clean.nii")
    image = phantom.make_scan()
    image.dataobj[..., 4] *= 0.5
    nib.save(image, tmp_path / "in/dark.nii")
    (tmp_path / "in/dark.json").write_text('{"SliceThickness": 3}')


def read_rows(directory="out"):
    with Path(directory, "qc.csv").open(newline="") as file:
        return {row["input"]: row for row in csv.DictReader(file)}


def list_flags(directory="out"):
    return [(name, row["flags"]) for name, row in read_rows(directory).items()]


def test_report_sidecar_and_metadata_hold_same_facts(run_upscale):
    status, output = run_upscale("in", "out", report=True, **MRI)
    assert status == 0, output
    assert list(read_rows()) == ["dark.nii", "clean.nii"]
    row, fields = read_rows()["dark.nii"], json.loads(Path("out/dark.json").read_text())
    for name, value in fields["SrzooQuality"].items():
        items = value if isinstance(value, list) else [] if value is None else [value]
        assert row.pop(name) == ";".join(map(str, items))
    assert row == {"input": "dark.nii", "output": "dark.nii"}
    row = read_rows()["dark.nii"]
    assert (row["slice_thickness_mm"], row["slice_thickness_source"]) == ("3.0", "from a sidecar")
    assert float(read_rows()["clean.nii"]["holdout_gain_db"]) > 0
    metadata = srzoo.load("mri").reconstruct(nib.load("in/dark.nii"), voxel_size=1).metadata
    assert metadata.flags[0] == (row["flags"].split(";")[0], row["flag_reasons"].split(";")[0])
    assert (metadata.slices.thickness, metadata.slice_axis) == (3, int(row["slice_axis"]))


def test_report_added_later_equals_fresh_one_without_upscaling(run_upscale, phantom, monkeypatch):
    phantom.write_scan(Path("t1.nii"), None, (2, 0, 1))
    Path("in/clean.nii").unlink()
    flags = MRI | {"error_map": True, "reference": "t1.nii"}
    assert run_upscale("in", "expected", report=True, **flags)[0] == 0
    assert run_upscale("in", "out", **flags)[0] == 0
    monkeypatch.delattr(Plan, "reconstruct_volumes")
    for _ in range(2):
        status, output = run_upscale("in", "out", report=True, **flags)
        assert status == 0, output
        assert "dark_slice" in output
        for name in ("report.html", "qc.csv", "dark.json"):
            assert Path("out", name).read_text() == Path("expected", name).read_text()
        monkeypatch.setattr(upscale, "make_plan", None)
    assert read_rows()["dark.nii"]["holdout_gain_with_references_db"]
    assert Path("out/report.html").read_text().count('"error": "data:') == 3


def test_report_gains_error_map_that_is_added_later(run_upscale):
    Path("in/clean.nii").unlink()
    for flags, expected_count in (({}, 0), ({"error_map": True}, 3), ({}, 3)):
        assert run_upscale("in", "out", report=True, **flags, **MRI)[0] == 0
        assert Path("out/report.html").read_text().count('"error": "data:') == expected_count


def test_report_restores_self_check_of_overwritten_sidecar(run_upscale):
    Path("in/clean.nii").unlink()
    sidecars = []
    for flags in ({"report": True}, {"overwrite": True}, {"report": True}):
        assert run_upscale("in", "out", **flags, **MRI)[0] == 0
        sidecars.append(Path("out/dark.json").read_text())
    assert sidecars[0] == sidecars[2] != sidecars[1]


def test_report_omits_removed_input_and_lists_stale_output_as_failed(run_upscale, phantom):
    phantom.write_scan(Path("in/removed.nii"))
    assert run_upscale("in", "out", report=True, **SPLINE)[0] == 0
    Path("in/removed.nii").unlink()
    shutil.copy("in/dark.nii", "in/clean.nii")
    assert run_upscale("in", "out", report=True, **SPLINE)[0] == 1
    assert list_flags() == [("clean.nii", "failed"), ("dark.nii", "dark_slice")]
    assert "made from other content" in read_rows()["clean.nii"]["flag_reasons"]
    for name in ("clean", "removed"):
        Path(f"out/{name}.nii").unlink()
    assert "Add --report to update it" in run_upscale("in", "out", **SPLINE)[1]
    assert run_upscale("in", "out", report=True, **SPLINE)[0] == 0
    assert list_flags() == [("clean.nii", "dark_slice"), ("dark.nii", "dark_slice")]
    assert len(list(Path("out/.srzoo-report").iterdir())) == 2


def test_report_recomputes_damaged_record_and_deleted_image(run_upscale):
    assert run_upscale("in", "out", report=True, **SPLINE)[0] == 0
    expected = Path("out/report.html").read_text()
    for path in Path("out/.srzoo-report").iterdir():
        path.write_text("{")
    Path("out/dark.nii").unlink()
    Path("out/dark.json").write_text('{"SrzooQuality": {"holdout_gain_db": 1}}')
    assert run_upscale("in", "out", report=True, **SPLINE)[0] == 0
    assert Path("out/report.html").read_text() == expected


def test_report_covers_masks_series_images_dicom_and_failures(run_upscale, phantom, write_nifti):
    voxels = phantom.make_scan().get_fdata(dtype="f4")
    phantom.write_scan(Path("in/mask.nii"), is_mask=True)
    phantom.write_dicom(Path("in/export"), 7, "1.2.3")
    write_nifti(Path("in/series.nii"), np.stack([0 * voxels, voxels], axis=3))
    write_nifti(Path("in/slice.nii"), voxels[..., 0])
    write_nifti(Path("in/empty.nii"), 0 * voxels)
    write_nifti(Path("in/missing.nii"), np.where(phantom.sphere[..., ::4], np.nan, voxels))
    Image.fromarray((voxels[..., 0] / 4).astype("u1")).save("in/image.png")
    Path("in/damaged.nii").write_text("No image.")
    assert run_upscale("in", "out", report=True)[0] == 1
    rows = read_rows()
    assert list_flags()[:2] == [("damaged.nii", "failed"), ("dark.nii", "dark_slice")]
    assert len(rows) == 10
    assert rows["mask.nii"]["image_type"] == "labels"
    assert rows["export/series-7"]["output"] == "export/series-7.nii.gz"
    assert Path("out/report.html").read_text().count('"result": "data:') == 7 * 3 + 2


def test_report_shows_photo(run_upscale, make_random_model, photo_directory):
    model = make_random_model("srcnn", channels=3)
    replace(model, card=replace(model.card, normalisation="rgb")).save("photo.safetensors")
    flags = {"checkpoint": "photo.safetensors", "report": True, "preview": True}
    status, output = run_upscale(photo_directory / "0000.png", "out/big.png", **flags)
    assert status == 0, output
    assert Path("out/report.html").read_text().count('"result": "data:') == 1


def test_report_keeps_file_names_as_text(run_upscale):
    names = ["=1+1;@A1.nii", '<img src=x>"&,.nii']
    for name in names:
        shutil.copy("in/clean.nii", Path("in", name))
    assert run_upscale("in", "out", report=True, **SPLINE)[0] == 0
    assert {"'=1+1;'@A1.nii", names[1]} < read_rows().keys()
    page = Path("out/report.html").read_text()
    assert "<img" not in page
    assert "&lt;img src=x&gt;&#34;&amp;,.nii" in page


@pytest.mark.parametrize("name", ["report.html", "qc.csv"])
def test_report_never_replaces_unrelated_file(run_upscale, name):
    Path(name).write_text("input,output\n")
    status, output = run_upscale("in/dark.nii", "out.nii", report=True, overwrite=True)
    assert status == 1
    assert "never replaced" in output
    assert Path(name).read_text() == "input,output\n"
    assert not Path("out.nii").exists()


def test_report_keeps_table_with_added_column(run_upscale):
    assert run_upscale("in", "out", report=True)[0] == 0
    table = Path("out/qc.csv")
    table.write_text(table.read_text().replace("\n", ",rating\n"))
    assert "never replaced" in run_upscale("in", "out", report=True)[1]


def test_report_lies_beside_single_output_and_is_no_input(run_upscale):
    assert run_upscale("in/dark.nii", "in/big.nii", report=True)[0] == 0
    assert list_flags("in") == [("dark.nii", "dark_slice")]
    assert not list(Path("in").glob(".*"))
    assert run_upscale("in", "out", report=True)[0] == 0
    assert list(read_rows()) == ["dark.nii", "clean.nii"]


def test_report_extends_ignore_file_of_earlier_derivative(run_upscale):
    Path("in/dataset_description.json").write_text('{"Name": "x", "BIDSVersion": "1.10.0"}')
    assert run_upscale("in", "out")[0] == 0
    Path("out/.bidsignore").write_text("*.preview.png\nnotes.txt")
    assert run_upscale("in", "out", report=True)[0] == 0
    expected = ["*.preview.png", "notes.txt", "report.html", "qc.csv"]
    assert Path("out/.bidsignore").read_text().splitlines() == expected


def test_upscale_names_flags_without_report(run_upscale):
    output = run_upscale("in", "out", **SPLINE)[1]
    assert "in/dark.nii is flagged dark_slice: slice 4 is dark" in output
    assert output.endswith("Inspect 1 flagged scan:\n  out/dark.nii: dark_slice\n")

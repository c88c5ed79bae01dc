"""`srzoo.evaluate` and `srzoo eval`, end to end."""

import csv
import dataclasses
import json
import shutil

import nibabel as nib
import numpy as np
import pytest
from PIL import Image

import srzoo
from srzoo.datasets.degradation import DegradationConfig
from srzoo.datasets.directory import open_directory
from srzoo.datasets.inspection import inspect_cases
from srzoo.datasets.splits import split_datasets


def get_split_cases(directory, split):
    dataset = open_directory(directory, DegradationConfig())
    dataset = dataclasses.replace(dataset, cases=inspect_cases(dataset.cases, DegradationConfig()))
    return [case for case in split_datasets([dataset], 0)[0] if case.split == split]


def test_eval_command_prints_table_and_writes_files(
    run_command, run_directory, scan_directory, tmp_path
):
    status, output = run_command(
        "eval", checkpoint=run_directory, data=scan_directory, out=tmp_path
    )
    assert status == 0
    with (tmp_path / "cases.csv").open() as file:
        rows = list(csv.DictReader(file))
    assert list(rows[0]) == ["method", "case", "subject", "psnr", "ssim", "nrmse", "hfen"]
    assert [row["method"] for row in rows] == ["bicubic", "zero-fill", str(run_directory)]

    ground_truth = nib.load(scan_directory / rows[2]["case"]).get_fdata()
    prediction = srzoo.load(run_directory).upscale(srzoo.degrade(ground_truth))
    expected_psnr = srzoo.psnr(prediction, ground_truth)
    summary = json.loads((tmp_path / "results.json").read_text())
    assert summary["methods"][str(run_directory)]["psnr"] == float(rows[2]["psnr"])
    assert float(rows[2]["psnr"]) == pytest.approx(expected_psnr)
    assert summary["protocol"] == "scan"
    assert summary["degradation"] == "kspace"
    assert summary["scale"] == 2
    assert f"{expected_psnr:.2f}" in output
    with Image.open(tmp_path / "comparison.png") as image:
        assert image.width > image.height


def test_evaluate_matches_validation_during_training(run_directory, scan_directory):
    results = srzoo.evaluate(run_directory, scan_directory, split="validation")
    expected = srzoo.load(run_directory).card.validation_psnr
    assert results.methods[str(run_directory)].psnr == pytest.approx(expected)


def test_evaluate_scores_test_split_of_training_dataset(run_directory, scan_directory):
    results = srzoo.evaluate(run_directory, scan_directory)
    expected = {case.name for case in get_split_cases(scan_directory, "test")}
    assert {score.case for score in results.scores} == expected
    assert srzoo.evaluate(data=scan_directory).case_count == 5


def test_evaluate_excludes_renamed_training_subject(
    run_directory, scan_directory, make_phantom, write_nifti, tmp_path
):
    (tmp_path / "anna").mkdir()
    training_case = get_split_cases(scan_directory, "train")[0]
    shutil.copy(scan_directory / training_case.name, tmp_path / "anna/renamed.nii.gz")
    write_nifti(tmp_path / "anna/other_visit.nii", make_phantom(7))
    write_nifti(tmp_path / "bert/new.nii", make_phantom(8))
    write_nifti(tmp_path / "carl/new.nii", make_phantom(9))
    write_nifti(tmp_path / "dora/new.nii", make_phantom(10))
    results = srzoo.evaluate(run_directory, tmp_path)
    assert {score.subject for score in results.scores} == {"bert", "carl", "dora"}
    assert results.excluded_count == 2


def test_evaluate_excludes_training_ixi_id(run_directory, make_phantom, write_nifti, tmp_path):
    model = srzoo.load(run_directory)
    model = dataclasses.replace(model, card=dataclasses.replace(model.card, ixi_subjects=[12]))
    write_nifti(tmp_path / "IXI012-HH-1211-PD.nii", make_phantom(7))
    with pytest.raises(srzoo.SrzooError, match="trained on every subject"):
        srzoo.evaluate(model, tmp_path)


def test_evaluate_weights_subjects_equally(make_phantom, write_nifti, tmp_path):
    for seed, name in enumerate(["a/1.nii", "a/2.nii", "b/1.nii"]):
        write_nifti(tmp_path / name, make_phantom(seed))
    results = srzoo.evaluate(data=tmp_path)
    first, second, third = (score.psnr for score in results.scores if score.method == "bicubic")
    assert results.methods["bicubic"].psnr == pytest.approx(((first + second) / 2 + third) / 2)


def test_eval_command_gives_finite_means_for_blank_and_nan_cases(
    run_command, make_phantom, write_nifti, tmp_path
):
    voxels = make_phantom()
    voxels[3, 4, 1] = np.nan
    write_nifti(tmp_path / "data/with_nan.nii", voxels)
    write_nifti(tmp_path / "data/empty.nii", np.zeros_like(voxels))
    _, output = run_command("eval", data=tmp_path / "data", out=tmp_path)
    assert "blank: empty.nii" in output
    method = json.loads((tmp_path / "results.json").read_text())["methods"]["zero-fill"]
    assert np.isfinite(method["psnr"])
    assert np.isfinite(method["ssim"])


def test_evaluate_rejects_model_that_predicts_nan(run_directory):
    model = srzoo.load(run_directory)
    model.params["tail"]["output"]["bias"] = np.float32([np.nan])
    with pytest.raises(srzoo.SrzooError, match="not finite on sample"):
        srzoo.evaluate(model)


def test_evaluate_foreground_psnr_is_below_full_image_psnr():
    full_psnr = srzoo.evaluate().methods["bicubic"].psnr
    assert srzoo.evaluate(foreground=True).methods["bicubic"].psnr < full_psnr - 1


def test_eval_command_marks_model_trained_for_other_degradation(
    run_command, run_directory, tmp_path
):
    _, output = run_command("eval", checkpoint=run_directory, degradation="bd", out=tmp_path)
    assert "(trained for kspace)" in output
    for filename in ("table.md", "table.tex", "report.html"):
        assert "(trained for kspace)" in (tmp_path / filename).read_text()


def test_eval_command_appends_ensemble_to_method_name(run_command, run_directory, tmp_path):
    _, output = run_command("eval", ensemble=True, checkpoint=run_directory, out=tmp_path)
    assert f"{run_directory}+ " in output


def test_cases_csv_escapes_spreadsheet_formulas(make_phantom, write_nifti, tmp_path):
    write_nifti(tmp_path / "data/=1+$x$.nii", make_phantom())
    srzoo.evaluate(data=tmp_path / "data", out=tmp_path)
    assert "bicubic,'=1+$x$.nii,'=1+$x$," in (tmp_path / "cases.csv").read_text()


def test_eval_command_replaces_other_results_only_with_overwrite(run_command, tmp_path):
    for _ in range(2):
        assert run_command("eval", out=tmp_path)[0] == 0
    original_csv = (tmp_path / "cases.csv").read_text()
    status, output = run_command("eval", out=tmp_path, scale=3)
    assert status == 1
    assert "--overwrite" in output
    assert (tmp_path / "cases.csv").read_text() == original_csv
    assert run_command("eval", out=tmp_path, scale=3, overwrite=True)[0] == 0


@pytest.mark.parametrize(
    ("flags", "expected_message"),
    [
        ({"checkpoint": "bicubik"}, "Did you mean bicubic"),
        ({"checkpoint": "runs/none"}, "no run or weights file"),
        ({"checkpoint": "tests"}, "holds no run"),
        ({"checkpoint": "README.md"}, "not a valid safetensors file"),
        ({"data": "ixi/flair"}, "ixi/pd"),
        ({"scale": 1}, "Unknown scale"),
        ({"out": "README.md/results"}, "is a file"),
    ],
)
def test_eval_command_reports_invalid_input(run_command, flags, expected_message, tmp_path):
    status, output = run_command("eval", **{"out": tmp_path / "out"} | flags)
    assert status == 1
    assert expected_message in output
    assert not (tmp_path / "out").exists()

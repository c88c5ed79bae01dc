"""Guards against biased scores: subject leakage, invalid ground truth and misaligned files."""

import json
import os
import shutil

import nibabel as nib
import numpy as np
import pytest
from PIL import Image

import srzoo


@pytest.fixture
def write_dataset(tmp_path, make_phantom, write_nifti):
    """A function that writes a scan for each stem. Scans with equal seeds have equal voxels."""

    def write(name, stems, seeds=None):
        for stem, seed in zip(stems, seeds or range(len(stems)), strict=True):
            write_nifti(tmp_path / name / f"{stem}.nii.gz", make_phantom(seed))
        return tmp_path / name

    return write


@pytest.fixture
def train_run(minimal_train_options, tmp_path):
    """A function that trains a minimal model on `data`, into the directory `run`."""

    def train(data, **flags):
        return srzoo.train(**minimal_train_options, data=data, workdir=tmp_path / "run", **flags)

    return train


def test_train_and_evaluate_group_frames_by_subject(write_dataset, train_run, tmp_path):
    stems = [f"patient{index:03}_frame{frame}" for index in range(4) for frame in ("01", "12")]
    data = write_dataset("data", stems)
    assert srzoo.evaluate(data=data).subject_count == 4
    split = train_run(data).card.split
    assert [list(map(len, subjects)) for subjects in split.values()] == [[2, 2], [2], [2]]
    results = srzoo.evaluate(tmp_path / "run", data)
    assert results.case_count == 2
    assert results.subject_count == 1
    assert results.excluded_count == 0


@pytest.mark.parametrize(
    "templates",
    [
        ["stir/{name}_stir", "ciss/{name}_ciss", "haste/{name}_haste"],
        ["2021-01-1{index}/{name}_t1", "2021-06-1{index}/{name}_t1"],
        ["patient{index}_t1", "patient{index:03}_t2"],
    ],
    ids=["sequence-directories", "date-directories", "padded-ids"],
)
def test_train_and_evaluate_count_each_subject_once(write_dataset, train_run, templates):
    stems = [
        template.format(index=index, name=name)
        for template in templates
        for index, name in enumerate(["anna", "bert", "carl", "dora", "emil", "fay"], 1)
    ]
    data = write_dataset("data", stems)
    assert srzoo.evaluate(data=data).subject_count == 6
    split = train_run(data).card.split
    assert [len(cases) for subjects in split.values() for cases in subjects] == [len(templates)] * 6


def test_evaluate_uses_joint_split_of_two_datasets(write_dataset, train_run, tmp_path):
    t1 = write_dataset("t1", [f"sub-{index}" for index in range(9)])
    t2 = write_dataset("t2", [f"sub-{index}" for index in range(5, 9)], range(10, 14))
    assert sum(map(len, train_run([t1, t2]).card.split.values())) == 9
    for data in (t1, t2):
        results = srzoo.evaluate(tmp_path / "run", data)
        assert results.conditions.split == "test"
        assert results.excluded_count == 0


def test_evaluate_reuses_subject_grouping_of_run(write_dataset, train_run, tmp_path):
    data = write_dataset("data", [f"{name}_{index}" for name in "abcd" for index in (7, 8)])
    with pytest.raises(srzoo.SrzooError, match="from the paths whether a_7, a_8, b_7"):
        train_run(data)
    assert srzoo.evaluate(data=data).subject_count == 1
    train_run(data, subject_pattern="^.")
    assert srzoo.evaluate(tmp_path / "run", data).case_count == 2
    with pytest.raises(srzoo.SrzooError, match="--subject-pattern was"):
        train_run(data, subject_pattern=".+")


def test_evaluate_excludes_training_subject_from_test_directory(
    run_directory, scan_directory, write_dataset
):
    data = write_dataset("data/test", ["sub-a_T2", "sub-b_T2"], [11, 12]).parent
    (data / "train").mkdir()
    for index, path in enumerate(scan_directory.rglob("*.gz")):
        shutil.copy(path, data / f"train/sub-a_run-{index}.nii.gz")
    assert {score.subject for score in srzoo.evaluate(run_directory, data).scores} == {"sub-b"}


def test_train_and_evaluate_count_duplicates_once(write_dataset, train_run):
    data = write_dataset("data", ["aa", "bb", "cc", "dd", "ee", "ff"], [0] * 6)
    results = srzoo.evaluate(data=data)
    assert results.case_count == 1
    assert results.subject_count == 1
    assert results.comparisons == []
    with pytest.raises(srzoo.SrzooError, match="has 1 subject"):
        train_run(data)
    data = write_dataset("predefined", ["train/a", "train/b", "validation/c"], [0, 1, 0])
    with pytest.raises(srzoo.SrzooError, match=r"as train/a\.nii\.gz and validation/c"):
        train_run(data)


def test_train_and_evaluate_group_slice_files_by_subject(make_phantom, train_run, tmp_path):
    (data := tmp_path / "data").mkdir()
    for index, pixels in enumerate(np.moveaxis(make_phantom(shape=(32, 32, 12)), 2, 0)):
        Image.fromarray(pixels.astype(np.uint16)).save(data / f"pat01_slice{index:02}.png")
    results = srzoo.evaluate(data=data)
    assert results.case_count == 12
    assert results.subject_count == 1
    assert results.comparisons == []
    with pytest.raises(srzoo.SrzooError, match="has 1 subject"):
        train_run(data)


@pytest.mark.parametrize("suffix", [".nii.gz", ".mgz", ".nrrd"])
def test_evaluate_skips_srzoo_outputs_as_ground_truth(run_command, write_dataset, suffix):
    data = write_dataset("data", ["anna", "bert"])
    expected = srzoo.evaluate(data=data).scores
    run_command("upscale", data / "anna.nii.gz", data / f"sharp{suffix}", checkpoint="zero-fill")
    run_command("degrade", data / "bert.nii.gz", data / f"coarse{suffix}")
    assert len(list(data.glob(f"[sc]*{suffix}"))) == 2
    assert srzoo.evaluate(data=data).scores == expected


@pytest.fixture
def score_paired_files(run_command, write_dataset, tmp_path):
    """A function that transforms the files for `--low` or `--outputs`, and returns their PSNR."""
    data = write_dataset("data", ["anna", "bert"])
    run_command("degrade", data, tmp_path / "low")
    run_command("upscale", tmp_path / "low", tmp_path / "outputs", checkpoint="zero-fill")

    def score(transform=lambda image: image, flag="outputs", **flags):
        directory = shutil.copytree(tmp_path / flag, tmp_path / "transformed", dirs_exist_ok=True)
        for path in directory.glob("*.nii.gz"):
            nib.save(transform(nib.load(tmp_path / flag / path.name)), path)
        flags[flag] = f"external={directory}" if flag == "outputs" else directory
        methods = srzoo.evaluate(data=data, **flags).methods
        return methods["external" if flag == "outputs" else "zero-fill"].psnr

    return score


@pytest.mark.parametrize("flag", ["outputs", "low"])
@pytest.mark.parametrize("orientation", [[[0, -1], [1, 1], [2, 1]], [[2, -1], [0, 1], [1, -1]]])
def test_evaluate_aligns_paired_files_by_affine(score_paired_files, flag, orientation):
    psnr = score_paired_files(lambda image: image.as_reoriented(orientation), flag)
    assert psnr == pytest.approx(score_paired_files(), abs=1e-3)


@pytest.mark.parametrize("flag", ["outputs", "low"])
def test_evaluate_rejects_paired_file_on_other_grid(score_paired_files, flag):
    def shift_origin(image):
        return nib.Nifti1Image(image.get_fdata(), image.affine + np.eye(4, k=3) / 2)

    with pytest.raises(srzoo.SrzooError, match=r"anna.nii.gz is not on .* up to 0.5 .*voxels"):
        score_paired_files(shift_origin, flag)


@pytest.mark.parametrize("flag", ["outputs", "low"])
@pytest.mark.parametrize("normalise", [lambda x: x / x.max(), lambda x: x - x.mean()])
def test_evaluate_rejects_paired_file_in_other_units(score_paired_files, flag, normalise):
    def change_units(image):
        return nib.Nifti1Image(normalise(image.get_fdata()), image.affine)

    with pytest.raises(srzoo.SrzooError, match="not in the ground truth's units"):
        score_paired_files(change_units, flag)


def add_noise(image):
    noise = np.random.default_rng(0).normal(0, 200, image.shape)
    return nib.Nifti1Image(image.get_fdata() + noise, image.affine)


def test_evaluate_scores_noisy_external_prediction(score_paired_files):
    assert score_paired_files(add_noise) < score_paired_files() - 5


@pytest.mark.parametrize(
    ("flag", "expected_message"), [("outputs", "files for external"), ("low", "--low files")]
)
def test_evaluate_keeps_results_of_other_files(
    score_paired_files, tmp_path, flag, expected_message
):
    first_psnr = score_paired_files(flag=flag, out=tmp_path / "out")
    assert score_paired_files(flag=flag, out=tmp_path / "out") == first_psnr
    with pytest.raises(srzoo.SrzooError, match=f"holds results with other .*{expected_message}"):
        score_paired_files(add_noise, flag, out=tmp_path / "out")


@pytest.mark.parametrize(
    ("flags", "expected_message"),
    [({"split": "all"}, "--split"), ({"subject_pattern": ".+"}, "subjects")],
)
def test_evaluate_keeps_results_of_other_settings(
    run_directory, scan_directory, tmp_path, flags, expected_message
):
    srzoo.evaluate(run_directory, scan_directory, out=tmp_path)
    with pytest.raises(srzoo.SrzooError, match=f"holds results with other .*{expected_message}"):
        srzoo.evaluate(run_directory, scan_directory, out=tmp_path, **flags)


@pytest.mark.parametrize(("subject_count", "is_sufficient"), [(3, False), (5, False), (6, True)])
def test_eval_command_reports_too_few_subjects_for_significance(
    run_command, write_dataset, tmp_path, subject_count, is_sufficient
):
    data = write_dataset("data", "abcdef"[:subject_count])
    _, output = run_command("eval", data=data, out=tmp_path)
    markdown, report = ((tmp_path / name).read_text() for name in ("table.md", "report.html"))
    for text in (output, markdown, report):
        assert ("No test can reach significance with fewer than 6" in text) != is_sufficient
    assert ("Wilcoxon" in report) == is_sufficient


def test_train_and_eval_commands_accept_non_utf_8_names(
    run_command, write_dataset, minimal_train_options, tmp_path
):
    name = os.fsdecode("Müller".encode("latin-1"))
    data = write_dataset(name, [name, "anna", "bert"])
    train_flags = minimal_train_options | {"data": data}
    assert "not UTF-8" in run_command("train", **train_flags, workdir=data / "run")[1]
    assert run_command("train", **train_flags, workdir=tmp_path / "run")[0] == 0
    assert run_command("eval", data=data, out=tmp_path)[0] == 0
    assert r"M\xfcller.nii.gz" in (tmp_path / "cases.csv").read_text()
    srzoo.load(tmp_path / "run").save(weights_path := tmp_path / f"{name}.safetensors")
    assert run_command("eval", checkpoint=weights_path, data=data, out=data / "out")[0] == 0
    assert json.loads((data / "out/results.json").read_text())["cases"] == 1

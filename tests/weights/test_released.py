"""Files from released versions must load in every later one. Never regenerate these archives.

Each holds runs stopped at step 4 of 12, their scans, a weights file, and in `expected.npz` the
outputs of the version that wrote them. The 0.1.0 archive also holds prepared IXI and DIV2K datasets
of three examples each, whose format has not changed since.
"""

import json
import tarfile
from dataclasses import replace
from pathlib import Path

import nibabel as nib
import numpy as np
import pytest

import srzoo
from reliability.run_comparison import read_tensorboard_events
from srzoo.datasets import div2k, ixi_files, synthetic
from srzoo.datasets.case import CaseData
from srzoo.datasets.div2k import load_div2k_cases
from srzoo.datasets.ixi import open_ixi
from srzoo.evaluation.methods import ModelMethod
from srzoo.evaluation.summaries import group_by_recipe
from srzoo.geometry.volume import Volume
from srzoo.operators.acquisitions import BicubicDownsampling
from srzoo.operators.preprocessing import PHOTO
from srzoo.runs.logs import read_metrics
from srzoo.training.plan import make_training_plan
from srzoo.training.settings import TrainSettings
from srzoo.weights.migrations import FORMAT_VERSION
from tests.weights.released.make import RUNS, compute_output

ARCHIVE_DIRECTORY = Path(__file__).with_name("released")
RUNS_BY_VERSION = {
    "0.1.0": list(RUNS)[:2],
    "0.2.0": list(RUNS)[:3],
    "0.3.0": list(RUNS)[:4],
    "0.3.0-sampling": list(RUNS)[4:6],
    "format-3": ["run-slices", "run-references"],
}


@pytest.fixture
def extract_archive(tmp_path, monkeypatch):
    """A function that extracts an archive to the working directory, and returns its arrays."""
    monkeypatch.chdir(tmp_path)
    for module in (ixi_files, div2k):  # A bug must not start a real download.
        monkeypatch.setattr(module, "URL", (tmp_path / "absent").as_uri())

    def extract(name):
        with tarfile.open(ARCHIVE_DIRECTORY / f"{name}.tar.xz") as archive:
            archive.extractall(filter="data")
        return dict(np.load("expected.npz")) if Path("expected.npz").exists() else None

    return extract


@pytest.fixture
def expected(extract_archive):
    return extract_archive("0.1.0")


def load_ixi_cases():
    return open_ixi("pd", BicubicDownsampling(4), None, "prepared").cases


def test_format_version_has_archive(extract_archive):
    extract_archive(list(RUNS_BY_VERSION)[-1])
    assert json.loads(Path("run-slices/run.json").read_text())["format"] == FORMAT_VERSION


@pytest.mark.parametrize("version", RUNS_BY_VERSION)
def test_load_reproduces_released_outputs(extract_archive, version):
    expected = extract_archive(version)
    for name in (*RUNS_BY_VERSION[version], "weights.safetensors"):
        actual = compute_output(srzoo.load(name), expected["low"])
        np.testing.assert_allclose(actual, expected[name], atol=0.01)


@pytest.mark.parametrize(
    ("version", "name"), [(v, n) for v in RUNS_BY_VERSION for n in RUNS_BY_VERSION[v]]
)
@pytest.mark.slow
def test_train_resumes_released_run_to_same_result(extract_archive, version, name):
    expected, workdir = extract_archive(version), Path(name)
    srzoo.train(**RUNS[name], workdir=workdir)
    actual = compute_output(srzoo.load(workdir, "latest"), expected["low"])
    np.testing.assert_allclose(actual, expected[f"{name}-finished"], atol=0.02)
    logged_steps = [row["step"] for row in read_metrics(workdir) if "loss" in row]
    event_steps = [
        event.step
        for event in read_tensorboard_events(workdir)
        if event.summary.value[0].tag == "loss"
    ]
    assert logged_steps == list(range(1, 13))
    assert event_steps == logged_steps


def test_train_resumes_version_0_1_run_on_synthetic_data(extract_archive, monkeypatch):
    """The run was made with this generator, whose output is the same on every processor."""

    def generate(seed):
        voxels = np.random.default_rng(seed).integers(0, 900, (20, 22, 2))
        return CaseData(Volume.from_array(voxels.astype(np.float32)))

    extract_archive("0.1.0-generated")
    monkeypatch.setattr(synthetic, "generate_slices", generate)
    flags = RUNS["run-paper"] | {"data": "synthetic", "workdir": "run-generated"}
    assert srzoo.train(**flags).card.step > 4


def test_train_and_evaluate_keep_legacy_split_of_version_0_2_run(extract_archive):
    """Its data has a map, a duplicate, a skipped scan, and a subject under two names."""
    expected = extract_archive("0.2.0-untidy")
    srzoo.train(**RUNS["run-paper"], workdir="run")
    actual = compute_output(srzoo.load("run", "latest"), expected["low"])
    np.testing.assert_allclose(actual, expected["finished"], atol=0.02)
    results = srzoo.evaluate("run", "scans")
    assert list(expected["test"]) == ["had.nii", "patient33_b.nii"]
    assert {score.case for score in results.scores} == {"had.nii"}
    assert results.excluded_count == 1


def test_train_resumes_released_run_whose_files_have_other_types_today(extract_archive):
    extract_archive("0.3.0-sampling")
    for path in Path("scans").glob("*.nii"):  # A map today, and a scan to version 0.3.
        path.rename(path.with_stem(f"{path.stem}_cbf"))
    voxels = np.random.default_rng(9).integers(0, 900, (20, 22, 2)).astype(np.int16)
    nib.save(nib.Nifti1Image(voxels, np.eye(4)), "scans/sub-9_UNIT1.nii")  # And the reverse.
    srzoo.train(**RUNS["run-scanner"], workdir="run-scanner")
    assert srzoo.load("run-scanner", "latest").card.step == 12


def test_train_refuses_another_slice_profile_for_released_run(extract_archive):
    extract_archive("0.3.0")
    assert srzoo.load("run-slices").card.recipe["slice_profile"] == "gaussian"
    with pytest.raises(srzoo.SrzooError, match="--slice-profile was gaussian, not flat-top"):
        srzoo.train(**RUNS["run-slices"], workdir="run-slices", slice_profile="flat-top")


def test_train_resumes_run_that_predates_a_model_field(extract_archive):
    extract_archive("0.2.0")
    manifest = json.loads(Path("run-paper/run.json").read_text())
    del manifest["flags"]["residual_scale"], manifest["card"]["fields"]["residual_scale"]
    Path("run-paper/run.json").write_text(json.dumps(manifest))
    with pytest.raises(srzoo.SrzooError, match=r"--residual-scale was 0\.1, not 0\.5"):
        srzoo.train(**RUNS["run-paper"], workdir="run-paper", residual_scale=0.5)
    srzoo.train(**RUNS["run-paper"], workdir="run-paper")
    assert srzoo.load("run-paper", "latest").card.step == 12


def test_prepared_datasets_yield_released_cases(expected):
    for _ in ("indexing", "reading the index"):
        scans, photos = load_ixi_cases(), load_div2k_cases(PHOTO, "prepared")
        assert [case.name for case in scans] == ["IXI002", "IXI012", "IXI035"]
        assert [case.split for case in photos] == ["train", "validation", "test"]
        for case in scans:
            case_data, low_res = case.read(), expected[f"{case.name}-low"]
            np.testing.assert_array_equal(
                case_data.ground_truth.voxels[100:112, 90:104, 48], expected[case.name]
            )
            np.testing.assert_array_equal(case_data.low_res[24:29, 22:27, 48], low_res)
            assert case.metadata == case_data.compute_metadata()
        for case in photos:
            np.testing.assert_array_equal(case.read().ground_truth.voxels, expected[case.name])


def update_json(path, **changes):
    Path(path).write_text(json.dumps(json.loads(Path(path).read_text()) | changes))


def test_load_and_train_reject_newer_or_foreign_run(expected, minimal_train_options):
    update_json("run-paper/run.json", format=FORMAT_VERSION + 1)
    Path("run-fast/run.json").write_text('{"epochs": 3}')
    for workdir, expected_message in [
        ("run-paper", "Upgrade srzoo"),
        ("run-fast", "not written by srzoo"),
    ]:
        with pytest.raises(srzoo.SrzooError, match=expected_message):
            srzoo.load(workdir)
        with pytest.raises(srzoo.SrzooError, match=expected_message):
            srzoo.train(**minimal_train_options, data="scans", workdir=workdir)


IXI_DIRECTORY = Path("prepared/ixi/pd_bd_x4/1.0.0")


@pytest.mark.parametrize(
    ("corrupt", "expected_message"),
    [
        (
            lambda: IXI_DIRECTORY.rename(IXI_DIRECTORY.with_name("2.0.0")),
            "format version 2.0.0.*Upgrade srzoo",
        ),
        (
            lambda: update_json(IXI_DIRECTORY / "dataset_info.json", version="2.0.0"),
            "not what srzoo prepares",
        ),
        (lambda: (IXI_DIRECTORY / "dataset_info.json").write_text("{"), "is damaged"),
        (lambda: (IXI_DIRECTORY / "dataset_info.json").unlink(), "has no dataset_info.json"),
        (lambda: (IXI_DIRECTORY / "metadata.json").write_text("{}"), "has no subjects"),
        (lambda: next(IXI_DIRECTORY.glob("*train*")).write_bytes(b""), "is damaged"),
        (lambda: next(IXI_DIRECTORY.glob("*train*")).unlink(), "is damaged"),
    ],
)
def test_open_ixi_rejects_newer_foreign_or_corrupt_dataset(expected, corrupt, expected_message):
    corrupt()
    with pytest.raises(srzoo.SrzooError, match=expected_message):
        load_ixi_cases()


def test_group_by_recipe_merges_released_card_with_current_card(extract_archive):
    extract_archive("0.2.0")
    released = srzoo.load("run-paper")
    settings, fields = TrainSettings.from_keywords(**RUNS["run-paper"], seed=1)
    card = make_training_plan(settings, lambda _: fields, None).card
    current = replace(released, card=replace(card, fingerprints=released.card.fingerprints))
    groups = group_by_recipe({"run-0": ModelMethod(released), "run-1": ModelMethod(current)})
    assert groups == {"run, 2 seeds": ["run-0", "run-1"]}

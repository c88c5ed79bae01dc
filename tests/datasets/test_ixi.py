"""The real archive is 4 GB, so these tests build a small one with its names and headers."""

import dataclasses
import hashlib
import shutil
import subprocess
import sys
import tarfile
from collections import Counter

import nibabel as nib
import numpy as np
import pytest
import tensorflow_datasets as tfds

import srzoo
from srzoo.datasets import ixi_files
from srzoo.datasets.ixi import Ixi, open_ixi, split_subjects
from srzoo.operators.acquisitions import IN_PLANE
from srzoo.parallel import map_threaded

SHAPES = {
    "IXI002-Guys-0828": (256, 256, 130),
    "IXI012-HH-1211": (256, 256, 120),
    "IXI035-IOP-0873": (256, 256, 97),
    "IXI014-HH-1236": (256, 256, 28),
    "IXI580-Guys-1128": (256, 256, 100),
}
AFFINE = nib.affines.from_matvec(
    nib.eulerangles.euler2mat(0.1, 0, 0.2) * [-0.94, 0.94, 1.2], [9, -8, 7]
)


@pytest.fixture(scope="module")
def unpacked_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("IXI-PD")
    for index, (name, shape) in enumerate(SHAPES.items()):
        x, y, z = np.ogrid[: shape[0], : shape[1], : shape[2]]
        image = nib.Nifti1Image(
            ((x // 9 * 37 + y // 7 * 11 + z) % 500 + x).astype(np.int16), AFFINE
        )
        image.set_qform(AFFINE, "scanner")
        image.header.set_slope_inter(1.7 + index, 0)
        nib.save(image, directory / f"{name}-PD.nii.gz")
    return directory


def load_ixi_cases(config, *args, **kwargs):
    contrast, degradation, scale = config.split("_")
    return open_ixi(contrast, IN_PLANE[degradation](int(scale[1:])), *args, **kwargs).cases


@pytest.fixture(scope="module")
def archive(unpacked_directory, tmp_path_factory):
    path = tmp_path_factory.mktemp("server") / "IXI-PD.tar"
    with tarfile.open(path, "w") as tar:
        for file in sorted(unpacked_directory.iterdir()):
            tar.add(file, file.name)
    return path


@pytest.fixture(scope="module")
def download_server(archive, serve_directory):
    with serve_directory(archive.parent) as address, pytest.MonkeyPatch.context() as patch:
        patch.setattr(ixi_files, "URL", address + "/IXI-{contrast}.tar")
        patch.setitem(ixi_files.MD5, "pd", hashlib.md5(archive.read_bytes()).hexdigest())
        yield


@pytest.fixture(scope="module")
def data_dir(download_server, tmp_path_factory):
    directory = tmp_path_factory.mktemp("prepared")
    load_ixi_cases("pd_bd_x2", data_dir=directory)
    return directory


def test_builder_has_config_for_each_contrast_degradation_and_scale():
    assert len(Ixi.builder_configs) == 27
    assert {"pd_bd_x2", "t1_td_x3", "t2_kspace_x4"} <= Ixi.builder_configs.keys()


def test_split_subjects_gives_500_6_70_of_576():
    splits = split_subjects([f"IXI{number:03}" for number in range(576)])
    assert Counter(splits.values()) == {"train": 500, "validation": 6, "test": 70}


def test_prepared_ixi_gives_central_crop_and_affine_through_plain_tfds(
    data_dir, unpacked_directory
):
    sources = tfds.builder_from_directory(data_dir / "ixi/pd_bd_x2/1.0.0").as_data_source()
    examples = {source[0]["subject"]: source[0] for source in sources.values()}
    assert sorted(examples) == [b"IXI002", b"IXI012", b"IXI035"]
    example, original = (
        examples[b"IXI012"],
        nib.load(unpacked_directory / "IXI012-HH-1211-PD.nii.gz"),
    )
    crop = original.slicer[8:248, 8:248, 12:108]
    assert example["high"].dtype == np.int16
    np.testing.assert_array_equal(example["high"] * example["slope"], crop.get_fdata())
    np.testing.assert_allclose(example["affine"], crop.affine, atol=1e-9)
    np.testing.assert_array_equal(example["low"], srzoo.degrade(crop.get_fdata(), 2, "bd"))
    assert "tensorflow" not in sys.modules


def test_open_ixi_cases_read_their_subjects_voxels(data_dir, unpacked_directory):
    for case in load_ixi_cases("pd_bd_x2", data_dir=data_dir):
        original = nib.load(next(unpacked_directory.glob(f"{case.subject}*")))
        middle_index = (original.shape[2] - 96) // 2 + 48
        assert case.read().ground_truth.voxels[0, 0, 48] == np.float32(
            original.dataobj[8, 8, middle_index]
        )


@pytest.mark.slow
def test_train_and_evaluate_use_different_ixi_subjects(data_dir, minimal_train_options, tmp_path):
    data_options = {"data": "ixi/pd", "data_dir": data_dir}
    model = srzoo.train(**minimal_train_options, **data_options, degradation="bd", workdir=tmp_path)
    results = srzoo.evaluate(model, **data_options)
    assert len(model.card.ixi_subjects) == results.subject_count == 1
    assert results.scores[0].subject != f"IXI{model.card.ixi_subjects[0]:03}"


def test_evaluate_uses_ixi_split_of_run_seed(data_dir, minimal_train_options, tmp_path):
    data_options, subjects = (
        {"data": "ixi/pd", "data_dir": data_dir},
        ["IXI002", "IXI012", "IXI035"],
    )
    seed = next(s for s in range(9) if split_subjects(subjects, s) != split_subjects(subjects, 0))
    model = srzoo.train(
        **minimal_train_options, **data_options, degradation="bd", split_seed=seed, workdir=tmp_path
    )
    other_card = dataclasses.replace(model.card, split_seed=0, fingerprints=[], ixi_subjects=[])
    results = srzoo.evaluate([dataclasses.replace(model, card=other_card), model], **data_options)
    (scored_subject,) = {score.subject for score in results.scores}
    assert split_subjects(subjects, seed)[scored_subject] == "test"


def test_evaluate_simulates_thick_slices_from_ixi_ground_truth(download_server, data_dir):
    results = srzoo.evaluate(data="ixi/pd", data_dir=data_dir, degradation="slices")
    assert list(results.methods) == ["spline"]
    assert results.subject_count == 1


def test_eval_script_scores_unpacked_directory_as_archive(data_dir, unpacked_directory, tmp_path):
    flags = ["--data", "ixi/pd", "--degradation", "bd", "--ixi-source", unpacked_directory]
    argv = [sys.executable, "eval.py", *flags, "--data-dir", tmp_path, "--out", tmp_path / "out"]
    process = subprocess.run(argv, capture_output=True, text=True, check=True)
    expected = srzoo.evaluate(data="ixi/pd", degradation="bd", data_dir=data_dir)
    assert f"{expected.methods['bicubic'].psnr:.2f}" in process.stdout


def test_open_ixi_accepts_moved_source_and_rejects_changed_source(
    data_dir, archive, unpacked_directory, tmp_path
):
    assert len(load_ixi_cases("pd_bd_x2", archive, data_dir)) == 3
    for file in unpacked_directory.iterdir():
        (tmp_path / file.name.replace("IXI002", "IXI003")).symlink_to(file)
    with pytest.raises(srzoo.SrzooError, match="prepared from other files"):
        load_ixi_cases("pd_bd_x2", tmp_path, data_dir)


def test_download_discards_archive_with_wrong_checksum(download_server, monkeypatch, tmp_path):
    monkeypatch.setitem(ixi_files.MD5, "pd", "0" * 32)
    with pytest.raises(srzoo.SrzooError, match="wrong checksum"):
        load_ixi_cases("pd_bd_x4", data_dir=tmp_path)
    assert not list(tmp_path.rglob("*.tar"))


def test_download_failure_suggests_ixi_source_flag(download_server, tmp_path):
    with pytest.raises(srzoo.SrzooError, match="--ixi-source"):
        load_ixi_cases("t1_bd_x2", data_dir=tmp_path)


def test_open_ixi_rejects_truncated_archive_and_prepares_nothing(archive, tmp_path):
    truncated = tmp_path / "truncated.tar"
    truncated.write_bytes(archive.read_bytes()[: -archive.stat().st_size // 8])
    with pytest.raises(srzoo.SrzooError, match="not a complete tar archive"):
        load_ixi_cases("pd_bd_x4", truncated, tmp_path)
    assert not Ixi(config="pd_bd_x4", data_dir=tmp_path).is_prepared()


def test_download_restarts_after_interrupt(download_server, archive, tmp_path):
    def interrupt(task, done, total, detail=""):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        load_ixi_cases("pd_bd_x4", data_dir=tmp_path, progress=interrupt)
    assert not list(tmp_path.rglob("*.tar"))
    (tmp_path / "downloads/.IXI-PD").mkdir()
    (tmp_path / "downloads/.IXI-PD/part.tar").write_bytes(b"Partial download.")
    assert len(load_ixi_cases("pd_bd_x4", data_dir=tmp_path)) == 3
    assert [path.read_bytes() for path in tmp_path.rglob("*.tar")] == [archive.read_bytes()]


def test_prepare_restarts_after_kill(archive, tmp_path):
    script = f"""
import os, pathlib
from srzoo.datasets.ixi import open_ixi
from srzoo.operators.acquisitions import IN_PLANE
kill = lambda task, done, total: done == 3 and os.kill(os.getpid(), 9)
open_ixi("pd", IN_PLANE["bd"](4), pathlib.Path({str(archive)!r}), {str(tmp_path)!r}, progress=kill)
"""
    assert subprocess.run([sys.executable, "-c", script]).returncode == -9
    assert list(tmp_path.rglob("*.array_record-*"))
    assert len(load_ixi_cases("pd_bd_x4", archive, tmp_path)) == 3
    assert [path.name for path in (tmp_path / "ixi/pd_bd_x4").iterdir()] == ["1.0.0"]


def test_prepare_runs_once_for_concurrent_callers(archive, tmp_path, caplog):
    caplog.set_level("INFO", "srzoo")
    results = map_threaded(
        lambda _: load_ixi_cases("pd_bd_x4", archive, tmp_path), range(2), worker_count=2
    )
    first, second = ([case.read().compute_metadata() for case in cases] for cases in results)
    assert len(first) == 3
    assert caplog.text.count("Preparing ixi") == 1
    assert first == second


def test_prepare_writes_several_shards_without_shuffler(unpacked_directory, tmp_path, monkeypatch):
    """Above its buffer size of 1 GB, TFDS's shuffler imports TensorFlow."""
    monkeypatch.setattr("tensorflow_datasets.core.shuffle.MAX_MEM_BUFFER_SIZE", 1)
    monkeypatch.setattr("srzoo.datasets.tfds_builder.SHARD_SIZE", 1)
    source = shutil.copytree(unpacked_directory, tmp_path / "source")
    shutil.copy(source / "IXI002-Guys-0828-PD.nii.gz", source / "IXI003-Guys-0828-PD.nii.gz")
    shutil.copy(source / "IXI014-HH-1236-PD.nii.gz", source / "IXI004-HH-1236-PD.nii.gz")
    names = [case.name for case in load_ixi_cases("pd_bd_x4", source, tmp_path)]
    assert names == ["IXI002", "IXI003", "IXI012", "IXI035"]
    assert "tensorflow" not in sys.modules

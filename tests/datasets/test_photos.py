import hashlib
import shutil
import zipfile
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from skimage.color import rgb2ycbcr
from skimage.metrics import peak_signal_noise_ratio

import srzoo
from srzoo.datasets import div2k
from srzoo.datasets.degradation import DegradationConfig
from srzoo.datasets.directory import open_directory
from srzoo.datasets.file_matching import parse_path_tags
from srzoo.io.bids_names import derive_name
from srzoo.operators.acquisitions import BicubicDownsampling
from srzoo.operators.preprocessing import PHOTO


def test_evaluate_scores_photos_on_unrounded_luma_inside_border(photo_directory):
    config = DegradationConfig(BicubicDownsampling(3), PHOTO)
    case_data = open_directory(photo_directory, config).cases[0].read()
    low_res, ground_truth = (volume.voxels for volume in config.make_pair(case_data))
    assert low_res.shape == (16, 13, 3)
    assert ground_truth.shape == (48, 39, 3)
    images = (ground_truth, srzoo.load("bicubic", scale=3).upscale(low_res).round().clip(0, 255))
    lumas = [rgb2ycbcr(image.astype(np.uint8))[3:-3, 3:-3, 0] for image in images]
    results = srzoo.evaluate(data=photo_directory, scale=3)
    assert results.conditions.protocol == "photo"
    assert results.conditions.degradation == "bd"
    assert list(results.methods) == ["bicubic"]
    assert results.scores[0].psnr == pytest.approx(
        peak_signal_noise_ratio(*lumas, data_range=255), abs=1e-3
    )


def test_evaluate_treats_raster_images_as_scans_if_all_are_grey(photo_directory, tmp_path):
    with Image.open(photo_directory / "0000.png") as image:
        image.convert("L").convert("RGB").save(tmp_path / "grey.png")
        assert srzoo.evaluate(data=tmp_path).conditions.protocol == "scan"
        assert srzoo.evaluate(data=tmp_path, protocol="luma").conditions.protocol == "luma"
        image.save(tmp_path / "colour.png")
    assert srzoo.evaluate(data=tmp_path).case_count == 2


@pytest.mark.parametrize(
    ("high_res_path", "low_res_path"),
    [
        ("HR/baby.png", "LR_bicubic/X3/babyx3.png"),
        ("GTmod12/baby.png", "LRbicx3/baby.png"),
        ("x3/HR/img_001.png", "x3/LR_symmetric/img_001.png"),
        ("image_SRF_3/img_001_SRF_3_HR.png", "image_SRF_3/img_001_SRF_3_LR.png"),
        ("DIV2K_valid_HR/0801.png", "DIV2K_valid_LR_bicubic/X3/0801x3.png"),
        ("HR/baby.bmp", "LR/baby_LRBI_x3.png"),
    ],
)
def test_parse_path_tags_pairs_benchmark_layouts(high_res_path, low_res_path):
    high_res, low_res = parse_path_tags(Path(high_res_path)), parse_path_tags(Path(low_res_path))
    assert high_res.role == "high_res"
    assert low_res.role == "low_res"
    assert low_res.scale == 3
    assert high_res.key == low_res.key


@pytest.mark.parametrize("name", ["sub-01_T2w.nii.gz", "sub-01_acq-x_desc-preproc_T1w.nii"])
def test_parse_path_tags_pairs_scan_with_its_bids_derivative(name):
    derived = derive_name(derive_name(name))  # Degraded, and then upscaled.
    assert derived != name
    assert parse_path_tags(Path(derived)) == parse_path_tags(Path(name))


@pytest.fixture
def paired_directory(tmp_path, make_phantom, write_nifti):
    low_res_affine = [[2, 0, 0, 0.5], [0, 2, 0, 0.5], [0, 0, 4, 0], [0, 0, 0, 1]]
    for seed in range(3):
        write_nifti(tmp_path / f"HR/{seed}.nii.gz", make_phantom(seed))
        low_res = srzoo.degrade(make_phantom(seed), 2, "td")
        write_nifti(tmp_path / f"LR/{seed}.nii", low_res, low_res_affine)
    return tmp_path


def test_evaluate_uses_paired_low_res_scans(paired_directory):
    expected = (
        srzoo.evaluate(data=paired_directory / "HR", degradation="td").methods["bicubic"].psnr
    )
    for results in (
        srzoo.evaluate(data=paired_directory),
        srzoo.evaluate(data=paired_directory / "HR", low=paired_directory / "LR"),
    ):
        assert results.subject_count == 3
        assert results.conditions.precomputed_inputs
        assert results.methods["bicubic"].psnr == pytest.approx(expected)


def test_evaluate_rejects_pairs_that_are_ambiguous_or_of_another_scale(paired_directory):
    with pytest.raises(srzoo.SrzooError, match=r"needs \(8, 8, 3\)"):
        srzoo.evaluate(data=paired_directory, scale=4)
    shutil.copytree(paired_directory / "LR", paired_directory / "LR_other")
    with pytest.raises(srzoo.SrzooError, match=r"several files .* --low"):
        srzoo.evaluate(data=paired_directory)


def test_load_div2k_cases_downloads_verifies_and_splits(
    photo_directory, serve_directory, tmp_path, monkeypatch
):
    for part, image_ids in {"train": [1, 800], "valid": [801, 811, 900]}.items():
        with zipfile.ZipFile(path := tmp_path / f"DIV2K_{part}_HR.zip", "w") as archive:
            for image_id in image_ids:
                archive.write(
                    photo_directory / f"000{image_id % 7 % 5}.png",
                    f"DIV2K_{part}_HR/{image_id:04}.png",
                )
        monkeypatch.setitem(div2k.SHA256, part, hashlib.sha256(path.read_bytes()).hexdigest())
    with serve_directory(tmp_path) as address:
        monkeypatch.setattr(div2k, "URL", address + "/DIV2K_{part}_HR.zip")
        cases = div2k.load_div2k_cases(PHOTO, tmp_path / "prepared")
    assert [case.split for case in cases] == ["train", "train", "validation", "test", "test"]
    with Image.open(photo_directory / "0001.png") as image:
        np.testing.assert_array_equal(cases[0].read().ground_truth.voxels, image)
    assert srzoo.evaluate(data="div2k", data_dir=tmp_path / "prepared").case_count == 2

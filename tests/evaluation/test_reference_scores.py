"""Baseline scores on real scans, against another implementation of the protocol."""

import functools

import numpy as np
import pytest
from PIL import Image
from safetensors.numpy import load_file

import srzoo
from srzoo.datasets.degradation import DegradationConfig
from srzoo.datasets.directory import open_directory
from srzoo.operators.acquisitions import BicubicDownsampling
from srzoo.operators.preprocessing import PHOTO
from srzoo.weights.model_card import ModelCard

CASE_SUFFIXES = ("-T1.png", "-T2.png", ".nii.gz")
REFERENCE_SCORES = {
    ("bd", "bicubic", 2): [(27.098, 0.9083), (27.543, 0.9257), (37.076, 0.9561)],
    ("bd", "bicubic", 3): [(23.592, 0.7947), (24.088, 0.8467), (33.991, 0.9190)],
    ("bd", "bicubic", 4): [(21.677, 0.6869), (22.243, 0.7723), (32.243, 0.8878)],
    ("td", "bicubic", 2): [(26.769, 0.8990), (27.227, 0.9172), (36.767, 0.9524)],
    ("td", "bicubic", 3): [(23.326, 0.7756), (23.850, 0.8314), (33.778, 0.9142)],
    ("td", "bicubic", 4): [(21.445, 0.6590), (22.050, 0.7508), (32.057, 0.8814)],
    ("kspace", "bicubic", 2): [(27.638, 0.8754), (28.042, 0.8893), (37.452, 0.9485)],
    ("kspace", "bicubic", 3): [(23.842, 0.7407), (24.301, 0.7871), (34.218, 0.9032)],
    ("kspace", "bicubic", 4): [(21.820, 0.6129), (22.392, 0.6899), (32.434, 0.8600)],
    ("kspace", "zero-fill", 2): [(28.874, 0.8812), (29.528, 0.8875), (38.660, 0.9539)],
    ("kspace", "zero-fill", 3): [(24.562, 0.7453), (25.084, 0.7768), (34.929, 0.9068)],
    ("kspace", "zero-fill", 4): [(22.328, 0.6255), (22.994, 0.6885), (33.014, 0.8621)],
}
"""By degradation, method and scale: the mean PSNR and SSIM for each of `CASE_SUFFIXES`."""


@functools.cache
def compute_scores(directory, degradation, scale):
    return srzoo.evaluate(data=directory, degradation=degradation, scale=scale).scores


@pytest.mark.parametrize(("degradation", "method", "scale"), REFERENCE_SCORES)
def test_evaluate_in_plane_baselines_match_reference(
    real_data_directory, degradation, method, scale
):
    scores = compute_scores(real_data_directory / "mr/test", degradation, scale)
    references = zip(CASE_SUFFIXES, REFERENCE_SCORES[degradation, method, scale], strict=True)
    for suffix, (expected_psnr, expected_ssim) in references:
        group = [
            score for score in scores if score.method == method and score.case.endswith(suffix)
        ]
        assert np.mean([score.psnr for score in group]) == pytest.approx(expected_psnr, abs=0.02)
        assert np.mean([score.ssim for score in group]) == pytest.approx(expected_ssim, abs=0.0005)


@pytest.mark.parametrize(
    ("thickness", "spacing", "expected_psnr"), [(3, 3, 33.325), (4, 5, 30.681)]
)
def test_evaluate_through_plane_spline_matches_reference(
    real_data_directory, thickness, spacing, expected_psnr
):
    flags = {"slice_thickness": thickness, "slice_spacing": spacing, "slice_profile": "gaussian"}
    results = srzoo.evaluate(data=real_data_directory / "mr3d/test", degradation="slices", **flags)
    assert results.case_count == 4
    assert results.methods["spline"].psnr == pytest.approx(expected_psnr, abs=0.02)


def load_published_vdsr(real_data_directory, scale):
    tensors = load_file(real_data_directory / "weights/vdsr.safetensors")
    layers = [f"layer{index}" for index in range(19)] + ["output"]
    params = {
        name: {part: tensors[f"conv{index:02}.{part}"] for part in ("kernel", "bias")}
        for index, name in enumerate(layers)
    }
    card = ModelCard("vdsr", {"scale": scale}, scale, "bd", "unit")
    return srzoo.Model(srzoo.create("vdsr", scale=scale), params, card)


@pytest.mark.parametrize(
    ("scale", "bicubic_psnr", "vdsr_psnr"),
    [(2, 33.66, 37.53), (3, 30.39, 33.66), (4, 28.42, 31.35)],
)
def test_evaluate_set5_matches_published_scores(
    real_data_directory, scale, bicubic_psnr, vdsr_psnr
):
    model = load_published_vdsr(real_data_directory, scale)
    results = srzoo.evaluate(model, real_data_directory / f"photos/Set5/x{scale}/HR")
    assert results.conditions.protocol == "luma"
    actual = {name: summary.psnr for name, summary in results.methods.items()}
    assert actual == pytest.approx({"bicubic": bicubic_psnr, "vdsr": vdsr_psnr}, abs=0.02)


@pytest.mark.parametrize("scale", [2, 3, 4])
def test_bicubic_downsampling_matches_fc2n_author_images(real_data_directory, scale):
    directory = real_data_directory / f"photos/Set5/x{scale}"
    config = DegradationConfig(BicubicDownsampling(scale), PHOTO)
    for case in open_directory(directory / "HR", config).cases:
        low_res, _ = config.make_pair(case.read())
        with Image.open(directory / "LR_symmetric" / case.name) as expected:
            np.testing.assert_array_equal(low_res.voxels, expected)

import nibabel as nib
import numpy as np
import pytest
from scipy.special import expit

import srzoo
from srzoo.datasets.loading import read_sample
from srzoo.estimation.filter_estimation import estimate_kspace_filter, fit_kspace_weighting
from srzoo.operators.acquisitions import Scanner
from srzoo.operators.intensity import add_rician_noise
from srzoo.operators.kspace_filter import NAMED_FILTERS, KSpaceFilter

SAMPLE = read_sample().ground_truth


def test_kspace_filter_is_product_of_logistic_functions_and_taper():
    def compute_reference(u, v):
        axes = (
            expit((edge - x) / 0.04) * (1 - 0.3 * np.sin(np.pi * x / 2) ** 2)
            for edge, x in [(0.7, u), (0.9, v)]
        )
        return expit((1 - np.hypot(u, v)) / 0.04) * np.multiply(*axes)

    u, v = np.random.default_rng(0).random((2, 99))
    actual = KSpaceFilter((0.7, 0.9), 1, 0.04, 0.3).get_gains(u, v)
    np.testing.assert_allclose(actual, compute_reference(u, v) / compute_reference(0, 0), atol=1e-9)


def test_degrade_attenuates_cosine_by_filter_gain():
    wave = 2 + np.cos(2 * np.pi * 8 * (np.arange(64)[:, None] + 0.5) / 64) * np.ones(64)
    unfiltered, tapered = srzoo.degrade(wave), srzoo.degrade(wave, 2, "scanner", "tapered")
    np.testing.assert_allclose(tapered - 2, (unfiltered - 2) * (1 - 0.7 / 2), atol=1e-5)


@pytest.mark.parametrize(
    "expected",
    [
        *NAMED_FILTERS.values(),
        KSpaceFilter((0.55, np.inf)),
        KSpaceFilter((0.8, 0.6), 0.9, 0.02),
        KSpaceFilter(radius=1),
    ],
)
@pytest.mark.parametrize("noise_level", [0, 0.01])
def test_estimate_kspace_filter_recovers_known_filter_from_one_slice(expected, noise_level):
    noisy = add_rician_noise(SAMPLE.voxels, noise_level * 215, np.random.default_rng(0))
    low_res = Scanner(2, expected).simulate_scan(SAMPLE.with_voxels(noisy))
    actual = estimate_kspace_filter(low_res.voxels)
    assert actual.sampled_fractions == pytest.approx(expected.sampled_fractions, abs=0.06)
    assert actual.taper == pytest.approx(expected.taper, abs=0.15)


def test_estimate_kspace_filter_returns_none_for_fully_sampled_scans(make_phantom):
    noise = add_rician_noise(np.zeros((64, 64, 2), np.float32), 1, np.random.default_rng(0))
    scans = [srzoo.degrade(SAMPLE.voxels, scale) for scale in (2, 3, 4)]
    small = make_phantom(shape=(9, 9, 1))
    for voxels in (*scans, scans[0] - 50, noise, np.ones((32, 32, 1)), small):
        assert estimate_kspace_filter(voxels) is None


@pytest.mark.parametrize("name", NAMED_FILTERS)
def test_fit_kspace_weighting_explains_scan_as_well_as_true_filter(name):
    """The true filter leaves a residual too, because the scan is a magnitude."""
    sharp, low_res = srzoo.degrade(SAMPLE.voxels), srzoo.degrade(SAMPLE.voxels, 2, "scanner", name)
    fitted = fit_kspace_weighting(sharp, low_res, shows_noise=True).gains
    source, target = (np.fft.fft2(volume[..., 0]) for volume in (sharp, low_res))
    actual, expected, unfiltered = (
        np.linalg.norm(gains * source - target)
        for gains in (fitted, NAMED_FILTERS[name].get_gain_map((128, 128)), 1)
    )
    assert actual < expected + 0.01 * unfiltered


def test_estimate_kspace_filter_matches_visible_cutoffs_of_real_scans(real_data_directory):
    """The clinical stacks' spectra end at 65 to 80% left to right, and near 100% front to back."""
    paths = [
        *real_data_directory.glob("mr/train/sub-ms*.nii.gz"),
        real_data_directory / "thick/sub-head_FLAIR.nii.gz",
    ]
    assert len(paths) == 13
    for path in paths:
        fractions = estimate_kspace_filter(nib.load(path).get_fdata(dtype="f4")).sampled_fractions
        assert 0.62 < fractions[0] < 0.82, path
        assert fractions[1] > 0.93, path
    series = nib.load(real_data_directory / "series/sub-spine_dwi.nii.gz")
    assert estimate_kspace_filter(np.asarray(series.dataobj[..., 0], np.float32)) is None


def test_reconstruct_estimates_kspace_filter_despite_outlier_voxel():
    low_res = srzoo.degrade(SAMPLE.voxels, 2, "scanner", "partial").repeat(3, axis=2)
    low_res[60, 60, 0] = 1e9
    actual = srzoo.load("mri").reconstruct(low_res).metadata.kspace_filter
    expected = NAMED_FILTERS["partial"]
    assert actual.sampled_fractions == pytest.approx(expected.sampled_fractions, abs=0.06)

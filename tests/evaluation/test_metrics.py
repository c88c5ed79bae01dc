"""The metrics, against scikit-image and SciPy."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.ndimage import gaussian_laplace
from skimage.metrics import normalized_root_mse, peak_signal_noise_ratio, structural_similarity

import srzoo
from srzoo.estimation.image_type_detection import is_label_map
from srzoo.evaluation.metrics import compute_foreground_mask


def make_noisy_pair(shape):
    rng = np.random.default_rng(0)
    ground_truth = 700 * rng.random(shape) * np.linspace(0.1, 1, shape[-1])
    return ground_truth + rng.normal(0, 40, shape), ground_truth


@pytest.fixture
def bicubic_pair(make_phantom):
    """A bicubic prediction and its ground truth, with odd sizes."""
    ground_truth = make_phantom(shape=(42, 38, 3))
    prediction = srzoo.load("bicubic").upscale(srzoo.degrade(ground_truth))
    return np.array(prediction[:41, :37]), ground_truth[:41, :37]


@settings(max_examples=15)
@given(st.integers(11, 90), st.integers(11, 90), st.integers(1, 4))
def test_psnr_and_ssim_match_scikit_image_with_one_range_per_volume(height, width, slice_count):
    image, ground_truth = make_noisy_pair((height, width, slice_count))
    wang_options = {"gaussian_weights": True, "use_sample_covariance": False, "channel_axis": 2}
    peak = ground_truth.max()
    expected = structural_similarity(image, ground_truth, data_range=peak, **wang_options)
    assert srzoo.ssim(image, ground_truth) == pytest.approx(expected, abs=1e-5)
    expected = peak_signal_noise_ratio(ground_truth, image, data_range=peak)
    assert srzoo.psnr(image, ground_truth) == pytest.approx(expected, abs=1e-4)


def test_psnr_stays_finite_with_blank_slice():
    image, ground_truth = make_noisy_pair((16, 16, 2))
    image[..., 0] = ground_truth[..., 0] = 0
    expected = srzoo.psnr(image[..., 1], ground_truth[..., 1]) + 10 * np.log10(2)
    assert srzoo.psnr(image, ground_truth) == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("metric", [srzoo.psnr, srzoo.ssim])
def test_metric_excludes_nan_voxels(metric):
    image, ground_truth = make_noisy_pair((30, 40))
    expected = metric(image[:20], ground_truth[:20], peak=700)
    ground_truth[20:] = np.nan
    assert metric(image, truth=ground_truth, peak=700) == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize("metric", [srzoo.psnr, srzoo.ssim])
def test_metric_scores_only_masked_voxels(metric):
    image, ground_truth = make_noisy_pair((30, 40, 2))
    mask = np.broadcast_to([False, True], ground_truth.shape)
    expected = metric(image[..., 1], ground_truth[..., 1])
    assert metric(image, ground_truth, mask=mask) == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize(
    ("image", "ground_truth", "mask", "expected_message"),
    [
        (np.ones((12, 12)), np.ones((12, 13)), None, "image's shape"),
        (np.ones((12, 12)), np.ones((12, 12)), np.ones(12), "mask's shape"),
        (np.ones((12, 12)), np.zeros((12, 12)), None, "no peak"),
        (np.ones((8, 8)), np.ones((8, 8)), None, "11×11"),
    ],
)
def test_ssim_reports_invalid_input(image, ground_truth, mask, expected_message):
    with pytest.raises(srzoo.SrzooError, match=expected_message):
        srzoo.ssim(image, ground_truth, mask=mask)


def test_nrmse_matches_scikit_image(bicubic_pair):
    image, ground_truth = bicubic_pair
    expected = normalized_root_mse(ground_truth, image)
    assert srzoo.nrmse(image, ground_truth) == pytest.approx(expected, rel=1e-5)


def test_hfen_matches_scipy_laplacian_of_gaussian(bicubic_pair):
    image, ground_truth = bicubic_pair
    image_edges, reference_edges = (
        gaussian_laplace(array.astype(float), 1.5, mode="constant", radius=7, axes=(0, 1))
        for array in bicubic_pair
    )
    expected = normalized_root_mse(reference_edges, image_edges)
    assert srzoo.hfen(image, ground_truth) == pytest.approx(expected, rel=1e-4)

    mask = ground_truth > 300
    expected = normalized_root_mse(reference_edges[mask], image_edges[mask])
    assert srzoo.hfen(image, ground_truth, mask) == pytest.approx(expected, rel=1e-4)

    image[20, 20, 1], mask = np.nan, np.ones(ground_truth.shape, bool)
    mask[13:28, 13:28, 1] = False
    expected = normalized_root_mse(reference_edges[mask], image_edges[mask])
    assert srzoo.hfen(image, ground_truth) == pytest.approx(expected, rel=1e-4)


def test_compute_foreground_mask_includes_dark_interior():
    radius = np.hypot(*(np.indices((64, 64)) - 31.5))[..., None]
    ring = 100.0 * ((radius > 8) & (radius < 24))
    mask = compute_foreground_mask(ring + np.random.default_rng(0).random((64, 64, 1)))
    assert mask[radius < 24].all()
    assert not mask[radius > 28].any()


def test_is_label_map_distinguishes_labels_from_scans(make_phantom):
    scan = make_phantom(shape=(96, 96, 4)).round()
    assert is_label_map(scan > 300)
    assert is_label_map(np.arange(60).reshape(5, 4, 3).repeat(8, 0).repeat(8, 1).repeat(8, 2))
    assert not is_label_map(scan)
    assert not is_label_map(np.pad(scan, 40, constant_values=-1024))

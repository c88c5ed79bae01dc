"""In-plane degradations, and the interpolations that invert them."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from scipy import fft, ndimage

import srzoo
from srzoo.geometry.resampling import upsample_bicubic, upsample_bilinear
from srzoo.operators.kspace import zero_fill, zero_fill_mirrored

DEGRADATIONS = ["bd", "td", "kspace"]
UPSAMPLERS = [upsample_bicubic, upsample_bilinear, zero_fill, zero_fill_mirrored]


def make_gaussian(shape, centre, sigma):
    rows, columns = np.indices(shape)
    return np.exp(-((rows - centre[0]) ** 2 + (columns - centre[1]) ** 2) / (2 * sigma**2))


@pytest.mark.parametrize("degradation", DEGRADATIONS)
@pytest.mark.parametrize("scale", [2, 3, 4])
@pytest.mark.parametrize("height", [23, 24])
def test_degrade_preserves_centroid_and_mean(degradation, scale, height):
    centre = np.array([11.3, 12.6]) * scale
    high_res = make_gaussian((height * scale, 25 * scale), centre, 2 * scale)
    low_res = srzoo.degrade(high_res, scale, degradation)
    assert low_res.shape == (height, 25)
    assert low_res.mean() == pytest.approx(high_res.mean(), rel=1e-4)
    centroid = (np.array(ndimage.center_of_mass(low_res)) + 0.5) * scale - 0.5
    assert centroid == pytest.approx(centre, abs=0.01)


@pytest.mark.parametrize("upsample", UPSAMPLERS)
@pytest.mark.parametrize("scale", [2, 3, 4])
@pytest.mark.parametrize("height", [23, 24])
def test_upsampler_preserves_centroid_and_mean(upsample, scale, height):
    centre = np.array([11.3, 12.6])
    low_res = make_gaussian((height, 25), centre, 2)
    high_res = upsample(low_res, scale)
    assert high_res.mean() == pytest.approx(low_res.mean(), rel=1e-4)
    assert ndimage.center_of_mass(high_res) == pytest.approx((centre + 0.5) * scale - 0.5, abs=0.01)


@pytest.mark.parametrize("scale", [2, 3, 4])
def test_bicubic_resizing_matches_pillow_away_from_border(scale):
    image = np.random.default_rng(0).random((48, 36), np.float32)

    def resize_with_pillow(factor):
        size = (round(36 * factor), round(48 * factor))
        return np.asarray(Image.fromarray(image).resize(size, Image.Resampling.BICUBIC))

    interior = np.s_[2 * scale : -2 * scale, 2 * scale : -2 * scale]
    actual, expected = upsample_bicubic(image, scale), resize_with_pillow(scale)
    np.testing.assert_allclose(actual[interior], expected[interior], atol=1e-5)
    actual, expected = srzoo.degrade(image, scale, "bd"), resize_with_pillow(1 / scale)
    np.testing.assert_allclose(actual[2:-2, 2:-2], expected[2:-2, 2:-2], atol=1e-5)


@settings(max_examples=20)
@given(st.integers(1, 12), st.integers(1, 12), st.integers(2, 4))
def test_zero_fill_mirrored_pads_cosine_transform(height, width, scale):
    low_res = np.random.default_rng(0).random((height, width))
    spectrum = fft.dctn(low_res, norm="forward")
    expected = fft.idctn(spectrum, s=(height * scale, width * scale), norm="forward")
    np.testing.assert_allclose(zero_fill_mirrored(low_res, scale), expected, atol=1e-9)


def test_degrade_kspace_inverts_zero_fill_with_negative_values():
    low_res = np.random.default_rng(0).normal(size=(9, 11, 2))
    np.testing.assert_allclose(srzoo.degrade(zero_fill(low_res, 3), 3), low_res, atol=1e-5)


def test_degrade_drops_trailing_rows_and_columns():
    high_res = np.random.default_rng(0).random((14, 17))
    np.testing.assert_array_equal(srzoo.degrade(high_res, 3), srzoo.degrade(high_res[:12, :15], 3))


@pytest.mark.parametrize("degradation", DEGRADATIONS)
def test_degrade_confines_nan_to_one_pixel(degradation):
    high_res = np.ones((12, 12, 2))
    high_res[5, 2, 1] = np.nan
    low_res = srzoo.degrade(high_res, 2, degradation)
    assert np.argwhere(np.isnan(low_res)).tolist() == [[2, 1, 1]]
    np.testing.assert_allclose(low_res[~np.isnan(low_res)], 1, atol=1e-5)


@pytest.mark.parametrize(
    ("image", "scale", "degradation", "expected_message"),
    [
        (np.ones(8), 2, "bd", "shape"),
        (np.ones((8, 8)), 2.5, "bd", "must be an integer"),
        (np.ones((8, 8)), 9, "bd", "must be an integer"),
        (np.ones((8, 8)), 2, "k-space", "Did you mean kspace"),
        ([["a", "b"]], 1, "bd", "numbers"),
    ],
)
def test_degrade_reports_invalid_arguments(image, scale, degradation, expected_message):
    with pytest.raises(srzoo.SrzooError, match=expected_message):
        srzoo.degrade(image, scale, kind=degradation)

"""Resampling between aligned grids, against Pillow and SciPy."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from scipy import ndimage

from srzoo.geometry.grid import Grid
from srzoo.geometry.resampling import resample


@pytest.mark.parametrize("height", [23, 44, 61, 130])
def test_resample_cubic_matches_pillow_at_any_ratio(height):
    image = np.random.default_rng(0).random((84, 5, 1), np.float32)
    grid = Grid.from_shape(image.shape)
    actual = resample(image, grid, grid.resize_axis(0, 84 / height), "cubic")[..., 0]
    expected = Image.fromarray(image[..., 0]).resize((5, height), Image.Resampling.BICUBIC)
    np.testing.assert_allclose(actual[4:-4], np.asarray(expected)[4:-4], atol=1e-5)


@settings(max_examples=25)
@given(st.integers(12, 30), st.floats(1.01, 7), st.integers(0, 2), st.sampled_from("CF"))
def test_resample_spline_matches_scipy(length, ratio, axis, memory_order):
    shape = np.roll([length, 3, 4], axis)
    volume = np.asarray(np.random.default_rng(0).random(shape), order=memory_order)
    grid = Grid.from_shape(volume.shape)
    output_length = round(round(length * ratio, 3))
    positions = (np.arange(output_length) - (output_length - 1) / 2) / ratio + (length - 1) / 2
    expected = np.apply_along_axis(
        lambda line: ndimage.map_coordinates(line, [positions], order=3, mode="reflect"),
        axis,
        volume,
    )
    actual = resample(volume, grid, grid.resize_axis(axis, 1 / ratio), "spline")
    np.testing.assert_allclose(actual, expected, atol=1e-6)


@pytest.mark.parametrize("ratio", [1.91, 2, 3.3])
def test_resample_does_not_alias_when_downsampling(ratio):
    sinusoid = np.cos(0.9 * np.pi * np.arange(90.0)).reshape(-1, 1, 1)
    grid = Grid.from_shape(sinusoid.shape)
    downsampled = resample(sinusoid, grid, grid.resize_axis(0, ratio), "spline")
    assert np.abs(downsampled[3:-3]).max() < 0.05

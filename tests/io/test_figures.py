"""Preparing slices for display."""

import numpy as np

from srzoo.io.figures import get_display_image


def test_get_display_image_returns_middle_slice_of_first_volume():
    voxels = np.arange(120.0).reshape(4, 3, 5, 2)
    np.testing.assert_array_equal(get_display_image(voxels, is_colour=False), voxels[..., 2, 0])


def test_get_display_image_rounds_and_clips_colour_to_rgb_bytes():
    image = get_display_image(np.array([[[-3], [0.5], [2.5], [300]]]), is_colour=True)
    np.testing.assert_array_equal(
        image, np.uint8([[[0], [1], [3], [255]]]).repeat(3, 2), strict=True
    )

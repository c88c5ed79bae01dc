"""Wrapping in-memory arrays and images as scans."""

import nibabel as nib
import numpy as np
import pytest
import SimpleITK as sitk

from srzoo.errors import SrzooError
from srzoo.io.reading import to_scan
from srzoo.io.writing import convert_like


def test_to_scan_array_without_spacing_has_no_units():
    scan = to_scan(np.ones((6, 5, 4)))
    assert not scan.grid.in_mm
    assert scan.declared_axis == 2


@pytest.mark.parametrize(
    ("shape", "spacing", "expected_diagonal"),
    [
        ((6, 5, 4), (4, 0.5, 0.75), [4, 0.5, 0.75, 1]),
        ((6, 5, 4, 2), np.float32([4, 0.5, 0.75]), [4, 0.5, 0.75, 1]),
        ((6, 5), [0.5, 0.75], [0.5, 0.75, 1, 1]),
        ((6, 5), (0.5, 0.75, 3), [0.5, 0.75, 3, 1]),
    ],
)
def test_to_scan_spacing_gives_diagonal_metric_grid(shape, spacing, expected_diagonal):
    scan = to_scan(np.ones(shape), spacing=spacing)
    np.testing.assert_array_equal(scan.grid.affine, np.diag(expected_diagonal))
    assert scan.grid.in_mm
    assert scan.declared_axis is None


@pytest.mark.parametrize(
    "spacing",
    [
        1,
        (),
        (1, 1),
        (1, 1, 1, 1),
        (1, 0, 1),
        (1, -1, 1),
        (1, np.nan, 1),
        (1, np.inf, 1),
        "111",
        (1, None, 1),
        (1, (1, 1), 1),
    ],
)
def test_to_scan_rejects_invalid_spacing(spacing):
    with pytest.raises(SrzooError, match="spacing must be three positive numbers of mm"):
        to_scan(np.ones((6, 5, 4)), spacing=spacing)


@pytest.mark.parametrize(
    "image",
    [nib.Nifti1Image(np.ones((6, 5, 4)), np.eye(4)), sitk.Image(6, 5, 4, sitk.sitkFloat32)],
    ids=["nibabel", "SimpleITK"],
)
def test_to_scan_rejects_spacing_for_image_with_header(image):
    with pytest.raises(SrzooError, match="spacing= is for arrays"):
        to_scan(image, spacing=(1, 1, 1))


@pytest.mark.parametrize("axis", range(3))
def test_convert_like_returns_array_for_array_with_spacing(axis):
    array = np.random.default_rng(0).random((6, 5, 4, 2), np.float32)
    scan = to_scan(array, spacing=(4, 1, 1))
    volumes = (volume.with_voxels(2 * volume.voxels) for volume in scan.read_volumes(axis))
    result = convert_like(array, scan, volumes, str)
    assert type(result) is np.ndarray
    np.testing.assert_array_equal(result, 2 * array)

"""Thick-slice acquisition, and its pseudo-inverse."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import ndimage

import srzoo
from srzoo.geometry.grid import Grid
from srzoo.geometry.volume import Volume
from srzoo.operators.acquisitions import ThickSlices
from srzoo.operators.data_consistency import enforce_data_consistency
from srzoo.operators.slice_profile import SliceGeometry


def make_voxels(shape):
    return np.random.default_rng(0).random(shape, np.float32)


def simulate_scan(voxels, affine, acquisition):
    """Return the scan of `voxels`, and the ground truth cropped to its field of view."""
    volume = Volume(voxels, Grid(voxels.shape, np.array(affine, float)))
    ground_truth = acquisition.crop_to_multiple(volume)
    return acquisition.simulate_scan(ground_truth), ground_truth


@pytest.mark.parametrize(("thickness", "spacing"), [(3, 3), (4, 5), (7, 3)])
def test_thick_slices_gaussian_profile_matches_scipy_at_slice_centres(thickness, spacing):
    voxels, acquisition = make_voxels((4, 3, 32)), ThickSlices(thickness, spacing, None, "gaussian")
    low_res, ground_truth = simulate_scan(voxels, np.eye(4), acquisition)
    sigma = thickness / np.sqrt(8 * np.log(2))
    blurred = ndimage.gaussian_filter1d(voxels[..., :30], sigma, mode="reflect", truncate=8)
    np.testing.assert_allclose(low_res.voxels, blurred[..., spacing // 2 :: spacing], atol=1e-5)
    assert ground_truth.grid.shape[2] == 30
    assert low_res.grid.affine[2, 3] == spacing // 2


@settings(max_examples=30)
@given(st.floats(1.3, 8), st.floats(0.4, 1.1), st.integers(2, 12))
def test_slice_selection_pseudo_inverse_and_data_consistency_reproduce_measurement(
    spacing, thickness_ratio, slice_count
):
    voxel_count = round(slice_count * spacing)
    geometry = SliceGeometry(voxel_count, slice_count, spacing, thickness_ratio * spacing)
    operator = geometry.make_operator()
    low_res = operator.forward(make_voxels((3, 2, voxel_count)))
    estimate = operator.pseudo_inverse(low_res)
    for high_res in (estimate, enforce_data_consistency(operator, estimate[::-1], low_res)):
        np.testing.assert_allclose(operator.forward(high_res), low_res, atol=0.01)


@pytest.mark.parametrize("thickness_ratio", [1, 1.25, 1.5, 2, 3])
def test_slice_selection_pseudo_inverse_bounds_noise_gain_of_overlapping_slices(thickness_ratio):
    operator = SliceGeometry(160, 40, 4, 4 * thickness_ratio).make_operator()
    assert np.linalg.norm(operator.pseudo_inverse_matrix, 2) / np.sqrt(4) < 3.5


def test_thick_slices_are_axial_for_any_file_orientation():
    voxels = make_voxels((12, 13, 23))
    expected, _ = simulate_scan(voxels, np.eye(4), ThickSlices())
    affine = [[0, 1, 0, 0], [0, 0, 1, 0], [-1, 0, 0, 22], [0, 0, 0, 1]]
    actual, _ = simulate_scan(np.moveaxis(voxels[..., ::-1], 2, 0), affine, ThickSlices())
    assert actual.slice_axis == 0
    np.testing.assert_allclose(actual.voxels[..., ::-1], expected.voxels, atol=1e-6)


def test_thick_slices_use_requested_axis():
    low_res, _ = simulate_scan(make_voxels((12, 13, 23)), np.eye(4), ThickSlices(axis=1))
    assert low_res.to_file_orientation().grid.shape == (12, 2, 23)


def test_thick_slices_use_in_plane_axis_of_thick_stack():
    low_res, _ = simulate_scan(make_voxels((20, 20, 9)), np.diag([1, 1, 4, 1]), ThickSlices())
    assert low_res.to_file_orientation().grid.voxel_size.tolist() == [1, 5, 4]


def test_degrade_slices_confines_nan_to_one_slice():
    high_res = np.ones((4, 4, 12))
    high_res[1, 2, 7] = np.nan
    low_res = srzoo.degrade(high_res, 3, "slices")
    assert np.argwhere(np.isnan(low_res)).tolist() == [[1, 2, 2]]
    np.testing.assert_allclose(low_res[~np.isnan(low_res)], 1, atol=1e-5)

import jax
import numpy as np
import pytest
import SimpleITK as sitk
from hypothesis import given, settings
from hypothesis import strategies as st
from nibabel.affines import apply_affine
from scipy.ndimage import center_of_mass

from srzoo.geometry.grid import Grid
from srzoo.geometry.resampling import resample
from srzoo.geometry.transforms import RigidTransform

LANDMARK = np.array([1.3, -2.1, 0.8])
ROTATIONS = st.tuples(*[st.floats(-100, 100)] * 3)
VOXEL_SIZES = st.tuples(*[st.floats(0.9, 2)] * 3)


def make_grid(rotation_vector, voxel_size):
    """Return a rotated grid of about 36 mm around the origin."""
    grid = Grid((36, 36, 36), RigidTransform(translation=[-17.5] * 3).matrix)
    return grid.with_voxel_size(voxel_size).transform(RigidTransform(rotation_vector))


def draw_blob(grid):
    points = apply_affine(grid.affine, np.moveaxis(np.indices(grid.shape), 0, -1))
    return np.exp(-np.square(points - LANDMARK).sum(axis=-1) / 18).astype(np.float32)


def locate_blob(voxels, grid):
    return apply_affine(grid.affine, center_of_mass(np.square(voxels)))


def to_itk(voxels, grid):
    image = sitk.GetImageFromArray(voxels.T)
    image.SetSpacing(grid.voxel_size.tolist())
    image.SetOrigin(grid.affine[:3, 3].tolist())
    image.SetDirection((grid.affine[:3, :3] / grid.voxel_size).ravel().tolist())
    return image


@settings(max_examples=20)
@given(ROTATIONS, VOXEL_SIZES, ROTATIONS, VOXEL_SIZES, st.sampled_from(["linear", "spline"]))
def test_resample_keeps_landmark_as_simpleitk_does(rotation, size, new_rotation, new_size, kernel):
    source, target = make_grid(rotation, size), make_grid(new_rotation, new_size)
    voxels = draw_blob(source)
    template = to_itk(np.zeros(target.shape), target)
    interpolator = sitk.sitkLinear if kernel == "linear" else sitk.sitkBSpline
    image = sitk.Resample(to_itk(voxels, source), template, sitk.Transform(), interpolator)
    expected = sitk.GetArrayFromImage(image).T
    is_inside = expected != 0  # Outside `source`, SimpleITK gives 0 and `resample` mirrors.
    position = locate_blob(resample(voxels, source, target, kernel) * is_inside, target)
    assert np.linalg.norm(position - locate_blob(expected, target)) < 0.1
    assert np.linalg.norm(position - LANDMARK) < 0.1
    unfiltered = resample(voxels, source, target, kernel, antialias=False)
    np.testing.assert_allclose(unfiltered * is_inside, expected, atol=1e-3)


@pytest.mark.parametrize("kernel", ["nearest", "linear", "cubic", "spline"])
def test_resample_to_grid_rotated_by_90_degrees_rotates_voxels(kernel):
    voxels = np.random.default_rng(0).random((5, 5, 3), np.float32)
    source = Grid.from_shape(voxels.shape)
    target = source.transform(RigidTransform((0, 0, 90), centre=(2, 2, 1)))
    actual = resample(voxels, source, target, kernel)
    np.testing.assert_allclose(actual, np.rot90(voxels, -1), atol=2e-3)


def test_resample_filters_detail_that_a_coarser_oblique_grid_would_alias():
    source, target = make_grid((0, 0, 0), 1), make_grid((10, 20, 30), 3)
    stripes = np.broadcast_to(np.resize(np.float32([1, -1]), 36), source.shape)
    assert np.abs(resample(stripes, source, target, "spline")[4:8, 4:8, 4:8]).max() < 0.05


@pytest.mark.parametrize("rotation", [(0, 0, 0), (10, 20, 30)])
def test_resample_under_jit_matches_numpy(rotation):
    source, target = make_grid((0, 0, 0), 3), make_grid(rotation, (2, 3, 4))
    voxels = draw_blob(source)
    actual = jax.jit(lambda x: resample(x, source, target, "spline"))(voxels)
    np.testing.assert_allclose(actual, resample(voxels, source, target, "spline"), atol=1e-5)

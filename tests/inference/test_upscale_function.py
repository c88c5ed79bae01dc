"""`Model.make_upscale_function`, and the pipeline on device arrays."""

import logging

import jax
import jax.numpy as jnp
import nibabel as nib
import numpy as np
import pytest

import srzoo
from benchmarks.slice_profiles import simulate_slices
from srzoo.datasets.loading import read_sample
from srzoo.datasets.synthetic import generate_isotropic
from srzoo.inference import pipeline

PHANTOM = 900 * generate_isotropic(99).ground_truth.voxels[:20, :22, :20]
STACK = simulate_slices(PHANTOM, "flat-top", 4, 5)
THROUGH_PLANE = {"spacing": (1, 1, 5), "voxel_size": 1.0}


@pytest.fixture(scope="module")
def mri():
    return srzoo.load("mri")


@pytest.fixture(scope="module")
def small_model(make_random_model):
    return make_random_model("larmor", blocks=1, features=16, degradation="slices")


def assert_close(actual, expected):
    assert actual.shape == expected.shape
    np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-4 * np.ptp(expected))


def test_upscale_with_spacing_matches_image_with_that_affine(mri):
    expected = mri.upscale(nib.Nifti1Image(STACK, np.diag([1, 1, 5, 1])), voxel_size=1).dataobj
    np.testing.assert_array_equal(mri.upscale(STACK, **THROUGH_PLANE), expected)


@pytest.mark.parametrize(
    ("name", "array", "options"),
    [
        ("mri", STACK * (np.arange(22) > 5)[:, None], THROUGH_PLANE),
        ("mri", STACK.transpose(2, 0, 1) - 300, {"spacing": (5, 1.2, 0.8), "voxel_size": 0.9}),
        ("mri", STACK[..., 0], {}),
        ("spline", STACK, THROUGH_PLANE),
        ("zero-fill", STACK, {}),
    ],
    ids=["masked", "signed-both-steps", "single-slice", "spline", "zero-fill"],
)
def test_upscale_function_matches_upscale(name, array, options):
    model = srzoo.load(name)
    actual = model.make_upscale_function(array.shape, **options)(array)
    assert_close(actual, model.upscale(array, **options))


def test_upscale_function_takes_kspace_filter_from_metadata_or_by_name(mri):
    ground_truth = read_sample().ground_truth.voxels[64:192, 64:192]
    low_res = srzoo.degrade(ground_truth, 2, "scanner", "partial")
    result = mri.reconstruct(low_res)
    assert result.metadata.kspace_filter is not None
    function = mri.make_upscale_function(low_res.shape, metadata=result.metadata)
    assert_close(function(low_res), result.image)
    by_name = mri.make_upscale_function(low_res.shape, window="partial")(low_res)
    zero_filled = srzoo.load("zero-fill").upscale(low_res)
    assert srzoo.psnr(by_name, ground_truth) > srzoo.psnr(zero_filled, ground_truth)


@pytest.mark.parametrize("options", [THROUGH_PLANE, {}], ids=["through-plane", "in-plane"])
def test_upscale_function_gradient_satisfies_euler_identity(mri, options):
    """The pipeline is homogeneous of degree 1, so <gradient, x> equals the value."""
    array = STACK * (np.arange(22) > 5)[:, None]
    function = mri.make_upscale_function(array.shape, **options)
    weights = np.random.default_rng(0).random(jax.eval_shape(function, array).shape, np.float32)
    value, gradient = jax.value_and_grad(lambda x: jnp.vdot(function(x), weights))(array)
    assert np.isfinite(gradient).all()
    assert np.vdot(gradient, array) == pytest.approx(float(value), rel=1e-3)


def test_upscale_function_gradient_matches_finite_difference(small_model):
    array = STACK - 300  # Signed, so that nothing is clipped.
    function = small_model.make_upscale_function(array.shape, **THROUGH_PLANE)
    rng = np.random.default_rng(0)
    direction = rng.standard_normal(array.shape, np.float32)
    difference = function(array + direction / 2) - function(array - direction / 2)
    gradient = jax.grad(lambda x: jnp.vdot(function(x), difference))(array)
    assert np.vdot(gradient, direction) == pytest.approx(np.vdot(difference, difference), rel=0.01)


def test_upscale_function_under_vmap_and_export_matches_direct_call(small_model):
    function = small_model.make_upscale_function(STACK.shape, **THROUGH_PLANE)
    arrays = np.stack([STACK, STACK[::-1] - 100])
    expected = np.stack([function(array) for array in arrays])
    assert_close(jax.vmap(function)(arrays), expected)
    exported = jax.export.export(function, platforms=("cpu", "cuda"))(arrays[0])
    assert_close(jax.export.deserialize(exported.serialize()).call(arrays[0]), expected[0])


@pytest.mark.parametrize("options", [THROUGH_PLANE, {}], ids=["through-plane", "in-plane"])
def test_upscale_on_device_arrays_matches_host(mri, monkeypatch, options):
    array = STACK.copy()
    array[3, 4, 1] = np.nan
    expected = mri.upscale(array, **options)
    monkeypatch.setattr(pipeline, "move_to_accelerator", jnp.asarray)
    np.testing.assert_allclose(mri.upscale(array, **options), expected, atol=1e-4 * STACK.max())


def test_upscale_function_refuses_other_shapes(mri):
    with pytest.raises(srzoo.SrzooError, match=r"apply jax\.vmap"):
        mri.make_upscale_function((8, 8, 4, 2))
    with pytest.raises(srzoo.SrzooError, match=r"takes an array of \(8, 8\), not \(8, 9\)"):
        mri.make_upscale_function((8, 8))(np.ones((8, 9)))


def test_selector_saves_all_members_to_one_file(mri, tmp_path):
    mri.save(tmp_path / "mri.safetensors")
    loaded = srzoo.load(tmp_path / "mri.safetensors")
    for options in (THROUGH_PLANE, {}):
        np.testing.assert_array_equal(
            loaded.upscale(STACK, **options), mri.upscale(STACK, **options)
        )


def test_selector_names_the_member_whose_card_it_returns(mri, caplog):
    with caplog.at_level(logging.WARNING, "srzoo"):
        assert mri.card == mri.members["mri-kspace-x2"].card
    assert "mri.card is that of mri-kspace-x2" in caplog.text

import dataclasses
from pathlib import Path

import jax
import nibabel as nib
import numpy as np
import pytest
from flax.traverse_util import flatten_dict
from safetensors.numpy import save_file

import srzoo
from srzoo.operators.intensity import IntensityNormalisation
from srzoo.weights.migrations import FORMAT_VERSION

# Under `bd` no k-space filter is estimated, so the module receives the slices unchanged.
SMALL_FIELDS = {"blocks": 1, "stages": 1, "features": 12, "growth": 4, "degradation": "bd"}


@pytest.fixture(scope="module")
def model(make_random_model):
    return make_random_model("csn", **SMALL_FIELDS)


def test_upscale_equals_module_in_input_units(model, make_phantom):
    low_res = make_phantom() - 400
    offset, scale = IntensityNormalisation.estimate(low_res)
    batch = np.moveaxis(low_res - offset, 2, 0)[..., None] / scale
    high_res = jax.jit(model.module.apply)({"params": model.params}, batch)
    result = model.upscale(low_res)
    assert result.dtype == np.float32
    expected = offset + scale * np.moveaxis(high_res[..., 0], 0, 2)
    np.testing.assert_allclose(result, expected, atol=0.01)


@pytest.mark.parametrize("factor", [1e-12, 7.0, 1e12])
def test_upscale_is_equivariant_to_intensity_scaling(model, make_phantom, factor):
    np.testing.assert_allclose(
        model.upscale(make_phantom() * factor) / factor, model.upscale(make_phantom()), atol=0.01
    )


def test_upscale_processes_series_volumes_independently(model, make_phantom):
    series = np.stack([make_phantom(0), 50 * make_phantom(1)], axis=3)[..., None]
    high_res = model.upscale(series)
    assert high_res.shape == (64, 64, 3, 2, 1)
    np.testing.assert_array_equal(high_res[..., 1, 0], model.upscale(series[..., 1, 0]))


def test_upscale_accepts_single_slice_and_other_slice_axis(model, make_phantom):
    low_res = make_phantom()
    np.testing.assert_array_equal(
        model.upscale(low_res[..., 0]), model.upscale(low_res[..., :1])[..., 0]
    )
    transposed = model.upscale(np.moveaxis(low_res, 2, 0), axis=0)
    np.testing.assert_array_equal(transposed, np.moveaxis(model.upscale(low_res), 2, 0))


def test_upscale_takes_magnitude_of_complex_input(model, make_phantom):
    np.testing.assert_allclose(
        model.upscale(make_phantom() * (0.6 - 0.8j)), model.upscale(make_phantom()), atol=0.01
    )


def test_upscale_is_negative_only_for_signed_input(model, make_phantom):
    assert model.upscale(make_phantom()).min() == 0
    assert model.upscale(make_phantom() - 400).min() < -100


def test_upscale_preserves_empty_slices(model, make_phantom):
    low_res = make_phantom()
    low_res[..., 1] = 0
    assert not model.upscale(low_res)[..., 1].any()
    assert not model.upscale(np.zeros((32, 32))).any()


def test_upscale_does_not_spread_nan(model, make_phantom):
    low_res = make_phantom()
    low_res[5, 6, 0], low_res[..., 2] = np.nan, np.nan
    expected = np.isnan(low_res).repeat(2, 0).repeat(2, 1)
    np.testing.assert_array_equal(~np.isfinite(model.upscale(low_res)), expected)


def test_upscale_confines_outlier_voxel_to_its_slice(model, make_phantom):
    low_res = make_phantom(shape=(32, 32, 16))
    expected = model.upscale(low_res)
    low_res[9, 9, 0] = 1e9
    np.testing.assert_allclose(
        model.upscale(low_res)[..., 1:], expected[..., 1:], atol=0.01 * expected.max()
    )


def test_upscale_ensemble_commutes_with_flips_and_rotations(model, make_phantom):
    low_res = make_phantom()
    rotated = model.upscale(np.rot90(low_res[::-1]), ensemble=True)
    np.testing.assert_allclose(
        rotated, np.rot90(model.upscale(low_res, ensemble="+")[::-1]), atol=0.01
    )
    assert np.abs(rotated - model.upscale(np.rot90(low_res[::-1]))).max() > 1


def test_upscale_rejects_inversion_ensemble_for_scan_model(model):
    with pytest.raises(srzoo.SrzooError, match="photo models"):
        model.upscale(np.ones((8, 8)), ensemble="++")


@pytest.mark.parametrize("slice_count", [1, 4, 6])
def test_upscale_with_multichannel_model_accepts_any_slice_count(
    make_random_model, make_phantom, slice_count
):
    model = make_random_model("csn", **SMALL_FIELDS, channels=4)
    low_res = make_phantom(shape=(16, 16, slice_count)) - 400
    offset, scale = IntensityNormalisation.estimate(low_res)
    # Groups of four adjacent slices. The last group is padded by mirroring.
    groups = {1: [[0, 0, 0, 0]], 4: [[0, 1, 2, 3]], 6: [[0, 1, 2, 3], [4, 5, 5, 4]]}[slice_count]
    batch = np.stack([(low_res[..., group] - offset) / scale for group in groups])
    high_res = np.concatenate(jax.jit(model.module.apply)({"params": model.params}, batch), axis=2)
    expected = offset + scale * high_res[..., :slice_count]
    np.testing.assert_allclose(model.upscale(low_res), expected, atol=0.01)


@pytest.mark.parametrize("image_cls", [nib.Nifti1Image, nib.Nifti2Image, nib.MGHImage])
def test_upscale_returns_image_of_input_class(model, make_phantom, image_cls):
    affine = np.diag([-2, 2, 5, 1.0])
    result = model.upscale(image_cls(make_phantom(), affine))
    assert type(result) is image_cls
    np.testing.assert_allclose(
        result.affine[:3], [[-1, 0, 0, 0.5], [0, 1, 0, -0.5], [0, 0, 5, 0]], atol=1e-5
    )
    np.testing.assert_array_equal(result.get_fdata(), model.upscale(make_phantom()))


def test_upscale_uses_affine_modified_in_memory(model, make_phantom):
    image = nib.Nifti1Image(make_phantom(), np.eye(4))
    image.affine[2, 3] = 30
    assert model.upscale(image).affine[2, 3] == 30


def test_save_preserves_fortran_ordered_weights(model, tmp_path):
    params = jax.tree.map(np.asfortranarray, model.params)
    srzoo.Model(model.module, params, model.card).save(tmp_path / "a.safetensors")
    jax.tree.map(
        np.testing.assert_array_equal, srzoo.load(tmp_path / "a.safetensors").params, params
    )


@pytest.mark.parametrize(
    ("edit_card", "expected_message"),
    [
        (lambda card: "null", "not written by srzoo"),
        (
            lambda card: card.replace(f'"format": {FORMAT_VERSION}', '"format": 99'),
            "format version 99",
        ),
        (lambda card: card.replace('"csn"', '"unheard-of"'), "Unknown model"),
        (lambda card: card, "do not fit"),
    ],
)
def test_load_rejects_foreign_or_newer_weights_file(model, tmp_path, edit_card, expected_message):
    path = tmp_path / "a.safetensors"
    save_file({"w": np.ones(3)}, path, metadata={"srzoo": edit_card(model.card.to_json())})
    with pytest.raises(srzoo.SrzooError, match=expected_message):
        srzoo.load(path)


class TensorStub:
    """A stub of a PyTorch tensor."""

    detach = None

    def __array__(self, dtype=None, copy=None):
        return np.ones((2, 3, 8, 8))


@pytest.mark.parametrize(
    ("image", "expected_message"),
    [
        (np.ones((4, 1, 8, 8)), "height, width, slices"),
        (np.ones((1, 8, 8)), "axis="),
        (TensorStub(), "height, width, slices"),
        ([np.ones((8, 8))] * 3, "numpy.stack"),
        ("scan.nii", "nibabel.load"),
        (Path("scan.nii"), "nibabel.load"),
    ],
)
def test_upscale_rejects_ambiguous_input_with_hint(model, image, expected_message):
    with pytest.raises(srzoo.SrzooError, match=expected_message):
        model.upscale(image)


def test_upscale_preserves_mask_of_masked_array(model, make_phantom):
    low_res = make_phantom()
    low_res[4:8, 4:8] = 1e9
    high_res = model.upscale(np.ma.masked_greater(low_res, 1e8))
    np.testing.assert_array_equal(high_res.mask, (low_res > 1e8).repeat(2, 0).repeat(2, 1))
    np.testing.assert_array_equal(
        high_res.filled(np.nan), model.upscale(np.where(low_res > 1e8, np.nan, low_res))
    )


@pytest.mark.parametrize(
    "corrupt", [lambda x: x[:-5000] + bytes(4096) + x[-904:], lambda x: x.replace(b"0.1", b"0.2")]
)
def test_load_rejects_modified_weights_or_card(model, tmp_path, corrupt):
    model.save(path := tmp_path / "a.safetensors")
    path.write_bytes(corrupt(path.read_bytes()))
    with pytest.raises(srzoo.SrzooError, match="does not match its SHA-256 checksum"):
        srzoo.load(path)


@pytest.mark.parametrize(
    ("value", "fields", "expected_message"),
    [
        (np.nan, {}, "not finite"),
        (1, {"blocks": 10**6}, "do not fit"),
        (1, {"channels": 10**9}, "do not fit"),
    ],
)
def test_load_validates_file_without_checksum(model, tmp_path, value, fields, expected_message):
    tensors = {name: value * x for name, x in flatten_dict(model.params, sep="/").items()}
    card = dataclasses.replace(model.card, fields=model.card.fields | fields)
    save_file(tensors, path := tmp_path / "a.safetensors", metadata={"srzoo": card.to_json()})
    with pytest.raises(srzoo.SrzooError, match=expected_message):
        srzoo.load(path)

"""The contract of every registered architecture. A new one needs an entry in PARAMETER_COUNTS."""

import jax
import nibabel as nib
import numpy as np
import pytest
from PIL import Image

import srzoo
from srzoo.datasets.loading import read_sample
from srzoo.layers.compiler import tracing_for
from srzoo.models.registry import get_fields
from srzoo.models.tracing import compute_cost, make_dummy_inputs
from srzoo.operators.intensity import IntensityNormalisation
from srzoo.operators.preprocessing import Preprocessing
from srzoo.runtime import compilation, runner, tiling
from srzoo.runtime.compilation import exceeds_halo
from srzoo.runtime.state import RUNTIME

PARAMETER_COUNTS = {
    "csn": [
        ({}, 13_646_593),
        ({"scale": 3}, 16_596_993),
        ({"scale": 4}, 16_006_913),
        ({"blocks": 1}, 6_169_345),
        ({"blocks": 2}, 8_661_761),
        ({"blocks": 3}, 11_154_177),
        ({"stages": 1}, 6_563_329),
        ({"stages": 2}, 8_924_417),
        ({"stages": 3}, 11_285_505),
    ],
    "csn-small": [({}, 395_521)],
    "fc2n": [
        ({"channels": 3}, 9_822_932),
        ({"channels": 3, "scale": 3}, 9_869_172),
        ({"channels": 3, "scale": 4}, 9_859_924),
        ({"channels": 3, "scale": 8}, 9_896_916),
    ],
    "fc2n-light": [
        ({"channels": 3}, 1_277_008),
        ({"channels": 3, "scale": 3}, 1_323_248),
        ({"channels": 3, "scale": 4}, 1_314_000),
    ],
    "csn-c96": [({}, 14_084_448)],
    "csn-baseline": [({}, 13_643_521)],
    "csn-sp": [({}, 13_646_593)],
    # The paper's Table II prints the next four 3 lower, which no wiring of these widths gives.
    "csn-r3r3": [({}, 13_647_617)],
    "csn-d3d3": [({}, 13_645_569)],
    "csn-r3d5": [({}, 22_035_201)],
    "csn-r5d3": [({}, 22_035_201)],
    "csn-r3r5": [({}, 22_036_225)],
    "csn-d3d5": [({}, 22_034_177)],
    "srcnn": [({}, 24_513)],
    "vdsr": [({}, 665_921)],
    "edsr": [({}, 40_720_385)],
    "edsr-c96": [({}, 41_158_240)],
    "edsr-baseline": [({}, 1_367_553)],
    "rdn": [({}, 22_121_089)],
    "cmscn": [({}, pytest.approx(4.3e6, rel=0.02))],
    "fscwrn": [({}, pytest.approx(3.5e6, rel=0.02))],
    "rcan": [({"channels": 3}, 15_444_643), ({"channels": 3, "scale": 4}, 15_592_355)],
    "swinir": [({"channels": 3}, 11_752_487), ({"channels": 3, "scale": 4}, 11_900_199)],
    "swinir-light": [({"channels": 3}, 910_152), ({"channels": 3, "scale": 4}, 929_628)],
    "rlfn": [({"channels": 3}, 526_856), ({"channels": 3, "scale": 4}, 543_740)],
    "larmor": [({}, 625_536)],
}
SMALL_FIELDS = {"blocks": 1, "stages": 1, "groups": 1, "modules": 1, "layers": 2}
SMALL_FIELDS |= {"features": 6, "growth": 3, "expansion": 2, "heads": 2}

NAMES = srzoo.list_models(pretrained=False)
ONE_NAME_PER_CLASS = list({type(srzoo.create(name)): name for name in NAMES}.values())


def get_small_fields(name, **overrides):
    defaults = get_fields(srzoo.create(name))
    return {
        field: value for field, value in (SMALL_FIELDS | overrides).items() if field in defaults
    }


def assert_tiled_matches_untiled(model, low_res, monkeypatch):
    if not model.module.halo:
        return
    low_res = np.tile(low_res, (1, 1 + model.module.halo // 12, 1))
    untiled = model.upscale(low_res)
    monkeypatch.setattr(tiling, "TILE_SIZE", 8)
    monkeypatch.setattr(compilation, "EXACT_SHAPE_COUNT", 0)
    assert len(tiling.plan_tiles((1, *low_res.shape[:2]), model.module.halo, 1, 1)[1].ranges) > 1
    np.testing.assert_allclose(model.upscale(low_res), untiled, atol=1e-5 * untiled.max())


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.slow
def test_architecture_parameter_count_training_saving_tiling_and_bfloat16(
    make_random_model, make_phantom, tmp_path, monkeypatch, name
):
    for fields, count in PARAMETER_COUNTS[name]:
        assert compute_cost(srzoo.create(name, **fields)).parameters == count, fields

    model = make_random_model(name, **get_small_fields(name, scale=2 + NAMES.index(name) % 3))
    module, ground_truth = model.module, make_phantom(shape=(12, 12, 1)) / 900
    low_res, ground_truth = (
        x[None].repeat(module.channels, 3)
        for x in (srzoo.degrade(ground_truth, module.scale), ground_truth)
    )

    @jax.jit
    @jax.value_and_grad
    def compute_loss_and_gradient(params):
        return abs(module.apply({"params": params}, low_res) - ground_truth).mean()

    params, losses = model.params, []
    for _ in range(20):
        loss, gradient = jax.device_get(compute_loss_and_gradient(params))
        params = jax.tree.map(lambda value, grad: value - 2e-3 * np.sign(grad), params, gradient)
        losses.append(loss)
    assert losses[-1] < 0.9 * losses[0]

    trained, scan = srzoo.Model(module, params, model.card), make_phantom(shape=(73, 71, 4))
    trained.save(path := tmp_path / "model.safetensors")
    expected = trained.upscale(scan)
    np.testing.assert_array_equal(srzoo.load(path).upscale(scan), expected)
    with tracing_for("gpu"):
        bfloat16_model = srzoo.load(path, precision="bfloat16")
    actual = bfloat16_model.upscale(scan)
    assert 0 < np.abs(actual - expected).max() < 0.05 * expected.max()
    assert_tiled_matches_untiled(trained, scan, monkeypatch)


@pytest.mark.parametrize("name", ["csn", "larmor"])
@pytest.mark.parametrize("scale", [2, 3, 4])
@pytest.mark.slow
def test_upscale_tiled_matches_untiled_at_every_scale(
    make_random_model, make_phantom, monkeypatch, name, scale
):
    model = make_random_model(name, **get_small_fields(name, scale=scale, features=52, growth=16))
    assert_tiled_matches_untiled(model, make_phantom(shape=(73, 59, 2)), monkeypatch)


@pytest.mark.parametrize("name", ONE_NAME_PER_CLASS)
@pytest.mark.slow
def test_upscale_sharded_and_padded_matches_unsharded(
    make_random_model, make_phantom, monkeypatch, name
):
    model = make_random_model(name, **get_small_fields(name, scale=4, features=32, growth=16))
    low_res = make_phantom(shape=(43, 21, 1))
    monkeypatch.setattr(runner, "get_idle_core_count", lambda: 1)
    unsharded = model.upscale(low_res)
    monkeypatch.setattr(runner, "get_idle_core_count", lambda: 2)
    monkeypatch.setattr(compilation, "EXACT_SHAPE_COUNT", 0)
    np.testing.assert_allclose(model.upscale(low_res), unsharded, atol=2e-5 * unsharded.max())
    if jax.default_backend() == "cpu" and model.module.is_convolutional:
        assert any(key.module == model.module and key.is_sharded for key in RUNTIME.executables)


@pytest.mark.parametrize(("scale", "giga_multiply_adds"), [(2, 294.0), (3, 135.8), (4, 82.6)])
def test_compute_cost_matches_the_fc2n_paper(scale, giga_multiply_adds):
    per_pixel = compute_cost(srzoo.create("fc2n-light", channels=3, scale=scale)).multiply_adds
    assert per_pixel * 1280 * 720 / scale**2 / 1e9 == pytest.approx(giga_multiply_adds, abs=0.06)


@pytest.mark.parametrize("name", ["csn", "fc2n", "cmscn", "larmor"])
@pytest.mark.slow
def test_architecture_is_a_pure_linen_module(name):
    module = srzoo.create(name, **get_small_fields(name, scale=3))
    low_res = np.random.default_rng(0).random((2, 1, 5, 6, 1), np.float32)
    variables = jax.jit(module.init)(jax.random.key(0), low_res[0])
    assert list(variables) == ["params"]

    def compute_loss(variables):
        high_res = jax.vmap(module.apply, (None, 0))(variables, low_res)
        assert high_res.shape == (2, 1, 15, 18, 1)
        return (high_res**2).mean()

    gradients = jax.tree.leaves(jax.jit(jax.grad(compute_loss))(variables))
    for gradient in gradients:
        assert np.isfinite(gradient).all()
        assert gradient.any()


@pytest.mark.parametrize("name", ONE_NAME_PER_CLASS)
def test_architecture_halo_bounds_its_receptive_field(make_random_model, monkeypatch, name):
    model = make_random_model(name, **get_small_fields(name, scale=4, blocks=2))
    halo, rng = model.module.halo, np.random.default_rng(0)
    if halo is None:
        monkeypatch.setattr(type(model.module), "halo", 16)
        assert exceeds_halo(model.module, model.params)
        return
    size = model.module.get_valid_size(2 * halo + 5)
    inputs = jax.tree.map(
        lambda x: rng.random(x.shape, np.float32), make_dummy_inputs(model.module, size)
    )

    def sum_centre_block(inputs):
        high_res = model.module.apply({"params": model.params}, *inputs, method="refine")
        block = slice(size // 2 * 4, size // 2 * 4 + 4)
        return high_res[0, block, block].sum()

    for gradient in jax.tree.leaves(jax.jit(jax.grad(sum_centre_block))(inputs)):
        offsets = np.argwhere(gradient[0].any(axis=-1)) // (gradient.shape[1] // size) - size // 2
        assert np.abs(offsets).max(initial=0) <= halo


@pytest.mark.parametrize("name", ["rcan", "rlfn", "swinir", "edsr"])
@pytest.mark.slow
def test_upscale_matches_apply_for_several_sizes_in_one_process(make_random_model, name):
    model, rng = make_random_model(name, **get_small_fields(name)), np.random.default_rng(0)
    for shape in [(16, 24), (3, 5), (19, 17)]:
        low_res = rng.standard_normal((*shape, 1), np.float32)
        normalisation = IntensityNormalisation.estimate(low_res)
        output = jax.jit(model.module.apply)(
            {"params": model.params}, normalisation.normalise(low_res)[None]
        )
        expected = normalisation.denormalise(np.array(output[0]))
        np.testing.assert_allclose(model.upscale(low_res), expected, atol=1e-4 * np.ptp(expected))


@pytest.mark.parametrize(
    "name", [name for name in ONE_NAME_PER_CLASS if srzoo.create(name).channels == 1] + ["edsr"]
)
@pytest.mark.slow
def test_architecture_is_data_consistent_through_plane(
    make_random_model, make_phantom, monkeypatch, name
):
    # Random weights undershoot far, and the lower limit applies after data consistency.
    monkeypatch.setattr(Preprocessing, "get_limits", lambda *_: (-np.inf, None))
    model = make_random_model(name, **get_small_fields(name, degradation="slices"))
    low_res = make_phantom(shape=(9, 9, 5)) - 300
    image = nib.Nifti1Image(low_res, np.diag([1, 1, 3, 1]))
    # `degrade` simulates slices as thick as their spacing, and `upscale` assumes thinner ones.
    high_res = model.upscale(image, voxel_size=1, slice_thickness=3).get_fdata()
    np.testing.assert_allclose(
        srzoo.degrade(high_res, 3, "slices"), low_res, atol=0.01 * np.abs(high_res).max()
    )


@pytest.mark.parametrize("skip", ["nearest", "bilinear", "bicubic", "none"])
def test_csn_with_zero_params_equals_its_external_skip(make_random_model, make_phantom, skip):
    model, low_res = (
        make_random_model("csn", **get_small_fields("csn", skip=skip)),
        make_phantom(shape=(9, 9, 1))[..., 0],
    )
    zero_model = srzoo.Model(model.module, jax.tree.map(np.zeros_like, model.params), model.card)
    expected = np.zeros((18, 18))
    if skip != "none":
        expected = np.asarray(
            Image.fromarray(low_res).resize((18, 18), Image.Resampling[skip.upper()])
        )
    np.testing.assert_allclose(
        zero_model.upscale(low_res)[4:-4, 4:-4], expected[4:-4, 4:-4], atol=0.01
    )


def test_compute_cost_counts_swinir_attention():
    """Each pixel is multiplied with the 64 of its window twice: as keys, and as values."""
    layer = (3 + 1 + 2 + 2) * 60 * 60 + 2 * 64 * 60
    convolutions = 9 * 60 * (3 + 5 * 60 + 12)
    cost = compute_cost(srzoo.create("swinir-light", channels=3))
    assert cost.multiply_adds == 24 * layer + convolutions


def test_fc2n_variants_drop_the_scalars_and_then_the_concatenations():
    learned, fixed, residual = (
        compute_cost(srzoo.create("fc2n-light", joins=joins)).parameters
        for joins in ("learned", "fixed", "residual")
    )
    assert learned - fixed == 2 * (16 + 4) + 5
    assert fixed - residual == 16 * (64 * 32 + 32) + 4 * 32 * 32


def test_nlm_psnr_exceeds_bicubic_and_preserves_block_means():
    ground_truth = read_sample().ground_truth.voxels[64:192, 64:192, 0]
    low_res = srzoo.degrade(ground_truth, 2, "bd")
    high_res = srzoo.load("nlm").upscale(low_res)
    assert (
        srzoo.psnr(high_res, ground_truth)
        > srzoo.psnr(srzoo.load("bicubic").upscale(low_res), ground_truth) + 0.5
    )
    np.testing.assert_allclose(
        high_res.reshape(64, 2, 64, 2).mean(axis=(1, 3))[low_res > 20],
        low_res[low_res > 20],
        atol=0.5,
    )

"""Most of these tests need PyTorch, spandrel and torchsr, which `make test-slow` installs."""

import numpy as np
import pytest
from flax.traverse_util import flatten_dict
from PIL import Image
from safetensors.numpy import save_file

import srzoo


@pytest.fixture
def basicsr_path(tmp_path):
    """An EDSR of one block and 4 features at ×2, with BasicSR's keys."""
    layers = {"conv_first": (4, 3), "body.0.conv1": (4, 4), "body.0.conv2": (4, 4)}
    layers |= {"conv_after_body": (4, 4), "upsample.0": (16, 4), "conv_last": (3, 4)}
    rng, tensors = np.random.default_rng(0), {}
    for name, shape in layers.items():
        tensors[f"module.{name}.weight"] = rng.standard_normal((*shape, 3, 3), np.float32) / 6
        tensors[f"module.{name}.bias"] = rng.standard_normal(shape[0], np.float32)
    save_file(tensors, path := tmp_path / "basicsr.safetensors")
    return path


SMALL_EDSR = {"model": "edsr", "scale": 2, "blocks": 1, "features": 4}


def test_convert_output_supports_evaluation_upscaling_and_fine_tuning(
    run_command, basicsr_path, photo_directory, tmp_path
):
    converted_path = tmp_path / "converted.safetensors"
    assert (
        run_command(
            "convert", basicsr_path, converted_path, **SMALL_EDSR, normalisation="rgb-unit"
        )[0]
        == 0
    )
    assert "--overwrite" in run_command("convert", basicsr_path, converted_path, **SMALL_EDSR)[1]
    assert srzoo.evaluate(converted_path, photo_directory).conditions.protocol == "photo"
    assert (
        run_command(
            "upscale", photo_directory / "0000.png", tmp_path / "big.png", checkpoint=converted_path
        )[0]
        == 0
    )
    with Image.open(tmp_path / "big.png") as image:
        assert image.mode == "RGB"
        assert image.size == (82, 100)
    tuned = srzoo.train(
        init=converted_path, data=photo_directory, steps=2, patch_size=8, workdir=tmp_path / "run"
    )
    assert tuned.card.normalisation == "rgb-unit"
    before, after = (flatten_dict(model.params) for model in (srzoo.load(converted_path), tuned))
    assert 0 < max(np.abs(after[name] - before[name]).max() for name in before) < 1e-3


@pytest.mark.parametrize(
    ("overrides", "expected_message"),
    [
        ({"scale": 3}, "upsample.0.bias has the shape (16,), expected (36,)"),
        ({"scale": 4}, "it has no tensor upsample.2."),
        ({"blocks": 2}, "it has no tensor body.1.conv1."),
        ({"model": "rlfn"}, "it has no kernel conv_1.weight"),
        ({"model": "csn"}, "Choose from: edsr"),
    ],
)
def test_convert_error_names_mismatched_tensor(
    run_command, basicsr_path, tmp_path, overrides, expected_message
):
    status, output = run_command(
        "convert", basicsr_path, tmp_path / "x.safetensors", **SMALL_EDSR | overrides
    )
    assert status == 1
    assert expected_message in output
    assert not (tmp_path / "x.safetensors").exists()


def test_convert_accepts_rdn_configuration_a_in_edsr_pytorch_layout(run_command, tmp_path):
    shapes = {"SFENet1": (64, 3, 3, 3), "SFENet2": (64, 64, 3, 3)}
    for block in range(20):
        for layer in range(6):
            shapes[f"RDBs.{block}.convs.{layer}.conv.0"] = (32, 64 + 32 * layer, 3, 3)
        shapes[f"RDBs.{block}.LFF"] = (64, 256, 1, 1)
    shapes |= {"GFF.0": (64, 1280, 1, 1), "GFF.1": (64, 64, 3, 3)}
    shapes |= {"UPNet.0": (128, 64, 3, 3), "UPNet.2": (128, 32, 3, 3), "UPNet.4": (3, 32, 3, 3)}
    tensors = {f"{name}.weight": np.zeros(shape, "f4") for name, shape in shapes.items()}
    tensors |= {f"{name}.bias": np.arange(shape[0], dtype="f4") for name, shape in shapes.items()}
    save_file(tensors, input_path := tmp_path / "rdn_a.safetensors")
    output_path = tmp_path / "converted.safetensors"
    flags = {"model": "rdn", "scale": 4, "blocks": 20, "layers": 6, "growth": 32}
    assert run_command("convert", input_path, output_path, **flags)[0] == 0
    bias = srzoo.load(output_path).params["tail"]["step0"]["bias"]
    np.testing.assert_array_equal(bias[:32], np.arange(0, 128, 4))  # The first subpixel.


def test_load_keeps_upsampler_width_of_rdn_stored_without_that_field(make_random_model, tmp_path):
    model = make_random_model("rdn", blocks=1, layers=1, features=8, growth=4)
    del model.card.fields["upsampler_width"]
    model.save(path := tmp_path / "rdn.safetensors")
    loaded = srzoo.load(path)
    assert "upsampler_width" not in loaded.card.fields
    assert loaded.params["tail"]["output"]["kernel"].shape == (3, 3, 8, 1)


@pytest.mark.slow
@pytest.mark.parametrize(("scale", "expected_psnr"), [(2, 38.07), (4, 32.24)])
def test_convert_reproduces_published_rlfn_psnr_on_set5(real_data_directory, scale, expected_psnr):
    pytest.importorskip("torch")
    model = srzoo.convert(real_data_directory / f"weights/rlfn_x{scale}.pth", "rlfn", scale=scale)
    results = srzoo.evaluate(model, real_data_directory / f"photos/Set5/x{scale}/HR")
    assert results.methods["rlfn"].psnr == pytest.approx(expected_psnr, abs=0.02)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "scale", "fields"),
    [
        ("rcan", 4, {"groups": 2, "blocks": 2}),
        ("swinir", 4, {"groups": 1, "layers": 2}),
        ("swinir-light", 3, {"groups": 2, "layers": 2}),
        ("edsr", 3, {"blocks": 2}),
        ("rdn", 4, {"blocks": 2, "layers": 2}),
        ("rdn", 4, {"blocks": 2, "layers": 2, "growth": 32}),
        ("rdn", 3, {"blocks": 1, "layers": 1, "growth": 80}),
    ],
)
def test_convert_matches_reference_model_at_odd_size(name, scale, fields):
    torch = pytest.importorskip("torch")
    from benchmarks.reference_models import convert_reference_model, create_reference_model

    reference = create_reference_model(name, scale, **fields)
    low_res = np.random.default_rng(0).random((21, 27, 3), np.float32)
    with torch.no_grad():
        expected = (
            reference(torch.tensor(low_res).permute(2, 0, 1)[None])[0].permute(1, 2, 0).numpy()
        )
    actual = convert_reference_model(reference, name, scale, **fields).upscale(255 * low_res) / 255
    np.testing.assert_allclose(actual, expected.clip(0, 1), atol=1e-4 * np.ptp(expected))
    assert np.ptp(actual) > 0.01


@pytest.mark.slow
def test_convert_does_not_execute_pickled_code(tmp_path):
    torch = pytest.importorskip("torch")

    class PickledCall:
        def __reduce__(self):
            return open, (str(tmp_path / "executed"), "w")

    torch.save({"params": PickledCall()}, path := tmp_path / "weights.pth")
    with pytest.raises(srzoo.SrzooError, match="holds more than tensors"):
        srzoo.convert(path, "rlfn", scale=2)
    assert not (tmp_path / "executed").exists()

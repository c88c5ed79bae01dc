"""Training on photos, with a pixel loss and adversarially."""

import jax
import numpy as np
import pytest
from PIL import Image
from safetensors.numpy import save_file

import srzoo
from srzoo.progress import no_progress
from srzoo.runs.logs import read_metrics
from srzoo.training import adversarial
from srzoo.training.data import load_training_data
from srzoo.training.plan import make_training_plan
from srzoo.training.recipes import GAN_RECIPE
from srzoo.training.settings import TrainSettings
from srzoo.training.shards import Shards

MINIMAL_OPTIONS = {"model": "fc2n", "groups": 1, "blocks": 1, "features": 6, "expansion": 1}
MINIMAL_OPTIONS |= {"steps": 4, "batch_size": 2, "patch_size": 8}


@pytest.fixture(scope="module")
def photo_run_directory(photo_directory, tmp_path_factory):
    workdir = tmp_path_factory.mktemp("run")
    srzoo.train(**MINIMAL_OPTIONS, data=photo_directory, workdir=workdir)
    return workdir


def test_train_on_photos_gives_rgb_model_with_paper_recipe(photo_run_directory):
    card = srzoo.load(photo_run_directory).card
    assert card.fields["channels"] == 3
    assert card.degradation == "bd"
    assert card.normalisation == "rgb-mean"
    assert card.recipe["inverts"]


@pytest.mark.parametrize(("model", "expected"), [("fc2n", "photo"), ("vdsr", "luma")])
def test_training_plan_selects_colour_or_luma_by_model(photo_directory, model, expected):
    settings = TrainSettings(model=model, data=(str(photo_directory),))
    plan = make_training_plan(settings, lambda _: {}, None)
    assert plan.degradation_config.preprocessing.name == expected


def test_sampler_inverts_both_images_of_half_the_pairs(tmp_path):
    for seed in range(3):
        rng = np.random.default_rng(seed)
        pixels = rng.integers([0, 10, 20], [40, 50, 60], (32, 32, 3), np.uint8)
        Image.fromarray(pixels).save(tmp_path / f"{seed}.png")
    settings, fields = TrainSettings.from_keywords(**MINIMAL_OPTIONS, data=tmp_path)
    plan = make_training_plan(settings, lambda _: fields, None)
    datasets = load_training_data(settings, plan, no_progress).datasets
    buffer = Shards(datasets, plan.sampler, 1e9).build_buffer(0)
    patches = jax.jit(plan.sampler.sample_patches)(buffer, 0, np.arange(400))
    low_res, ground_truth = (
        255 * plan.recipe.to_unit_range(images).mean(axis=(1, 2))
        for images in (patches.low_res, patches.ground_truth)
    )
    is_inverted = ground_truth[:, 0] > 128
    assert is_inverted.mean() == pytest.approx(0.5, abs=0.08)
    np.testing.assert_allclose(low_res, ground_truth, atol=2)
    expected = 255 - np.array([19.5, 29.5, 39.5])
    np.testing.assert_allclose(ground_truth[is_inverted].mean(axis=0), expected, atol=1)


def test_upscale_with_double_ensemble_commutes_with_inversion(photo_run_directory, photo_directory):
    model = srzoo.load(photo_run_directory)
    with Image.open(photo_directory / "0000.png") as image:
        low_res = np.asarray(image, np.float32)[:12, :12]
    high_res = model.upscale(low_res, ensemble="++")
    of_inverted = model.upscale(255 - low_res, ensemble="++")
    np.testing.assert_allclose(of_inverted, 255 - high_res, atol=1e-3)
    assert np.abs(high_res - model.upscale(low_res, ensemble="+")).max() > 1


def test_photo_model_accepts_photos_and_refuses_scans(
    run_command, photo_run_directory, photo_directory, scan_directory, tmp_path
):
    input_path, output_path = photo_directory / "0000.png", tmp_path / "out.png"
    flags = {"checkpoint": photo_run_directory}
    status, output = run_command("upscale", input_path, output_path, preview=True, **flags)
    assert status == 0, output
    with Image.open(output_path) as result, Image.open(input_path) as low_res:
        assert result.mode == "RGB"
        assert result.size == (82, 100)
        expected = srzoo.load(photo_run_directory).upscale(low_res)
        np.testing.assert_allclose(result, expected, atol=0.5)
    status, output = run_command("eval", data=photo_directory, out=tmp_path / "photos", **flags)
    assert status == 0, output

    scan_path = next(scan_directory.rglob("*.gz"))
    _, output = run_command("upscale", scan_path, tmp_path / "a.nii", **flags)
    assert "not an 8-bit image" in output
    _, output = run_command("eval", data=scan_directory, out=tmp_path / "scans", **flags)
    assert "is a photo model" in output


@pytest.fixture(scope="module")
def vgg_path(tmp_path_factory):
    """A file of random weights in VGG-16's layout, with four channels in each layer."""
    rng, tensors = np.random.default_rng(0), {}
    for index in (index for stage in adversarial.VGG_STAGES for index in stage):
        shape = (4, 4 if index else 3, 3, 3)
        tensors[f"features.{index}.weight"] = rng.normal(0, 0.3, shape).astype("f4")
        tensors[f"features.{index}.bias"] = np.full(4, 0.1, np.float32)
    save_file(tensors, path := tmp_path_factory.mktemp("vgg") / "vgg.safetensors")
    return path


@pytest.fixture(scope="module")
def discriminator_params():
    images = jax.ShapeDtypeStruct((1, 16, 16, 3), np.float32)
    return adversarial.Discriminator().lazy_init(jax.random.key(0), images)["params"]


def test_discriminator_has_published_parameter_count(discriminator_params):
    assert sum(leaf.size for leaf in jax.tree.leaves(discriminator_params)) == 635_009


def test_generator_losses_all_have_gradients(vgg_path, discriminator_params):
    prediction, ground_truth = np.random.default_rng(0).random((2, 1, 16, 16, 3), np.float32)
    vgg = adversarial.read_vgg(vgg_path)

    def compute_losses(prediction):
        return adversarial.compute_generator_losses(
            prediction, ground_truth, discriminator_params, vgg, GAN_RECIPE
        )

    gradients = jax.jit(jax.jacrev(compute_losses))(prediction)
    assert gradients.keys() == {"loss", *adversarial.LOSS_WEIGHTS}
    for name, gradient in gradients.items():
        assert np.isfinite(gradient).all(), name
        assert gradient.any(), name


@pytest.mark.slow
def test_adversarial_run_logs_loss_terms_and_resumes_exactly(
    photo_run_directory, photo_directory, vgg_path, tmp_path
):
    flags = MINIMAL_OPTIONS | {"init": photo_run_directory, "data": photo_directory}
    flags |= {"recipe": "gan", "vgg": vgg_path, "validate_every": 2}
    expected = srzoo.train(**flags, workdir=tmp_path / "uninterrupted")
    assert expected.card.step == 4
    row = read_metrics(tmp_path / "uninterrupted")[1]
    weighted_sum = sum(row[name] * weight for name, weight in adversarial.LOSS_WEIGHTS.items())
    assert row["loss"] == pytest.approx(weighted_sum, rel=1e-4)
    assert row["discriminator"] == pytest.approx(2 * np.log(2), abs=0.1)

    def interrupt_run(task, done, total, detail=""):
        if task == "Training" and done > 2:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        srzoo.train(**flags, workdir=tmp_path / "resumed", progress=interrupt_run)
    actual = srzoo.train(**flags, workdir=tmp_path / "resumed")
    jax.tree.map(np.testing.assert_array_equal, actual.params, expected.params)
    assert read_metrics(tmp_path / "resumed") == read_metrics(tmp_path / "uninterrupted")

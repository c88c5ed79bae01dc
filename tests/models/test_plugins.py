"""Any Linen module, and a plugin's losses and degradations."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import srzoo
from reliability.run_comparison import find_run_differences
from srzoo.geometry.arrays import pixel_shuffle
from srzoo.models import registry
from srzoo.models.network import STATE_KEY
from srzoo.models.tracing import compute_cost
from srzoo.operators.acquisitions import IN_PLANE
from srzoo.operators.intensity import IntensityNormalisation
from srzoo.runs.logs import read_metrics
from srzoo.runtime import tiling
from srzoo.training.losses import LOSSES


@pytest.fixture(autouse=True)
def unregister_plugins():
    yield
    for table in (registry.ARCHITECTURES, LOSSES, IN_PLANE):
        table.pop("mine", None)


class UNet(nn.Module):
    scale: int = 2
    widths: tuple[int, ...] = (4, 6)
    extra_blocks: int = 0

    @nn.compact
    def __call__(self, x, train: bool):
        skips = []
        for width in self.widths:
            skips.append(x)
            x = nn.Conv(width, (3, 3), 2)(x)
            x = nn.relu(nn.BatchNorm(use_running_average=not train, momentum=0.5)(x))
        x = nn.Dropout(0.2)(nn.Dense(5)(x), deterministic=False)
        for skip in reversed(skips):
            x = jnp.concatenate([skip, nn.ConvTranspose(3, (2, 2), (2, 2))(x)], axis=-1)
        return pixel_shuffle(nn.Conv(self.scale**2, (1, 1))(x), self.scale)


class SimulatedCrashError(Exception):
    pass


def test_adapted_u_net_trains_resumes_exactly_and_upscales_any_size(
    run_command, scan_directory, make_phantom, tmp_path
):
    def raise_after_step_4(task, done, total, detail=""):
        if task == "Training" and done > 4:
            raise SimulatedCrashError

    srzoo.register("mine", UNet())
    flags = {
        "model": "mine",
        "data": scan_directory,
        "steps": 8,
        "patch_size": 8,
        "validate_every": 4,
    }
    argv = ["train", "--widths", 3, 4, 5]
    assert run_command(*argv, **flags, workdir=tmp_path / "continuous")[0] == 0
    with pytest.raises(SimulatedCrashError):
        srzoo.train(
            **flags, widths=(3, 4, 5), workdir=tmp_path / "resumed", progress=raise_after_step_4
        )
    assert run_command(*argv, **flags, workdir=tmp_path / "resumed")[0] == 0
    assert not find_run_differences(tmp_path / "continuous", tmp_path / "resumed")

    srzoo.load(tmp_path / "continuous").save(path := tmp_path / "mine.safetensors")
    model = srzoo.load(path)
    assert model.module.widths == (3, 4, 5)
    assert model.params[STATE_KEY]["batch_stats"]["module"]["BatchNorm_0"]["mean"].all()
    for shape in [(3, 5, 1), (13, 30, 2)]:
        low_res = make_phantom(shape=shape)
        assert model.upscale(low_res).shape == (2 * shape[0], 2 * shape[1], shape[2])
    # Inference uses no dropout, and the stored batch statistics.
    low_res = make_phantom(shape=(16, 16, 1)) - 300
    normalisation = IntensityNormalisation.estimate(low_res)
    variables = {"params": model.params["module"]}
    variables["batch_stats"] = model.params[STATE_KEY]["batch_stats"]["module"]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(nn.Dropout, "__call__", lambda self, x, deterministic: x)
        output = UNet(widths=(3, 4, 5)).apply(
            variables, normalisation.normalise(low_res)[None], train=False
        )
    expected = normalisation.denormalise(np.array(output[0]))
    np.testing.assert_allclose(model.upscale(low_res), expected, atol=0.05)


def test_compute_cost_counts_strided_and_dense_layers():
    srzoo.register("mine", UNet(widths=(4,)))
    strided_multiply_adds = 9 * 4 + 4 * 5 + 4 * 5 * 3
    assert compute_cost(srzoo.create("mine")).multiply_adds == strided_multiply_adds / 4 + 4 * 4


def test_train_rejects_a_module_that_does_not_upsample(scan_directory, tmp_path):
    class Identity(nn.Module):
        scale: int = 2

        def __call__(self, x):
            return x

    srzoo.register("mine", Identity())
    with pytest.raises(srzoo.SrzooError, match=r"accepts no input size .* it maps the shape"):
        srzoo.train("mine", data=scan_directory, workdir=tmp_path)


def test_upscale_rejects_an_incorrect_halo_before_tiling(
    make_random_model, make_phantom, monkeypatch
):
    class GlobalPooling(srzoo.Network):
        halo = 1

        @nn.compact
        def refine(self, low, base):
            x = nn.Conv(4, (3, 3))(low)
            return pixel_shuffle(x * x.mean(axis=(1, 2), keepdims=True), 2)

    srzoo.register("mine", GlobalPooling())
    model = make_random_model("mine")
    for size in (9, 10, 11):  # From the third size on, built-in networks are padded.
        low_res = make_phantom(shape=(size, size, 1))
        normalisation = IntensityNormalisation.estimate(low_res)
        output = jax.jit(model.module.apply)(
            {"params": model.params}, normalisation.normalise(low_res)[None]
        )
        np.testing.assert_allclose(
            model.upscale(low_res), output[0].clip(0) * normalisation.scale, atol=0.01
        )
    monkeypatch.setattr(tiling, "TILE_SIZE", 8)
    with pytest.raises(srzoo.SrzooError, match="reads pixels beyond its halo"):
        model.upscale(make_phantom())


def test_train_uses_a_registered_loss_and_degradation(
    minimal_train_options, scan_directory, make_phantom, tmp_path
):
    srzoo.register_loss("mine", lambda prediction, ground_truth: 7 + 0 * prediction.mean())
    srzoo.register_degradation("mine", lambda image, scale: image[::scale, ::scale])
    np.testing.assert_array_equal(
        srzoo.degrade(make_phantom(), 2, "mine"), make_phantom()[::2, ::2]
    )
    srzoo.train(
        **minimal_train_options,
        data=scan_directory,
        loss="mine",
        degradation="mine",
        workdir=tmp_path,
    )
    assert {row["loss"] for row in read_metrics(tmp_path) if "loss" in row} == {7}
    assert srzoo.evaluate(tmp_path, scan_directory).conditions.degradation == "mine"
    del IN_PLANE["mine"]
    with pytest.raises(srzoo.SrzooError, match="--plugin"):
        srzoo.load(tmp_path)

import flax.linen as nn
import numpy as np
import pytest

import srzoo
from srzoo.geometry.arrays import pixel_shuffle
from srzoo.models import registry
from srzoo.runs.logs import read_metrics
from srzoo.runtime import tiling

PLUGIN = """
import flax.linen as nn
import srzoo


class Mine(nn.Module):
    scale: int = 2
    width: int = 4

    @nn.compact
    def __call__(self, low):
        base = low.repeat(self.scale, 1).repeat(self.scale, 2)
        return base + nn.Conv(1, (3, 3), name="output")(nn.Conv(self.width, (3, 3))(base))


srzoo.register("mine", Mine())
"""


@pytest.fixture
def unregister_model():
    """A function that removes the registered model, as a process restart would."""

    def unregister():
        registry.ARCHITECTURES.pop("mine", None)

    yield unregister
    unregister()


def test_plugin_linen_module_trains_and_upscales(
    run_command, unregister_model, scan_directory, tmp_path
):
    (plugin := tmp_path / "mine.py").write_text(PLUGIN)
    workdir, scan = tmp_path / "run", next(scan_directory.rglob("*.gz"))
    flags = {
        "model": "mine",
        "width": 6,
        "scale": 3,
        "steps": 150,
        "patch_size": 8,
        "data": scan_directory,
    }
    assert run_command("train", **flags, workdir=workdir, plugin=plugin)[0] == 0
    model = srzoo.load(workdir)
    assert model.params["module"]["Conv_0"]["kernel"].shape == (3, 3, 1, 6)
    losses = [row["loss"] for row in read_metrics(workdir) if "loss" in row]
    assert sum(losses[-20:]) < 0.9 * sum(losses[:20])

    unregister_model()
    assert "--plugin" in run_command("upscale", scan, tmp_path / "out.nii", checkpoint=workdir)[1]
    assert (
        run_command("upscale", scan, tmp_path / "out.nii", checkpoint=workdir, plugin=plugin)[0]
        == 0
    )


@pytest.mark.parametrize("name", ["csn", "spline"])
def test_register_rejects_a_name_in_use(name):
    with pytest.raises(srzoo.SrzooError, match="already"):
        srzoo.register(name, srzoo.create("vdsr"))


class Strided(srzoo.Network):
    """A network with a stride of 4, and dropout during training."""

    @nn.compact
    def refine(self, low, base):
        assert low.shape[1] % 4 == low.shape[2] % 4 == 0
        assert min(low.shape[1:3]) >= 8
        x = nn.Conv(16, (3, 3))(nn.Conv(8, (4, 4), 4)(low))
        x = nn.Dropout(0.5, deterministic=not self.has_rng("dropout"))(x)
        return pixel_shuffle(nn.Conv(16 * self.scale**2, (1, 1))(x), 4 * self.scale)

    halo, size_multiple, least_size = 7, 4, 8


def test_upscale_meets_a_custom_networks_size_requirements(
    unregister_model, make_random_model, make_phantom, monkeypatch
):
    srzoo.register("mine", Strided())
    model = make_random_model("mine")
    for shape in [(3, 5, 1), (13, 30, 2), (16, 16, 1)]:
        assert model.upscale(make_phantom(shape=shape)).shape == (
            2 * shape[0],
            2 * shape[1],
            shape[2],
        )
    untiled = model.upscale(low_res := make_phantom(shape=(93, 71, 2)))
    monkeypatch.setattr(tiling, "TILE_SIZE", 8)
    np.testing.assert_allclose(model.upscale(low_res), untiled, atol=1e-5 * untiled.max())


def test_train_derives_the_dropout_key_from_the_seed(
    unregister_model, scan_directory, tmp_path, monkeypatch
):
    def train_and_read_losses(name):
        srzoo.train(
            "mine", data=scan_directory, steps=3, patch_size=8, workdir=tmp_path / name, loss="l2"
        )
        return [row["loss"] for row in read_metrics(tmp_path / name) if "loss" in row]

    srzoo.register("mine", Strided())
    with pytest.raises(srzoo.SrzooError, match=r"does not take --patch-size 9\. Use 12"):
        srzoo.train("mine", data=scan_directory, patch_size=9, workdir=tmp_path / "odd")
    losses = train_and_read_losses("a")
    assert train_and_read_losses("b") == losses
    monkeypatch.setattr(Strided, "has_rng", lambda *_: False)
    assert train_and_read_losses("c")[0] != losses[0]

import jax
import numpy as np
import pytest

import srzoo
from srzoo.runtime.devices import move_to_accelerator
from srzoo.runtime.state import RUNTIME

VOXELS = np.zeros((8, 8, 2), np.float32)


def test_move_to_accelerator_keeps_numpy_on_cpu(monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: "cpu")
    assert move_to_accelerator(VOXELS) is VOXELS


def test_move_to_accelerator_keeps_numpy_if_slice_needs_tiles(monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    voxels = np.zeros((513, 512, 1), np.float32)
    assert move_to_accelerator(voxels) is voxels


def test_move_to_accelerator_uses_devices_round_robin(monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    devices = {move_to_accelerator(VOXELS).device for _ in jax.local_devices()}
    assert devices == set(jax.local_devices())


def test_upscale_on_accelerator_path_matches_cpu(
    make_small_model, make_phantom, executables, monkeypatch
):
    low_res = make_phantom(shape=(32, 32, 16))
    expected = make_small_model().upscale(low_res)
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    executables.clear()
    np.testing.assert_allclose(make_small_model().upscale(low_res), expected, atol=0.01)


@pytest.mark.parametrize(("file_count", "slice_count"), [(1, 8), (4, 1)])
def test_evaluate_uses_every_local_device(
    make_small_model,
    make_phantom,
    write_nifti,
    executables,
    tmp_path,
    monkeypatch,
    file_count,
    slice_count,
):
    for index in range(file_count):
        write_nifti(tmp_path / f"{index}.nii", make_phantom(index, (32, 32, slice_count)))
    expected = srzoo.evaluate(make_small_model(), tmp_path).methods["csn"].psnr
    monkeypatch.setattr(RUNTIME, "cores_are_devices", False)  # As if the user had configured them.
    executables.clear()
    assert srzoo.evaluate(make_small_model(), tmp_path).methods["csn"].psnr == expected
    used_devices = set().union(*(key.sharding.device_set for key in executables))
    assert used_devices == set(jax.local_devices())

"""Configuration and selection of JAX devices."""

import contextlib
import os

import jax
import numpy as np

from srzoo.geometry import Array
from srzoo.parallel import get_core_count
from srzoo.runtime.state import RUNTIME
from srzoo.runtime.tiling import MAX_BATCH_PIXELS


def configure_cpu_devices() -> None:
    """Make each CPU core a JAX device, for data-parallel training and spatial sharding.

    This has no effect if the user has set a device count, or once JAX has initialised its backend.
    """
    xla_flags = os.environ.get("XLA_FLAGS", "")
    if jax.config.values["jax_num_cpu_devices"] < 0 and "platform_device_count" not in xla_flags:
        with contextlib.suppress(RuntimeError):
            jax.config.update("jax_num_cpu_devices", get_core_count())
            RUNTIME.cores_are_devices = True


def get_inference_devices() -> list[jax.Device]:
    """Return the local devices, or only the first if `configure_cpu_devices` created them.

    Threads on one CPU device use all cores too, and share one executable and one set of weights.
    """
    devices = jax.local_devices()
    return devices[:1] if RUNTIME.cores_are_devices and devices[0].platform == "cpu" else devices


def move_to_accelerator(voxels: Array) -> Array:
    """Put NumPy `voxels`, (height, width, ...), on the next local accelerator, round-robin.

    They stay on the host if there is no accelerator, or if one slice exceeds `MAX_BATCH_PIXELS`
    and so needs tiles. A JAX array is returned unchanged.
    """
    needs_tiles = voxels.shape[0] * voxels.shape[1] > MAX_BATCH_PIXELS
    if needs_tiles or not isinstance(voxels, np.ndarray) or jax.default_backend() == "cpu":
        return voxels
    devices = jax.local_devices()
    return jax.device_put(voxels, devices[next(RUNTIME.transfer_indices) % len(devices)])

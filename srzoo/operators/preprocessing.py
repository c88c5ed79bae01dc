"""How each scoring protocol prepares images: colour, rounding, clipping and borders."""

from typing import Literal

import numpy as np

from srzoo.geometry import Array, Volume, downsample_bicubic
from srzoo.operators.acquisitions import Acquisition, Degradation
from srzoo.operators.intensity import Normalisation

ProtocolName = Literal["scan", "photo", "luma"]

MIN_PLANE_SIZE = 11
"""The smallest plane that can be scored, in pixels: the size of SSIM's kernel."""


def compute_luma(image: np.ndarray) -> np.ndarray:
    """Return BT.601's studio-range Y of `image`, (height, width, 3) in 0..255. One channel is Y."""
    if image.shape[2] == 1:
        return image
    return 16 + image @ np.array([[65.481], [128.553], [24.966]]) / 255


def round_to_bytes(image: np.ndarray) -> np.ndarray:
    """Round `image` with halves up, as MATLAB does, and clip it to 0..255."""
    return np.clip(np.floor(image + 0.5), 0, 255)


class Preprocessing:
    """The preprocessing of scans, in their own units. The photo protocols override parts of it."""

    name: ProtocolName = "scan"
    normalisation: Normalisation = "percentile-99"
    degradation: Degradation = "kspace"
    """The default degradation."""
    channels: int | None = None
    """A photo's channel count. None for a scan, whose third axis indexes slices."""

    @property
    def is_for_photos(self) -> bool:
        return self.channels is not None

    def get_baselines(self, acquisition: Acquisition) -> tuple[str, ...]:
        """Return the names of the methods that are always scored under `acquisition`."""
        return acquisition.baselines[: 1 if self.is_for_photos else None]

    def get_border(self, scale: int) -> int:
        """Return the width in pixels of the unscored border at `scale`."""
        return scale if self.is_for_photos else 0

    def get_limits(self, low_res: Array) -> tuple[Array, Array]:
        """Return the minimum and maximum of a result for the float input `low_res`, or None."""
        if self.is_for_photos:
            return 0, 255
        return low_res.__array_namespace__().minimum(low_res.min(), 0), None

    def convert_channels(self, image: np.ndarray) -> np.ndarray:
        """Convert a file's `image`, (height, width, channels), to this protocol's channels."""
        return image

    def make_pair(
        self, acquisition: Acquisition, high_res: Volume, low_res: np.ndarray | None = None
    ) -> tuple[Volume, Volume]:
        """Return the float32 input and ground truth for `high_res` under `acquisition`.

        The input is simulated unless `low_res` provides it.
        """
        high_res = high_res.with_voxels(self._convert_ground_truth(high_res.voxels))
        high_res = acquisition.crop_to_multiple(high_res)
        voxels = (
            self._degrade(acquisition, high_res)
            if low_res is None
            else self.convert_channels(low_res)
        )
        low_res_grid = acquisition.get_low_res_grid(high_res.grid)
        return (
            high_res.with_voxels(voxels.astype(np.float32, copy=False), low_res_grid),
            high_res.with_voxels(high_res.voxels.astype(np.float32, copy=False)),
        )

    def _convert_ground_truth(self, image: np.ndarray) -> np.ndarray:
        return self.convert_channels(image)

    def _degrade(self, acquisition: Acquisition, high_res: Volume) -> np.ndarray:
        return acquisition.simulate_scan(high_res).voxels


class _PhotoPreprocessing(Preprocessing):
    """RGB in 8 bits, as in FC2N's tables."""

    name = "photo"
    normalisation = "rgb-mean"
    degradation = "bd"
    channels = 3

    def convert_channels(self, image: np.ndarray) -> np.ndarray:
        return np.broadcast_to(image, (*image.shape[:2], 3))

    def _degrade(self, acquisition: Acquisition, high_res: Volume) -> np.ndarray:
        if acquisition.name != "bd":
            return round_to_bytes(super()._degrade(acquisition, high_res))
        # MATLAB stores 8 bits after each axis. In float32 some halves would round the other way.
        image = high_res.voxels.astype(float)
        for axis in (0, 1):
            image = round_to_bytes(downsample_bicubic(image, acquisition.scale, (axis,)))
        return image


class _LumaPreprocessing(Preprocessing):
    """The rounded luma, resized in floating point, as in SRCNN's and VDSR's tables."""

    name = "luma"
    normalisation = "unit"
    degradation = "bd"
    channels = 1

    def convert_channels(self, image: np.ndarray) -> np.ndarray:
        return compute_luma(image)

    def _convert_ground_truth(self, image: np.ndarray) -> np.ndarray:
        return round_to_bytes(compute_luma(image)).astype(np.float32)


SCAN, PHOTO, LUMA = Preprocessing(), _PhotoPreprocessing(), _LumaPreprocessing()
PREPROCESSINGS: dict[str, Preprocessing] = {each.name: each for each in (SCAN, PHOTO, LUMA)}

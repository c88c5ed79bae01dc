"""In-plane super-resolution: a network on each slice, followed by data consistency."""

from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from srzoo.errors import SrzooError
from srzoo.estimation.filter_estimation import fit_kspace_weighting
from srzoo.geometry import PLANE_AXES, Array, Grid, from_batch, to_batch
from srzoo.inference.ensemble import average_over_symmetries
from srzoo.inference.options import UpscaleOptions
from srzoo.inference.problem import Metadata, Reconstruction
from srzoo.operators import (
    IntensityNormalisation,
    KSpaceFilter,
    crop_to_sampled_matrix,
    enforce_data_consistency,
    resize_mirrored,
)
from srzoo.operators.base import Composition, LinearOperator
from srzoo.operators.data_consistency import estimate_magnitude_weight
from srzoo.operators.kspace import KSpaceTruncation
from srzoo.progress import Progress
from srzoo.runtime.batching import map_chunked

if TYPE_CHECKING:
    from srzoo.inference.model import Model

KSPACE_DEGRADATIONS = ("kspace", "scanner")
"""The degradations whose input is a scanner's measurement."""


@dataclass(frozen=True)
class InPlaneStep:
    """Enlarges each slice by the scale of `model`, onto `grid`."""

    grid: Grid
    model: Model
    options: UpscaleOptions
    kspace_filter: KSpaceFilter | None

    def __call__(self, current: Reconstruction, progress: Progress) -> Reconstruction:
        low_res, channel_count = current.volume.voxels, self.model.preprocessing.channels
        if is_grey := channel_count == 3 != low_res.shape[2]:
            if low_res.shape[2] != 1:
                raise SrzooError(
                    f"{self.model.name} takes RGB photos, not {low_res.shape[2]} channels."
                )
            low_res = low_res.repeat(3, 2)
        high_res, metadata = self._upscale(low_res, current.metadata, progress)
        if self.options.ensemble == "++":
            high_res = (high_res + 255 - self._upscale(255 - low_res, metadata, progress)[0]) / 2
        high_res = high_res.mean(2, keepdims=True) if is_grey else high_res
        return replace(current.with_voxels(high_res, self.grid), metadata=metadata)

    def _upscale(
        self, low_res: Array, metadata: Metadata, progress: Progress
    ) -> tuple[Array, Metadata]:
        model, kspace_filter = self.model, self.kspace_filter
        normalisation = IntensityNormalisation.estimate(low_res, model.card.normalisation)
        batch = to_batch(normalisation.normalise(low_res), model.channels)
        # Other networks keep the measurement through their own `restore`.
        may_deviate = model.degradation == "scanner" or kspace_filter or model.removes_noise
        needs_consistency = model.degradation in KSPACE_DEGRADATIONS and may_deviate
        restores = not (needs_consistency or self.options.denoise)
        high_res = self._predict(batch, restores, progress)
        if needs_consistency and not self.options.denoise:
            operator: LinearOperator = KSpaceTruncation(model.scale)
            metadata = self._fit_weighting(high_res, batch, metadata)
            if kspace_filter and metadata.kspace_weighting:
                operator = Composition(operator, metadata.kspace_weighting)
            is_magnitude = estimate_magnitude_weight(low_res.min() / normalisation.scale)
            enforce = partial(enforce_data_consistency, operator, is_magnitude=is_magnitude)
            high_res = map_chunked(enforce, high_res, batch)
        return normalisation.denormalise(from_batch(high_res, low_res.shape[2])), metadata

    def _predict(self, batch: Array, restores: bool, progress: Progress) -> Array:
        predict = partial(self.model.apply_network, progress=progress, restores=restores)
        if self.options.ensemble:
            predict = partial(average_over_symmetries, predict, axes=PLANE_AXES, transposes=True)
        if not self.kspace_filter or self.model.degradation == "scanner":
            return predict(batch)
        # This network expects full sampling, so it gets the matrix that was really measured.
        crop = partial(crop_to_sampled_matrix, kspace_filter=self.kspace_filter, axes=PLANE_AXES)
        return _resize_batch(predict(map_chunked(crop, batch)), self.grid.shape[:2])

    def _fit_weighting(self, high_res: Array, batch: Array, metadata: Metadata) -> Metadata:
        """Measure the filter's gains on the host, once for a series: the metadata carries them."""
        if not self.kspace_filter or metadata.kspace_weighting or not batch.any():
            return metadata
        batches = _resize_batch(high_res, batch.shape[1:3]), batch
        sharp, low_res = (from_batch(np.asarray(x), len(batch) * batch.shape[3]) for x in batches)
        # Another network never got the filter's transition band, so it has a residual there anyway.
        weighting = fit_kspace_weighting(sharp, low_res, self.model.degradation == "scanner")
        return replace(metadata, kspace_weighting=weighting)


def _resize_batch(batch: Array, size: tuple[int, ...]) -> Array:
    return map_chunked(partial(resize_mirrored, shape=size, axes=PLANE_AXES), batch)

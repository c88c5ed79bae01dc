"""Through-plane super-resolution: a linear estimate, a network, and data consistency."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from operator import methodcaller
from typing import TYPE_CHECKING

import jax
import numpy as np

from srzoo.geometry import Array, Grid, ImageType, resample
from srzoo.inference.ensemble import average_over_symmetries
from srzoo.inference.problem import Reconstruction
from srzoo.inference.references import Reference
from srzoo.models.features import (
    compute_reference_features,
    gather_plane_features,
)
from srzoo.operators import (
    SPACING_RANGE,
    IntensityNormalisation,
    ThickSlices,
    enforce_data_consistency,
)
from srzoo.progress import Progress
from srzoo.runtime.batching import map_planes

if TYPE_CHECKING:
    from srzoo.inference.model import Model

MAX_AXIS_LENGTH = 4096
"""In voxels along the slice axis. The pseudo-inverse takes its square in memory."""
AVERAGED_ERROR_RATIO = 0.92
"""The error of the mean of two orientations over that which the network predicts for one, as
calibrated on the validation scans."""


@dataclass(frozen=True)
class ThroughPlaneStep:
    """Turns `slices` into the thinner ones of `grid`, whose pixels they already have."""

    grid: Grid
    model: Model
    slices: ThickSlices
    references: Sequence[Reference]
    is_ensemble: bool

    @cached_property
    def working_grid(self) -> Grid:
        """Where the network runs: the nearest to `grid` with voxels and a ratio as in training."""
        *pixel_size, requested = self.grid.voxel_size
        size = min(pixel_size[axis] for axis in self._plane_axes)
        step = size if requested > 1.5 * size else requested
        return self.grid.resize_axis(2, max(step, self.slices.spacing / SPACING_RANGE[1]))

    @cached_property
    def _plane_axes(self) -> list[int]:
        """The axes that span a plane with the slice axis. A single slice has only one."""
        sizes, axes = self.grid.voxel_size, [a for a in (0, 1) if self.grid.shape[a] > 1] or [0]
        return [axis for axis in axes if sizes[axis] <= 2.1 * sizes[axes].min()]

    @cached_property
    def _reference_volumes(self) -> list[tuple[np.ndarray, np.ndarray]]:
        """Each reference on the working grid, with its coverage. A series shares them."""
        return [reference.resample_to(self.working_grid) for reference in self.references]

    def __call__(self, current: Reconstruction, progress: Progress) -> Reconstruction:
        normalisation = IntensityNormalisation.estimate(current.volume.voxels)
        low_res = normalisation.normalise(current.volume.voxels)
        xp = low_res.__array_namespace__()
        operator = self.slices.make_operator(self.working_grid, low_res.shape[2])
        references = [
            compute_reference_features(
                low_res, xp.asarray(voxels), xp.asarray(coverage), operator, is_inference=True
            )
            for voxels, coverage in self._reference_volumes
        ]
        flip_axes = (0, 1, 2) if self.is_ensemble else ()  # The profile is symmetric.
        total = 2 ** len(flip_axes) * sum(self.grid.shape[1 - a] for a in self._plane_axes)
        counts: list[int] = []

        def advance(plane_count: int) -> None:
            counts.append(plane_count)
            progress("Upscaling", sum(counts), total)

        refine = partial(self._refine_volume, std=operator.posterior_std, advance=advance)
        inputs = (operator.pseudo_inverse(low_res), references)
        outputs = average_over_symmetries(refine, inputs, flip_axes)
        high_res = resample(outputs[..., 0], self.working_grid, self.grid, "spline")
        operator = self.slices.make_operator(self.grid, low_res.shape[2])
        high_res = enforce_data_consistency(operator, high_res, low_res)
        result = current.with_voxels(normalisation.denormalise(high_res), self.grid)
        if not self.model.module.predicts_error:
            return result
        error = resample(xp.maximum(outputs[..., 1], 0), self.working_grid, self.grid, "linear")
        error *= normalisation.scale * AVERAGED_ERROR_RATIO ** (len(self._plane_axes) - 1)
        error_map = replace(result.volume, voxels=error, image_type=ImageType.MAP)
        return replace(result, error_map=error_map)

    def _refine_volume(
        self, inputs: tuple[Array, list], std: np.ndarray, advance: Callable[[int], None]
    ) -> Array:
        """Average the outputs over the orientations of plane that contain the slice axis.

        `inputs` are the initial estimate and the references' features. The channels come last.
        """
        total: Array = 0
        for axis in self._plane_axes:
            order = (1 - axis, 2, axis)
            planes, references = jax.tree.map(methodcaller("transpose", order), inputs)
            refine = partial(self._refine_planes, planes, std, references)
            refined = map_planes(refine, planes, self.model.module.spec.output_channels, advance)
            total += refined.transpose(*np.argsort(order).tolist(), 3)
        total /= len(self._plane_axes)
        return total

    def _refine_planes(
        self, planes: Array, std: np.ndarray, references: list, indices: np.ndarray
    ) -> Array:
        step, (_, height, width) = len(self._plane_axes) - 1, planes.shape
        slots, module = references, self.model.module
        if references or module.needs_empty_slots:
            slots = references + [None] * (module.reference_slots - len(references))
        features = gather_plane_features(planes, std, slots, indices, step, self.model.scale)
        return self.model.apply_network(features)[:, :height, :width]

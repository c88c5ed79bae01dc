"""Putting a result on another scan's grid: registration, and one resampling."""

from dataclasses import replace
from typing import NamedTuple, Self

import numpy as np

from srzoo.errors import SrzooError
from srzoo.estimation.registration import RegistrationError
from srzoo.geometry import Grid, ImageType, Kernel, RigidTransform, Volume, resample
from srzoo.geometry.labels import resample_nearest
from srzoo.geometry.resampling import compute_coverage
from srzoo.inference.problem import Reconstruction
from srzoo.inference.references import Exam, Reference, to_finite_volume
from srzoo.operators import SPACING_RANGE, fill_missing


class Alignment(NamedTuple):
    """The output's `grid`, and the `motion` that takes it onto the input's anatomy."""

    grid: Grid
    motion: RigidTransform

    @classmethod
    def estimate(cls, volume: Volume, name: str, exam: Exam, grid: Grid) -> Self:
        """Align `grid`, that of `exam.like`, with `volume`, the first of the scan called `name`.

        A mask or a map follows the reference that is on its grid.
        """
        assert exam.like
        if volume.image_type is ImageType.VECTORS:
            raise SrzooError(f"{name} is a vector field, whose vectors --like would not rotate.")
        if exam.like_motion is not None:
            return cls(grid, exam.like_motion)
        like = Reference.from_scan(exam.like)
        candidates = [volume, like.volume, *(reference.volume for reference in exam.references)]
        own_grid = volume.to_file_orientation().grid
        images = [
            candidate
            for candidate in candidates
            if candidate.image_type is ImageType.INTENSITY
            and not own_grid.get_changed_axes(candidate.to_file_orientation().grid)
        ]
        if not images:
            raise SrzooError(
                f"{name} is {volume.image_type.value}, which cannot be registered. Give the image "
                "on whose grid it lies as --reference, and it will follow that image."
            )
        fixed = images[-1] if images[0] is not volume else volume
        try:
            motion = (
                RigidTransform()
                if fixed is like.volume
                else like.register_to(to_finite_volume(fixed)).motion
            )
        except RegistrationError as error:
            raise SrzooError(f"{name} cannot be aligned with {like.name}: {error}.") from error
        assert motion
        return cls(grid, motion)

    def get_network_grid(self, source: Grid) -> Grid:
        """Return the grid on the axes of `source` that the networks work towards.

        An axis keeps its voxels where they are about as large as the output's.
        """
        transform = self.grid.transform(self.motion).get_index_transform(source)[:3, :3]
        steps = np.linalg.norm(transform, axis=1)
        is_similar = np.maximum(steps, 1 / steps) < SPACING_RANGE[0] - 1e-3
        return source.with_voxel_size(source.voxel_size * np.where(is_similar, 1, steps).round(6))

    def apply(self, result: Reconstruction, kernel: Kernel) -> Reconstruction:
        """Resample `result` onto the grid with `kernel`. Outside its field of view are zeros."""
        error_map = result.error_map and self._resample_volume(result.error_map, "linear")
        return replace(
            result, volume=self._resample_volume(result.volume, kernel), error_map=error_map
        )

    def _resample_volume(self, volume: Volume, kernel: Kernel) -> Volume:
        source, target = volume.grid, self.grid.transform(self.motion)
        if kernel == "nearest":
            voxels = resample_nearest(volume, target)
        else:
            filled, missing = fill_missing(volume.voxels)
            minimum = 0 if filled.min() >= 0 else None
            voxels = np.clip(resample(filled, source, target, kernel), minimum, None)
            voxels[resample(filled == 0, source, target, "nearest")] = 0
            if missing is not None:
                voxels[resample(missing, source, target, "nearest")] = np.nan
        voxels = np.where(compute_coverage(source, target), voxels, 0)
        return Volume(voxels, self.grid, volume.image_type)

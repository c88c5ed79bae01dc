"""The reference scans that a model gets with a case, under `--references`."""

import zlib
from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np

from srzoo.estimation.slice_model import ASSUMED_THICKNESS
from srzoo.geometry import RigidTransform, Volume, get_slices_last_order, resample, split_volumes
from srzoo.inference.references import Exam, Reference, select_references, to_finite_volume
from srzoo.operators import ThickSlices

if TYPE_CHECKING:
    from srzoo.evaluation.methods import EvaluationSample

MOTION_ANGLE, MOTION_DISTANCE = 4.0, 3.0
"""How far the subject moves before each simulated stack, in degrees and in mm."""
MAX_GAIN_DIFFERENCE = 0.3
"""The largest relative difference between the gain of a simulated stack and the input's."""
MAX_CACHE_BYTES = 1e9


def is_within_slice(ground_truth: Volume, slices: ThickSlices) -> bool:
    """Return whether `slices` along the last axis of `ground_truth` lie within its own slices.

    That is so for a 2D image, and for a stack that is thick along another axis.
    """
    grid = ground_truth.to_file_orientation().grid
    return any(
        axis not in grid.get_fine_axes()
        and not (
            grid.in_mm and grid.shape[axis] > 1 and 2 * grid.voxel_size[axis] <= slices.spacing
        )
        for axis in get_slices_last_order(ground_truth.slice_axis)[:2]
    )


def simulate_planes(ground_truth: Volume, slices: ThickSlices, seed: int) -> Iterator[Reference]:
    """Yield stacks like `slices` along the first two axes of the finite 3D `ground_truth`.

    Each has a gain and a motion from `seed`, which its grid does not show. An axis that cannot hold
    two such slices gets none.
    """
    grid, rng = ground_truth.grid, np.random.default_rng(seed)
    centre = grid.affine[:3] @ [*(np.array(grid.shape) - 1) / 2, 1]
    for index, axis in enumerate(get_slices_last_order(ground_truth.slice_axis)[:2]):
        rotation, translation = (x / np.linalg.norm(x) for x in rng.standard_normal((2, 3)))
        motion = RigidTransform(MOTION_ANGLE * rotation, MOTION_DISTANCE * translation, centre)
        gain = 1 + rng.uniform(-MAX_GAIN_DIFFERENCE, MAX_GAIN_DIFFERENCE)
        if (
            1.001 * grid.voxel_size[index]
            < slices.spacing
            <= (grid.voxel_size[index] * grid.shape[index] / 2)
        ):
            moved = resample(ground_truth.voxels, grid, grid.transform(motion), "spline")
            acquisition = ThickSlices(slices.thickness, slices.spacing, axis, slices.profile)
            cropped = acquisition.crop_to_multiple(ground_truth.with_voxels(gain * moved))
            name = f"the simulated stack along axis {axis}"
            yield Reference(name, acquisition.simulate_scan(cropped), acquisition)


def _to_reference(name: str, volume: Volume) -> Reference:
    """Return the real scan `volume` as a reference, with the default slice model."""
    sizes = volume.to_file_orientation().grid.voxel_size
    if len(volume.grid.get_fine_axes()) < 3:
        volume = volume.with_slice_axis(int(sizes.argmax()))
    spacing = float(sizes[volume.slice_axis])
    slices = ThickSlices(ASSUMED_THICKNESS * spacing, spacing, volume.slice_axis)
    return Reference(name, volume, slices)


def _get_first_volume(series: Volume) -> Volume:
    """Return the first volume of `series` that is not all zero, without missing voxels."""
    volumes = split_volumes(series.voxels)
    first = next((voxels for voxels in volumes if np.nan_to_num(voxels).any()), volumes[0])
    return to_finite_volume(series.with_voxels(first))


def make_references(sample: EvaluationSample) -> list[Reference]:
    """Return the unregistered references of `sample`, of the types in its configuration."""
    case, slices, types = sample.case, sample.config.acquisition, sample.config.references
    if not isinstance(slices, ThickSlices) or min(sample.ground_truth.grid.shape) == 1:
        return []
    references: list[Reference] = []
    if "planes" in types and not is_within_slice(sample.ground_truth, slices):
        # The rounding of a synthetic case, and so its fingerprint, depends on the processor.
        seed = zlib.crc32((case.name if case.is_synthetic else case.metadata.fingerprint).encode())
        references += simulate_planes(_get_first_volume(sample.ground_truth), slices, seed)
    if "contrasts" in types:
        references += (_to_reference(*item) for item in sample.case_data.other_scans.items())
    return references


class ReferenceCache:
    """Registered references, which several methods or a run's validations share.

    Beyond `MAX_CACHE_BYTES` of voxels, further cases are simulated and registered each time.
    """

    def __init__(self) -> None:
        self._references: dict[tuple[str, str, int], tuple[Reference, ...]] = {}
        self._byte_count = 0

    def get_references(self, sample: EvaluationSample, slot_count: int) -> tuple[Reference, ...]:
        """Return the references of `sample` as a model with `slot_count` slots registers them."""
        key = sample.case.name, sample.case.metadata.fingerprint, slot_count
        if (references := self._references.get(key)) is None:
            exam, fixed = Exam(make_references(sample)), _get_first_volume(sample.low_res)
            references, _ = select_references(exam, fixed, sample.ground_truth.grid, slot_count)
            self._byte_count += sum(reference.volume.voxels.nbytes for reference in references)
            if self._byte_count <= MAX_CACHE_BYTES:
                self._references[key] = references
        return references

"""Reference scans: reading, registering and choosing them, and bringing them onto a fine grid."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np

from srzoo.errors import SrzooError
from srzoo.estimation.image_type import infer_image_type
from srzoo.estimation.registration import RegistrationError, register_rigid
from srzoo.estimation.slice_axis import infer_slice_axis
from srzoo.estimation.slice_model import infer_slice_model
from srzoo.geometry import Grid, ImageType, RigidTransform, Volume, resample, to_float_voxels
from srzoo.geometry.resampling import compute_coverage
from srzoo.io import Scan
from srzoo.io.scan import find_first_nonzero
from srzoo.operators import SPACING_RANGE, IntensityNormalisation, ThickSlices, fill_missing
from srzoo.operators.intensity import remove_offset_and_outliers

log = logging.getLogger(__name__)


@dataclass(frozen=True, eq=False)
class Reference:
    """Another scan of the same visit."""

    name: str
    volume: Volume
    """One finite float32 volume with its slices last, where its header puts it."""
    slices: ThickSlices
    motion: RigidTransform | None = None
    """What takes its grid onto the anatomy of the scan that it serves. None before registration."""

    @classmethod
    def from_scan(cls, scan: Scan) -> Self:
        """Read the first volume of `scan` that is not all zero, with its type and its slices."""
        require_position(scan)
        axis = infer_slice_axis(scan, prefer_coarsest=True).value
        first = find_first_nonzero(scan.read_volumes(axis))[0]
        image_type = infer_image_type(
            scan, first.voxels, lambda: (volume.voxels for volume in scan.read_volumes(axis))
        )
        thickness, profile = infer_slice_model(scan, spacing := float(first.grid.voxel_size[2]))
        volume = replace(to_finite_volume(first), image_type=image_type.value)
        return cls(scan.name, volume, ThickSlices(thickness.value, spacing, axis, profile.value))

    @property
    def grid(self) -> Grid:
        """Its grid in the world space of the scan that it serves."""
        return self.volume.grid.transform(self.motion) if self.motion else self.volume.grid

    def register_to(self, fixed: Volume) -> Self:
        """Return it with its motion onto the finite volume `fixed`, unless it has one."""
        if self.motion is not None:
            return self
        if self.volume.image_type is not ImageType.INTENSITY:
            raise RegistrationError(f"it is {self.volume.image_type.value}")
        return replace(self, motion=register_rigid(fixed, self.volume))

    def resample_to(self, grid: Grid) -> tuple[np.ndarray, np.ndarray]:
        """Return its normalised voxels on the fine `grid`, and where it covers that grid."""
        source, size = self.grid, grid.voxel_size.min()
        voxels = remove_offset_and_outliers(self.volume.voxels)[0]
        voxels = IntensityNormalisation.estimate(voxels).normalise(voxels)
        is_finer = source.voxel_size < 0.8 * size
        coarser = source.with_voxel_size(np.where(is_finer, size, source.voxel_size))
        voxels, source = resample(voxels, source, coarser, "spline"), coarser
        if source.voxel_size[2] > SPACING_RANGE[0] * size:
            source = source.resize_axis(2, max(size, source.voxel_size[2] / SPACING_RANGE[1]))
            voxels = self.slices.make_operator(source, voxels.shape[2]).pseudo_inverse(voxels)
        # Its own voxels are no smaller than 0.8 of the grid's smallest, so nothing needs filtering.
        antialias = grid.voxel_size.max() > 1.5 * size
        voxels = resample(voxels, source, grid, "spline", antialias=antialias)
        return voxels, compute_coverage(source, grid)


class Exam(NamedTuple):
    """The other scans that take part in upscaling one scan."""

    references: Sequence[Reference] = ()
    like: Scan | None = None
    """The scan whose grid the result gets, with any other `voxel_size`."""
    like_motion: RigidTransform | None = None
    """What takes `like` onto the scan's anatomy. By default it is found by registration."""
    is_strict: bool = False
    """Whether a reference that cannot be used is an error. Otherwise it is left out."""


def require_position(scan: Scan) -> None:
    """Raise unless the header of `scan` places a stack of slices in the scanner."""
    if isinstance(scan.template, np.ndarray):
        raise SrzooError(
            f"{scan.name} has no position in the scanner, so it cannot be aligned with another "
            "scan. Pass an image of nibabel or SimpleITK, and not an array."
        )
    if not scan.has_world_position or min(scan.grid.shape) == 1:
        raise SrzooError(
            f"{scan.name} is a single slice or has no position in the scanner, so it cannot be "
            "aligned with another scan. Use a volume from DICOM, or NIfTI with a qform or sform."
        )


def to_finite_volume(volume: Volume) -> Volume:
    """Return `volume` in float32, with its missing voxels filled."""
    return volume.with_voxels(fill_missing(to_float_voxels(volume.voxels))[0])


def select_references(
    exam: Exam, fixed: Volume, grid: Grid, slot_count: int
) -> tuple[tuple[Reference, ...], dict[str, str]]:
    """Register the best `slot_count` references of `exam` to `fixed`, for a result on `grid`.

    Also returns why each of the others is left out, by its name.
    """
    selected: list[Reference] = []
    reasons, fixed = {}, to_finite_volume(fixed)
    for reference in sorted(exam.references, key=lambda x: _rank_reference(x, fixed.grid, grid)):
        has_slot = len(selected) < slot_count
        try:
            registered = reference.register_to(fixed) if has_slot or exam.is_strict else reference
        except RegistrationError as error:
            message = f"{reference.name} cannot be used as a reference: {error}."
            if exam.is_strict:
                raise SrzooError(f"{message} Remove it from --reference.") from error
            log.warning("%s It is left out.", message)
            reasons[reference.name] = str(error)
            continue
        if has_slot:
            selected.append(registered)
        else:
            reasons[reference.name] = "the others have more detail across the slices"
    return tuple(selected), reasons


def _rank_reference(reference: Reference, stack: Grid, grid: Grid) -> tuple[float, float]:
    """Sort first by the detail across the slices of `stack` that `grid` can show, then by size."""
    normal = np.cross(stack.affine[:3, 0], stack.affine[:3, 1])
    extent = np.linalg.norm(normal @ reference.grid.affine[:3, :3]) / np.linalg.norm(normal)
    coarse = stack.with_voxel_size(stack.voxel_size * stack.shape / 12)
    overlap = compute_coverage(reference.grid, coarse).mean()
    detail = overlap / max(extent, 1.25 * grid.voxel_size[2])
    return -round(detail, 2), reference.grid.voxel_size.max()

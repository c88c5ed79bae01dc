"""Rigid registration of two scans of one visit, in any contrasts and planes.

SimpleITK maximises Mattes' mutual information from coarse to fine. The samples lie in the slices of
the thicker scan, so that it is not interpolated between them, and nothing is random.
"""

import contextlib
import itertools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from srzoo.errors import SrzooError
from srzoo.geometry import Grid, RigidTransform, Volume, format_shape
from srzoo.geometry.resampling import interpolate_axis


class _Level(NamedTuple):
    """One level of the pyramid. Lengths are in mm."""

    sigma: float
    sample_count: int
    first_step: float
    last_step: float
    max_iterations: int
    bin_count: int


class _Pair(NamedTuple):
    """Two images of equal resolution. The voxels of `fixed` in `mask` are the samples."""

    fixed: Volume
    moving: Volume
    mask: np.ndarray
    points: np.ndarray
    """(3, sample count): the samples' world coordinates."""

    @property
    def radius(self) -> float:
        """The samples' RMS distance from their mean, in mm."""
        return float(np.sqrt(self.points.var(axis=1).sum()))


_LEVELS = (
    _Level(2.5, 3_000, 2, 0.1, 50, 16),
    _Level(1.3, 8_000, 1, 0.04, 30, 24),
    _Level(0.7, 30_000, 0.3, 0.01, 35, 32),
)
_SEARCH_SHIFTS = (0, -4, 4, -8, 8)
"""In mm along each axis. The best combination is a second start, after that of the headers."""
_MAX_VOXEL_COUNT = 3_000_000
"""Of the interpolated image at any level."""
_MIN_OVERLAP = 10
"""In mm, along any direction."""
_PROBE_SHIFT = 3
"""In mm: the shift at which the mutual information must have fallen."""
_MIN_SHARPNESS = 1.25
"""That drop in nats, times the samples' RMS radius in mm: a small region also fits by chance.

True pairs measured 2.5 or more, and most unrelated pairs less than 1.2.
"""


class RegistrationError(SrzooError):
    """Two scans that cannot be aligned. The message is the reason."""


def register_rigid(fixed: Volume, moving: Volume) -> RigidTransform:
    """Return the motion that takes the grid of `moving` onto the anatomy of `fixed`.

    Both are finite 3D scans in any units, whose headers are right to about 10 mm and 10°. The
    motion's centre is that of `fixed`. Raises `RegistrationError` if either is constant or a single
    slice, if they barely overlap, or if no alignment stands out from its neighbours.
    """
    from scipy.spatial.transform import Rotation  # Slow to import.

    centre = _get_centre(fixed.grid)
    moving, fixed = _normalise_volume(moving, "it"), _normalise_volume(fixed, "the input")
    if moving.grid.voxel_size.max() > 1.2 * fixed.grid.voxel_size.max():
        matrix = np.linalg.inv(_find_alignment(moving, fixed))
    else:
        matrix = _find_alignment(fixed, moving)
    rotation_vector = Rotation.from_matrix(matrix[:3, :3]).as_rotvec(degrees=True)
    return RigidTransform(rotation_vector, matrix[:3] @ [*centre, 1] - centre, centre)


def _normalise_volume(volume: Volume, name: str) -> Volume:
    """Return `volume` in C order, with values in 0..1. Errors refer to it as `name`."""
    voxels = np.asarray(volume.voxels, np.float32)
    if min(voxels.shape) < 2:
        raise RegistrationError(f"{name} is a single slice, of shape {format_shape(voxels.shape)}")
    order = np.argsort(-np.abs(voxels.strides), kind="stable").tolist()
    voxels = voxels.transpose(order)
    values = voxels[*(slice(None, None, -(-length // 64)) for length in voxels.shape)]
    low = np.percentile(values, 0.5)
    if not (values > low).any():
        raise RegistrationError(f"{name} is blank, with the constant value {low:g}")
    normalised = voxels.clip(low, high := np.percentile(values[values > low], 99.5))
    normalised -= low
    normalised /= high - low
    return Volume(normalised, volume.grid.transpose(order))


def _find_alignment(fixed: Volume, moving: Volume) -> np.ndarray:
    """Return the (4, 4) motion of `moving` onto `fixed`, whose slices are at least as thick."""
    pair = _prepare_pair(fixed, moving, _LEVELS[0])
    shifts = itertools.product(_SEARCH_SHIFTS, repeat=3)
    starts = [(0, 0, 0), max(shifts, key=lambda shift: _measure_information(pair, shift))]
    if pair.radius < 25:  # A small region has more local optima, and a start costs little.
        starts += itertools.product((-5, 5), repeat=3)
    best_drop, best_matrix = -np.inf, np.eye(4)
    for index, shift in enumerate(dict.fromkeys(starts)):
        if index >= 2 and best_drop > 3 * _MIN_SHARPNESS / pair.radius:
            break
        start = RigidTransform(translation=np.negative(shift)).matrix
        with contextlib.suppress(RegistrationError):  # This start may drift out of the overlap.
            matrix, aligned_pair = _refine_motion(fixed, moving, start, _LEVELS[:-1])
            if (drop := _measure_drop(aligned_pair)) > best_drop:
                best_drop, best_matrix = drop, matrix
    matrix, pair = _refine_motion(fixed, moving, best_matrix, _LEVELS[-1:])
    drop, min_drop = _measure_drop(pair), _MIN_SHARPNESS / pair.radius
    if drop < min_drop:
        raise RegistrationError(
            f"no alignment was found: a shift of {_PROBE_SHIFT} mm lowers the mutual information "
            f"by {drop:.3f} nats, less than {min_drop:.3f}"
        )
    return matrix


def _refine_motion(
    fixed: Volume, moving: Volume, matrix: np.ndarray, levels: Sequence[_Level]
) -> tuple[np.ndarray, _Pair]:
    """Return the motion `matrix` of `moving` after `levels`, and the last level's aligned pair."""
    for level in levels:
        pair = _prepare_pair(fixed, _move_volume(moving, matrix), level)
        update = _optimise_motion(pair, level)
        matrix = update @ matrix
    return matrix, pair._replace(moving=_move_volume(pair.moving, update))


def _get_centre(grid: Grid) -> np.ndarray:
    return grid.affine[:3] @ [*(np.array(grid.shape) - 1) / 2, 1]


def _move_volume(volume: Volume, matrix: np.ndarray) -> Volume:
    return replace(volume, grid=replace(volume.grid, affine=matrix @ volume.grid.affine))


def _transform_points(matrix: np.ndarray, points: np.ndarray) -> np.ndarray:
    return matrix[:3, :3] @ points + matrix[:3, 3:]


def _crop_grid(grid: Grid, other: Grid, margin: float) -> Grid:
    """Return the part of `grid` within `margin` mm of the bounding box of `other`."""
    corners = np.transpose([*itertools.product(*((-0.5, n - 0.5) for n in other.shape))])
    indices = _transform_points(other.get_index_transform(grid), corners)
    starts = np.ceil(indices.min(axis=1) - margin / grid.voxel_size).clip(0).astype(int)
    stops = np.ceil(indices.max(axis=1) + margin / grid.voxel_size).clip(0).astype(int)
    cropped = grid.crop([*map(slice, starts, stops, strict=True)])
    if 0 in cropped.shape:
        distance = np.linalg.norm(_get_centre(grid) - _get_centre(other))
        raise RegistrationError(
            f"its field of view does not overlap the input's: their centres are "
            f"{distance:.0f} mm apart"
        )
    return cropped


def _resample_blurred(volume: Volume, target: Grid, sigma: float, other: Grid) -> Volume:
    """Return `volume` on the aligned `target`, blurred by `sigma` mm and the voxels of `other`."""
    from scipy.ndimage import gaussian_filter1d  # Slow to import.

    grid, voxels = volume.grid, volume.voxels
    cosines = (grid.affine[:3, :3] / grid.voxel_size).T @ (other.affine[:3, :3] / other.voxel_size)
    # A spacing above 6 mm is mostly gap. A box of width w has the variance w² / 12.
    excess = cosines**2 @ other.voxel_size.clip(max=6) ** 2 - grid.voxel_size**2
    sigmas = np.sqrt(sigma**2 + excess.clip(0) / 12) / grid.voxel_size
    weights = []
    for axis, length in enumerate(grid.shape):
        blur = gaussian_filter1d(np.eye(length), sigmas[axis], axis=0)
        rows = interpolate_axis(blur, target.get_positions(grid, axis), 0, "spline")
        weights.append(np.where(abs(rows) < 1e-6, 0, rows).astype(np.float32))  # No denormals.
    voxels = (weights[0] @ voxels.reshape(len(voxels), -1)).reshape(-1, *voxels.shape[1:])
    return Volume(weights[1] @ voxels @ weights[2].T, target)


def _prepare_pair(fixed: Volume, moving: Volume, level: _Level) -> _Pair:
    """Return the common field of view of `fixed` and `moving` at the resolution of `level`."""
    from scipy.ndimage import maximum_filter  # Slow to import.

    region = _crop_grid(fixed.grid, moving.grid, margin=0)
    sizes, extents = region.voxel_size, region.voxel_size * region.shape
    # About half of a field of view is tissue. Slices thicker than the spacing are all kept.
    spacing = 1.2 * level.sigma
    while np.prod(extents / sizes.clip(spacing)) > 2 * level.sample_count:
        spacing *= 1.03
    lattice = region.with_voxel_size(
        np.where((sizes > 2) & (sizes > spacing / 1.3), sizes, spacing)
    )
    region = _crop_grid(moving.grid, lattice, margin=5 * level.first_step + 2)
    size = np.cbrt(np.prod(region.voxel_size * region.shape) / _MAX_VOXEL_COUNT)
    size = max(size, 1.2 * level.sigma)
    samples = _resample_blurred(fixed, lattice, level.sigma, moving.grid)
    image = _resample_blurred(moving, region.with_voxel_size(size), level.sigma, fixed.grid)

    indices = np.indices(lattice.shape).reshape(3, -1)
    positions = _transform_points(lattice.get_index_transform(moving.grid), indices).T
    is_inside = ((positions > -0.01) & (positions < np.subtract(moving.grid.shape, 0.99))).all(1)
    width = _measure_width(_transform_points(lattice.affine, indices[:, is_inside]))
    if width < _MIN_OVERLAP:
        raise RegistrationError(
            f"its field of view overlaps the input's by {width:.0f} mm, less than {_MIN_OVERLAP} mm"
        )
    is_tissue = maximum_filter(samples.voxels > 0.1 * samples.voxels.max(), 3)
    mask = is_tissue & is_inside.reshape(lattice.shape)
    points = _transform_points(lattice.affine, np.array(mask.nonzero()))
    if (
        _measure_width(points) < _MIN_OVERLAP
        or min(np.ptp(samples.voxels[mask]), np.ptp(image.voxels)) < 1e-3
    ):
        raise RegistrationError("one of the images is blank where the fields of view overlap")
    return _Pair(samples, image, mask, points)


def _measure_width(points: np.ndarray) -> float:
    """Return the shortest edge of a box that has the covariance of the (3, count) `points`."""
    if points.shape[1] < 32:
        return 0
    return float(np.sqrt(12 * abs(np.linalg.eigvalsh(np.cov(points))[0])))


def _convert_to_itk(voxels: np.ndarray, affine: np.ndarray) -> Any:
    import SimpleITK as sitk

    image, sizes = sitk.GetImageFromArray(voxels.T), np.linalg.norm(affine[:3, :3], axis=0)
    image.SetSpacing(sizes.tolist())
    image.SetOrigin(affine[:3, 3].tolist())
    image.SetDirection((affine[:3, :3] / sizes).ravel().tolist())
    return image


def _optimise_motion(pair: _Pair, level: _Level) -> np.ndarray:
    """Return the (4, 4) motion of `pair.moving` that maximises the mutual information."""
    import SimpleITK as sitk

    # In units of the samples' radius, a step moves them equally far by rotation and translation.
    variances, radius = pair.points.var(axis=1), pair.radius * np.sqrt(2 / 3)
    to_world = np.diag([radius, radius, radius, 1])
    to_world[:3, 3] = pair.points.mean(axis=1)
    fixed_affine, moving_affine = (np.linalg.solve(to_world, x.grid.affine) for x in pair[:2])

    transform, method = sitk.Euler3DTransform(), sitk.ImageRegistrationMethod()
    method.SetNumberOfThreads(1)
    method.SetNumberOfWorkUnits(1)
    method.SetMetricAsMattesMutualInformation(level.bin_count)
    method.SetMetricFixedMask(_convert_to_itk(pair.mask.astype(np.uint8), fixed_affine))
    method.SetMetricUseFixedImageGradientFilter(False)
    method.SetMetricUseMovingImageGradientFilter(False)
    method.SetInterpolator(sitk.sitkLinear)
    method.SetSmoothingSigmasPerLevel([0])
    method.SetOptimizerAsRegularStepGradientDescent(
        level.first_step / radius, level.last_step / radius, level.max_iterations, 0.6, 1e-8
    )
    method.SetOptimizerScales([*(variances.sum() - variances) / radius**2, 1, 1, 1])
    method.SetInitialTransform(transform)

    def check_overlap() -> None:
        """Stop before the last sample leaves the image, which ITK reports on stderr."""
        if method.GetMetricNumberOfValidPoints() < 0.4 * pair.points.shape[1]:
            method.StopRegistration()

    method.AddCommand(sitk.sitkIterationEvent, check_overlap)
    try:
        method.Execute(
            _convert_to_itk(pair.fixed.voxels, fixed_affine),
            _convert_to_itk(pair.moving.voxels, moving_affine),
        )
    except RuntimeError:
        raise RegistrationError("no alignment was found: the optimiser diverged") from None
    finally:
        method.RemoveAllCommands()  # The garbage collector cannot see this reference cycle.
    matrix = np.eye(4)
    matrix[:3] = np.column_stack(
        [np.reshape(transform.GetMatrix(), (3, 3)), transform.GetTranslation()]
    )
    return to_world @ np.linalg.inv(to_world @ matrix)


def _measure_drop(pair: _Pair) -> float:
    """Return the mean drop in the mutual information of `pair` at shifts of `_PROBE_SHIFT`."""
    shifts = _PROBE_SHIFT * np.vstack([np.zeros(3), np.eye(3), -np.eye(3)])
    peak, *neighbours = (_measure_information(pair, shift) for shift in shifts)
    return peak - float(np.mean(neighbours))


def _measure_information(pair: _Pair, shift: ArrayLike) -> float:
    """Return the mutual information of `pair` in nats, with its samples moved by `shift` mm."""
    from scipy.ndimage import map_coordinates  # Slow to import.
    from scipy.special import entr

    to_indices = np.linalg.inv(pair.moving.grid.affine)
    indices = _transform_points(to_indices, pair.points + np.reshape(shift, (3, 1)))
    values = map_coordinates(pair.moving.voxels, indices, order=1, mode="nearest")
    joint = np.histogram2d(pair.fixed.voxels[pair.mask], values, 16)[0] / values.size
    return entr(joint.sum(axis=0)).sum() + entr(joint.sum(axis=1)).sum() - entr(joint).sum()

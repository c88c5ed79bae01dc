"""Simulating a small block of an exam: a ground truth, its thick slices, and reference scans.

A block is (planes, width, slice axis), in normalised intensity. Lengths are in its voxels.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple, Self

import numpy as np
from scipy import ndimage
from scipy.spatial.transform import Rotation

from srzoo.geometry import Grid, Volume
from srzoo.operators import (
    PROFILE_WEIGHTS,
    SPACING_RANGE,
    IntensityNormalisation,
    SliceGeometry,
    SliceSelection,
    add_rician_noise,
)
from srzoo.training.sampling import FOREGROUND_THRESHOLD

type Rng = np.random.Generator


class SplineVolume(NamedTuple):
    """A normalised scan that can be sampled at any of the ground truth's indices."""

    coefficients: np.ndarray
    index_transform: np.ndarray

    @classmethod
    def from_volume(cls, volume: Volume, ground_truth_grid: Grid) -> Self:
        """Prepare the finite 3D `volume` for indices of `ground_truth_grid`."""
        voxels = IntensityNormalisation.estimate(volume.voxels).normalise(volume.voxels)
        coefficients = ndimage.spline_filter(voxels, output=np.float32, mode="reflect")
        return cls(coefficients, ground_truth_grid.get_index_transform(volume.grid)[:3])

    def sample(self, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the values at `points`, (..., 3), and whether each is in the field of view."""
        indices = points @ self.index_transform[:, :3].T + self.index_transform[:, 3]
        is_inside = ((indices > -0.5) & (indices < np.add(self.coefficients.shape, -0.5))).all(-1)
        coordinates = np.moveaxis(indices, -1, 0)
        values = ndimage.map_coordinates(
            self.coefficients, coordinates, mode="reflect", prefilter=False
        )
        return values, is_inside


def sample_block_points(
    source: SplineVolume, shape: tuple[int, ...], is_isotropic: bool, rng: Rng
) -> np.ndarray:
    """Return the (*shape, 3) indices in `source` of a block at a random position and angle.

    Unless `source` `is_isotropic`, the block is one plane inside one of its slices.
    """
    candidates = rng.integers(source.coefficients.shape, size=(12, 3))
    centre = candidates[np.argmax(abs(source.coefficients[*candidates.T]) > FOREGROUND_THRESHOLD)]
    order = rng.permutation(3) if is_isotropic else [2, *rng.permutation(2)]
    axes = np.eye(3)[order] * rng.choice([-1, 1], (3, 1))
    if rng.random() < 0.6:  # The others keep the scan's own voxels, and so its noise.
        rotation = Rotation.random(rng=rng)
        if not is_isotropic:
            rotation = Rotation.from_rotvec([0, 0, rng.uniform(0, np.pi)])
        stretch = rng.uniform(1, 1.6) if rng.random() < 0.25 else 1
        axes = rotation.apply(axes) * rng.uniform(0.85, 1.3) * [[1], [1], [stretch]]
    offsets = np.moveaxis(np.indices(shape), 0, -1) - np.floor_divide(shape, 2)
    return centre + offsets @ axes


def sample_slice_geometry(voxel_count: int, rng: Rng) -> SliceGeometry:
    """Draw slices of any profile over `voxel_count` voxels."""
    profile = list(PROFILE_WEIGHTS)[rng.choice(4, p=[0.5, 0.22, 0.08, 0.2])]
    geometry = SliceGeometry.sample(voxel_count, profile, rng)
    if rng.random() < 0.15:  # References matter most where slices are far apart.
        spacing = rng.uniform(5.5, SPACING_RANGE[1])
        lengths = spacing, spacing * rng.uniform(0.35, 0.9)
        geometry = SliceGeometry(
            voxel_count, max(1, round(voxel_count / spacing)), *lengths, profile
        )
    if profile != "sinc":
        return geometry
    # A 3D acquisition has no gaps, and the scanner may have interpolated its slices.
    factor = rng.choice([1, 2, 4], p=[0.7, 0.2, 0.1]) if geometry.spacing < 2.5 else 1
    return replace(geometry, thickness=geometry.spacing * factor)


def simulate_stack(
    ground_truth: np.ndarray,
    geometry: SliceGeometry,
    operator: SliceSelection,
    noisy_share: float,
    rng: Rng,
) -> tuple[np.ndarray, np.ndarray]:
    """Return the slices of `ground_truth`, and the target that keeps their noise.

    `geometry` and its `operator` are what the network assumes. `flat-top` is also the guess for an
    unknown scanner, so its true slices often differ. `noisy_share` of the stacks are very noisy.
    """
    actual = operator
    if geometry.profile == "flat-top" and rng.random() < 0.3:
        profile = list(PROFILE_WEIGHTS)[rng.choice(4, p=[0.4, 0.3, 0.2, 0.1])]
        thickness = geometry.thickness * rng.uniform(0.8, 1.25)
        actual = replace(geometry, profile=profile, thickness=thickness).make_operator()
    clean = actual.forward(ground_truth)
    sigma = rng.uniform(0, 0.015) * (rng.random() < 0.5)
    sigma = 0.02 * 10 ** rng.random() if rng.random() < noisy_share else sigma
    noisy = np.copysign(add_rician_noise(clean, sigma, rng), clean) if sigma else clean
    target = ground_truth + operator.pseudo_inverse(noisy - clean)
    # Slices that overlap share their anatomy, but not all of their noise.
    overlap_sigma = 0.01 * min(geometry.overlap, 1)
    return noisy + overlap_sigma * rng.standard_normal(noisy.shape, np.float32), target


def simulate_reference(
    source: SplineVolume,
    other_scans: Sequence[SplineVolume],
    points: np.ndarray,
    gamma: float,
    thick_axis: int,
    is_other_contrast: bool,
    rng: Rng,
) -> tuple[np.ndarray, np.ndarray]:
    """Return an imperfectly registered reference at `points`, and its coverage.

    Args:
        source: The ground truth's scan.
        other_scans: The subject's other contrasts. Without any, one is made up from `source`.
        points: The block's indices in `source`.
        gamma: The gamma that the ground truth has got.
        thick_axis: The block's axis along which another plane's slices would lie.
        is_other_contrast: Whether it is another contrast, and not another plane.
        rng: The source of all random choices.
    """
    is_real = is_other_contrast and bool(other_scans) and rng.random() < 0.92
    scan = other_scans[int(rng.integers(len(other_scans)))] if is_real else source
    image, coverage = scan.sample(_misregister(points, 0.2 if is_other_contrast else 0.45, rng))
    if is_other_contrast and not is_real:
        image = _remap_intensities(image, rng)
    spread = 0.3 if is_other_contrast else 0.08
    image = apply_gamma(image, gamma * np.exp(rng.uniform(-spread, spread)))
    image *= np.exp(rng.uniform(-0.3, 0.3) + 0.1 * _sample_smooth_field(image.shape, 2, rng))
    image = add_lesions(image, rng) if rng.random() < 0.3 else image

    sigma = rng.uniform(0, 0.02) if rng.random() < 0.85 else rng.uniform(0.02, 0.06)
    if rng.random() < (0.35 if is_other_contrast else 0.93):
        axis = 2 if rng.random() < 0.15 else thick_axis
        operator = sample_slice_geometry(image.shape[axis], rng).make_operator(axis)
        thick = operator.pseudo_inverse(add_rician_noise(operator.forward(image), sigma, rng))
        image = thick + rng.uniform(0, 0.4) * (rng.random() < 0.3) * (image - thick)
    else:
        image = add_rician_noise(image, sigma, rng)
    if rng.random() < 0.12:  # Its field of view ends, or a mask has removed a part.
        is_kept = (points - points.mean(axis=(0, 1, 2))) @ rng.normal(size=3) < rng.normal(0, 15)
        image, coverage = (
            (image, coverage & is_kept) if rng.random() < 0.7 else (image * is_kept, coverage)
        )
    return image.astype(np.float32), coverage


def apply_gamma(image: np.ndarray, gamma: float) -> np.ndarray:
    """Raise the magnitude of `image` to the power `gamma`."""
    return np.copysign(np.abs(image) ** np.float32(gamma), image)


def add_lesions(image: np.ndarray, rng: Rng) -> np.ndarray:
    """Return `image` with a few brighter or darker blobs and vessels, drawn from `rng`."""
    indices = np.moveaxis(np.indices(image.shape, np.float32), 0, -1)
    for _ in range(rng.integers(2, 7)):
        radii = rng.uniform(1.2, 3.5, 3) if rng.random() < 0.7 else [*rng.uniform(0.6, 1.3, 2), 20]
        matrix = (Rotation.random(rng=rng).as_matrix() / radii).astype(np.float32)
        offsets = (indices - np.float32(rng.uniform(0, image.shape))) @ matrix
        weight = 1 / (1 + np.einsum("...i,...i", offsets, offsets).clip(max=100) ** 4)
        contrast = rng.uniform(0.15, 0.6) * (1 if rng.random() < 0.7 else -image.clip(0, 1))
        image = image + contrast * weight
    return image


def _misregister(points: np.ndarray, deformed_share: float, rng: Rng) -> np.ndarray:
    """Mostly as registration leaves it; sometimes deformed, far off, or unrelated anatomy."""
    limit = rng.choice([0.2, 0.7, 3, 40], p=[0.62, 0.26, 0.08, 0.04])
    points = points + rng.uniform(-limit, limit, 3)
    if rng.random() < deformed_share:
        fields = [_sample_smooth_field(points.shape[:3], 4, rng) for _ in range(3)]
        points += rng.uniform(0.2, 1.5) * np.stack(fields, axis=-1)
    return points


def _sample_smooth_field(shape: tuple[int, ...], knot_count: int, rng: Rng) -> np.ndarray:
    """Interpolate standard normal values at `knot_count` knots on each axis onto `shape`."""
    field = rng.standard_normal([knot_count] * 3)
    for length in shape:
        distances = np.linspace(0, knot_count - 1, length) - np.arange(knot_count)[:, None]
        field = np.tensordot(field, (1 - np.abs(distances)).clip(0), (0, 0))
    return field.astype(np.float32)


def _remap_intensities(image: np.ndarray, rng: Rng) -> np.ndarray:
    """Make up another contrast by a random piecewise-linear map, in which air stays dark."""
    knots = [0, 0.06, *np.sort(rng.uniform(0.15, 1.3, rng.integers(2, 6)))]
    values = [0, 0.05, *rng.uniform(0.05, 1.1, len(knots) - 2)]
    return np.interp(image, knots, values).astype(np.float32)

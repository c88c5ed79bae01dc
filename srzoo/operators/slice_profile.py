"""Slice selection: thick slices as a matrix along one axis of a finer grid."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal, Self

import numpy as np

from srzoo.geometry import Array, apply_matrix, mirror_indices
from srzoo.operators.base import STATIC, LinearOperator

SliceProfile = Literal["flat-top", "gaussian", "rectangular", "sinc"]

PROFILE_WEIGHTS: dict[SliceProfile, tuple[Callable[[np.ndarray], np.ndarray], int]] = {
    "flat-top": (lambda d: 0.5 ** (2 * d) ** 4, 3),
    "gaussian": (lambda d: 0.5 ** (2 * d) ** 2, 3),
    "rectangular": (lambda d: 0.5 ** (2 * d) ** 16, 3),
    "sinc": (lambda d: np.sinc(d) * np.sinc(d / 6) * (np.abs(d) < 6), 6),
}
"""The weight at a distance `d` from a slice's centre, and its support radius, in thicknesses."""

SPACING_RANGE = (1.25, 8.0)
"""The slice spacings that networks are trained on, in voxels of the finer grid."""

MAX_THICKNESS = 2.0
"""The largest thickness that networks are trained on, in spacings."""

CORRELATION_LENGTH = 12.0
"""The length scale of the pseudo-inverse's Gaussian-process prior, in voxels."""


@dataclass(frozen=True, eq=False)
class SliceSelection(LinearOperator):
    """Weighted means along `axis`. Its estimate is the posterior mean of a Gaussian process."""

    forward_matrix: Array
    """(slice_count, voxel_count)."""
    pseudo_inverse_matrix: Array
    """(voxel_count, slice_count)."""
    posterior_std: Array
    """(voxel_count,): the estimate's uncertainty, which is least at a slice's centre."""
    axis: int = field(default=2, metadata=STATIC)

    def forward(self, image: Array) -> Array:
        return apply_matrix(self.forward_matrix, image, self.axis)

    def adjoint(self, measurement: Array) -> Array:
        return apply_matrix(self.forward_matrix.T, measurement, self.axis)

    def pseudo_inverse(self, measurement: Array) -> Array:
        return apply_matrix(self.pseudo_inverse_matrix, measurement, self.axis)


@dataclass(frozen=True)
class SliceGeometry:
    """`slice_count` slices, centred on an axis of `voxel_count`. Lengths are in those voxels."""

    voxel_count: int
    slice_count: int
    spacing: float
    thickness: float
    """The full width at half maximum, or for `sinc` the distance between zero crossings."""
    profile: SliceProfile = "flat-top"

    @classmethod
    def sample(cls, voxel_count: int, profile: SliceProfile, rng: np.random.Generator) -> Self:
        """Draw slices of `profile` over `voxel_count` voxels from `rng`, mostly 2 to 7 apart."""
        limits = SPACING_RANGE if rng.random() < 0.2 else (2.0, 7.0)
        spacing = float(np.exp(rng.uniform(*np.log(limits))))
        ranges = [(0.7, 1.1), (0.3, 0.7), (1.1, MAX_THICKNESS)]
        thickness = spacing * rng.uniform(*ranges[rng.choice(3, p=[0.7, 0.25, 0.05])])
        return cls(voxel_count, max(1, round(voxel_count / spacing)), spacing, thickness, profile)

    @property
    def overlap(self) -> float:
        """0 for slices that at most touch, and 1 for a thickness of 1.5 spacings."""
        return max(0.0, (self.thickness / self.spacing - 1.1) / 0.4)

    def make_operator(self, axis: int = 2) -> SliceSelection:
        """Return the operator that takes these slices along `axis`."""
        forward, positions = self._compute_weights(), np.arange(self.voxel_count)
        # The constant 10 leaves the mean free.
        prior = np.exp(-np.abs(positions - positions[:, None]) / CORRELATION_LENGTH) + 10
        covariance = forward @ prior
        # Overlapping slices differ mostly by their noise, which an exact fit would amplify.
        noise = (1e-4 + 5e-3 * self.overlap) * np.eye(self.slice_count)
        inverse = np.linalg.solve(covariance @ forward.T + noise, covariance).T
        std = np.sqrt((np.diag(prior) - (inverse * covariance.T).sum(axis=1)).clip(0))
        inverse /= inverse.sum(axis=1, keepdims=True)  # A constant image stays exactly constant.
        return SliceSelection(forward, inverse.astype(np.float32), std.astype(np.float32), axis)

    def _compute_weights(self) -> np.ndarray:
        """Return the (slice_count, voxel_count) weights, with a mirrored border."""
        indices = np.arange(self.slice_count)[:, None]
        centres = (indices - (self.slice_count - 1) / 2) * self.spacing + (self.voxel_count - 1) / 2
        width = max(self.thickness, 1)  # A thinner slice could fall between two voxel centres.
        get_weight, support = PROFILE_WEIGHTS[self.profile]
        radius = int(support * width)
        taps = np.floor(centres).astype(int) + np.arange(-radius, radius + 2)
        matrix = np.zeros((self.slice_count, self.voxel_count))
        weights = get_weight((taps - centres) / width)
        np.add.at(matrix, (indices, mirror_indices(taps, self.voxel_count)), weights)
        return (matrix / matrix.sum(axis=1, keepdims=True)).astype(np.float32)

"""Winograd's transform matrices, and the sizes that the kernels and their callers share."""

import numpy as np

KERNEL_SIZES = (3, 5)
TILE_SIZE = 6
"""The height and width of the input tile that one output tile depends on."""
LANE_COUNT = 16
"""The number of channels in a vector, which are transformed at once."""
BLOCK_ROWS = 6
"""The number of rows of a matrix product that are computed at once."""

Factors = tuple[np.ndarray, ...]
"""A transform along one axis, as a product of matrices."""

# Together with infinity, these points give several times less rounding error than 0, ±1, ±2.
_POINTS = np.array([0, 2 / 3, -2 / 3, -3 / 2, 3 / 2])


def _make_vandermonde(count: int) -> np.ndarray:
    """Return the matrix that evaluates a polynomial of `count` coefficients at the six points."""
    return np.vstack([np.vander(_POINTS, count, increasing=True), np.eye(count)[-1]])


_BUTTERFLY = np.eye(TILE_SIZE)
_BUTTERFLY[1:5, 1:5] = np.kron(np.eye(2), [[1, 1], [1, -1]])
"""Opposite points share their sum and their difference, which halves the arithmetic."""

_INTERPOLATION = np.linalg.inv(_make_vandermonde(TILE_SIZE)).T.round(12)
_ROW_SCALES = np.array([row[row != 0][-1] for row in _INTERPOLATION])[:, None]
"""These are moved to the kernel transform, which is computed once for all tiles."""

INPUT_TRANSFORM = _BUTTERFLY, np.linalg.solve(_BUTTERFLY, _INTERPOLATION / _ROW_SCALES).round(9)
"""The factors of the (6, 6) input transform."""


def make_output_transform(size: int) -> Factors:
    """Return the (7 - `size`, 6) output transform for a kernel of `size`."""
    evaluation = _make_vandermonde(TILE_SIZE + 1 - size).T
    return (evaluation @ np.linalg.inv(_BUTTERFLY)).round(9), _BUTTERFLY


def make_kernel_transform(size: int) -> Factors:
    """Return the (6, `size`) transform of a kernel of `size`."""
    return (_ROW_SCALES * _make_vandermonde(size),)


def transpose_factors(factors: Factors) -> Factors:
    """Return the transpose of the product of `factors`, which transforms its gradient."""
    return tuple(factor.T for factor in reversed(factors))

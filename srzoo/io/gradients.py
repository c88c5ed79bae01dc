"""Diffusion gradient tables in FSL's format, which BIDS adopts."""

import re
from pathlib import Path

import numpy as np

from srzoo.errors import SrzooError
from srzoo.geometry import Grid
from srzoo.io.bids import GRADIENT_SUFFIXES
from srzoo.io.sidecars import find_sidecars
from srzoo.io.tables import read_text


def find_gradient_files(image_path: Path) -> list[Path]:
    """Return the `.bval` and `.bvec` that apply to `image_path`: its own, or inherited in BIDS."""
    paths = (next(find_sidecars(image_path, suffix), None) for suffix in GRADIENT_SUFFIXES)
    return [path for path in paths if path]


def rotate_gradients(path: Path, volume_count: int, source: Grid, target: Grid) -> bytes:
    """Return the content of the `.bvec` file `path` for the axes of `target`.

    Args:
        path: The table, with one direction for each of `volume_count` volumes.
        source: The grid of its image, in file orientation.
        target: The new grid in file orientation, where it lies on the anatomy in `source`.
    """
    vectors = _get_frame(target).T @ _get_frame(source) @ _read_vectors(path, volume_count)
    rows = (" ".join(f"{value:.8g}" for value in row) for row in vectors.round(8) + 0.0)
    return "".join(f"{row}\n" for row in rows).encode()


def _get_frame(grid: Grid) -> np.ndarray:
    """Return the orthogonal matrix from FSL's gradient axes for `grid` to world space.

    They are the voxel axes, with the first reversed if the affine's determinant is positive.
    """
    left, _, right = np.linalg.svd(grid.affine[:3, :3] / grid.voxel_size)
    axes = left @ right
    return axes * [-np.sign(np.linalg.det(axes)), 1, 1]


def _read_vectors(path: Path, volume_count: int) -> np.ndarray:
    """Return the (3, `volume_count`) directions in `path`, which may also be transposed."""
    rows = filter(None, (re.findall(r"[^\s,;]+", line) for line in read_text(path).splitlines()))
    try:
        vectors = np.array(list(rows), float)
    except ValueError:
        vectors = np.empty(0)
    if vectors.shape not in ((3, volume_count), (volume_count, 3)):
        raise SrzooError(
            f"{path} does not hold three rows of {volume_count} numbers, one for each volume, so "
            "its gradients cannot be rotated to the new grid. Correct or remove it."
        )
    return vectors if len(vectors) == 3 else vectors.T

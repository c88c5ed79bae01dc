"""The error and the time of rigid registration, over random motions of up to 10 mm and 10°.

usage: python -m benchmarks.registration FIXED MOVING [--motion-count N]

FIXED and MOVING are co-registered 3D scans with voxels of about 1 mm. FIXED is made a stack of 4 mm
slices, 5 mm apart, in each plane in turn. The errors include that of the files' own alignment.
"""

import argparse
import time
from dataclasses import replace
from pathlib import Path
from typing import Any

import nibabel as nib
import numpy as np

from benchmarks.slice_profiles import add_noise, simulate_slices
from srzoo.estimation.registration import register_rigid
from srzoo.geometry.grid import Grid
from srzoo.geometry.transforms import RigidTransform
from srzoo.geometry.volume import Volume


def load_volume(path: Path) -> Volume:
    """Return the 3D NIfTI file at `path`, in its own axis order."""
    image: Any = nib.load(path)
    return Volume(image.get_fdata(dtype="f4"), Grid(image.shape, image.affine))


def simulate_stack(volume: Volume, axis: int, thickness: float = 4, spacing: float = 5) -> Volume:
    """Return noisy slices of `volume` along `axis`, with `thickness` and `spacing` in mm."""
    volume = volume.with_slice_axis(axis)
    grid, size = volume.grid.resize_axis(2, spacing), volume.grid.voxel_size[2]
    stack = simulate_slices(
        volume.voxels, "flat-top", thickness / size, spacing / size, grid.shape[2]
    )
    return Volume(add_noise(stack, volume.voxels), grid)


def sample_motion(rng: np.random.Generator, grid: Grid, limit: float = 10) -> RigidTransform:
    """Return a motion from `rng` about the centre of `grid`, of up to `limit` mm and degrees."""
    directions = rng.standard_normal((2, 3))
    directions *= (
        rng.uniform(limit / 2, limit, (2, 1)) / np.linalg.norm(directions, axis=1)[:, None]
    )
    centre = grid.affine[:3] @ [*(np.array(grid.shape) - 1) / 2, 1]
    return RigidTransform(directions[0], directions[1], centre)


def move_volume(volume: Volume, motion: RigidTransform) -> Volume:
    """Return `volume` with a header that is wrong by `motion`."""
    return replace(volume, grid=volume.grid.transform(motion))


def measure_displacement(matrix: np.ndarray, volume: Volume) -> float:
    """Return the mean distance in mm by which the (4, 4) `matrix` moves the tissue of `volume`."""
    indices = np.argwhere(volume.voxels > volume.voxels.mean())[::7]
    points = nib.affines.apply_affine(volume.grid.affine, indices)
    return float(np.linalg.norm(nib.affines.apply_affine(matrix, points) - points, axis=1).mean())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("fixed", type=Path)
    parser.add_argument("moving", type=Path)
    parser.add_argument("--motion-count", type=int, default=9)
    arguments = parser.parse_args()
    fixed, moving = load_volume(arguments.fixed), load_volume(arguments.moving)
    rng, errors, seconds = np.random.default_rng(0), [], []
    for index in range(arguments.motion_count):
        stack, motion = simulate_stack(fixed, index % 3), sample_motion(rng, fixed.grid)
        start = time.process_time()
        result = register_rigid(stack, move_volume(moving, motion))
        seconds.append(time.process_time() - start)
        errors.append(measure_displacement(result.matrix @ motion.matrix, stack))
    print(f"Error: median {np.median(errors):.2f} mm, worst {max(errors):.2f} mm")
    print(f"CPU time: median {np.median(seconds):.2f} s")


if __name__ == "__main__":
    main()

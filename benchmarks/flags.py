"""How often real stacks are flagged: unaltered, with a dark slice, and with motion.

usage: python -m benchmarks.flags STACK...

Each slice with tissue is halved in turn, and is detected if it is named. The odd slices are
shifted by 3 mm in each of four directions. Both are done at pixels of at least 1 mm, for speed.
"""

import argparse
from pathlib import Path

import numpy as np
from scipy import ndimage

from srzoo.estimation.artefacts import detect_artefacts
from srzoo.estimation.slice_axis import infer_slice_axis
from srzoo.geometry.resampling import resample
from srzoo.geometry.volume import Volume, to_float_voxels
from srzoo.io.reading import open_scan

DARK_GAIN = 0.5
SHIFT = 3.0
"""In mm."""
MIN_TISSUE_AREA = 0.1
"""A slice has tissue if it has this fraction of the largest area above the stack's mean."""
CASES = ("Unaltered", "Dark slice", "Motion")


def read_stack(path: Path) -> Volume:
    """Return the first volume in `path`, in float32 with its slices last."""
    scan = open_scan(path)
    volume = next(scan.read_volumes(infer_slice_axis(scan, prefer_coarsest=True).value))
    return volume.with_voxels(to_float_voxels(volume.voxels))


def shift_odd_slices(stack: Volume, angle: float) -> np.ndarray:
    """Return the voxels of `stack`, with the odd slices moved by `SHIFT` at `angle` in radians."""
    voxels = stack.voxels.copy()
    shift = SHIFT * np.array([np.cos(angle), np.sin(angle)]) / stack.grid.voxel_size[:2]
    for index in range(1, voxels.shape[2], 2):
        voxels[..., index] = ndimage.shift(voxels[..., index], shift, order=1, mode="nearest")
    return voxels


def count_flags(stack: Volume) -> np.ndarray:
    """Return the counts of flagged trials and of all trials on `stack`, for each of `CASES`."""
    unaltered = [any(detect_artefacts(stack.voxels, stack.grid))]
    grid = stack.grid.with_voxel_size(np.maximum(stack.grid.voxel_size, 1))
    stack = stack.with_voxels(resample(stack.voxels, stack.grid, grid, "linear"), grid)
    areas, dark = (stack.voxels > stack.voxels.mean()).sum(axis=(0, 1)), []
    for index in np.flatnonzero(areas >= MIN_TISSUE_AREA * areas.max()):
        gains = np.where(np.arange(len(areas)) == index, DARK_GAIN, 1).astype(np.float32)
        dark.append(index in detect_artefacts(stack.voxels * gains, grid).dark_slices)
    shifted = (shift_odd_slices(stack, angle) for angle in np.radians([0, 45, 90, 135]))
    motion = [bool(detect_artefacts(voxels, grid).motion) for voxels in shifted]
    return np.array([(sum(trials), len(trials)) for trials in (unaltered, dark, motion)])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("stacks", nargs="+", type=Path)
    print(f"| Stack | {' | '.join(CASES)} |\n|---|--:|--:|--:|")
    totals = np.zeros((len(CASES), 2), int)
    for path in parser.parse_args().stacks:
        counts = count_flags(read_stack(path))
        totals += counts
        print(f"| {path.name} | {' | '.join(f'{a}/{b}' for a, b in counts)} |", flush=True)
    print(f"| All | {' | '.join(f'{a}/{b} ({a / b:.0%})' for a, b in totals)} |")


if __name__ == "__main__":
    main()

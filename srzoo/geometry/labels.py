"""Nearest-neighbour resampling in which no label vanishes on a coarser grid."""

import itertools

import numpy as np

from srzoo.geometry.grid import Grid
from srzoo.geometry.resampling import resample
from srzoo.geometry.volume import ImageType, Volume

MAX_RESTORED_COUNT = 10_000
"""With more lost structures than this, the image is a texture and not a set of labels."""

_NEIGHBOUR_OFFSETS = np.array(list(itertools.product((-1, 0, 1), repeat=3)))


def _number_structures(labels: np.ndarray) -> np.ndarray:
    """Return a number from 1 for each value of each connected part of `labels`, and 0 elsewhere."""
    from scipy import ndimage  # Slow to import.

    is_foreground = (labels != 0) & np.isfinite(labels)
    numbers = ndimage.label(is_foreground, np.ones((3, 3, 3)))[0]
    values, value_indices = np.unique(labels[is_foreground], return_inverse=True)
    pairs = numbers[is_foreground].astype(np.int64) * len(values) + value_indices
    numbers[is_foreground] = np.unique(pairs, return_inverse=True)[1] + 1
    return numbers


def resample_nearest(volume: Volume, target: Grid) -> np.ndarray:
    """Return the voxels of the 3D `volume` on the grid `target`, by nearest neighbour.

    In a label map, a label or an isolated part of one that falls between the new voxels gets the
    voxel nearest to its centre. If that is the last voxel of another, it gets a neighbouring one.
    """
    labels, source = volume.voxels, volume.grid
    result = resample(labels, source, target, "nearest")
    is_finer = target.is_aligned_with(source) and all(target.voxel_size < source.voxel_size + 1e-6)
    if is_finer or volume.image_type is not ImageType.LABELS:
        return result
    numbers = _number_structures(labels)
    new_numbers = resample(numbers, source, target, "nearest")
    counts = np.bincount(new_numbers.ravel(), minlength=numbers.max() + 1)
    counts[0] = labels.size + result.size  # The background never runs out.
    if not 0 < np.count_nonzero(counts == 0) <= MAX_RESTORED_COUNT:
        return result

    indices = np.argwhere((counts == 0)[numbers])
    lost_numbers, transform = numbers[*indices.T], source.get_index_transform(target)
    for number in np.unique(lost_numbers):
        members = indices[lost_numbers == number]
        index = members[np.linalg.norm(members - members.mean(0), axis=1).argmin()]
        position = transform[:3, :3] @ index + transform[:3, 3]
        candidates = position.round().astype(int) + _NEIGHBOUR_OFFSETS
        candidates = candidates[((candidates >= 0) & (candidates < target.shape)).all(1)]
        candidates = candidates[counts[new_numbers[*candidates.T]] > 1]
        if len(candidates):
            distances = np.linalg.norm((candidates - position) * target.voxel_size, axis=1)
            nearest = tuple(candidates[distances.argmin()])
            counts[new_numbers[nearest]] -= 1
            result[nearest], new_numbers[nearest], counts[number] = labels[*index], number, 1
    return result

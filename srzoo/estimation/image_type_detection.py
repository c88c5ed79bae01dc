"""The rules that identify a 3D volume by its values alone. What none matches is an intensity.

Each starts with a subsample, which is enough to reject most scans.
"""

import numpy as np

from srzoo.geometry import ImageType, to_float_voxels


def _sample_values(volume: np.ndarray) -> np.ndarray:
    """Return up to 100,000 finite values from all of `volume`, or one zero if it has none."""
    values = volume.ravel("K")[:: volume.size // 100_003 + 1]
    values = (np.abs(values) if np.iscomplexobj(values) else values)[np.isfinite(values)]
    return values.astype(float) if values.size else np.zeros(1)


def is_label_map(volume: np.ndarray, has_hint: bool = False) -> bool:
    """Return whether `volume` has two values, or integers that mark regions or isolated points.

    With `has_hint`, from the file name, up to 100 distinct integers are enough.
    """
    values, counts = np.unique(_sample_values(volume), return_counts=True)
    # A mask that was saved from floats has a scaling slope, and reads back as near-integers.
    if len(values) > 2 and (np.abs(values - values.round()).max() > 0.1 or np.ptp(values) < 0.9):
        return False
    # FreeSurfer's `brainmask` is an intensity image, which has more values than this.
    max_count = 100 if has_hint else 2
    if len(values) <= max_count and 1 < len(np.unique(volume[np.isfinite(volume)])) <= max_count:
        return True
    background = volume.dtype.type(values[counts.argmax()])
    centre = tuple(slice(max(0, size // 2 - 24), size // 2 + 24) for size in volume.shape)
    is_label = _find_label_voxels(volume[centre], background)
    if is_label.size > 5000 and is_label.mean() < 0.5:
        return False
    return bool((is_label := _find_label_voxels(volume, background)).sum() > 0.85 * is_label.size)


def _find_label_voxels(volume: np.ndarray, background: np.number) -> np.ndarray:
    """Return whether each foreground voxel is isolated, or has equal neighbours on two axes."""
    padded = np.pad(
        np.where(np.isfinite(volume), volume, background), 1, constant_values=background
    )
    windows = np.lib.stride_tricks.sliding_window_view(padded, (3, 3, 3))
    is_foreground = windows[..., 1, 1, 1] != background
    lines = (windows[..., :, 1, 1], windows[..., 1, :, 1], windows[..., 1, 1, :])
    neighbours = np.stack([line[..., ::2][is_foreground] for line in lines], axis=1)
    is_equal = neighbours == volume[is_foreground][:, None, None]
    return (is_equal.any(2).sum(1) >= 2) | (is_equal | (neighbours == background)).all((1, 2))


def _has_wraps(volume: np.ndarray, period: float) -> bool:
    """Return whether the central slice of `volume` steps by nearly `period` within smooth areas.

    The air of MP2RAGE is noise over the whole range too, but in noise larger steps are rarer.
    """
    plane = to_float_voxels(volume.take(min(volume.shape) // 2, np.argmin(volume.shape))) / period
    steps = [np.abs(np.diff(rows, axis=0)) for rows in (plane, plane.T)]
    edges = np.concatenate([x[1:-1][np.maximum(x[:-2], x[2:]) < 0.1] for x in steps])
    return bool(np.sum(edges > 0.8) - np.sum(np.abs(edges - 0.7) < 0.1) > 0.002 * plane.size)


def classify_values(volume: np.ndarray, has_label_hint: bool = False) -> ImageType:
    """Return the type of `volume`. With `has_label_hint`, any few integers are a label map."""
    if is_label_map(volume, has_label_hint):
        return ImageType.LABELS
    # In Hounsfield units air is at -1000, and much of a body is within 150 of water.
    sample = _sample_values(volume)
    has_air = np.mean(np.abs(sample + 1000) < 50) > 0.05
    if has_air and np.sum(np.abs(sample) < 150) > 0.4 * np.sum(sample > -900):
        return ImageType.NON_MR
    # A phase is in radians, or in 12 or 13 bits. Scans have unsigned ranges of that size too.
    limits, period = np.array([-sample.min(), sample.max()]), np.ptp(sample)
    if any(np.allclose(limits, limit, rtol=0.03) for limit in (np.pi, 4096)) or (
        np.isclose(period, [2 * np.pi, 4096], rtol=0.03).any() and _has_wraps(volume, period)
    ):
        return ImageType.PHASE
    # Probabilities are mostly 0 or 1. Even a clipped scan has far less of its foreground at 1.
    is_map = (
        np.allclose(limits, [0, 1], atol=0.01) and np.quantile(sample[sample > 0.02], 0.7) > 0.95
    )
    return ImageType.MAP if is_map else ImageType.INTENSITY


def has_bounded_values(volume: np.ndarray) -> bool:
    """Return whether `volume` fills 0 to 1, saturates, or lies on both sides of its background."""
    values = _sample_values(volume)
    plateau = min(max(0.005, 10 / values.size), 1)  # A few values can be close by chance.
    minimum, lower_centre, upper_centre, near_maximum, maximum = np.quantile(
        values, [0, 0.45, 0.55, 1 - plateau, 1]
    )
    tolerance = 0.001 * (maximum - minimum)
    return bool(
        (minimum > -0.01 and 0.5 < maximum < 1.01)
        or maximum - near_maximum < tolerance
        or (upper_centre - lower_centre < tolerance and lower_centre > 0.75 * minimum + maximum / 4)
    )

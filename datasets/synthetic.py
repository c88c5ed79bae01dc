"""Synthetic scans, so that training needs no download.

They do not resemble a brain, but have the features that a network learns from: curved edges of
every contrast and sharpness, thin structures, ringing and noise.
"""

import functools

import numpy as np
from scipy import fft

from srzoo.datasets.case import SPLITS, Case, CaseData
from srzoo.datasets.degradation import DegradationConfig
from srzoo.geometry import Grid, Volume

SLICE_SIZE = 96
SLICE_COUNT = 16

Shape = tuple[int, ...]


@functools.cache
def _get_frequency_magnitudes(shape: Shape) -> np.ndarray:
    """Return the frequency of each `rfftn` coefficient of an image, in cycles per pixel."""
    axes = np.ix_(*map(fft.fftfreq, shape[:-1]), fft.rfftfreq(shape[-1]))
    return functools.reduce(np.hypot, axes).astype(np.float32)


def _sample_complex_noise(rng: np.random.Generator, shape: Shape) -> np.ndarray:
    return rng.standard_normal((*shape, 2), np.float32).view(np.complex64)[..., 0]


def _sample_field(rng: np.random.Generator, shape: Shape, length: float) -> np.ndarray:
    """Return a smooth random field of unit variance, with features about `length` pixels wide."""
    radius = _get_frequency_magnitudes(shape)
    # The second term gives a 2D section of a 3D field the statistics of a 2D field.
    decay = rng.uniform(1.5, 3) + (len(shape) - 2) / 4
    amplitude = (1 + (radius * np.float32(3 * length)) ** 2) ** np.float32(-decay)
    amplitude.flat[0] = 0
    field = fft.irfftn(amplitude * _sample_complex_noise(rng, radius.shape))
    return field / field.std()


def _sample_log_uniform(rng: np.random.Generator, minimum: float, maximum: float) -> float:
    return float(np.exp(rng.uniform(np.log(minimum), np.log(maximum))))


def _sample_phantom(rng: np.random.Generator, shape: Shape = (2 * SLICE_SIZE,) * 2) -> np.ndarray:
    """Overlay regions and thin bands along the level sets of random fields.

    `shape` exceeds the scan's matrix, because real anatomy has detail beyond a scan's resolution.
    """
    image = np.full(shape, rng.uniform(0, 0.7), np.float32)
    for _ in range(rng.integers(2, 6)):
        field = _sample_field(rng, shape, _sample_log_uniform(rng, 8, 60))
        slope = np.abs(np.diff(field)).mean() * 1.6
        distance = (field - rng.uniform(-0.3, 1.2)) / slope  # Signed, to the contour; approximate.
        if rng.random() < 0.45:
            distance = _sample_log_uniform(rng, 0.5, 5) - np.abs(distance)
        opacity = 0.5 + 0.5 * np.tanh(distance / _sample_log_uniform(rng, 0.4, 2.5))
        texture = rng.uniform(0, 0.15) * _sample_field(rng, shape, _sample_log_uniform(rng, 3, 40))
        image += opacity * (rng.uniform(0, 1) ** 1.3 * (1 + texture) - image)
    if rng.random() < 0.3:
        image *= 0.5 + 0.5 * np.tanh(40 * (_sample_field(rng, shape, 120) + 0.7))  # Air.
    return image * (1 + 0.1 * _sample_field(rng, shape, 120))


def _simulate_scan(
    phantom: np.ndarray, rng: np.random.Generator, size: int = SLICE_SIZE
) -> np.ndarray:
    """Return the magnitude image of `size` noisy central k-space samples along each axis."""
    frequencies, ndim = fft.fftfreq(size, 1 / size).round().astype(int), phantom.ndim
    kspace = fft.fftn(phantom, norm="forward")[np.ix_(*[frequencies] * ndim)]
    kspace += _sample_complex_noise(rng, kspace.shape) * (
        _sample_log_uniform(rng, 0.002, 0.025) / size ** (ndim / 2)
    )
    # Scanners often sample only part of k-space, and zero-fill the rest.
    is_sampled = [np.abs(frequencies) <= size / 2 * rng.uniform(0.65, 1.1) for _ in range(ndim)]
    mask = functools.reduce(np.logical_and.outer, is_sampled)
    return np.abs(fft.ifftn(kspace * mask, norm="forward"))


def _stack_slices(slices: list[np.ndarray] | np.ndarray, grid: Grid | None = None) -> CaseData:
    voxels = np.moveaxis(np.array(slices), 0, 2)
    voxels.setflags(write=False)  # The result is cached, and shared by all callers.
    return CaseData(Volume(voxels, grid or Grid.from_shape(voxels.shape)))


@functools.cache
def generate_slices(seed: int) -> CaseData:
    """Generate a (96, 96, 16) volume from `seed`. Independent slices give a 2D model most data."""
    rng = np.random.default_rng(seed)
    return _stack_slices([_simulate_scan(_sample_phantom(rng), rng) for _ in range(SLICE_COUNT)])


@functools.cache
def generate_continuous(seed: int, slice_count: int) -> CaseData:
    """Generate a (96, 96, `slice_count`) volume from `seed`, for models with slices as channels.

    The structures drift and blend into each other along the slice axis.
    """
    rng = np.random.default_rng(seed)
    keyframes, drift = [_sample_phantom(rng) for _ in range(5)], rng.uniform(-0.5, 0.5, 2)
    slices = []
    for index, depth in enumerate(np.linspace(0, len(keyframes) - 1, slice_count, endpoint=False)):
        keyframe_index, weight = int(depth), np.float32(depth % 1)
        phantom = (1 - weight) * keyframes[keyframe_index] + weight * keyframes[keyframe_index + 1]
        slices.append(
            _simulate_scan(np.roll(phantom, (index * drift).round().astype(int), (0, 1)), rng)
        )
    return _stack_slices(slices)


@functools.cache
def generate_isotropic(seed: int) -> CaseData:
    """Generate an isotropic (56, 56, 56) volume of 1 mm voxels from `seed`, for thick slices."""
    rng = np.random.default_rng(seed)
    voxels = _simulate_scan(_sample_phantom(rng, (96, 96, 96)), rng, size=56)
    return _stack_slices(voxels, Grid(voxels.shape, np.eye(4)))


def make_synthetic_cases(config: DegradationConfig) -> list[Case]:
    """Return the cases of `--data synthetic`, from the generator that suits `config`."""
    generate, split_sizes = functools.partial(generate_slices), (64, 2, 4)
    if config.acquisition.is_through_plane:
        generate, split_sizes = functools.partial(generate_isotropic), (20, 2, 4)
    elif config.channels > 1:
        generate = functools.partial(
            generate_continuous, slice_count=max(config.channels, SLICE_COUNT)
        )
    splits = [split for split, size in zip(SPLITS, split_sizes, strict=True) for _ in range(size)]
    return [
        Case(
            name := f"synthetic-{seed:02}",
            name,
            functools.partial(generate, seed),
            split,
            is_synthetic=True,
        )
        for seed, split in enumerate(splits)
    ]

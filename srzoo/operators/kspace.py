"""Operators in k-space. Resizing keeps an image's mean and its field of view."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Final

import numpy as np

from srzoo.geometry import PLANE_AXES, Array, Axes, reshape_along
from srzoo.operators.base import STATIC, LinearOperator, ScaleOperator
from srzoo.operators.kspace_filter import KSpaceFilter
from srzoo.parallel import get_idle_core_count, map_threaded

AxisResize = Callable[[Array, int, int], Array]
"""A linear function of an image, its new length, and the axis."""

CHUNK_SIZE = 2**16
"""In pixels."""

NORM: Final = "ortho"
"""With the other norms, NumPy takes one direction in double precision, which is much slower."""


def _shift_origin(spectrum: Array, frequencies: np.ndarray, old: int, new: int, axis: int) -> Array:
    """Move the origin from the first of `old` pixels to the first of `new`, and keep the mean."""
    phase = np.exp(1j * np.pi * frequencies * (1 / new - 1 / old)) * (new / old) ** 0.5
    return spectrum * reshape_along(phase.astype(spectrum.dtype), axis, spectrum.ndim)


def _make_zeros(spectrum: Array, length: int, axis: int) -> Array:
    shape = (*spectrum.shape[:axis], length, *spectrum.shape[axis + 1 :])
    return spectrum.__array_namespace__().zeros(shape, spectrum.dtype)


def _resize_axis_periodic(image: Array, new: int, axis: int) -> Array:
    xp, old = image.__array_namespace__(), image.shape[axis]
    count = min(old, new)
    frequencies = np.fft.fftfreq(count, 1 / count).round().astype(int)
    spectrum = xp.take(xp.fft.fft(image + 0j, axis=axis, norm=NORM), frequencies % old, axis)
    spectrum = _shift_origin(spectrum, frequencies, old, new, axis)
    positive, negative = xp.split(spectrum, [(count + 1) // 2], axis)
    spectrum = xp.concatenate([positive, _make_zeros(spectrum, new - count, axis), negative], axis)
    return xp.fft.ifft(spectrum, axis=axis, norm=NORM)


def _resize_axis_mirrored(image: Array, new: int, axis: int, taper: float = 0) -> Array:
    xp, old = image.__array_namespace__(), image.shape[axis]
    doubled, count = xp.concatenate([image, xp.flip(image, axis)], axis), min(old, new)
    spectrum = xp.split(xp.fft.rfft(doubled, axis=axis, norm=NORM), [count], axis)[0]
    spectrum = _shift_origin(spectrum, np.arange(count) / 2, old, new, axis)
    if taper:
        gains = KSpaceFilter(taper=taper).get_gains(np.arange(count) / old, 0)
        spectrum = spectrum / reshape_along(gains.astype(np.float32), axis, image.ndim)
    # If NumPy had to pad the spectrum, it would transform one line at a time.
    spectrum = xp.concatenate([spectrum, _make_zeros(spectrum, new + 1 - count, axis)], axis)
    return xp.split(xp.fft.irfft(spectrum, axis=axis, norm=NORM), 2, axis)[0]


def _resize_axes(resize: AxisResize, image: Array, shape: tuple[int, ...], axes: Axes) -> Array:
    for axis, length in zip(axes, shape, strict=True):
        image = _resize_in_chunks(resize, image, length, axis)
    return image


def _resize_in_chunks(resize: AxisResize, image: Array, length: int, axis: int) -> Array:
    """Split a large NumPy array into chunks that stay in cache, and use all idle cores."""
    if not isinstance(image, np.ndarray) or image.size < 4 * CHUNK_SIZE or image.ndim == 1:
        return resize(image, length, axis)
    other = max((a for a in range(image.ndim) if a != axis), key=lambda a: image.shape[a])
    chunks = np.array_split(image, min(image.shape[other], image.size // CHUNK_SIZE), other)
    results = map_threaded(lambda x: resize(x, length, axis), chunks, get_idle_core_count())
    return np.concatenate(list(results), other)


def resize_periodic(image: Array, shape: tuple[int, ...], axes: Axes = (0, 1)) -> Array:
    """Return the complex image of `shape` on `axes` with the frequencies that `image` shares."""
    return _resize_axes(_resize_axis_periodic, image, shape, axes)


def resize_mirrored(image: Array, shape: tuple[int, ...], axes: Axes = (0, 1)) -> Array:
    """Resize `axes` of a real `image` to `shape` with a mirrored border, so that no edge wraps."""
    return _resize_axes(_resize_axis_mirrored, image, shape, axes)


def crop_to_sampled_matrix(low_res: Array, kspace_filter: KSpaceFilter, axes: Axes) -> Array:
    """Return the smaller image that `low_res` would be on `axes` without `kspace_filter`."""
    for axis, fraction in zip(axes, kspace_filter.sampled_fractions, strict=True):
        length = max(1, round(low_res.shape[axis] * fraction))
        low_res = _resize_axis_mirrored(low_res, length, axis, kspace_filter.taper)
    return low_res


def truncate_kspace(high_res: Array, scale: int, axes: Axes = (0, 1)) -> Array:
    """Return the complex image of `high_res` with a matrix `scale` times smaller on `axes`."""
    return resize_periodic(high_res, tuple(high_res.shape[axis] // scale for axis in axes), axes)


def zero_fill(low_res: Array, scale: int, axes: Axes = (0, 1)) -> Array:
    """Enlarge `axes` of `low_res` by `scale` with zeros in k-space, and return the real part."""
    return resize_periodic(low_res, tuple(low_res.shape[axis] * scale for axis in axes), axes).real


def zero_fill_mirrored(low_res: Array, scale: int, axes: Axes = (0, 1)) -> Array:
    """Zero-fill `axes` of `low_res` by `scale`, without a ghost of one edge at the other."""
    return resize_mirrored(low_res, tuple(low_res.shape[axis] * scale for axis in axes), axes)


class KSpaceTruncation(ScaleOperator):
    """A matrix that is `scale` times smaller on `axes`. The measurement is a complex image."""

    def forward(self, image: Array) -> Array:
        return truncate_kspace(image, self.scale, self.axes)

    def adjoint(self, measurement: Array) -> Array:
        shape = tuple(measurement.shape[axis] * self.scale for axis in self.axes)
        return resize_periodic(measurement, shape, self.axes) / self.scale ** len(self.axes)

    def pseudo_inverse(self, measurement: Array) -> Array:
        return zero_fill_mirrored(measurement.real, self.scale, self.axes)


class KSpaceLowPass(ScaleOperator):
    """The frequencies of `KSpaceTruncation` at full size, for real images. It is self-adjoint."""

    def forward(self, image: Array) -> Array:
        return zero_fill(truncate_kspace(image, self.scale, self.axes), self.scale, self.axes)

    adjoint = pseudo_inverse = forward


@dataclass(frozen=True, eq=False)
class KSpaceWeighting(LinearOperator):
    """Real gains for the frequencies of two adjacent `axes`. The measurement is a complex image."""

    gains: Array
    """(height, width), in the order of `numpy.fft`."""
    inverse_gains: Array
    """Their regularised reciprocals."""
    axes: Axes = field(default=PLANE_AXES, metadata=STATIC)

    def forward(self, image: Array) -> Array:
        return self._apply_gains(image, self.gains)

    adjoint = forward

    def pseudo_inverse(self, measurement: Array) -> Array:
        return self._apply_gains(measurement, self.inverse_gains)

    def _apply_gains(self, image: Array, gains: Array) -> Array:
        fft = image.__array_namespace__().fft
        gains = gains.reshape(*gains.shape, *[1] * (image.ndim - self.axes[1] - 1))
        spectrum = fft.fft2(image, axes=self.axes, norm=NORM)
        return fft.ifft2(spectrum * gains, axes=self.axes, norm=NORM)

"""XLA's own convolution, and the steps that every convolution algorithm shares."""

from collections.abc import Callable

import jax.numpy as jnp
from jax import Array, lax

Activation = Callable[[Array], Array]
"""A function of each pixel's channels. It may change the channel count."""


def convolve_direct(images: Array, kernel: Array, channel_multiple: int = 1) -> Array:
    """Convolve zero-padded NHWC `images` with an HWIO `kernel`, in the dtype of `images`.

    Both channel counts are padded to a `channel_multiple` for the computation.
    """
    input_padding, output_padding = ((0, -count % channel_multiple) for count in kernel.shape[2:])
    sums = lax.conv_general_dilated(
        jnp.pad(images, [(0, 0)] * 3 + [input_padding]),
        jnp.pad(kernel.astype(images.dtype), [(0, 0), (0, 0), input_padding, output_padding]),
        window_strides=(1, 1),
        padding="SAME",
        dimension_numbers=("NHWC", "HWIO", "NHWC"),
        precision=lax.Precision.HIGHEST,
    )
    return sums[..., : kernel.shape[3]]


def mask_padding(images: Array, extent: Array | None) -> Array:
    """Set NHWC `images` to zero beyond the (height, width) `extent`, if there is one."""
    if extent is None:
        return images
    rows, columns = (jnp.arange(images.shape[1 + axis]) < extent[axis] for axis in (0, 1))
    return jnp.where((rows[:, None] & columns)[..., None], images, 0)


def apply_epilogue(
    sums: Array, bias: Array | None, gain: float, activation: Activation | None, skip: Array | None
) -> Array:
    """Return `activation(gain * (sums + bias)) + skip`, without the terms that are None."""
    sums = sums if bias is None else sums + bias.astype(sums.dtype)
    sums = sums if gain == 1 else gain * sums
    result = activation(sums) if activation else sums
    return result if skip is None else skip + result

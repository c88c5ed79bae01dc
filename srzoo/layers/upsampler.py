"""The sub-pixel upsampler of CSN, FC2N, EDSR and RDN, fused from its last layer backwards.

It is linear, and ends in very few channels. So a step need not compute features for the next
layer: it can compute their contributions to the result, which are far fewer. Only the zero padding
between layers cannot be fused. Contributions are therefore kept separate for each intermediate
pixel, and summed by convolutions with constant kernels, whose own padding drops exactly those that
would have passed outside the image.
"""

from functools import partial

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
from jax import Array

from srzoo.geometry import pixel_shuffle
from srzoo.layers.convolution import XAVIER, Convolution, ConvParams, einsum_highest_precision
from srzoo.layers.fused_linear import fuse_pointwise

KernelAndBias = tuple[Array, Array]

# All tables are for one axis. A pixel's window is the output pixels that it covers, and one more on
# each side. Tap t of a kernel reads the pixel at offset t - 1.


def _make_scatter_table(factor: int) -> np.ndarray:
    """Return [sub-pixel, tap, window]: where the output layer sends each of `factor` sub-pixels."""
    pixel, tap, window = np.ogrid[:factor, :3, : factor + 2]
    return (window - 1 == pixel - (tap - 1)).astype(np.float32)


def _make_overlap_add_table(factor: int) -> np.ndarray:
    """Return [tap, window, sub-pixel]: the kernel that sums windows at a stride of `factor`."""
    tap, window, pixel = np.ogrid[:3, : factor + 2, :factor]
    return ((tap - 1) * factor + window - 1 == pixel).astype(np.float32)


def _make_slot_tables() -> tuple[np.ndarray, np.ndarray]:
    """Return the tables that map ×2 windows of 4 pixels to ×4 windows of 6, through 14 slots.

    A slot is a position in the ×4 window of this low-resolution pixel or of a neighbour. The tables
    are [intermediate pixel, tap, ×2 window, slot], and the kernel [tap, slot, ×4 window].
    """
    pixel, tap, window = np.indices((2, 3, 4))
    neighbour, offset = np.divmod(pixel - (tap - 1), 2)
    positions, slot = np.unique((1 - neighbour) * 6 + 2 * offset + window, return_inverse=True)
    scatter = np.eye(len(positions), dtype=np.float32)[slot.reshape(2, 3, 4)]
    return scatter, np.eye(3 * 6, dtype=np.float32)[positions].reshape(-1, 3, 6).swapaxes(0, 1)


_SLOT_SCATTER, _SLOT_GATHER = _make_slot_tables()
_BIAS_WINDOWS = np.eye(4, 6, dtype=np.float32) + np.eye(4, 6, 2, dtype=np.float32)
"""[×2 window, ×4 window]: the same mapping for the bias."""


def _make_separable_kernel(table: np.ndarray, channels: int) -> Array:
    """Return the 3×3 kernel that applies a [tap, input, output] `table` to each of `channels`."""
    kernel = np.einsum("tia,ujb,cd->tuijcabd", table, table, np.eye(channels, dtype=np.float32))
    return jnp.asarray(kernel.reshape(3, 3, table.shape[1] ** 2 * channels, -1))


def _fuse_last_step(step: KernelAndBias, factor: int, output_kernel: Array) -> KernelAndBias:
    """Fuse `step`, which upsamples by `factor`, with `output_kernel`, so that it gives windows."""
    table = _make_scatter_table(factor)
    matrix = einsum_highest_precision("pta,qub,tufc->pqfabc", table, table, output_kernel)
    return fuse_pointwise(*step, matrix.reshape(len(step[1]), -1))


def _fuse_previous_step(
    step: KernelAndBias, last_step: KernelAndBias, channels: int
) -> tuple[KernelAndBias, KernelAndBias]:
    """Fuse a ×2 `step` with the fused `last_step`: one layer gives slots, and one sums them."""
    kernel, bias = last_step[0].reshape(3, 3, -1, 4, 4, channels), last_step[1].reshape(4, 4, -1)
    matrix = einsum_highest_precision(
        "ptas,qubz,tufabc->pqfszc", _SLOT_SCATTER, _SLOT_SCATTER, kernel
    )
    bias = einsum_highest_precision("aw,bv,abc->wvc", _BIAS_WINDOWS, _BIAS_WINDOWS, bias).ravel()
    slot_layer = fuse_pointwise(*step, matrix.reshape(len(step[1]), -1))
    return slot_layer, (_make_separable_kernel(_SLOT_GATHER, channels), bias)


class Upsampler(nn.Module):
    """Steps of conv(3) and a pixel shuffle, then conv(3) to `channels`, in float32.

    A `scale` that is a power of two takes steps of ×2, and any other takes one step.
    """

    scale: int
    channels: int
    kernel_init: nn.initializers.Initializer = XAVIER
    features: int | None = None
    """The channel count after each step. By default it is that of the input."""

    @nn.compact
    def __call__(self, images: Array) -> Array:
        """Upsample `images`, of shape (batch, height, width, features)."""
        features, channels = self.features or images.shape[-1], self.channels
        exponent = self.scale.bit_length() - 1
        factors = [2] * exponent if self.scale == 2**exponent else [self.scale]
        make_params = partial(ConvParams, kernel_init=self.kernel_init)
        steps = [
            make_params(features * factor**2, grid_scale=2**index, name=f"step{index}")(
                features if index else images.shape[-1]
            )
            for index, factor in enumerate(factors)
        ]
        output_kernel, bias = make_params(
            channels, grid_scale=self.scale, is_output=True, name="output"
        )(features)

        # A step is fused only if that reduces its channel count.
        final_factor = 1
        if (factors[-1] + 2) ** 2 * channels < factors[-1] ** 2 * features:
            steps[-1] = _fuse_last_step(steps[-1], factors[-1], output_kernel)
            final_factor, factors[-1] = factors[-1], 1
            if len(steps) > 1 and _SLOT_SCATTER.shape[-1] ** 2 * channels < 4 * features:
                steps[-2:] = _fuse_previous_step(steps[-2], steps[-1], channels)
                final_factor, factors[-2] = 4, 1
            output_kernel = _make_separable_kernel(_make_overlap_add_table(final_factor), channels)

        for factor, step in zip(factors, steps, strict=True):
            images = pixel_shuffle(Convolution()(images, *step), factor)
        blocks = Convolution()(images.astype(jnp.float32), output_kernel)
        return pixel_shuffle(blocks, final_factor) + bias

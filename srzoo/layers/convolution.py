"""The convolution layer of all models, which selects its algorithm by platform and shape."""

from functools import partial

import flax.linen as nn
import jax.numpy as jnp
from jax import Array

from srzoo.layers.compiler import get_platform
from srzoo.layers.direct import Activation, apply_epilogue, convolve_direct, mask_padding
from srzoo.layers.winograd.operations import convolve_fused
from srzoo.layers.winograd.transforms import KERNEL_SIZES, LANE_COUNT

MIN_WINOGRAD_CHANNELS = LANE_COUNT
"""With fewer input or output channels, a matrix product is faster than Winograd's algorithm."""

TENSOR_CORE_CHANNELS = 8
"""cuDNN's fastest 16-bit kernels need both channel counts to be a multiple of this."""

XAVIER = nn.initializers.xavier_uniform()

einsum_highest_precision = partial(jnp.einsum, precision="highest")
"""`jnp.einsum` without the reduced precision that a GPU uses for float32 by default."""


def _convolve_pointwise(images: Array, matrix: Array) -> Array:
    """Multiply each pixel of `images` by an (inputs, outputs) `matrix`."""
    pixels = images.reshape(-1, len(matrix))
    products = einsum_highest_precision("pi,io->po", pixels, matrix.astype(images.dtype))
    return products.reshape(*images.shape[:-1], -1)


def _shift_images(images: Array, size: int) -> list[Array]:
    """Return zero-padded `images` as each tap of a `size`×`size` kernel reads them, row-major."""
    _, height, width, _ = images.shape
    margin = (size // 2, size // 2)
    padded = jnp.pad(images, ((0, 0), margin, margin, (0, 0)))
    return [padded[:, i : i + height, j : j + width] for i in range(size) for j in range(size)]


def _gather_taps(images: Array, size: int) -> Array:
    """Return each pixel's `size`×`size` neighbourhood, as channels (row, column, channel)."""
    return jnp.concatenate(_shift_images(images, size), axis=-1)


def _sum_taps(products: Array, size: int) -> Array:
    """Shift and sum the per-tap `products`, whose channels are (row, column, output)."""
    per_tap = jnp.split(products, size * size, axis=-1)
    first, *rest = (_shift_images(tap, size)[index] for index, tap in enumerate(per_tap))
    return sum(rest, first)


class Im2Col(nn.Module):
    """Each pixel's zero-padded 3×3 neighbourhood as channels."""

    def __call__(self, images: Array, extent: Array | None = None) -> Array:
        """Expand NHWC `images`, which count as zero beyond the (height, width) `extent`."""
        return _gather_taps(mask_padding(images, extent), 3)


class Convolution(nn.Module):
    """A zero-padded convolution without parameters of its own, in the dtype of its input."""

    activation: Activation | None = None
    gain: float = 1

    def __call__(
        self,
        images: Array,
        kernel: Array,
        bias: Array | None = None,
        skip: Array | None = None,
        extent: Array | None = None,
    ) -> Array:
        """Return `activation(gain * (images ⋆ kernel + bias)) + skip`.

        Args:
            images: Of shape (batch, height, width, inputs).
            kernel: Of shape (size, size, inputs, outputs).
            bias: Of shape (outputs,).
            skip: Broadcastable to the result.
            extent: The (height, width) beyond which `images` count as zero, and the result is
                undefined.
        """
        (size, _, input_count, output_count), activation = kernel.shape, self.activation
        if size == 1:
            sums = _convolve_pointwise(images, kernel[0, 0])
        elif self.is_initializing():  # Only the shapes matter.
            sums = convolve_direct(images, kernel)
        elif get_platform() != "cpu":
            channel_multiple = 1 if images.dtype == jnp.float32 else TENSOR_CORE_CHANNELS
            sums = convolve_direct(mask_padding(images, extent), kernel, channel_multiple)
        elif input_count < MIN_WINOGRAD_CHANNELS and input_count <= output_count:
            taps = _gather_taps(mask_padding(images, extent), size)
            sums = _convolve_pointwise(taps, kernel.reshape(-1, output_count))
        elif output_count < MIN_WINOGRAD_CHANNELS:
            per_tap = jnp.moveaxis(kernel, 2, 0).reshape(input_count, -1)
            sums = _sum_taps(mask_padding(_convolve_pointwise(images, per_tap), extent), size)
        elif size not in KERNEL_SIZES:
            sums = convolve_direct(mask_padding(images, extent), kernel)
        elif activation in (None, nn.relu):
            return convolve_fused(self.gain, bool(activation), images, kernel, bias, skip, extent)
        else:
            sums = convolve_fused(self.gain, False, images, kernel, bias, None, extent)
            return apply_epilogue(sums, None, 1, activation, skip)
        return apply_epilogue(sums, bias, self.gain, activation, skip)


class ConvParams(nn.Module):
    """The float32 kernel and bias of a convolution that a layer fuses with another."""

    features: int
    size: int = 3
    kernel_init: nn.initializers.Initializer = XAVIER
    grid_scale: int = 1
    """The resolution of the unfused layer, relative to the network's input."""
    is_output: bool = False
    """Whether it produces the image, as an `Output` does."""

    @nn.compact
    def __call__(self, input_count: int) -> tuple[Array, Array]:
        """Return the (size, size, `input_count`, features) kernel, and the bias."""
        shape = (self.size, self.size, input_count, self.features)
        kernel = self.param("kernel", self.kernel_init, shape)
        return kernel, self.param("bias", nn.initializers.zeros, (self.features,))


class Conv(nn.Module):
    """A zero-padded size×size convolution to `features` channels, with float32 parameters."""

    features: int
    size: int = 3
    kernel_init: nn.initializers.Initializer = XAVIER
    use_bias: bool = True
    activation: Activation | None = None
    gain: float = 1
    """A constant factor, applied before the activation."""

    @nn.compact
    def __call__(self, images: Array, skip: Array | None = None) -> Array:
        """Convolve (batch, height, width, channels) `images`. `skip` is added after activation."""
        shape = (self.size, self.size, images.shape[-1], self.features)
        kernel = self.param("kernel", self.kernel_init, shape)
        bias = self.param("bias", nn.initializers.zeros, shape[-1:]) if self.use_bias else None
        return Convolution(self.activation, self.gain)(images, kernel, bias, skip)


class Output(Conv):
    """A convolution that produces the image. A recipe may initialise it to zero."""

    is_output = True

"""Sequences of layers without activations, fused into fewer operations.

The parameters remain those of the unfused network and the fusion is traced, so gradients flow
through it and training is faster too. Every fusion is exact, including at the borders.
"""

import flax.linen as nn
import jax.numpy as jnp
from jax import Array

from srzoo.layers.convolution import (
    XAVIER,
    Convolution,
    ConvParams,
    Im2Col,
    einsum_highest_precision,
)


def fuse_pointwise(kernel: Array, bias: Array, matrix: Array) -> tuple[Array, Array]:
    """Fuse an HWIO `kernel` and its `bias` with a following (outputs, new outputs) `matrix`."""
    return (
        einsum_highest_precision("hwim,mo->hwio", kernel, matrix),
        einsum_highest_precision("m,mo->o", bias, matrix),
    )


class LinearHead(nn.Module):
    """conv(3), conv(1), conv(3), all to `features` channels."""

    features: int

    @nn.compact
    def __call__(self, images: Array) -> Array:
        first = ConvParams(self.features, name="first")(images.shape[-1])
        middle_kernel, middle_bias = ConvParams(self.features, 1, name="middle")(self.features)
        last_kernel, last_bias = ConvParams(self.features, name="last")(self.features)
        kernel, bias = fuse_pointwise(*first, middle_kernel[0, 0])
        bias += middle_bias
        if 9 * images.shape[-1] >= self.features:
            return Convolution()(Convolution()(images, kernel, bias), last_kernel, last_bias)
        # The inner bias multiplies a channel of ones, so that zero padding still applies to it.
        taps = jnp.concatenate([Im2Col()(images), jnp.ones_like(images[..., :1])], axis=-1)
        matrix = jnp.vstack([kernel.reshape(-1, self.features), bias])
        fused_kernel = einsum_highest_precision("im,hwmo->hwio", matrix, last_kernel)
        return Convolution()(taps, fused_kernel, last_bias)


class WeightedConcatenation(nn.Module):
    """conv(1) of the concatenated inputs, each multiplied by a scalar that is initially 1."""

    features: int
    kernel_init: nn.initializers.Initializer = XAVIER
    learn_scalars: bool = True
    last_size: int | None = None
    """The size of a convolution to `features` that the last input passes through first, if any."""

    @nn.compact
    def __call__(self, *inputs: Array) -> Array:
        count, features, init = len(inputs), self.features, self.kernel_init
        ones = nn.initializers.ones
        scalars = self.param("scalars", ones, (count,)) if self.learn_scalars else jnp.ones(count)
        mix_kernel, bias = ConvParams(features, 1, init, name="mix")(count * features)
        matrices = mix_kernel.reshape(count, features, features) * scalars[:, None, None]
        kernels = list(matrices[:, None, None])
        if self.last_size:
            last = ConvParams(features, self.last_size, init, name="last")(inputs[-1].shape[-1])
            kernels[-1], last_bias = fuse_pointwise(*last, matrices[-1])
            bias += last_bias
        total = Convolution()(inputs[0], kernels[0], bias)
        for x, kernel in zip(inputs[1:], kernels[1:], strict=True):
            total = Convolution()(x, kernel, skip=total)
        return total

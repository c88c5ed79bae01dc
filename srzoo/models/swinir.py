"""Liang and others, "SwinIR: Image Restoration Using Swin Transformer", ICCV Workshops 2021.

A linear layer on each pixel's features is written as conv(1).
"""

from functools import partial
from typing import Literal

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
from jax import lax

from srzoo.errors import SrzooError
from srzoo.geometry import PLANE_AXES, Array, pixel_shuffle, pixel_unshuffle
from srzoo.layers import Conv, Output, Upsampler, compute_window_attention
from srzoo.models.network import Network

INIT = nn.initializers.truncated_normal(0.02)
UPSAMPLER_FEATURES = 64

Linear = partial(Conv, size=1, kernel_init=INIT)


def apply_gelu(x: Array) -> Array:
    return x * (1 + lax.erf(x / 2**0.5)) / 2


def apply_layer_norm(x: Array, name: str) -> Array:
    return nn.LayerNorm(1e-5, x.dtype, use_fast_variance=False, name=name)(x)


def partition_windows(images: Array, window: int) -> Array:
    """Reshape NHWC `images` to (batch, windows, `window`², channels)."""
    return pixel_unshuffle(images, window).reshape(len(images), -1, window**2, images.shape[-1])


def get_relative_position_index(window: int) -> np.ndarray:
    """Return the relative position index of each pair of pixels in a `window`×`window` square."""
    rows, columns = (
        np.subtract.outer(x, x) + window - 1 for x in np.divmod(range(window**2), window)
    )
    return rows * (2 * window - 1) + columns


def make_shift_mask(height: int, width: int, window: int, shift: int) -> Array:
    """Mark the pixel pairs that share a `window` only because a cyclic `shift` wrapped around.

    The image is `height`×`width`, and the mask is (windows, `window`², `window`²).
    """
    rows, columns = (np.arange(length) >= length - shift for length in (height, width))
    regions = jnp.asarray(
        partition_windows((2 * rows[:, None] + columns)[None, ..., None], window)[0]
    )
    return regions != regions.mT


class WindowAttention(nn.Module):
    heads: int
    window: int
    shift: int

    @nn.compact
    def __call__(self, x: Array) -> Array:
        (batch, height, width, features), window = x.shape, self.window
        tokens = partition_windows(jnp.roll(x, -self.shift, PLANE_AXES), window)
        qkv = Linear(3 * features, name="qkv")(tokens)
        bias_table = self.param("positions", INIT, ((2 * window - 1) ** 2, self.heads))
        is_masked = make_shift_mask(height, width, window, self.shift)
        attended = compute_window_attention(
            qkv.reshape(-1, window**2, 3, self.heads, features // self.heads),
            bias_table.T[:, get_relative_position_index(window)].astype(x.dtype),
            jnp.tile(is_masked, (batch, 1, 1)) if self.shift else None,
        ).reshape(tokens.shape)
        blocks = Linear(features, name="project")(attended).reshape(
            batch, height // window, width // window, -1
        )
        return jnp.roll(pixel_shuffle(blocks, window), self.shift, PLANE_AXES)


class TransformerLayer(nn.Module):
    heads: int
    window: int
    shift: int
    expansion: int

    @nn.compact
    def __call__(self, x: Array) -> Array:
        features = x.shape[-1]
        attention = WindowAttention(self.heads, self.window, self.shift, name="attention")
        x += attention(apply_layer_norm(x, "attention_norm"))
        wide = apply_gelu(
            Linear(self.expansion * features, name="widen")(apply_layer_norm(x, "mlp_norm"))
        )
        return x + Linear(features, name="narrow")(wide)


class TransformerGroup(nn.Module):
    """Every other layer shifts its windows by half a window."""

    layers: int
    heads: int
    window: int
    expansion: int

    @nn.compact
    def __call__(self, x: Array) -> Array:
        deep = x
        for index in range(self.layers):
            config = (self.heads, self.window, index % 2 * (self.window // 2), self.expansion)
            deep = TransformerLayer(*config, name=f"layer{index}")(deep)
        return x + Conv(x.shape[-1], name="smooth")(deep)


class SwinIR(Network):
    groups: int = 6
    layers: int = 6
    """In each group."""
    features: int = 180
    heads: int = 6
    window_size: int = 8
    expansion: int = 2
    tail: Literal["steps", "direct"] = "steps"
    """EDSR's upsampler, or one convolution and a pixel shuffle."""

    @nn.compact
    def refine(self, low: Array, base: None) -> Array:
        shallow = Conv(self.features, name="head")(low.astype(self.dtype))
        x = apply_layer_norm(shallow, "head_norm")
        for index in range(self.groups):
            config = (self.layers, self.heads, self.window_size, self.expansion)
            x = TransformerGroup(*config, name=f"group{index}")(x)
        x = Conv(self.features, name="smooth")(apply_layer_norm(x, "norm")) + shallow
        if self.tail == "direct":
            blocks = Output(self.channels * self.scale**2, name="output")(x.astype(jnp.float32))
            return pixel_shuffle(blocks, self.scale)
        x = Conv(UPSAMPLER_FEATURES, activation=nn.leaky_relu, name="narrow")(x)
        return Upsampler(self.scale, self.channels, name="steps")(x)

    @property
    def halo(self) -> int:
        half = -(-self.window_size // 2)
        return self.groups * (self.layers + 1) * half + self.window_size + 5

    @property
    def size_multiple(self) -> int:
        return self.window_size

    def __post_init__(self) -> None:
        if self.features % self.heads:
            raise SrzooError(
                f"SwinIR needs features ({self.features}) to be a multiple of heads ({self.heads})."
            )
        super().__post_init__()

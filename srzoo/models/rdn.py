"""Zhang and others, "Residual Dense Network for Image Super-Resolution", 2018."""

from typing import Literal

import flax.linen as nn
import jax.numpy as jnp
from jax import Array

from srzoo.layers import Conv, Upsampler
from srzoo.models.network import Convolutional


class ResidualDenseBlock(nn.Module):
    layers: int
    growth: int

    @nn.compact
    def __call__(self, x: Array) -> Array:
        dense = x
        for index in range(self.layers):
            new_features = Conv(self.growth, activation=nn.relu, name=f"layer{index}")(dense)
            dense = jnp.concatenate([dense, new_features], axis=-1)
        return x + Conv(x.shape[-1], 1, name="merge")(dense)


class RDN(Convolutional):
    blocks: int = 16
    layers: int = 8
    features: int = 64
    growth: int = 64
    upsampler_width: Literal["features", "growth"] = "features"
    """The field that gives the upsampler's channel count. PyTorch implementations use `growth`."""

    @nn.compact
    def refine(self, low: Array, base: None) -> Array:
        shallow = Conv(self.features, name="head")(low.astype(self.dtype))
        x, outputs = Conv(self.features, name="neck")(shallow), []
        for index in range(self.blocks):
            x = ResidualDenseBlock(self.layers, self.growth, name=f"block{index}")(x)
            outputs.append(x)
        fused = Conv(self.features, 1, name="fuse")(jnp.concatenate(outputs, axis=-1))
        fused = Conv(self.features, name="smooth")(fused) + shallow
        width = self.growth if self.upsampler_width == "growth" else self.features
        return Upsampler(self.scale, self.channels, features=width, name="tail")(fused)

    @property
    def halo(self) -> int:
        return self.blocks * self.layers + 5

"""Lim and others, "Enhanced Deep Residual Networks for Single Image Super-Resolution", 2017."""

import flax.linen as nn
from jax import Array

from srzoo.layers import Conv, Upsampler
from srzoo.models.network import Convolutional


class EDSR(Convolutional):
    blocks: int = 32
    features: int = 256
    residual_scale: float = 0.1

    @nn.compact
    def refine(self, low: Array, base: None) -> Array:
        x = shallow = Conv(self.features, name="head")(low.astype(self.dtype))
        for index in range(self.blocks):
            hidden = Conv(self.features, activation=nn.relu, name=f"first{index}")(x)
            x = Conv(self.features, gain=self.residual_scale, name=f"second{index}")(hidden, skip=x)
        x = Conv(self.features, name="smooth")(x) + shallow
        return Upsampler(self.scale, self.channels, name="tail")(x)

    @property
    def halo(self) -> int:
        return 2 * self.blocks + 4

"""The wide residual network with a fixed skip connection of Shi and others, 2019.

This is a reconstruction from summaries of the paper and from its size, not from the paper itself.
"""

import flax.linen as nn

from srzoo.geometry import PLANE_AXES, Array, upsample_bicubic
from srzoo.layers import Conv, Upsampler
from srzoo.models.network import Convolutional


class FSCWRN(Convolutional):
    blocks: int = 9
    features: int = 64

    @nn.nowrap
    def interpolate(self, low: Array) -> Array:
        return upsample_bicubic(low, self.scale, PLANE_AXES)

    @nn.compact
    def refine(self, low: Array, base: Array) -> Array:
        x = shallow = Conv(self.features, name="head")(low.astype(self.dtype))
        # Each block is wider than the last, and every skip comes from the same shallow features.
        for index in range(self.blocks):
            wide = Conv((index + 1) * self.features, activation=nn.relu, name=f"widen{index}")(x)
            x = Conv(self.features, name=f"narrow{index}")(wide) + shallow
        return base + Upsampler(self.scale, self.channels, name="tail")(x)

    @property
    def halo(self) -> int:
        return 2 * self.blocks + 3

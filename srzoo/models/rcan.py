"""The residual channel attention network.

Zhang and others, "Image Super-Resolution Using Very Deep Residual Channel Attention Networks",
ECCV 2018. Its attention takes a mean over the whole image, so it has no halo.
"""

import flax.linen as nn
from jax import Array

from srzoo.layers import Conv, Upsampler
from srzoo.models.network import Network

INIT = nn.initializers.variance_scaling(1 / 3, "fan_in", "uniform")
"""PyTorch's default, which the authors used. With Xavier's, 200 unscaled blocks would diverge."""


class AttentionBlock(nn.Module):
    """conv(3), ReLU, conv(3), channel attention from global average pooling, and a skip."""

    reduction: int

    @nn.compact
    def __call__(self, x: Array) -> Array:
        features = x.shape[-1]
        deep = Conv(features, 3, INIT, activation=nn.relu, name="first")(x)
        deep = Conv(features, 3, INIT, name="second")(deep)
        means = deep.mean(axis=(1, 2), keepdims=True)
        squeezed = nn.relu(Conv(max(1, features // self.reduction), 1, INIT, name="squeeze")(means))
        return x + deep * nn.sigmoid(Conv(features, 1, INIT, name="excite")(squeezed))


class ResidualGroup(nn.Module):
    blocks: int
    reduction: int

    @nn.compact
    def __call__(self, x: Array) -> Array:
        deep = x
        for index in range(self.blocks):
            deep = AttentionBlock(self.reduction, name=f"block{index}")(deep)
        return x + Conv(x.shape[-1], 3, INIT, name="smooth")(deep)


class RCAN(Network):
    groups: int = 10
    blocks: int = 20
    """In each group."""
    features: int = 64
    reduction: int = 16

    @nn.compact
    def refine(self, low: Array, base: None) -> Array:
        x = shallow = Conv(self.features, 3, INIT, name="head")(low.astype(self.dtype))
        for index in range(self.groups):
            x = ResidualGroup(self.blocks, self.reduction, name=f"group{index}")(x)
        x = Conv(self.features, 3, INIT, name="smooth")(x) + shallow
        return Upsampler(self.scale, self.channels, INIT, name="tail")(x)

"""The fully channel-concatenated network, which has no additive skip anywhere.

Zhao and others, "FC²N: Fully Channel-Concatenated Network for Single Image Super-Resolution".
"""

from typing import Any, Literal

import flax.linen as nn
from jax import Array

from srzoo.layers import Conv, Upsampler, WeightedConcatenation
from srzoo.models.network import Convolutional

INIT = nn.initializers.xavier_normal()

JoinType = Literal["learned", "fixed", "residual"]
"""Concatenations with learned scalars or with ones, or the additions of the residual variant.

That variant scales its residuals by 0.1, our choice, or 128 blocks would diverge at initialisation.
"""


class ConcatBlock(nn.Module):
    """conv(3), ReLU, conv(3), and the weighted concatenation of the input with that."""

    expansion: int
    joins: JoinType

    @nn.compact
    def __call__(self, x: Array) -> Array:
        features = x.shape[-1]
        wide = Conv(self.expansion * features, 3, INIT, activation=nn.relu, name="widen")(x)
        if self.joins == "residual":
            return x + Conv(features, 3, INIT, name="narrow")(wide) / 10
        return _make_join(features, self.joins, last_size=3, name="join")(x, wide)


class ConcatGroup(nn.Module):
    """A sequence of blocks, and the weighted concatenation of the input with their output."""

    blocks: int
    expansion: int
    joins: JoinType

    @nn.compact
    def __call__(self, x: Array) -> Array:
        deep = x
        for index in range(self.blocks):
            deep = ConcatBlock(self.expansion, self.joins, name=f"block{index}")(deep)
        if self.joins == "residual":
            return x + Conv(x.shape[-1], 1, INIT, name="mix")(deep) / 10
        return _make_join(x.shape[-1], self.joins, name="join")(x, deep)


def _make_join(features: int, joins: JoinType, **fields: Any) -> WeightedConcatenation:
    return WeightedConcatenation(features, INIT, learn_scalars=joins == "learned", **fields)


class FC2N(Convolutional):
    groups: int = 16
    """The paper's n."""
    blocks: int = 8
    """The paper's m: blocks in each group."""
    features: int = 32
    expansion: int = 4
    joins: JoinType = "learned"

    @nn.compact
    def refine(self, low: Array, base: None) -> Array:
        feature_maps = [Conv(self.features, 3, INIT, name="head")(low.astype(self.dtype))]
        for index in range(self.groups):
            feature_maps.append(
                ConcatGroup(self.blocks, self.expansion, self.joins, name=f"group{index}")(
                    feature_maps[-1]
                )
            )
        fused = _make_join(self.features, self.joins, name="fuse")(*feature_maps)
        fused = Conv(self.features, 3, INIT, name="smooth")(fused)
        return Upsampler(self.scale, self.channels, INIT, name="tail")(fused)

    @property
    def halo(self) -> int:
        return 2 * self.groups * self.blocks + 4

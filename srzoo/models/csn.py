"""The channel splitting network, with the variants of its ablations.

Zhao, Zhang, Zhang and Zou, "Channel Splitting Network for Single MR Image Super-Resolution",
IEEE Transactions on Image Processing, 2019.
"""

from typing import Literal

import flax.linen as nn
import jax.numpy as jnp

from srzoo.errors import SrzooError
from srzoo.geometry import PLANE_AXES, Array, upsample_bicubic, upsample_bilinear, upsample_nearest
from srzoo.layers import Conv, LinearHead, Upsampler
from srzoo.models.network import Convolutional

BranchType = Literal["R3", "R5", "D3", "D5"]
"""Residual or dense, and the kernel size."""

StageType = Literal["merge-and-run", "split", "plain"]

UPSAMPLERS = {
    "bicubic": upsample_bicubic,
    "bilinear": upsample_bilinear,
    "nearest": upsample_nearest,
}


class Branch(nn.Module):
    """conv, ReLU, conv. A dense branch concatenates its input before the second convolution."""

    branch_type: BranchType
    growth: int

    @nn.compact
    def __call__(self, x: Array) -> Array:
        width, size = x.shape[-1], int(self.branch_type[1])
        if self.branch_type.startswith("R"):
            x = Conv(width, size, activation=nn.relu, name="first")(x)
        else:
            x = jnp.concatenate(
                [x, Conv(self.growth, size, activation=nn.relu, name="first")(x)], axis=-1
            )
        return Conv(width, size, name="second")(x)


class SplittingBlock(nn.Module):
    """Each half of the channels has its own branch, with a merge-and-run mapping in each stage."""

    stages: int
    stage: StageType
    top: BranchType
    bottom: BranchType
    growth: int
    residual_scale: float

    @nn.compact
    def __call__(self, x: Array) -> Array:
        deep = self.apply_plain_stages(x) if self.stage == "plain" else self.apply_split_stages(x)
        return x + self.residual_scale * Conv(x.shape[-1], 1, name="merge")(deep)

    def apply_split_stages(self, x: Array) -> Array:
        top, bottom = jnp.split(x, 2, axis=-1)
        for index in range(self.stages):
            mean = (top + bottom) / 2 if self.stage == "merge-and-run" else 0
            top = Branch(self.top, self.growth, name=f"top{index}")(top) + mean
            bottom = Branch(self.bottom, self.growth, name=f"bottom{index}")(bottom) + mean
        return jnp.concatenate([top, bottom], axis=-1)

    def apply_plain_stages(self, x: Array) -> Array:
        for index in range(self.stages):
            x = Conv(x.shape[-1], activation=nn.relu, name=f"plain{index}")(x)
        return x


class CSN(Convolutional):
    blocks: int = 4
    stages: int = 4
    features: int = 256
    growth: int = 64
    stage: StageType = "merge-and-run"
    top: BranchType = "R3"
    bottom: BranchType = "D3"
    skip: Literal["bicubic", "bilinear", "nearest", "none"] = "bicubic"
    """The external skip connection."""
    residual_scale: float = 0.1
    """The paper gives neither this factor's value nor its position. Both are our choice."""

    @nn.nowrap
    def interpolate(self, low: Array) -> Array | None:
        return None if self.skip == "none" else UPSAMPLERS[self.skip](low, self.scale, PLANE_AXES)

    @nn.compact
    def refine(self, low: Array, base: Array | None) -> Array:
        config = (self.stages, self.stage, self.top, self.bottom, self.growth, self.residual_scale)
        feature_maps = [LinearHead(self.features, name="head")(low.astype(self.dtype))]
        for index in range(self.blocks):
            feature_maps.append(SplittingBlock(*config, name=f"block{index}")(feature_maps[-1]))
        fused = Conv(self.features, 1, name="fuse")(jnp.concatenate(feature_maps, axis=-1))
        fused = Conv(self.features, name="smooth")(fused) + feature_maps[0]
        high_res = Upsampler(self.scale, self.channels, name="tail")(fused)
        return high_res if base is None else high_res + base

    @property
    def halo(self) -> int:
        per_stage = 1 if self.stage == "plain" else max(int(self.top[1]), int(self.bottom[1])) - 1
        return per_stage * self.blocks * self.stages + 5

    def __post_init__(self) -> None:
        if self.features % 2:
            raise SrzooError(
                f"CSN splits its channels in two: features must be even, not {self.features}."
            )
        super().__post_init__()

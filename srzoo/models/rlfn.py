"""The residual local feature network.

Kong and others, "Residual Local Feature Network for Efficient Super-Resolution", CVPR Workshops
2022. Its gate is resized to fit the whole image, so it has no halo.
"""

from functools import partial

import flax.linen as nn
import jax

from srzoo.geometry import Array, pixel_shuffle
from srzoo.layers import Conv, Output
from srzoo.models.network import Network

GATE_FEATURES = 16

leaky_relu = partial(nn.leaky_relu, negative_slope=0.05)


class SpatialGate(nn.Module):
    """Enhanced spatial attention: a weight for each pixel and channel, from pooled features."""

    @nn.compact
    def __call__(self, x: Array) -> Array:
        fine = Conv(GATE_FEATURES, 1, name="narrow")(x)
        coarse = Conv(GATE_FEATURES, name="strided")(fine)[:, 1:-1:2, 1:-1:2]
        coarse = Conv(GATE_FEATURES, name="coarse")(nn.max_pool(coarse, (7, 7), (3, 3)))
        upsampled = jax.image.resize(coarse, fine.shape, "linear")
        fused = upsampled + Conv(GATE_FEATURES, 1, name="fine")(fine)
        return x * nn.sigmoid(Conv(x.shape[-1], 1, name="widen")(fused))


class LocalFeatureBlock(nn.Module):
    @nn.compact
    def __call__(self, x: Array) -> Array:
        deep, features = x, x.shape[-1]
        for index in range(3):
            deep = Conv(features, activation=leaky_relu, name=f"layer{index}")(deep)
        return SpatialGate(name="gate")(Conv(features, 1, name="merge")(x + deep))


class RLFN(Network):
    blocks: int = 6
    features: int = 52

    @nn.compact
    def refine(self, low: Array, base: None) -> Array:
        x = shallow = Conv(self.features, name="head")(low.astype(self.dtype))
        for index in range(self.blocks):
            x = LocalFeatureBlock(name=f"block{index}")(x)
        x = Conv(self.features, name="smooth")(x) + shallow
        subpixels = Output(self.channels * self.scale**2, name="output")(x.astype("float32"))
        return pixel_shuffle(subpixels, self.scale)

    @property
    def least_size(self) -> int:
        return 15  # After the gate's stride of 2, this leaves one 7×7 pooling window.

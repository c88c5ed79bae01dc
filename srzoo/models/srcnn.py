"""Dong, Loy, He and Tang, "Image Super-Resolution Using Deep Convolutional Networks", 2016."""

from typing import Literal

import flax.linen as nn
from jax import Array

from srzoo.layers import Conv, Output
from srzoo.models.network import PreUpsampling


class SRCNN(PreUpsampling):
    features: int = 64
    middle_size: Literal[1, 3, 5] = 3

    @nn.compact
    def refine(self, low: Array, base: Array) -> Array:
        x = Conv(self.features, 9, activation=nn.relu, name="extract")(base.astype(self.dtype))
        x = Conv(-(-self.features // 2), self.middle_size, activation=nn.relu, name="map")(x)
        return Output(self.channels, 5, name="output")(x).astype("float32")

    @property
    def radius(self) -> int:
        return 4 + self.middle_size // 2 + 2

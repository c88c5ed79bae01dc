"""Kim, Lee and Lee, "Accurate Image Super-Resolution Using Very Deep Convolutional Networks"."""

import flax.linen as nn
from jax import Array

from srzoo.layers import Conv, Output
from srzoo.models.network import PreUpsampling


class VDSR(PreUpsampling):
    layers: int = 20
    features: int = 64

    @nn.compact
    def refine(self, low: Array, base: Array) -> Array:
        x = base.astype(self.dtype)
        for index in range(self.layers - 1):
            x = Conv(self.features, activation=nn.relu, name=f"layer{index}")(x)
        return base + Output(self.channels, name="output")(x)

    @property
    def radius(self) -> int:
        return self.layers

"""The cascaded multi-scale cross network of Hu and others, 2018.

This is a reconstruction from summaries of the paper and from its size, not from the paper itself.
"""

import flax.linen as nn
from jax import Array

from srzoo.layers import Conv, Output
from srzoo.models.network import STAGES_COLLECTION, PreUpsampling


class Subnetwork(nn.Module):
    """Merge-and-run modules of a 3×3 stream and a 5×5 one, inside a skip connection."""

    modules: int

    @nn.compact
    def __call__(self, x: Array) -> Array:
        features = x.shape[-1]

        def apply_stream(x: Array, size: int, name: str) -> Array:
            hidden = Conv(features, size, activation=nn.relu, name=f"{name}_first")(x)
            return Conv(features, size, name=f"{name}_second")(hidden)

        fine = coarse = Conv(features, name="head")(x)
        for index in range(self.modules):
            mean = (fine + coarse) / 2
            fine = apply_stream(fine, 3, f"fine{index}") + mean
            coarse = apply_stream(coarse, 5, f"coarse{index}") + mean
        return x + (fine + coarse) / 2


class CMSCN(PreUpsampling):
    stages: int = 3
    modules: int = 5
    features: int = 64

    @nn.compact
    def refine(self, low: Array, base: Array) -> Array:
        x, residuals = Conv(self.features, name="head")(base.astype(self.dtype)), []
        for index in range(self.stages):
            x = Subnetwork(self.modules, name=f"stage{index}")(x)
            residual = Output(self.channels, name=f"stage{index}_output")(x)
            residuals.append(residual.astype("float32"))
            if not self.is_initializing():
                self.sow(STAGES_COLLECTION, "predictions", base + residuals[-1])
        weights = self.param("scalars", nn.initializers.constant(1 / self.stages), (self.stages,))
        return base + sum(
            weight * residual for weight, residual in zip(weights, residuals, strict=True)
        )

    @property
    def radius(self) -> int:
        return self.stages * (4 * self.modules + 1) + 2

"""srzoo's network for MR: gated residual blocks, between zero-filling and data consistency.

It has no biases, and its gate is normalised by each pixel's own features. So scaling the input
scales the output: it is invariant to a scan's units, and to a coil's shading.
"""

import flax.linen as nn
import jax.numpy as jnp
from jax import lax

from srzoo.geometry import Array, pixel_shuffle, pixel_unshuffle
from srzoo.layers import Conv, Output, apply_gate
from srzoo.models.features import FEATURE_COUNT
from srzoo.models.network import STAGES_COLLECTION, Convolutional
from srzoo.operators import IN_PLANE

REFERENCE_BLOCKS = 5
ERROR_FEATURES = 32


class GatedBlock(nn.Module):
    """conv(3) to twice the width, the gate, conv(3), and a skip."""

    @nn.compact
    def __call__(self, x: Array) -> Array:
        features = x.shape[-1]
        gated = Conv(2 * features, use_bias=False, activation=apply_gate, name="widen")(x)
        return Conv(features, use_bias=False, gain=0.5, name="mix")(gated, skip=x)


class Larmor(Convolutional):
    """With `reference_slots`, two branches follow the trunk: for references, and for its error.

    Neither changes the trunk's gradient, so references cost nothing where there are none.
    """

    blocks: int = 10
    features: int = 48
    needs_empty_slots = False
    is_scale_equivariant = True

    @nn.nowrap
    def interpolate(self, low: Array) -> Array:
        return IN_PLANE[self.degradation](self.scale).interpolate(low)

    @nn.compact
    def refine(self, low: Array, base: Array) -> Array:
        inputs = low if self.is_through_plane else pixel_unshuffle(base, self.scale)
        own_count = FEATURE_COUNT * self.scale**2 if self.reference_slots else inputs.shape[-1]
        own, references = jnp.split(inputs.astype(self.dtype), [own_count], axis=-1)
        x = Conv(self.features, use_bias=False, name="head")(own)
        for index in range(self.blocks):
            x = GatedBlock(name=f"block{index}")(x)
        high_res = base + self._to_image(x, "output")
        if not self.reference_slots:
            return high_res

        self.sow(STAGES_COLLECTION, "trunk", high_res)
        x, high_res = lax.stop_gradient((x, high_res))
        if references.shape[-1]:
            joined = jnp.concatenate([x, own, references], axis=-1)
            y = Conv(self.features, use_bias=False, name="reference_head")(joined)
            for index in range(REFERENCE_BLOCKS):
                y = GatedBlock(name=f"reference_block{index}")(y)
            y *= references.any(axis=-1, keepdims=True)
            high_res += self._to_image(y, "reference_output")
        else:
            y = jnp.zeros_like(x)
        joined = jnp.concatenate([x, lax.stop_gradient(y), own], axis=-1)
        z = Conv(ERROR_FEATURES, use_bias=False, activation=jnp.abs, name="error_head")(joined)
        return jnp.concatenate([high_res, self._to_image(z, "error_output")], axis=-1)

    @nn.nowrap
    def _to_image(self, x: Array, name: str) -> Array:
        blocks = Output(self.channels * self.scale**2, use_bias=False, name=name)(x)
        return pixel_shuffle(blocks, self.scale)

    @nn.nowrap
    def restore(self, high: Array, low: Array) -> Array:
        return IN_PLANE[self.degradation](self.scale).restore(high, low)

    @property
    def predicts_error(self) -> bool:
        return self.reference_slots > 0

    @property
    def halo(self) -> int:
        return 2 * self.blocks + 2 + self.predicts_error * (2 * REFERENCE_BLOCKS + 2)

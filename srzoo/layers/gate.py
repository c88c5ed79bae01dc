"""A scale-equivariant activation: multiplying the input by a positive factor scales the output."""

import jax.numpy as jnp
from jax import Array, lax

from srzoo.layers.compiler import get_platform


def apply_gate(features: Array) -> Array:
    """Multiply the two halves of the last axis of `features`, and divide by that axis's RMS."""
    first, second = jnp.split(features, 2, axis=-1)
    inverse_rms = lax.rsqrt(jnp.mean(features * features, axis=-1, keepdims=True) + 1e-12)
    if get_platform() == "cpu":  # If fused with the mean, the product would copy both halves.
        inverse_rms = lax.optimization_barrier(inverse_rms)
    return first * second * inverse_rms

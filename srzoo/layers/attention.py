"""Scaled dot-product attention within many small windows."""

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array, lax

from srzoo.layers.compiler import get_platform
from srzoo.layers.convolution import einsum_highest_precision

MAX_CHUNK_SIZE = 8
"""The number of windows whose scores fit in a CPU's cache."""


def compute_window_attention(qkv: Array, bias: Array, is_masked: Array | None) -> Array:
    """Return the attention output, of shape (windows, pixels, heads, channels).

    Args:
        qkv: The queries, keys and values, of shape (windows, pixels, 3, heads, channels).
        bias: Added to the scores, of shape (heads, pixels, pixels).
        is_masked: The pairs that must not attend to each other, of shape (windows, pixels, pixels).
    """
    if get_platform() != "cpu":
        return _attend_to_keys(qkv, is_masked, bias)
    chunk_size = max(size for size in range(1, MAX_CHUNK_SIZE + 1) if len(qkv) % size == 0)
    chunks = jax.tree.map(lambda x: x.reshape(-1, chunk_size, *x.shape[1:]), (qkv, is_masked))

    def write_chunk(output: Array, chunk: tuple) -> tuple[Array, None]:
        index, chunk_qkv, chunk_mask = chunk
        attended = _attend_to_keys(chunk_qkv, chunk_mask, bias)
        return lax.dynamic_update_slice_in_dim(output, attended, index * chunk_size, 0), None

    # With a constant fill value, as in `lax.map`, XLA allocates every layer's output up front.
    output = jnp.full_like(qkv[:, :, 0], qkv[0, 0, 0, 0, 0])
    return lax.scan(write_chunk, output, (jnp.arange(len(qkv) // chunk_size), *chunks))[0]


def _attend_to_keys(qkv: Array, is_masked: Array | None, bias: Array) -> Array:
    query, key, value = jnp.unstack(qkv, axis=2)
    scores = einsum_highest_precision("wqhc,wkhc->whqk", query * qkv.shape[-1] ** -0.5, key) + bias
    if is_masked is not None:
        scores = jnp.where(is_masked[:, None], -1e4, scores)
    return einsum_highest_precision("whqk,wkhc->wqhc", nn.softmax(scores), value)

import jax
import numpy as np
import pytest

from srzoo.layers.attention import compute_window_attention
from srzoo.layers.compiler import tracing_for


@pytest.mark.parametrize("platform", ["cpu", "gpu"])
@pytest.mark.parametrize("window_count", [11, 12])
def test_compute_window_attention_matches_jax(platform, window_count):
    rng = np.random.default_rng(0)
    qkv, bias = rng.random((window_count, 9, 3, 2, 5), "f4"), rng.random((2, 9, 9), "f4")
    is_masked = (rng.random((window_count, 9, 9)) < 0.3) & ~np.eye(9, dtype=bool)
    with jax.default_matmul_precision("highest"):
        expected = jax.nn.dot_product_attention(*np.moveaxis(qkv, 2, 0), bias, ~is_masked[:, None])
    with tracing_for(platform):
        np.testing.assert_allclose(
            compute_window_attention(qkv, bias, is_masked), expected, atol=1e-5
        )

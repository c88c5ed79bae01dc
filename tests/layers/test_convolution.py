import subprocess
import sys

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from jax import lax
from jax.sharding import Mesh, PartitionSpec

from srzoo.geometry.arrays import pixel_shuffle, pixel_unshuffle
from srzoo.layers.compiler import tracing_for
from srzoo.layers.convolution import Convolution


def convolve_with_lax(images, kernel):
    numbers = ("NHWC", "HWIO", "NHWC")
    return lax.conv_general_dilated(
        images, kernel, (1, 1), "SAME", None, None, numbers, precision="highest"
    )


def convolve_with_srzoo(images, kernel):
    return Convolution().apply({}, images, kernel)


def assert_close(actual, expected):
    for leaf, reference in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        np.testing.assert_allclose(leaf, reference, atol=2e-5 * np.abs(reference).max())


def sample_normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def compute_value_and_vjp(convolve, images, kernel, cotangent):
    result, vjp_fn = jax.vjp(convolve, images, kernel)
    return result, vjp_fn(cotangent)


@settings(max_examples=14)
@given(
    batch=st.integers(1, 3),
    height=st.integers(1, 23),
    width=st.integers(1, 23),
    inputs=st.integers(1, 9) | st.integers(16, 41),
    outputs=st.integers(1, 9) | st.integers(16, 41),
    size=st.sampled_from([3, 3, 5, 1]),
)
@example(batch=3, height=41, width=37, inputs=17, outputs=33, size=3)  # A partial last strip.
@example(batch=2, height=19, width=21, inputs=16, outputs=19, size=5)
@example(batch=1, height=9, width=9, inputs=70, outputs=130, size=3)  # Three panels.
@example(batch=1, height=9, width=9, inputs=16, outputs=64, size=3)  # The widest panel.
@example(batch=1, height=1, width=1, inputs=16, outputs=16, size=3)
@example(batch=1, height=5, width=301, inputs=16, outputs=16, size=3)
def test_convolution_values_and_gradients_match_lax(batch, height, width, inputs, outputs, size):
    operands = (
        sample_normal(batch, height, width, inputs),
        sample_normal(size, size, inputs, outputs),
    )
    cotangent = sample_normal(batch, height, width, outputs)
    compute = jax.jit(compute_value_and_vjp, static_argnums=0)
    assert_close(
        compute(convolve_with_srzoo, *operands, cotangent),
        compute(convolve_with_lax, *operands, cotangent),
    )


@settings(max_examples=4)
@given(st.integers(1, 13), st.integers(16, 23), st.sampled_from([(0, None), (None, 0), (0, 0)]))
def test_convolution_matches_lax_under_vmap(height, channels, axes):
    shapes = (1, height, height + 2, channels), (3, 3, channels, 17)
    operands = [
        sample_normal(*s) if axis is None else sample_normal(2, *s)
        for s, axis in zip(shapes, axes, strict=True)
    ]

    def compute_mapped(convolve):
        cotangent = sample_normal(1, height, height + 2, 17)
        return jax.jit(jax.vmap(lambda *x: compute_value_and_vjp(convolve, *x, cotangent), axes))(
            *operands
        )

    assert_close(compute_mapped(convolve_with_srzoo), compute_mapped(convolve_with_lax))


@pytest.mark.parametrize(("platform", "is_direct"), [("cpu", False), ("gpu", True)])
def test_convolution_selects_its_algorithm_by_platform(platform, is_direct):
    with tracing_for(platform):
        jaxpr = jax.make_jaxpr(lambda *x: convolve_with_srzoo(*x))(
            sample_normal(1, 8, 8, 32), sample_normal(3, 3, 32, 32)
        )
    assert ("conv_general_dilated" in str(jaxpr)) == is_direct


@pytest.mark.parametrize("activation", [None, nn.relu, nn.glu])
@pytest.mark.parametrize("size", [3, 5])
def test_convolution_epilogue_matches_lax_with_and_without_gradients(activation, size):
    skip = sample_normal(2, 13, 30, 20 if activation is nn.glu else 40)
    operands = (
        sample_normal(2, 13, 30, 17),
        sample_normal(size, size, 17, 40),
        sample_normal(40),
        skip,
    )

    def apply_fused(*operands):
        return Convolution(activation, 0.3).apply({}, *operands)

    def apply_reference(images, kernel, bias, skip):
        return skip + (activation or jnp.asarray)(0.3 * (convolve_with_lax(images, kernel) + bias))

    assert_close(apply_fused(*operands), apply_reference(*operands))
    assert_close(
        *(
            jax.grad(lambda x, f=f: (f(*x) ** 2).sum())(operands)
            for f in (apply_fused, apply_reference)
        )
    )


@pytest.mark.parametrize("extent", [(5, 290), (13, 2)])
def test_convolution_reads_nothing_beyond_the_extent(extent):
    images, kernel = sample_normal(2, 13, 301, 16), sample_normal(3, 3, 16, 32)
    corner = np.s_[:, : extent[0], : extent[1]]
    padded = np.full_like(images, np.nan)
    padded[corner] = images[corner]
    result = Convolution().apply({}, padded, kernel, extent=np.array(extent))
    assert_close(result[corner], convolve_with_lax(images[corner], kernel))


def test_convolution_relu_propagates_nan():
    images = sample_normal(1, 20, 20, 16)
    images[0, 1, 1, 3] = np.nan
    result = Convolution(nn.relu).apply({}, images, sample_normal(3, 3, 16, 16))
    assert np.isnan(result[0, :3, :3]).all()
    assert np.isfinite(result[0, 4:, 4:]).all()


def test_convolution_second_derivatives_match_lax():
    def compute_penalty(convolve, images, kernel):
        gradients = jax.grad(lambda *x: jnp.sin(convolve(*x) / 9).sum(), (0, 1))(images, kernel)
        return sum((gradient**2).sum() for gradient in gradients)

    operands = sample_normal(1, 7, 9, 16), sample_normal(3, 3, 16, 18)
    assert_close(
        *(
            jax.grad(compute_penalty, (1, 2))(convolve, *operands)
            for convolve in (convolve_with_srzoo, convolve_with_lax)
        )
    )


def test_convolution_supports_jvp_when_traced_for_gpu():
    images, kernel = sample_normal(1, 5, 6, 16), sample_normal(3, 3, 16, 16)
    function = jax.jit(convolve_with_srzoo)
    function(images, kernel)  # The cached trace for a CPU has no forward-mode derivative.
    with tracing_for("gpu"):
        _, tangent = jax.jvp(lambda x: function(x, kernel), (images,), (images,))
    assert_close(tangent, convolve_with_lax(images, kernel))


def test_convolution_kernel_gradient_of_an_empty_batch_is_zero():
    _, (_, gradient) = compute_value_and_vjp(
        convolve_with_srzoo,
        sample_normal(0, 4, 4, 16),
        sample_normal(3, 3, 16, 16),
        sample_normal(0, 4, 4, 16),
    )
    assert not np.any(gradient)


def test_convolution_rejects_a_channel_mismatch():
    with pytest.raises((TypeError, ValueError)):
        convolve_with_srzoo(sample_normal(1, 4, 4, 16), sample_normal(3, 3, 32, 16))


@pytest.mark.parametrize("check_vma", [False, True])
def test_convolution_matches_lax_under_shard_map(check_vma):
    mesh, batch, replicated = Mesh(jax.devices(), "batch"), PartitionSpec("batch"), PartitionSpec()
    operands = sample_normal(mesh.size, 6, 7, 16), sample_normal(3, 3, 16, 18)
    cotangent = sample_normal(mesh.size, 6, 7, 18)
    sharded = jax.shard_map(
        convolve_with_srzoo,
        mesh=mesh,
        in_specs=(batch, replicated),
        out_specs=batch,
        check_vma=check_vma,
    )
    compute = jax.jit(compute_value_and_vjp, static_argnums=0)
    assert_close(
        compute(sharded, *operands, cotangent), compute(convolve_with_lax, *operands, cotangent)
    )


def apply_layers(images, kernel, bias):
    """Return the fused pass and its gradients, under the transformations that callers use."""

    def apply_layer(images, kernel, bias):
        layer = jax.checkpoint(Convolution(nn.relu, 0.3).apply)
        return lax.map(lambda x: layer({}, x, kernel, bias, skip=x[..., :1]), images)

    result, vjp_fn = jax.vjp(apply_layer, images, kernel, bias)
    return jax.vmap(apply_layer, (1, None, None))(images[:, None], kernel, bias), vjp_fn(result)


@pytest.mark.parametrize(
    ("platform", "is_exported"), [("cpu", False), ("cpu", True), ("cuda", False), ("cuda", True)]
)
def test_convolution_lowers_to_winograd_only_for_this_process_on_a_cpu(platform, is_exported):
    operands = sample_normal(2, 1, 6, 7, 16), sample_normal(3, 3, 16, 18), sample_normal(18)
    function = jax.jit(apply_layers)
    with tracing_for("cpu"):
        function(*operands)
        if is_exported:
            text = jax.export.export(function, platforms=[platform])(*operands).mlir_module()
        else:
            text = function.trace(*operands).lower(lowering_platforms=(platform,)).as_text()
    is_native = platform == "cpu" and not is_exported
    assert ("@srzoo_convolution_3" in text) == is_native
    assert ("@srzoo_kernel_gradient_3" in text) == is_native
    assert ("stablehlo.convolution" in text) != is_native


@pytest.mark.parametrize("size", [3, 5])
def test_convolution_export_matches_jit(size):
    operands = sample_normal(2, 2, 6, 7, 16), sample_normal(size, size, 16, 18), sample_normal(18)
    function = jax.jit(apply_layers)
    expected = function(*operands)
    assert_close(jax.export.export(function)(*operands).call(*operands), expected)


RUN_EXPORT = """
import pathlib, sys
import jax, numpy as np
exported = jax.export.deserialize(bytearray(pathlib.Path("convolution.jax").read_bytes()))
np.save("result.npy", exported.call(np.load("images.npy")))
assert "srzoo" not in sys.modules
"""


def test_convolution_export_runs_in_a_process_without_srzoo(tmp_path):
    images, kernel = sample_normal(1, 6, 7, 16), sample_normal(3, 3, 16, 18)
    function = jax.jit(lambda x: convolve_with_srzoo(x, kernel))
    function(images)
    (tmp_path / "convolution.jax").write_bytes(jax.export.export(function)(images).serialize())
    np.save(tmp_path / "images.npy", images)
    subprocess.run([sys.executable, "-c", RUN_EXPORT], cwd=tmp_path, check=True)
    assert_close(np.load(tmp_path / "result.npy"), convolve_with_lax(images, kernel))


def test_pixel_shuffle_fills_blocks_in_row_major_order():
    block = np.arange(8).reshape(1, 1, 1, 8)
    assert pixel_shuffle(block, 2).tolist() == [[[[0, 1], [2, 3]], [[4, 5], [6, 7]]]]
    images = sample_normal(2, 6, 9, 2)
    np.testing.assert_array_equal(pixel_shuffle(pixel_unshuffle(images, 3), 3), images)

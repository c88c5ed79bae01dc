"""The convolution as JAX operations: the kernels' buffers, the lowering rules and the gradients."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import llvmlite.binding as llvm
from jax import Array, lax
from jax.extend.core import Primitive
from jax.interpreters import mlir

from srzoo.layers.direct import apply_epilogue, convolve_direct, mask_padding
from srzoo.layers.winograd.linking import link_kernel
from srzoo.layers.winograd.object_code import KernelId
from srzoo.layers.winograd.transforms import BLOCK_ROWS, LANE_COUNT, TILE_SIZE

MAX_PANEL_VECTORS = 4 if llvm.get_host_cpu_features().get("avx512f") else 1
"""Only AVX-512 has enough registers for a panel of more than one vector."""

_STRIP_SHAPE = (TILE_SIZE, TILE_SIZE, 4 * BLOCK_ROWS + 1)
"""The last axis indexes tiles. As in the transformed kernel, one row of padding keeps the 36 planes
from all mapping to the same cache sets."""


def _define_primitive(
    name: str, shape_fn: Callable, native_fn: Callable, portable_fn: Callable
) -> Callable:
    """Return an operation that lowers to `native_fn` on a CPU, and otherwise to `portable_fn`.

    `jax.export` gets `portable_fn` too, since the process that runs the export has no kernels
    linked. The choice is made when lowering, so that one cached trace serves both. `shape_fn`
    returns the result's shape and dtype. All three take arrays or None by position, and static
    options by keyword.
    """

    def call_unflattened(function: Callable, *leaves: Any, tree: Any, **options: Any) -> Any:
        return function(*tree.unflatten(leaves), **options)

    def infer_type(*avals: Any, **params: Any) -> Any:
        shape, dtype = call_unflattened(shape_fn, *avals, **params)
        replicated = avals[0].sharding.update(spec=jax.P())
        return avals[0].update(shape=shape, dtype=dtype, weak_type=False, sharding=replicated)

    def lower_for_cpu(context: mlir.LoweringRuleContext, *leaves: Any, **params: Any) -> Any:
        is_export = context.module_context.lowering_parameters.for_export
        function = partial(call_unflattened, portable_fn if is_export else native_fn)
        return mlir.lower_fun(function, multiple_results=False)(context, *leaves, **params)

    def bind(*operands: Array | None, **options: Any) -> Array:
        leaves, tree = jax.tree.flatten(operands)
        bind_leaves = partial(primitive.bind, tree=tree, **options)
        return jax.custom_batching.sequential_vmap(bind_leaves)(*_match_varying_axes(*leaves))

    primitive, apply_portable = Primitive(name), partial(call_unflattened, portable_fn)
    primitive.def_impl(apply_portable)
    primitive.def_abstract_eval(infer_type)
    mlir.register_lowering(primitive, mlir.lower_fun(apply_portable, multiple_results=False))
    mlir.register_lowering(primitive, lower_for_cpu, platform="cpu")
    return jax.jit(bind, static_argnames=("gain", "use_relu", "size"))


def _plan_panels(output_count: int) -> tuple[int, int]:
    """Return the number of panels for `output_count` channels, and the vectors in each."""
    vector_count = -(-output_count // LANE_COUNT)
    panel_count = -(-vector_count // MAX_PANEL_VECTORS)
    return panel_count, -(-vector_count // panel_count)


def _pad_channels(x: Array, channel_count: int) -> Array:
    padding = [(0, 0)] * (x.ndim - 1) + [(0, channel_count - x.shape[-1])]
    return jnp.pad(x.astype(jnp.float32), padding)


def _get_tile_buffer_shape(input_count: int) -> tuple[int, ...]:
    """Pad `input_count`, since a product reads whole blocks and aligned vectors are faster."""
    channel_count = input_count + -input_count % BLOCK_ROWS
    return (*_STRIP_SHAPE, channel_count + -channel_count % LANE_COUNT)


def _make_ffi_call(kernel_id: KernelId, *shapes: tuple[int, ...]) -> Callable:
    """Return a call of `kernel_id`. `shapes` are those of its result and its scratch buffers."""
    results = [jax.ShapeDtypeStruct(shape, jnp.float32) for shape in shapes]
    return jax.ffi.ffi_call(link_kernel(kernel_id), results)


def _infer_convolution_shape(images: Any, kernel: Any, *_: Any, **__: Any) -> tuple:
    """Validate `kernel` against `images`, since the native code checks no bounds."""
    size, width, input_count, output_count = kernel.shape
    if images.shape[3] != input_count or width != size or min(kernel.shape[2:]) < LANE_COUNT:
        raise TypeError(f"Cannot apply a kernel of {kernel.shape} to images of {images.shape}.")
    return (*images.shape[:3], output_count), images.dtype


def _convolve_native(
    images: Array, kernel: Array, bias: Any, skip: Any, extent: Any, *, gain: float, use_relu: bool
) -> Array:
    (batch, height, width, _), (size, _, input_count, output_count) = images.shape, kernel.shape
    panel_count, vector_count = _plan_panels(output_count)
    padded_count = panel_count * vector_count * LANE_COUNT
    constants = (0 if bias is None else bias, gain, 0 if use_relu else -jnp.inf)
    epilogue = jnp.stack([jnp.broadcast_to(x, (1, output_count)) for x in constants], axis=1)
    shape = (batch, height, width, output_count)
    skip = jnp.zeros((0, 0, 0, 1)) if skip is None else jnp.broadcast_to(skip, shape)
    result, *_ = _make_ffi_call(
        ("convolution", size),
        (batch, height, width, padded_count),
        (TILE_SIZE, TILE_SIZE, panel_count, input_count + 1, vector_count * LANE_COUNT),
        _get_tile_buffer_shape(input_count),
        (*_STRIP_SHAPE, vector_count, LANE_COUNT),
    )(
        jnp.asarray((height, width) if extent is None else extent, jnp.int32),
        images.astype(jnp.float32),
        *(_pad_channels(x, padded_count) for x in (kernel, epilogue, skip)),
    )
    return result[..., :output_count].astype(images.dtype)


def _convolve_portable(
    images: Array, kernel: Array, bias: Any, skip: Any, extent: Any, *, gain: float, use_relu: bool
) -> Array:
    sums = convolve_direct(mask_padding(images, extent).astype(jnp.float32), kernel)
    activation = jax.nn.relu if use_relu else None
    return apply_epilogue(sums, bias, gain, activation, skip).astype(images.dtype)


def _infer_gradient_shape(images: Any, cotangent: Any, *, size: int) -> tuple:
    return (size, size, images.shape[3], cotangent.shape[3]), jnp.float32


def _correlate_native(images: Array, cotangent: Array, *, size: int) -> Array:
    input_count, output_count = images.shape[-1], cotangent.shape[-1]
    panel_count, vector_count = _plan_panels(output_count)
    gradient, *_ = _make_ffi_call(
        ("kernel_gradient", size),
        (size, size, input_count, panel_count * vector_count * LANE_COUNT),
        (TILE_SIZE, TILE_SIZE, panel_count, input_count, vector_count * LANE_COUNT),
        _get_tile_buffer_shape(input_count),
        # An odd number of vectors spreads the rows over the cache sets.
        (*_STRIP_SHAPE, (panel_count * vector_count | 1) * LANE_COUNT),
    )(images.astype(jnp.float32), cotangent.astype(jnp.float32))
    return gradient[..., :output_count]


def _correlate_portable(images: Array, cotangent: Array, *, size: int) -> Array:
    return lax.conv_general_dilated(
        images.astype(jnp.float32),
        cotangent.astype(jnp.float32),
        window_strides=(1, 1),
        padding=[(size // 2, size // 2)] * 2,
        dimension_numbers=("CHWN", "IHWO", "HWNC"),  # The sum is over the batch.
        precision=lax.Precision.HIGHEST,
    )


_bind_convolution = _define_primitive(
    "winograd_convolution", _infer_convolution_shape, _convolve_native, _convolve_portable
)
_bind_gradient = _define_primitive(
    "winograd_kernel_gradient", _infer_gradient_shape, _correlate_native, _correlate_portable
)


@jax.custom_vjp
def convolve(images: Array, kernel: Array) -> Array:
    """Convolve zero-padded NHWC `images` with a float32 HWIO `kernel`."""
    return _bind_convolution(images, kernel, None, None, None, gain=1, use_relu=False)


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def _compute_kernel_gradient(size: int, images: Array, cotangent: Array) -> Array:
    return _bind_gradient(images, cotangent, size=size)


@partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def convolve_fused(gain: float, use_relu: bool, *operands: Any) -> Array:
    """Apply `convolve`, a bias, `gain`, a ReLU if `use_relu`, and a skip, in one pass.

    `operands` are the images, kernel, bias, skip and extent of `Convolution`. Beyond the extent the
    result is undefined, and may be NaN. Under differentiation, the steps run separately.
    """
    return _bind_convolution(*operands, gain=gain, use_relu=use_relu)


def _linearise_unfused(gain: float, use_relu: bool, *operands: Any) -> tuple[Array, Callable]:
    def apply_steps(images: Array, kernel: Array, bias: Any, skip: Any, extent: Any) -> Array:
        sums = convolve(*_match_varying_axes(mask_padding(images, extent), kernel))
        activation = jax.nn.relu if use_relu else None
        return apply_epilogue(sums, bias, gain, activation, skip).astype(sums.dtype)

    return jax.vjp(apply_steps, *operands)


def _match_varying_axes(*arrays: Array) -> list[Array]:
    """Make `arrays` vary over the same axes of a `shard_map`, which then sums their gradients."""
    axes = [jax.typeof(x).manual_axis_type.varying for x in arrays]
    return [
        lax.pcast(x, tuple(frozenset().union(*axes) - varying), to="varying")
        for x, varying in zip(arrays, axes, strict=True)
    ]


def _convolve_transposed(cotangent: Array, kernel: Array) -> Array:
    return convolve(cotangent, kernel[::-1, ::-1].swapaxes(2, 3))


def _transpose_convolution(operands: tuple[Array, Array], cotangent: Array) -> tuple[Array, Array]:
    images, kernel = operands
    return (
        _convolve_transposed(cotangent, kernel),
        _compute_kernel_gradient(len(kernel), images, cotangent),
    )


def _transpose_gradient(
    _: int, operands: tuple[Array, Array], kernel: Array
) -> tuple[Array, Array]:
    images, cotangent = operands
    return _convolve_transposed(cotangent, kernel), convolve(images, kernel)


convolve.defvjp(lambda *operands: (convolve(*operands), operands), _transpose_convolution)
_compute_kernel_gradient.defvjp(
    lambda size, *operands: (_compute_kernel_gradient(size, *operands), operands),
    _transpose_gradient,
)
convolve_fused.defvjp(_linearise_unfused, lambda _, __, vjp_fn, cotangent: vjp_fn(cotangent))

"""Compilation of a network's `refine` method, once for each batch shape and device.

Tiles and padded shapes rely on a network's declared halo, which `validate_halo` verifies.
"""

import contextlib
import functools
import threading
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import PartitionSpec

from srzoo.errors import SrzooError
from srzoo.layers import (
    SPATIAL_AXIS,
    ValidRegion,
    compile_with_fallback,
    get_compiler_options,
    get_platform,
    restrict_to_region,
    tracing_for,
)
from srzoo.models import Network, Params, make_dummy_inputs, to_variables
from srzoo.runtime.compilation_cache import load_or_compile
from srzoo.runtime.state import RUNTIME, Executable, ExecutableKey

EXACT_SHAPE_COUNT = 2
"""The number of tile shapes per module that run unpadded. Later shapes share padded executables.

No rule on the shape alone suits both a study of one size and a directory of many sizes. For
`mri-kspace-x2` on one CPU core, padding 120×120 to 128×128 adds about 15% to every slice, and
compiling one more shape takes about 1 s, as long as 6 such slices. Padding changes a result only
by float32 rounding.
"""


def choose_padded_shape(module: Network, tile_shape: tuple[int, int]) -> tuple[int, int]:
    """Return the (height, width) of the executable that runs `module` on tiles of `tile_shape`."""
    if len(exact_shapes := RUNTIME.exact_shapes[module]) < EXACT_SHAPE_COUNT:
        exact_shapes.add(tile_shape)
    if tile_shape in exact_shapes or not module.is_convolutional:
        return tile_shape

    def round_up(length: int) -> int:
        step = max(16, 2 ** (length - 1).bit_length() // 8)
        return -(-length // step) * step

    return round_up(tile_shape[0]), round_up(tile_shape[1])


def get_max_kernel_radius(params: Params) -> int:
    """Return the largest radius, in pixels, of a convolution kernel in `params`."""
    return max(len(leaf) // 2 for leaf in jax.tree.leaves(params) if leaf.ndim == 4)


def refine_batch(
    module: Network,
    platform: str,
    variables: Any,
    low_res: Array,
    base: Array | None,
    count: Array,
    extent: Array | None,
    shard_starts: Array | None,
) -> Array:
    """Apply `module.refine` to a batch, and return (batch, height·scale, width·scale, channels).

    Args:
        module: The network.
        platform: `cpu` or `gpu`, for which the layers select their algorithms.
        variables: The Flax variables of `module`.
        low_res: (batch, height, width, input channels).
        base: The initial estimate at the output size, if the network takes one.
        count: The number of leading images that hold data. The other results are unspecified.
        extent: The (height, width) without padding, or None if there is no padding.
        shard_starts: The first row of each device's spatial shard, or None without sharding.
    """
    batch_size, height, width, _ = low_res.shape

    def refine(low_res: Array, base: Array | None) -> Any:
        region: contextlib.AbstractContextManager = contextlib.nullcontext()
        if extent is not None or shard_starts is not None:
            radius = get_max_kernel_radius(variables["params"])
            region = restrict_to_region(height, ValidRegion(extent, shard_starts), radius)
        with tracing_for(platform), region:
            return module.apply(variables, low_res, base, method="refine")

    if platform != "cpu" or batch_size == 1:
        return refine(low_res, base)

    # One image at a time keeps the activations in cache, and many images per call amortise the
    # page faults of the call's scratch memory.
    def refine_image(index: Array, predictions: Array) -> Array:
        inputs = jax.tree.map(lambda x: lax.dynamic_slice_in_dim(x, index, 1), (low_res, base))
        return lax.dynamic_update_slice_in_dim(predictions, refine(*inputs), index, 0)

    shape = (batch_size, height * module.scale, width * module.scale, module.spec.output_channels)
    return lax.fori_loop(0, count, refine_image, jnp.zeros(shape, jnp.float32))


def get_executable(module: Network, *arguments: Any) -> Executable:
    """Return `refine_batch` of `module`, compiled for `arguments`: those from `variables` onwards.

    Threads that need the same executable compile it once. With `shard_starts`, the batch holds the
    spatial shards of one image, and each runs on its own device.
    """
    variables, low_res, _, _, extent, shard_starts = arguments
    sharding, platform = jax.tree.leaves(variables)[0].sharding, get_platform()
    key = ExecutableKey(
        module, low_res.shape, extent is not None, shard_starts is not None, sharding
    )

    def compile_lowered(lowered: jax.stages.Lowered) -> jax.stages.Compiled:
        candidates = get_compiler_options(platform)
        return compile_with_fallback(candidates, lowered.compile, lambda run: run(*arguments))

    with RUNTIME.compile_locks.setdefault(key, threading.Lock()):
        if key not in RUNTIME.executables:
            function: Any = functools.partial(refine_batch, module, platform)
            if key.is_sharded:
                replicated, sharded = PartitionSpec(), PartitionSpec(SPATIAL_AXIS)
                function = jax.shard_map(
                    function,
                    mesh=sharding.mesh,
                    in_specs=(replicated, sharded, sharded, replicated, replicated, replicated),
                    out_specs=sharded,
                    check_vma=False,
                )
            job_name = f"refine on {platform}"
            compiled = load_or_compile(function, arguments, module, job_name, compile_lowered)
            scratch_bytes = getattr(compiled.memory_analysis(), "temp_size_in_bytes", 0)
            RUNTIME.executables[key] = Executable(compiled, scratch_bytes)
        return RUNTIME.executables[key]


def exceeds_halo(module: Network, params: Params) -> bool:
    """Return whether `module` with `params` depends on pixels past its halo, or on the size.

    It compares one corner of the results for a random image and for a crop of that image.
    """
    spec, scale, rng = module.spec, module.scale, np.random.default_rng(0)
    assert spec.halo is not None
    corner_size = module.get_valid_size(max(spec.size_multiple, 4))
    crop_size = module.get_valid_size(corner_size + spec.halo)
    full_size = crop_size + max(spec.size_multiple, 8)
    full_inputs = jax.tree.map(
        lambda image: rng.random(image.shape, np.float32), make_dummy_inputs(module, full_size)
    )

    def crop_and_perturb(image: np.ndarray) -> np.ndarray:
        stop = crop_size * image.shape[1] // full_size
        image[:, stop:] *= 4  # This shifts any global statistic, such as a pooled mean.
        return image[:, :stop, :stop]

    @jax.jit
    def refine_corner(*inputs: Any) -> jax.Array:
        prediction: Any = module.clone(dtype=np.float32).apply(*inputs, method="refine")
        return prediction[:, : corner_size * scale, : corner_size * scale]

    with jax.default_matmul_precision("highest"):
        actual = refine_corner(to_variables(params), *jax.tree.map(crop_and_perturb, full_inputs))
        expected = refine_corner(to_variables(params), *full_inputs)
    return bool(np.abs(actual - expected).max() > 1e-4 * np.abs(expected).max())


def validate_halo(module: Network, params: Params) -> None:
    """Raise if a plugin's `module` with `params` exceeds its halo. Tests cover built-in models."""
    if module in RUNTIME.validated_halos or type(module).__module__.startswith("srzoo."):
        return
    if exceeds_halo(module, params):
        raise SrzooError(
            f"{type(module).__name__} reads pixels beyond its halo of {module.spec.halo}, so tiles "
            "would change its result. Increase `halo`, or remove it if the network reads the "
            "whole slice."
        )
    RUNTIME.validated_halos.add(module)

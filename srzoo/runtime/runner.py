"""Execution of a network on a batch of slices, on all cores or accelerators."""

import itertools
from collections.abc import Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from srzoo.geometry import Array
from srzoo.layers import SPATIAL_AXIS, get_platform
from srzoo.models import Network, Params, to_variables
from srzoo.parallel import get_core_count, get_idle_core_count, map_threaded
from srzoo.progress import Progress, no_progress
from srzoo.runtime.compilation import (
    choose_padded_shape,
    get_executable,
    get_max_kernel_radius,
    validate_halo,
)
from srzoo.runtime.devices import configure_cpu_devices, get_inference_devices
from srzoo.runtime.memory import get_available_bytes, require_memory
from srzoo.runtime.state import RUNTIME
from srzoo.runtime.tiling import MAX_BATCH_PIXELS, TileRange, plan_tiles, split_axis

MAX_BATCH_SIZE = 16
MIN_SHARD_ROWS = 20
"""With fewer rows per core, the halo exchange after each layer costs more than sharding gains."""
MAX_SHARD_COUNT = 4
"""Each spatial shard needs its own copy of the weights."""

type Tile = tuple[int, TileRange, TileRange]
"""The index of an image in a batch, and the rows and the columns of a region of it."""


class NetworkRunner:
    """Runs `module.refine` with `params` in bounded memory. Errors call the model `name`.

    Construction neither compiles nor copies the weights to a device.
    """

    def __init__(self, module: Network, params: Params, name: str) -> None:
        self.module, self.params, self.name = module, params, name
        self._variables_by_placement: dict[Any, Any] = {}
        # The index persists across calls, so that single slices reach every device too.
        self._call_indices = itertools.count()
        configure_cpu_devices()

    def refine(self, low_res: Array, base: Array | None, progress: Progress = no_progress) -> Array:
        """Return the prediction, (batch, height·scale, width·scale, `spec.output_channels`).

        NumPy inputs run in tiles on threads, and give a NumPy array. JAX arrays run as whole slices
        on their device. With tracers, this is a pure function for `jit`, `grad`, `vmap` and export.

        Args:
            low_res: (batch, height, width, `spec.input_channels`), of any height and width.
            base: The initial estimate, (batch, height·scale, width·scale, any channel count), or
                None if the network takes none.
            progress: Receives the number of finished tiles or slices, except with tracers.
        """
        (_, height, width, _), scale = low_res.shape, self.module.scale
        low_res, base = self.module.pad_to_valid_size(low_res, base)
        leaves = jax.tree.leaves((low_res, base, self.params))
        if any(isinstance(leaf, jax.core.Tracer) for leaf in leaves):
            prediction = self._refine_traced(low_res, base)
        elif not self.params:  # An executable takes its device from the weights.
            prediction = self.module.apply({}, low_res, base, method="refine")
            prediction = low_res.__array_namespace__().asarray(prediction)
        else:
            refine = (
                self._refine_on_device if isinstance(low_res, jax.Array) else self._refine_tiles
            )
            # The inputs may be constants of a caller's trace, whose tracers must not be cached.
            with jax.core.eval_context():
                prediction = refine(low_res, base, progress)
        return prediction[:, : height * scale, : width * scale]

    def _refine_traced(self, low_res: Array, base: Array | None) -> Array:
        variables = to_variables(self.params)

        # The backward pass recomputes the activations, so its memory is that of one step.
        @jax.checkpoint
        def refine_image(inputs: tuple[Array, Array | None]) -> Array:
            batch = jax.tree.map(lambda image: jnp.asarray(image, jnp.float32)[None], inputs)
            return self.module.apply(variables, *batch, method="refine")[0]

        batch_size = min(len(low_res), self._get_batch_size(*low_res.shape[1:3]))
        is_sequential = get_platform() == "cpu" or batch_size == 1
        return jax.lax.map(
            refine_image, (low_res, base), batch_size=None if is_sequential else batch_size
        )

    def _refine_on_device(self, low_res: Array, base: Array | None, progress: Progress) -> Array:
        """Run whole slices in batches whose size is independent of the number of slices."""
        image_count, batch_size = len(low_res), self._get_batch_size(*low_res.shape[1:3])
        device = min(low_res.devices(), key=lambda device: device.id)
        variables, predictions = self._get_variables(device), []

        def extract_batch(images: Array, start: int) -> Array:
            batch = jax.device_put(images[start : start + batch_size], device).astype(jnp.float32)
            return jnp.pad(batch, [(0, batch_size - len(batch)), (0, 0), (0, 0), (0, 0)])

        for start in range(0, image_count, batch_size):
            count = min(batch_size, image_count - start)
            inputs = [x if x is None else extract_batch(x, start) for x in (low_res, base)]
            arguments = (variables, *inputs, np.int32(count), None, None)
            predictions.append(get_executable(self.module, *arguments).run(*arguments)[:count])
            progress("Upscaling", start + count, image_count)
        return jnp.concatenate(predictions)

    def _refine_tiles(
        self, low_res: np.ndarray, base: np.ndarray | None, progress: Progress
    ) -> np.ndarray:
        module, spec, scale = self.module, self.module.spec, self.module.scale
        (image_count, height, width, _), devices = low_res.shape, get_inference_devices()
        # Tiles are at least two halos long, which must not be less than `min_size`.
        halo = spec.halo and max(spec.halo, spec.min_size // 2)
        concurrency = get_idle_core_count() if get_platform() == "cpu" else len(devices)
        (tile_height, rows), (tile_width, columns) = plan_tiles(
            (image_count, height, width), halo, spec.size_multiple, concurrency
        )
        shard_count = self._get_shard_count(image_count * len(columns) * len(rows), height)
        if is_sharded := shard_count > 1:
            tile_height, rows = split_axis(height, get_max_kernel_radius(self.params), shard_count)
        tiles = [(i, r, c) for i, c, r in itertools.product(range(image_count), columns, rows)]
        padded_shape = choose_padded_shape(module, tile_shape := (tile_height, tile_width))
        if padded_shape != (height, width):
            validate_halo(module, self.params)
        batch_size = shard_count if is_sharded else self._get_batch_size(*padded_shape)
        shape = (image_count, height * scale, width * scale, spec.output_channels)
        prediction = np.empty(shape, np.float32)

        def extract_batch(images: np.ndarray, zoom: int, group: Sequence[Tile]) -> np.ndarray:
            shape = (batch_size, padded_shape[0] * zoom, padded_shape[1] * zoom, images.shape[-1])
            batch, region = (
                np.zeros(shape, np.float32),
                np.s_[: tile_height * zoom, : tile_width * zoom],
            )
            for target, (index, row, column) in zip(batch, group, strict=False):
                target[region] = images[index, row.start * zoom :, column.start * zoom :][region]
            return batch

        def make_arguments(placement: Any, group: Sequence[Tile]) -> tuple[Any, ...]:
            return (
                self._get_variables(placement),
                extract_batch(low_res, 1, group),
                None if base is None else extract_batch(base, scale, group),
                np.int32(len(group)),
                None if padded_shape == tile_shape else np.array(tile_shape, np.int32),
                np.array([row.start for row in rows], np.int32) if is_sharded else None,
            )

        def run_group(group: Sequence[Tile], placement: Any = None) -> int:
            placement = placement or devices[next(self._call_indices) % len(devices)]
            arguments = make_arguments(placement, group)
            results = np.asarray(get_executable(module, *arguments).run(*arguments))
            for result, (index, row, column) in zip(results, group, strict=False):
                prediction[index, row.get_kept_slice(scale), column.get_kept_slice(scale)] = result[
                    row.get_kept_slice(scale, row.start), column.get_kept_slice(scale, column.start)
                ]
            return len(group)

        tile_counts: Iterable[int]
        if is_sharded:
            mesh = Mesh(jax.local_devices()[:shard_count], SPATIAL_AXIS)
            with RUNTIME.collective_lock:
                tile_counts = [
                    run_group(group, NamedSharding(mesh, PartitionSpec()))
                    for group in itertools.batched(tiles, shard_count, strict=True)
                ]
        else:
            scratch_bytes = get_executable(module, *make_arguments(devices[0], [])).scratch_bytes
            worker_count = min(len(tiles), self._get_worker_count(scratch_bytes, len(devices)))
            # Every worker gets the same number of calls, and the calls are equally full.
            call_count = min(
                len(tiles), worker_count * -(-len(tiles) // (worker_count * batch_size))
            )
            bounds = [index * len(tiles) // call_count for index in range(call_count + 1)]
            groups = (tiles[start:stop] for start, stop in itertools.pairwise(bounds))
            tile_counts = map_threaded(run_group, groups, worker_count)
        for finished_count in itertools.accumulate(tile_counts):
            progress("Upscaling", finished_count, len(tiles))
        return prediction

    def _get_variables(self, placement: Any) -> Any:
        """Return the Flax variables on `placement`, a device or a sharding, copying them once."""
        if placement not in self._variables_by_placement:
            variables = jax.device_put(to_variables(self.params), placement)
            self._variables_by_placement[placement] = variables
        return self._variables_by_placement[placement]

    def _get_batch_size(self, height: int, width: int) -> int:
        image_size = height * width * self.module.spec.output_channels
        return max(1, min(MAX_BATCH_PIXELS // image_size, MAX_BATCH_SIZE))

    def _get_shard_count(self, tile_count: int, height: int) -> int:
        """Return the number of cores per slice: 1, unless most would otherwise have no tile."""
        if get_platform() != "cpu" or not self.module.is_convolutional:
            return 1
        min_rows = max(MIN_SHARD_ROWS, 4 * get_max_kernel_radius(self.params))
        count = min(
            get_idle_core_count(), jax.local_device_count(), height // min_rows, MAX_SHARD_COUNT
        )
        return count if count >= 2 * tile_count else 1

    def _get_worker_count(self, scratch_bytes: int, device_count: int) -> int:
        """Return the number of threads, if each call needs `scratch_bytes` of temporary memory."""
        if get_platform() != "cpu":
            return 2 * device_count  # One thread computes while the other copies.
        require_memory(scratch_bytes, f"For a slice of this size, {self.name}", "Crop the image")
        max_count = get_available_bytes() // (2 * scratch_bytes + 1)
        return max(1, min(max_count, max(get_core_count(), device_count)))

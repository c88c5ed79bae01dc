"""Running a network on a padded image, or on one spatial shard of an image."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import flax.linen as nn
import jax.numpy as jnp
from jax import Array, lax

from srzoo.layers.convolution import Convolution, Im2Col

SPATIAL_AXIS = "spatial"
"""The mesh axis of the devices that share one image, each with a shard of its rows."""


class ValidRegion(NamedTuple):
    """The image's position in the array, in low-resolution pixels. The values may be traced."""

    extent: Any = None
    """The (height, width) of the image in the top left corner, if the rest is padding."""
    shard_starts: Any = None
    """The first row of each device's shard. Neighbours overlap by at least two halo widths."""


def restrict_to_region(
    height: int, region: ValidRegion, halo_width: int
) -> AbstractContextManager[None]:
    """Return a context in which the layers that read neighbouring pixels respect `region`.

    They read zeros beyond its extent, since padding alone would change the border from the second
    layer on. They also receive the `halo_width` rows at a shard's inner edges, which they cannot
    compute, from the neighbouring shards. `height` is that of the low-resolution array.
    """

    def intercept_call(method: Callable, args: tuple, kwargs: dict, context: Any) -> Any:
        layer = context.module
        if not isinstance(layer, Convolution | Im2Col) or context.method_name != "__call__":
            return method(*args, **kwargs)
        scale = args[0].shape[1] // height
        extent = None if region.extent is None else region.extent * scale
        result = method(*args, **kwargs, extent=extent)
        if region.shard_starts is None or (isinstance(layer, Convolution) and len(args[1]) == 1):
            return result
        row_count = height * scale if extent is None else extent[0]
        return _exchange_halos(result, region.shard_starts * scale, row_count, halo_width * scale)

    return nn.intercept_methods(intercept_call)


def _exchange_halos(shard: Array, starts: Array, row_count: Any, halo_width: int) -> Array:
    """Replace `halo_width` rows at each inner edge of `shard`, which has `row_count` valid rows."""
    index, last_index = lax.axis_index(SPATIAL_AXIS), len(starts) - 1
    above, below = jnp.maximum(index - 1, 0), jnp.minimum(index + 1, last_index)
    rows = [starts[below] - starts[index], starts[above] + row_count - halo_width - starts[index]]
    sent = jnp.stack([lax.dynamic_slice_in_dim(shard, row, halo_width, 1) for row in rows])
    received = lax.all_gather(sent, SPATIAL_AXIS)
    for row, halo, is_inner in [
        (0, received[above, 0], index > 0),
        (row_count - halo_width, received[below, 1], index < last_index),
    ]:
        halo = jnp.where(is_inner, halo, lax.dynamic_slice_in_dim(shard, row, halo_width, 1))
        shard = lax.dynamic_update_slice_in_dim(shard, halo, row, 1)
    return shard

"""Splitting NumPy work into chunks for the cache and the cores. JAX arrays are not split."""

from collections.abc import Callable

import numpy as np

from srzoo.geometry import Array
from srzoo.parallel import get_core_count, map_threaded

MAX_CHUNK_PIXELS = 2**21
"""The pixels of the planes that are prepared together, which take about 40 bytes each."""


def map_chunked(function: Callable[..., Array], *batches: Array) -> Array:
    """Apply a whole-slice `function` to `batches`, a few slices to a thread. It may return None."""
    count = len(batches[0])
    size = max(1, min(2**16 * count // batches[-1].size, count // get_core_count()))
    if size >= count or not isinstance(batches[0], np.ndarray):
        return function(*batches)
    chunks = ([batch[start : start + size] for batch in batches] for start in range(0, count, size))
    results = list(map_threaded(lambda chunk: function(*chunk), chunks))
    return None if results[0] is None else np.concatenate(results)


def map_planes(
    function: Callable[[np.ndarray], Array],
    planes: Array,
    channel_count: int,
    advance: Callable[[int], None],
) -> Array:
    """Return `function(indices)` for all `planes`, with zeros for those that are all zero.

    Args:
        function: Maps plane indices to (that many, height, width, `channel_count`).
        planes: (count, height, width).
        channel_count: Of the result.
        advance: Is called with the number of planes that have just been finished.
    """
    is_needed = planes.any(axis=(1, 2))
    if not isinstance(planes, np.ndarray):
        return function(np.arange(len(planes))) * is_needed[:, None, None, None]
    result, indices = (
        np.zeros((*planes.shape, channel_count), planes.dtype),
        np.flatnonzero(is_needed),
    )
    # Two chunks at a time, so that one is prepared while the network has the other.
    chunk_count = 2 + 2 * (indices.size * planes[0].size // (2 * MAX_CHUNK_PIXELS))
    chunks = [chunk for chunk in np.array_split(indices, chunk_count) if chunk.size]
    advance(len(planes) - indices.size)
    for chunk, output in zip(chunks, map_threaded(function, chunks, 2), strict=True):
        result[chunk] = output
        advance(chunk.size)
    return result

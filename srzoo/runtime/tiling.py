"""Division of slices into overlapping tiles whose results join without a seam."""

import itertools
from typing import NamedTuple

TILE_SIZE = 384
"""The maximum length of a tile without its halo, in low-resolution pixels."""
MAX_BATCH_PIXELS = 2**18
"""The low-resolution pixels per call of a network, unless a single tile has more."""


class TileRange(NamedTuple):
    """Along one axis: a tile reads from `start`, and writes from `keep_start` to `keep_stop`."""

    start: int
    keep_start: int
    keep_stop: int

    def get_kept_slice(self, scale: int, origin: int = 0) -> slice:
        """Return the kept indices in a result at `scale` whose input began at index `origin`."""
        return slice((self.keep_start - origin) * scale, (self.keep_stop - origin) * scale)


class AxisTiling(NamedTuple):
    """The common length of the tiles along one axis, and their positions."""

    size: int
    ranges: list[TileRange]


def plan_tiles(
    shape: tuple[int, int, int], halo: int | None, size_multiple: int, worker_count: int
) -> tuple[AxisTiling, AxisTiling]:
    """Return the row and column tilings that `worker_count` workers finish soonest.

    No tile extends past the slice, so the network's zero padding falls on the image border.

    Args:
        shape: (slice_count, height, width), where both lengths are multiples of `size_multiple`.
        halo: The network's receptive radius in pixels. None gives one tile per slice.
        size_multiple: Tiles start and end on multiples of this.
        worker_count: The number of tiles that are processed concurrently.
    """
    slice_count, *lengths = shape
    overlap = max(lengths) if halo is None else halo + -halo % size_multiple

    def list_candidates(length: int) -> list[AxisTiling]:
        min_count = -(-(length - 2 * overlap) // TILE_SIZE)
        counts = (min_count, min_count + 1) if min_count > 1 else (1,)
        return [split_axis(length, overlap, count, size_multiple) for count in counts]

    def estimate_duration(tilings: tuple[AxisTiling, AxisTiling]) -> int:
        (height, rows), (width, columns) = tilings
        return -(-slice_count * len(rows) * len(columns) // worker_count) * height * width

    candidates = itertools.product(list_candidates(lengths[0]), list_candidates(lengths[1]))
    return min(candidates, key=estimate_duration)


def split_axis(length: int, halo: int, count: int, size_multiple: int = 1) -> AxisTiling:
    """Split `length` pixels into `count` equal tiles, each of which reads `halo` extra pixels.

    Tiles are aligned to `size_multiple`, of which `length` and `halo` must be multiples.
    """
    if count <= 1:
        return AxisTiling(length, [TileRange(0, 0, length)])
    stride = -(-(length - 2 * halo) // (count * size_multiple)) * size_multiple
    size = stride + 2 * halo
    starts = [min(index * stride, length - size) for index in range(count)]
    bounds = [0, *(start + halo for start in starts[1:]), length]
    return AxisTiling(size, list(map(TileRange, starts, bounds[:-1], bounds[1:], strict=True)))

"""The Numba functions that process one strip of tiles: transforms and matrix products.

A panel is a group of output channels whose products fit in the vector registers.
"""

from collections.abc import Callable

from numpy import ndarray

from srzoo.layers.winograd.calls import compile_native
from srzoo.layers.winograd.registers import (
    add_blocks,
    add_outer_product,
    clamp_below,
    make_loader,
    make_prefetcher,
    make_storer,
    make_transformer,
    multiply_blocks,
)
from srzoo.layers.winograd.transforms import BLOCK_ROWS, LANE_COUNT, TILE_SIZE, Factors

PREFETCH_DISTANCE = 8
"""While a tile is transformed, the pixels this many columns to its right are prefetched."""

Strip = tuple[int, int, int, int, int]
"""The stride, row count and column count of an image's tiles; the strip's first tile and length."""

_store, _store_clipped = make_storer(is_clipped=False), make_storer(is_clipped=True)


@compile_native
def _locate_tile(strip: Strip, index: int) -> tuple[int, int, int]:
    """Return the image index, first row and first column of tile `index` of `strip`."""
    stride, rows, columns, first, _ = strip
    tile = first + index
    return tile // (rows * columns), tile // columns % rows * stride, tile % columns * stride


def make_tile_reader(factors: Factors) -> Callable:
    """Return a function that transforms a strip of images by `factors`, into (6, 6, tiles, C)."""
    size, transform = factors[-1].shape[1], make_transformer(factors)
    load, prefetch = make_loader(size, size, is_clipped=True), make_prefetcher(size, size)

    @compile_native
    def read_tiles(images: ndarray, strip: Strip, tiles: ndarray) -> None:
        halo, channel_count = (size - strip[0]) // 2, images.shape[3]
        for tile in range(strip[-1]):
            image, top, left = _locate_tile(strip, tile)
            for offset in range(0, channel_count, LANE_COUNT):
                start = min(offset, channel_count - LANE_COUNT)  # The last vector may overlap.
                patch = load(images[image], top - halo, left - halo, start)
                prefetch(images[image], top - halo, left + PREFETCH_DISTANCE, start)
                _store(tiles[:, :, tile], 0, 0, start, transform(patch))

    return read_tiles


def make_tile_writer(factors: Factors) -> Callable:
    """Return a function that transforms one panel of a strip's products by `factors`, to pixels."""
    size, transform = len(factors[0]), make_transformer(factors)
    load_products, load_vector = (make_loader(n, n, is_clipped=False) for n in (TILE_SIZE, 1))
    load_pixels, prefetch = make_loader(size, size, is_clipped=True), make_prefetcher(size, size)

    @compile_native
    def write_tiles(
        products: ndarray,
        strip: Strip,
        panel: int,
        epilogue: ndarray,
        skip: ndarray,
        result: ndarray,
    ) -> None:
        """`epilogue` is (1, 3, channels): each channel's bias, gain and lower bound."""
        for tile in range(strip[-1]):
            image, top, left = _locate_tile(strip, tile)
            for vector in range(products.shape[3]):
                start = (panel * products.shape[3] + vector) * LANE_COUNT
                pixels = transform(load_products(products[:, :, tile, vector], 0, 0, 0))
                pixels = add_blocks(pixels, load_vector(epilogue, 0, 0, start))
                pixels = multiply_blocks(pixels, load_vector(epilogue, 0, 1, start))
                pixels = clamp_below(pixels, load_vector(epilogue, 0, 2, start))
                if len(skip):
                    pixels = add_blocks(pixels, load_pixels(skip[image], top, left, start))
                    prefetch(skip[image], top, left + PREFETCH_DISTANCE, start)
                prefetch(result[image], top, left + PREFETCH_DISTANCE, start)
                _store_clipped(result[image], top, left, start, pixels)

    return write_tiles


def make_kernel_transformer(factors: Factors) -> Callable:
    """Return a function that transforms the first two axes of a kernel's panel by `factors`."""
    source_size, target_size = factors[-1].shape[1], len(factors[0])
    load = make_loader(source_size, source_size, is_clipped=False)
    transform = make_transformer(factors)
    prefetch_source, prefetch_target = (make_prefetcher(n, n) for n in (source_size, target_size))

    @compile_native
    def transform_panel(source: ndarray, target: ndarray) -> None:
        for row in range(source.shape[2]):
            for start in range(0, source.shape[3], LANE_COUNT):
                prefetch_source(source[:, :, row + 2], 0, 0, start)
                prefetch_target(target[:, :, row + 2], 0, 0, start)
                taps = load(source[:, :, row], 0, 0, start)
                _store(target[:, :, row], 0, 0, start, transform(taps))

    return transform_panel


def _make_multiplier(vector_count: int) -> Callable:
    """Return `multiply_planes` for panels of `vector_count` vectors."""
    load, prefetch = make_loader(BLOCK_ROWS, vector_count, is_clipped=True), make_prefetcher(1, 1)

    @compile_native
    def multiply_panel(left: ndarray, right: ndarray, result: ndarray, accumulate: bool) -> None:
        for i in range(result.shape[0]):
            # The kernel, or its gradient, does not fit in cache. So its next matrix is prefetched,
            # one vector per iteration.
            uncached = result[i, :, 0] if accumulate else right[i]
            for j in range(result.shape[1]):
                matrix = result[i, j, :, :vector_count]
                for top in range(0, len(matrix), BLOCK_ROWS):
                    # Rows out of bounds load as zeros.
                    sums = load(matrix, top if accumulate else -BLOCK_ROWS, 0, 0)
                    for k in range(right.shape[2]):
                        prefetch(
                            uncached,
                            j + 1,
                            0,
                            (top // BLOCK_ROWS * right.shape[2] + k) * LANE_COUNT,
                        )
                        sums = add_outer_product(sums, left[i, j, top:, k], right[i, j, k])
                    _store_clipped(matrix, top, 0, 0, sums)

    return multiply_panel


_multiply_1, _multiply_2, _multiply_3, _multiply_4 = map(_make_multiplier, (1, 2, 3, 4))


@compile_native
def multiply_planes(left: ndarray, right: ndarray, result: ndarray, accumulate: bool) -> None:
    """Set `result` to `left @ right`, or add that if `accumulate`, batched over the first two axes.

    The columns of `result` are two axes, vectors and lanes. `left` is read `BLOCK_ROWS` at a time.
    """
    vector_count = result.shape[3]
    if vector_count == 1:
        _multiply_1(left, right, result, accumulate)
    elif vector_count == 2:
        _multiply_2(left, right, result, accumulate)
    elif vector_count == 3:
        _multiply_3(left, right, result, accumulate)
    else:
        _multiply_4(left, right, result, accumulate)

"""The Numba kernels of the convolution and of its kernel gradient.

A strip is a sequence of tiles, indexed across the whole batch, that is short enough to stay in
cache. No bounds are checked, so the shapes must be those that `operations` passes.
"""

from collections.abc import Callable

import numpy as np
from numpy.lib.stride_tricks import as_strided

from srzoo.layers.winograd.calls import compile_native, make_buffer_getter
from srzoo.layers.winograd.steps import (
    make_kernel_transformer,
    make_tile_reader,
    make_tile_writer,
    multiply_planes,
)
from srzoo.layers.winograd.transforms import (
    INPUT_TRANSFORM,
    LANE_COUNT,
    TILE_SIZE,
    make_kernel_transform,
    make_output_transform,
    transpose_factors,
)

_get_extent = make_buffer_getter(np.int32, 1)
_get_3d, _get_4d, _get_5d = (make_buffer_getter(np.float32, rank) for rank in (3, 4, 5))
_read_input_tiles = make_tile_reader(INPUT_TRANSFORM)


@compile_native
def _count_tiles(images: np.ndarray, size: int) -> tuple[tuple[int, int, int], int]:
    """Return the (stride, row count, column count) of one image's tiles, and the batch's total."""
    stride = TILE_SIZE + 1 - size
    row_count, column_count = -(-images.shape[1] // stride), -(-images.shape[2] // stride)
    return (stride, row_count, column_count), len(images) * row_count * column_count


def make_convolution(size: int) -> Callable:
    """Return the function behind `operations._convolve_native`, for a kernel of `size`."""
    transform_kernel = make_kernel_transformer(make_kernel_transform(size))
    write_tiles = make_tile_writer(make_output_transform(size))

    @compile_native
    def convolve(operands: int, results: int) -> None:
        (height, width), kernel = _get_extent(operands, 0), _get_4d(operands, 2)
        images = _get_4d(operands, 1)[:, :height, :width]
        epilogue, skip = _get_3d(operands, 3), _get_4d(operands, 4)
        result, weights = _get_4d(results, 0), _get_5d(results, 1)
        tiles, products = _get_4d(results, 2), _get_5d(results, 3)
        (tiling, tile_count), strip_length = _count_tiles(images, size), tiles.shape[2] - 1
        panel_count, panel_width = weights.shape[2], weights.shape[4]
        for panel in range(panel_count):
            transform_kernel(
                kernel[:, :, :, panel * panel_width : (panel + 1) * panel_width],
                weights[:, :, panel],
            )
        for first in range(0, tile_count, strip_length):
            strip = (*tiling, first, min(strip_length, tile_count - first))
            _read_input_tiles(images, strip, tiles)
            for panel in range(panel_count):
                right = weights[:, :, panel, : images.shape[3]]
                multiply_planes(tiles, right, products[:, :, : strip[-1]], False)
                write_tiles(products, strip, panel, epilogue, skip, result)

    return convolve


def make_kernel_gradient(size: int) -> Callable:
    """Return the function behind `operations._correlate_native`, for a kernel of `size`."""
    read_cotangent_tiles = make_tile_reader(transpose_factors(make_output_transform(size)))
    transform_gradient = make_kernel_transformer(transpose_factors(make_kernel_transform(size)))

    @compile_native
    def correlate(operands: int, results: int) -> None:
        images, cotangent = _get_4d(operands, 0), _get_4d(operands, 1)
        gradient, sums = _get_4d(results, 0), _get_5d(results, 1)
        tiles, cotangent_tiles = _get_4d(results, 2), _get_4d(results, 3)
        (tiling, tile_count), strip_length = _count_tiles(images, size), tiles.shape[2] - 1
        plane_count, (panel_count, input_count, panel_width) = TILE_SIZE * TILE_SIZE, sums.shape[2:]
        # Indexed by plane and then by panel, so that a plane stays in cache for all its panels.
        _, plane_stride, tile_stride, item_size = tiles.strides
        left = as_strided(
            tiles,
            (plane_count, panel_count, input_count, strip_length),
            (plane_stride, 0, item_size, tile_stride),
        )
        _, plane_stride, tile_stride, item_size = cotangent_tiles.strides
        right = as_strided(
            cotangent_tiles,
            (plane_count, panel_count, strip_length, panel_width),
            (plane_stride, panel_width * item_size, tile_stride, item_size),
        )
        result = as_strided(
            sums,
            (plane_count, panel_count, input_count, panel_width // LANE_COUNT, LANE_COUNT),
            (*sums.strides[1:4], LANE_COUNT * item_size, item_size),
        )
        for first in range(0, max(1, tile_count), strip_length):  # An empty batch zeroes `sums`.
            strip = (*tiling, first, min(strip_length, tile_count - first))
            _read_input_tiles(images, strip, tiles)
            read_cotangent_tiles(cotangent, strip, cotangent_tiles)
            multiply_planes(left, right[:, :, : strip[-1]], result, first > 0)
        for panel in range(panel_count):
            transform_gradient(sums[:, :, panel], gradient[:, :, :, panel * panel_width :])

    return correlate

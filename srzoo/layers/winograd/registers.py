"""Numba intrinsics for small float32 matrices that stay in the processor's vector registers.

By itself Numba vectorises one loop at a time, and stores every row between two steps. These are the
operations that it lacks. LLVM lowers them to the vector width that the processor has.

An array here is (rows, columns, channels), with contiguous channels. Its block at `top, left,
start` holds, for a few rows and columns from that corner, the `LANE_COUNT` channels from `start`.
"""

from collections.abc import Callable
from itertools import cycle, product
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, models, register_model

from srzoo.layers.winograd.transforms import LANE_COUNT, Factors

FLOAT, INDEX = ir.FloatType(), ir.IntType(64)
VECTOR = ir.VectorType(FLOAT, LANE_COUNT)


class Block(types.Type):
    """The Numba type of a matrix of `rows` × `columns` vectors."""

    def __init__(self, rows: int, columns: int) -> None:
        self.rows, self.columns = rows, columns
        super().__init__(f"Block({rows}, {columns})")


@register_model(Block)
class _BlockModel(models.PrimitiveModel):
    def __init__(self, manager: Any, block: Block) -> None:
        super().__init__(manager, block, ir.ArrayType(VECTOR, block.rows * block.columns))


def _get_pointers(
    context: Any, builder: Any, array_type: Any, values: Any, block: Block, fallback: Any
) -> list:
    """Return pointers to the vectors of `block`. Those out of bounds are `fallback`, if given."""
    array = context.make_array(array_type)(context, builder, values[0])
    top, left, start = values[1:4]
    height, width, _ = cgutils.unpack_tuple(builder, array.shape)

    def get_pointer(i: int, j: int) -> Any:
        row, column = builder.add(top, INDEX(i)), builder.add(left, INDEX(j))
        item = cgutils.get_item_pointer(context, builder, array_type, array, [row, column, start])
        pointer = builder.bitcast(item, VECTOR.as_pointer())
        is_in_bounds = builder.and_(
            builder.icmp_unsigned("<", row, height), builder.icmp_unsigned("<", column, width)
        )
        return pointer if fallback is None else builder.select(is_in_bounds, pointer, fallback)

    return [get_pointer(i, j) for i, j in np.ndindex(block.rows, block.columns)]


def _add_product(builder: Any, total: Any, scalar: Any, vector: Any) -> Any:
    """Emit `total + scalar * vector`. A `total` of None is zero."""
    first = builder.insert_element(VECTOR(None), scalar, INDEX(0))
    splat = builder.shuffle_vector(first, first, ir.VectorType(ir.IntType(32), LANE_COUNT)(None))
    term = builder.fmul(splat, vector, flags=["contract"])
    return term if total is None else builder.fadd(total, term, flags=["contract"])


def make_loader(rows: int, columns: int, *, is_clipped: bool) -> Callable:
    """Return `load(array, top, left, start)`, for a block of `rows` × `columns`.

    If `is_clipped`, vectors out of bounds are zero.
    """
    block = Block(rows, columns)

    @intrinsic
    def load(_: Any, array: Any, top: Any, left: Any, start: Any) -> Any:
        def emit_code(context: Any, builder: Any, _: Any, values: Any) -> Any:
            zeros = cgutils.global_constant(builder, "zeros", VECTOR(None)) if is_clipped else None
            pointers = _get_pointers(context, builder, array, values, block, zeros)
            return cgutils.pack_array(builder, [builder.load(p, align=4) for p in pointers])

        return block(array, *[types.int64] * 3), emit_code

    return load


def make_storer(*, is_clipped: bool) -> Callable:
    """Return `store(array, top, left, start, block)`. If `is_clipped`, it checks bounds."""

    @intrinsic
    def store(_: Any, array: Any, top: Any, left: Any, start: Any, block: Any) -> Any:
        def emit_code(context: Any, builder: Any, _: Any, values: Any) -> None:
            scratch = cgutils.alloca_once(builder, VECTOR) if is_clipped else None
            pointers = _get_pointers(context, builder, array, values, block, scratch)
            for pointer, x in zip(pointers, cgutils.unpack_tuple(builder, values[4]), strict=True):
                builder.store(x, pointer, align=4)

        return types.void(array, *[types.int64] * 3, block), emit_code

    return store


def make_prefetcher(rows: int, columns: int) -> Callable:
    """Return `prefetch(array, top, left, start)`, for `rows` × `columns`. Any index is safe."""

    @intrinsic
    def prefetch(_: Any, array: Any, top: Any, left: Any, start: Any) -> Any:
        def emit_code(context: Any, builder: Any, _: Any, values: Any) -> None:
            hints = [ir.IntType(32)(hint) for hint in (0, 2, 1)]  # Read, into L2, as data.
            signature = ir.FunctionType(ir.VoidType(), [VECTOR.as_pointer(), *[hints[0].type] * 3])
            function = builder.module.declare_intrinsic("llvm.prefetch.p0", fnty=signature)
            for p in _get_pointers(context, builder, array, values, Block(rows, columns), None):
                builder.call(function, [p, *hints])

        return types.void(array, *[types.int64] * 3), emit_code

    return prefetch


def _make_elementwise(operation: Callable) -> Callable:
    """Return `operation` for two blocks of one shape, or for a block and a single vector."""

    @intrinsic
    def apply_operation(_: Any, block: Any, other: Any) -> Any:
        def emit_code(_: Any, builder: Any, __: Any, values: Any) -> Any:
            lefts, rights = (cgutils.unpack_tuple(builder, value) for value in values)
            pairs = zip(lefts, cycle(rights))
            return cgutils.pack_array(builder, [operation(builder, *pair) for pair in pairs])

        return block(block, other), emit_code

    return apply_operation


add_blocks, multiply_blocks = map(_make_elementwise, (ir.IRBuilder.fadd, ir.IRBuilder.fmul))
clamp_below = _make_elementwise(
    lambda builder, x, bound: builder.select(builder.fcmp_ordered("<", x, bound), bound, x)
)


@intrinsic
def add_outer_product(_: Any, block: Any, column: Any, row: Any) -> Any:
    """Return `block + np.outer(column, row)`, with the outer product cropped to the block."""

    def emit_code(context: Any, builder: Any, _: Any, values: Any) -> Any:
        def load_item(array_type: Any, value: Any, index: int, item_type: Any) -> Any:
            array = context.make_array(array_type)(context, builder, value)
            pointer = cgutils.get_item_pointer(context, builder, array_type, array, [INDEX(index)])
            return builder.load(builder.bitcast(pointer, item_type.as_pointer()), align=4)

        rights = [load_item(row, values[2], j * LANE_COUNT, VECTOR) for j in range(block.columns)]
        lefts = [load_item(column, values[1], i, FLOAT) for i in range(block.rows)]
        sums = zip(cgutils.unpack_tuple(builder, values[0]), product(lefts, rights), strict=True)
        return cgutils.pack_array(builder, [_add_product(builder, s, *term) for s, term in sums])

    return block(block, column, row), emit_code


def make_transformer(factors: Factors) -> Callable:
    """Return `transform(block)`: `matrix @ block @ matrix.T`, for the product of `factors`.

    Their zeros emit no instruction, and their ones no multiplication.
    """

    def transform_axis(builder: Any, vectors: Any) -> list:
        for factor in reversed(factors):
            sums = [None] * len(factor)
            for i, j in sorted(np.ndindex(factor.shape), key=lambda index: factor[index] != 1):
                if weight := float(factor[i, j]):
                    sums[i] = _add_product(builder, sums[i], FLOAT(weight), vectors[j])
            vectors = sums
        return vectors

    @intrinsic
    def transform(_: Any, block: Any) -> Any:
        def emit_code(_: Any, builder: Any, __: Any, values: Any) -> Any:
            # Some vectors spill to the stack, where each should lie in one cache line.
            builder.function.attributes.alignstack = 4 * LANE_COUNT
            vectors = cgutils.unpack_tuple(builder, values[0])
            columns = [
                transform_axis(builder, vectors[j :: block.columns]) for j in range(block.columns)
            ]
            rows = [transform_axis(builder, row) for row in zip(*columns, strict=True)]
            return cgutils.pack_array(builder, [vector for row in rows for vector in row])

        return Block(len(factors[0]), len(factors[0]))(block), emit_code

    return transform

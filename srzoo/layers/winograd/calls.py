"""The Numba side of XLA's foreign function interface, whose structs are in `abi`."""

from collections.abc import Callable
from typing import Any

import numba
import numpy as np
from numba.extending import intrinsic
from numba.np.unsafe.ndarray import to_fixed_tuple

from srzoo.layers.winograd import abi

compile_native = numba.njit(error_model="numpy", no_cpython_wrapper=True, no_cfunc_wrapper=True)
"""A decorator for functions that neither allocate nor raise, and so need no interpreter."""


@intrinsic
def _to_pointer(_: Any, address: Any) -> Any:
    return numba.types.voidptr(
        address
    ), lambda context, builder, signature, values: builder.inttoptr(
        values[0], context.get_value_type(signature.return_type)
    )


def make_buffer_getter(dtype: Any, rank: int) -> Callable:
    """Return `get_buffer(buffers, index)`: a view of an operand or result of `dtype` and `rank`."""

    @compile_native
    def get_buffer(buffers: int, index: int) -> np.ndarray:
        address = numba.carray(_to_pointer(buffers), index + 1, abi.ADDRESS)[index]
        buffer = numba.carray(_to_pointer(address), 1, abi.BUFFER)[0]
        shape = to_fixed_tuple(numba.carray(_to_pointer(buffer.dims), rank, np.int64), rank)
        return numba.carray(_to_pointer(buffer["data"]), shape, dtype)

    return get_buffer


def compile_handler(function: Callable) -> Any:
    """Compile an FFI handler that calls `function` with the addresses of operands and results."""
    major_version, minor_version = abi.API_VERSION

    @numba.cfunc("uint64(voidptr)", error_model="numpy")
    def handle_call(address: Any) -> int:
        frame = numba.carray(address, 1, abi.CALL_FRAME)[0]
        extension = numba.carray(_to_pointer(frame.extension_start), 1, abi.METADATA_EXTENSION)[0]
        if frame.extension_start and extension.extension_base.type == abi.METADATA_EXTENSION_TYPE:
            metadata = numba.carray(_to_pointer(extension.metadata), 1, abi.METADATA)[0]
            metadata.api_version.major_version = major_version
            metadata.api_version.minor_version = minor_version
            metadata.traits = 0
        else:
            function(frame.args.args, frame.rets.rets)
        return 0

    return handle_call

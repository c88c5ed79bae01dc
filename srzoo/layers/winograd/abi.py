"""The structs of XLA's foreign function interface, with the names in jaxlib's `c_api.h`.

Each struct ends at the last field that the handlers use.
"""

from typing import Any

import numpy as np

API_VERSION = (0, 6)
"""The major and minor version of the header that these structs follow.

Handlers declare it, so an XLA whose structs are incompatible refuses to register them.
"""
METADATA_EXTENSION_TYPE = 1
ADDRESS = np.uint64


def _define_struct(**fields: Any) -> np.dtype:
    return np.dtype(list(fields.items()), align=True)


def _define_extensible_struct(**fields: Any) -> np.dtype:
    return _define_struct(struct_size="u8", extension_start=ADDRESS, **fields)


VERSION = _define_extensible_struct(major_version="i4", minor_version="i4")
BUFFER = _define_extensible_struct(dtype="i4", data=ADDRESS, rank="i8", dims=ADDRESS)
ARGS = _define_extensible_struct(size="i8", types=ADDRESS, args=ADDRESS)
RETS = _define_extensible_struct(size="i8", types=ADDRESS, rets=ADDRESS)
CALL_FRAME = _define_extensible_struct(api=ADDRESS, ctx=ADDRESS, stage="i4", args=ARGS, rets=RETS)
EXTENSION = _define_struct(struct_size="u8", type="i4", next=ADDRESS)
METADATA_EXTENSION = _define_struct(extension_base=EXTENSION, metadata=ADDRESS)
METADATA = _define_struct(struct_size="u8", api_version=VERSION, traits="u4")

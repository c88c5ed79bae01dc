"""Grids, volumes, rigid transforms, and resampling in world space."""

from srzoo.geometry.arrays import (
    PLANE_AXES,
    Array,
    Axes,
    apply_matrix,
    from_batch,
    get_middle_slice,
    mirror_indices,
    pad_to_size,
    pixel_shuffle,
    pixel_unshuffle,
    reshape_along,
    split_volumes,
    to_batch,
    to_slices,
)
from srzoo.geometry.grid import INDEX_TOLERANCE, Grid, format_shape, get_slices_last_order
from srzoo.geometry.resampling import (
    Kernel,
    downsample_bicubic,
    resample,
    upsample,
    upsample_bicubic,
    upsample_bilinear,
    upsample_nearest,
)
from srzoo.geometry.transforms import RigidTransform
from srzoo.geometry.volume import ImageType, Volume, to_float_voxels

__all__ = [
    "INDEX_TOLERANCE",
    "PLANE_AXES",
    "Array",
    "Axes",
    "Grid",
    "ImageType",
    "Kernel",
    "RigidTransform",
    "Volume",
    "apply_matrix",
    "downsample_bicubic",
    "format_shape",
    "from_batch",
    "get_middle_slice",
    "get_slices_last_order",
    "mirror_indices",
    "pad_to_size",
    "pixel_shuffle",
    "pixel_unshuffle",
    "resample",
    "reshape_along",
    "split_volumes",
    "to_batch",
    "to_float_voxels",
    "to_slices",
    "upsample",
    "upsample_bicubic",
    "upsample_bilinear",
    "upsample_nearest",
]

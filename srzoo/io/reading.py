"""Opening files and in-memory images as scans, for training, evaluation and upscaling."""

import math
import os
from collections.abc import Sequence
from numbers import Real
from pathlib import Path
from typing import Any

import nibabel as nib
import numpy as np

from srzoo.errors import SrzooError
from srzoo.geometry import Grid, ImageType, split_volumes, to_float_voxels
from srzoo.io import Scan, filenames, itk, nifti, raster


def open_scan(path: Path, is_photo: bool = False) -> Scan:
    """Read and validate the header of `path`. Voxels are read on demand.

    With `is_photo`, the file must be an 8-bit raster image, and its channels are the third axis.
    """
    if not path.is_file():
        raise SrzooError(f"{path} does not exist, or is a link to a file that does not.")
    if (suffix := filenames.get_suffix(path)) in filenames.RASTER_FORMATS:
        return raster.open_raster(path, is_photo)
    if is_photo:
        raise SrzooError(f"{path} is not an 8-bit image, which a photo model or protocol requires.")
    if suffix in filenames.VOLUME_SUFFIXES:
        return itk.open_itk(path) if suffix in filenames.ITK_SUFFIXES else nifti.open_nifti(path)
    supported = ", ".join([*filenames.VOLUME_SUFFIXES, *filenames.RASTER_FORMATS])
    raise SrzooError(f"{path} is not an image that srzoo reads: it ends in none of {supported}.")


def to_scan(image: Any, axis: int | None = None, spacing: Sequence[float] | None = None) -> Scan:
    """Wrap an in-memory image as a scan.

    Args:
        image: An array of (height, width, slices, ...), or an image of nibabel or SimpleITK.
        axis: The slice axis, if the caller gave one. It confirms a layout that looks like a batch.
        spacing: An array's voxel size in mm along its three axes, or along both if it is 2D.
    """
    if not (itk.is_image(image) or isinstance(image, nib.filebasedimages.FileBasedImage)):
        return _wrap_array(image, axis, spacing)
    if spacing is not None:
        raise SrzooError("spacing= is for arrays: an image's header has its voxel size. Omit it.")
    image = itk.to_nibabel(image) if itk.is_image(image) else image
    filename = image.get_filename()
    return nifti.from_nibabel(image, filename or "The image", Path(filename) if filename else None)


def _wrap_array(image: Any, axis: int | None, spacing: Sequence[float] | None) -> Scan:
    if isinstance(image, str | os.PathLike):
        raise SrzooError(f"Pass an image and not its path, as in nibabel.load({str(image)!r}).")
    if isinstance(image, list | tuple) and image and np.ndim(image[0]) > 1:
        raise SrzooError("Pass one array with the slices last: numpy.stack(slices, axis=2).")
    array = to_float_voxels(image)
    if isinstance(image, np.ma.MaskedArray):
        array = np.where(np.ma.getmaskarray(image), np.float32(np.nan), array)
    # A deep-learning framework's channels-first layout would be upscaled along the wrong axes.
    is_batch = array.ndim > 2 and (
        hasattr(image, "detach") or min(array.shape[:2]) == 1 < array.shape[-1]
    )
    if is_batch and axis is None:
        raise SrzooError(
            f"An array of {array.shape} looks like (batch, channels, height, width). Pass (height, "
            "width, slices), or give the slice axis of a 3D array with axis=."
        )
    return Scan(
        name="The array",
        shape=array.shape,
        grid=Grid.from_shape(array.shape) if spacing is None else _make_grid(array.shape, spacing),
        read=lambda: iter(split_volumes(array)),
        template=array,
        declared_axis=2 if spacing is None else None,
        declared_type=ImageType.INTENSITY,
        may_be_photo=True,
    )


def _make_grid(shape: tuple[int, ...], spacing: Any) -> Grid:
    """Return the axis-aligned grid of an array of `shape` whose voxel size is `spacing` mm."""
    lengths = np.atleast_1d(np.array(spacing, object))
    is_positive = all(
        isinstance(length, Real) and 0 < float(length) < math.inf for length in lengths
    )
    if len(lengths) not in (3, min(len(shape), 3)) or not is_positive:
        raise SrzooError(
            f"spacing must be {'two or three' if len(shape) == 2 else 'three'} positive numbers of "
            f"mm for an array of shape {shape}, not {spacing!r}."
        )
    return Grid((*shape, 1)[:3], np.diag([*map(float, lengths), 1, 1][:4]))

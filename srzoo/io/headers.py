"""Headers for an image on a new grid that overlays the input exactly.

A header is built from the input's fields that remain valid. Free text and extensions can identify a
patient, so they are never copied.
"""

from dataclasses import replace
from typing import Any

import nibabel as nib
import numpy as np

from srzoo.geometry import Volume
from srzoo.io import Scan

_INVARIANT_FIELDS = (
    *("dim_info", "xyzt_units", "toffset", "qform_code", "sform_code"),
    *("quatern_b", "quatern_c", "quatern_d", "intent_code", "intent_p1", "intent_p2", "intent_p3"),
)
_SLICE_TIMING_FIELDS = ("slice_code", "slice_start", "slice_end", "slice_duration")
_MGH_SEQUENCE_FIELDS = ("tr", "te", "ti", "flip_angle")
_MGH_DTYPES = (np.int32, np.float32, np.uint8, np.int16)
_NIFTI1_MAX_LENGTH = 2**15 - 1


def has_position(image: Any) -> bool:
    """Return whether a nibabel `image` stores its position. If not, each viewer assumes its own."""
    header = image.header
    if isinstance(header, nib.Nifti1Header):
        return bool(header["qform_code"] or header["sform_code"])
    if isinstance(header, nib.AnalyzeHeader):
        default_affine = nib.volumeutils.shape_zoom_affine(image.shape, header.get_zooms())
        return image.affine is not None and not np.allclose(image.affine, default_affine)
    return True


def _to_nifti_header(image: Any) -> Any:
    """Return the header of any nibabel `image` as a NIfTI header."""
    if isinstance(image.header, nib.Nifti1Header):
        return image.header
    header = nib.Nifti1Header()
    header.set_data_shape(image.shape)
    header.set_zooms(np.abs(image.header.get_zooms()[: len(image.shape)]))
    is_mgh = isinstance(image, nib.MGHImage)
    header.set_xyzt_units("mm", "msec" if is_mgh and len(image.shape) > 3 else None)
    if has_position(image):
        header.set_qform(image.affine, "scanner" if is_mgh else "aligned")
        header.set_sform(image.affine, "scanner" if is_mgh else "aligned")
    return header


def adopt_geometry(scan: Scan, like: Scan) -> Scan:
    """Return `scan` with the grid, qform and sform of `like`, to derive an output's header from."""
    own, header = _to_nifti_header(scan.template), _to_nifti_header(like.template).copy()
    header.set_data_shape(shape := (*like.grid.shape, *scan.shape[3:]))
    header["pixdim"][4:] = own["pixdim"][4:]
    header["xyzt_units"] = header["xyzt_units"] & 7 | own["xyzt_units"] & 56
    for name in ("toffset", "intent_code", "intent_p1", "intent_p2", "intent_p3"):
        header[name] = own[name]
    for name in ("dim_info", *_SLICE_TIMING_FIELDS):  # They describe the slices of `like`.
        header[name] = 0
    image_class = nib.Nifti2Image if isinstance(header, nib.Nifti2Header) else nib.Nifti1Image
    template = image_class(np.broadcast_to(np.float32(0), shape), None, header)
    return replace(scan, shape=shape, grid=like.grid, template=template)


def build_nifti_header(
    scan: Scan, result: Volume, description: str, *, is_pair: bool = False
) -> Any:
    """Return the NIfTI header of `scan` for volumes with the grid and data type of `result`.

    `description` is its text, and `is_pair` selects the `.hdr`/`.img` variant.
    """
    source, grid = _to_nifti_header(scan.template), result.to_file_orientation().grid
    shape, to_source = scan.get_shape_on(grid), grid.get_index_transform(scan.grid)
    if isinstance(source, nib.Nifti2Header) or max(shape) > _NIFTI1_MAX_LENGTH:
        header: Any = nib.nifti2.Nifti2PairHeader() if is_pair else nib.Nifti2Header()
    else:
        header = nib.nifti1.Nifti1PairHeader() if is_pair else nib.Nifti1Header()
    header.set_data_shape(shape)
    header.set_data_dtype(result.voxels.dtype)
    header.set_slope_inter(1, 0)
    header.set_data_offset(0 if is_pair else header.single_vox_offset)
    declared_axis, changed_axes = source.get_dim_info()[2], grid.get_changed_axes(scan.grid)
    timed_axes = {result.slice_axis, 2 if declared_axis is None else declared_axis}
    timing_fields = _SLICE_TIMING_FIELDS if timed_axes.isdisjoint(changed_axes) else ()
    for name in _INVARIANT_FIELDS + timing_fields:
        header[name] = source[name]
    if result.slice_axis in changed_axes and declared_axis != result.slice_axis:
        header["dim_info"] = 0  # It describes slices along another axis.
    header["descrip"] = description.encode("ascii", "replace")
    header["pixdim"] = source["pixdim"] * [1, *np.diag(to_source)[:3], 1, 1, 1, 1]
    # The qform and the sform are transformed separately: they may describe different spaces.
    if source["qform_code"]:
        offsets = (source.get_qform() @ to_source)[:3, 3]
        header["qoffset_x"], header["qoffset_y"], header["qoffset_z"] = offsets
    elif grid.in_mm:  # Only a qform depends on pixdim, so it can follow the affine in use.
        header["pixdim"][1:4] = grid.voxel_size / get_mm_per_unit(source)
    if source["sform_code"]:
        header["srow_x"], header["srow_y"], header["srow_z"] = (source.get_sform() @ to_source)[:3]
    return header


def build_mgh_header(scan: Scan, result: Volume) -> Any:
    """Return the MGH header of `scan` for volumes like `result`, in a data type that MGH has."""
    voxels, grid, frame_count = result.voxels, result.to_file_orientation().grid, scan.volume_count
    lossless_dtypes = (
        dtype
        for dtype in _MGH_DTYPES
        if np.array_equal(voxels.astype(dtype), voxels, equal_nan=True)
    )
    with np.errstate(invalid="ignore"):
        dtype = (
            voxels.dtype if voxels.dtype.type in _MGH_DTYPES else next(lossless_dtypes, np.float32)
        )
    shape = (*grid.shape, frame_count) if frame_count > 1 else grid.shape
    header = nib.MGHImage(np.broadcast_to(np.zeros((), dtype), shape), grid.affine).header
    if isinstance(scan.template, nib.MGHImage):
        for name in _MGH_SEQUENCE_FIELDS:
            header[name] = scan.template.header[name]
    elif frame_count > 1:
        source = _to_nifti_header(scan.template)
        # NIfTI's codes for milliseconds and microseconds. Any other unit is taken as seconds.
        ms_per_unit = {16: 1, 24: 0.001}.get(int(source["xyzt_units"]) & 56, 1000)
        header["tr"] = source["pixdim"][4] * ms_per_unit
    return header


def get_mm_per_unit(header: Any) -> float:
    """Return the spatial unit of `header` in mm. Only NIfTI has others: metres and microns."""
    code = int(header["xyzt_units"]) & 7 if isinstance(header, nib.Nifti1Header) else 0
    return {1: 1000.0, 3: 0.001}.get(code, 1.0)

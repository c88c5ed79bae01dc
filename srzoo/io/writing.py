"""Writing a scan's results atomically to a file, or converting them to an in-memory image."""

import itertools
import struct
from collections.abc import Buffer, Callable, Iterable, Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import nibabel as nib
import numpy as np
from isal import isal_zlib

from srzoo.atomic_io import open_atomic
from srzoo.errors import SrzooError
from srzoo.geometry import Volume, split_volumes
from srzoo.io import Scan, filenames, itk, nifti
from srzoo.io.headers import build_mgh_header, build_nifti_header
from srzoo.io.raster import RasterInfo, write_raster
from srzoo.io.reading import open_scan

_MGH_COMMAND_TAG = struct.Struct(">iq")  # Tag 3 and a length: FreeSurfer shows it as history.


def require_compatible_format(path: Path, scan: Scan) -> None:
    """Raise unless the format that the extension of `path` selects can store `scan`."""
    template = scan.template
    suffixes = template.suffixes if isinstance(template, RasterInfo) else filenames.VOLUME_SUFFIXES
    if filenames.get_suffix(path) not in suffixes:
        raise SrzooError(
            f"{path} cannot hold {scan.name}. "
            f"End the output's name in one of {', '.join(suffixes)}."
        )


def _stack_volumes(scan: Scan, volumes: Iterator[Volume]) -> tuple[np.ndarray, Volume]:
    """Return `volumes` as one array in the axis layout of `scan`, and the first volume."""
    first_volume = next(volumes)
    oriented = first_volume.to_file_orientation()
    voxels = np.asarray(oriented.voxels)
    if scan.volume_count > 1:
        voxels = np.empty((*voxels.shape, scan.volume_count), voxels.dtype, order="F")
        for index, volume in enumerate(itertools.chain([first_volume], volumes)):
            voxels[..., index] = volume.to_file_orientation().voxels
    return voxels.reshape(scan.get_shape_on(oriented.grid), order="F"), first_volume


def _build_nibabel_image(scan: Scan, volumes: Iterator[Volume], description: str) -> Any:
    voxels, first_volume = _stack_volumes(scan, volumes)
    if isinstance(scan.template, nib.MGHImage):
        header = build_mgh_header(scan, first_volume)
        return nib.MGHImage(voxels, header.get_affine(), header)
    header = build_nifti_header(scan, first_volume, description)
    image_class = nib.Nifti2Image if isinstance(header, nib.Nifti2Header) else nib.Nifti1Image
    return image_class(voxels, header.get_best_affine(), header)


def convert_like(
    image: Any, scan: Scan, volumes: Iterator[Volume], get_description: Callable[[], str]
) -> Any:
    """Return `volumes`, one result for each volume of `scan`, as an object of the type of `image`.

    `scan` is `to_scan(image)`. `get_description` returns the header text, and is not called for an
    array.
    """
    if isinstance(scan.template, np.ndarray):
        array = _stack_volumes(scan, volumes)[0]
        return np.ma.masked_invalid(array) if isinstance(image, np.ma.MaskedArray) else array
    result = _build_nibabel_image(scan, volumes, get_description())
    return itk.from_nibabel(result, rank=image.GetDimension()) if itk.is_image(image) else result


def write_scan(path: Path, scan: Scan, volumes: Iterator[Volume], description: str) -> None:
    """Write `volumes`, one result for each volume of `scan`, to `path` in its extension's format.

    The header derives from that of `scan`, with `description` as its text. NIfTI and MGH files are
    written one volume at a time.
    """
    if scan.nrrd_metadata:
        scan.nrrd_metadata.report_dropped_keys(path)
    if filenames.get_suffix(path) in filenames.ITK_SUFFIXES:
        image = _build_nibabel_image(scan, volumes, description)
        itk.write_itk(path, image, description, scan.nrrd_metadata)
    elif isinstance(scan.template, RasterInfo):
        write_raster(path, next(volumes).to_file_orientation(), scan.template, description)
    else:
        _stream_volumes(path, scan, volumes, description)


def write_volume(path: Path, volume: Volume, description: str) -> None:
    """Write a 3D or 4D `volume` that has no input file to `path`, with the text `description`.

    A raster extension gives one 8-bit image, from voxels of (height, width, 1 or 3).
    """
    volume = volume.to_file_orientation()
    if filenames.get_suffix(path) in filenames.RASTER_FORMATS:
        write_raster(path, volume, RasterInfo(np.dtype(np.uint8), is_colour=True), description)
    else:
        image = nib.Nifti1Image(np.asarray(volume.voxels), volume.grid.affine)
        image.header.set_xyzt_units("mm" if volume.grid.in_mm else None)
        volumes = map(volume.with_voxels, split_volumes(volume.voxels))
        write_scan(path, nifti.from_nibabel(image), volumes, description)


def _stream_volumes(path: Path, scan: Scan, volumes: Iterator[Volume], description: str) -> None:
    """Write a NIfTI file or pair, or an MGH file, with one of `volumes` in memory at a time."""
    suffix, paths = filenames.get_suffix(path), filenames.get_image_files(path)
    first_volume, is_pair = next(volumes), len(paths) == 2
    if suffix in filenames.MGH_SUFFIXES:
        header = build_mgh_header(scan, first_volume)
        header_size, text = (
            nib.freesurfer.mghformat.header_dtype.itemsize,
            description.encode() + b"\0",
        )
        preamble = header.binaryblock[:header_size].ljust(header.get_data_offset(), b"\0")
        footer = header.binaryblock[header_size:] + _MGH_COMMAND_TAG.pack(3, len(text)) + text
    else:
        header = build_nifti_header(scan, first_volume, description, is_pair=is_pair)
        preamble, footer = header.binaryblock + bytes(4), b""
    data = _encode_voxels(itertools.chain([first_volume], volumes), header.get_data_dtype())
    del first_volume
    contents = (
        [data, iter([preamble])] if is_pair else [itertools.chain([preamble], data, [footer])]
    )
    with ExitStack() as stack:
        # The stack renames files in reverse order, so a pair's header appears after its data.
        files = [stack.enter_context(open_atomic(file_path)) for file_path in reversed(paths)]
        for file, chunks in zip(reversed(files), contents, strict=True):
            file.writelines(_compress_gzip(chunks) if suffix.endswith("gz") else chunks)


def _encode_voxels(volumes: Iterable[Volume], dtype: np.dtype) -> Iterator[Buffer]:
    """Yield the voxels of `volumes` as `dtype` in Fortran order, a few planes at a time."""
    for volume in volumes:
        planes = np.asarray(volume.to_file_orientation().voxels).T
        for chunk in np.array_split(planes, min(len(planes), 1 + planes.size // 2**16)):
            yield np.ascontiguousarray(chunk, dtype).data


def _compress_gzip(chunks: Iterable[Any]) -> Iterator[bytes]:
    """Yield `chunks` as one gzip stream. It has no timestamp, so it is reproducible."""
    # On float voxels, ISA-L is several times as fast as zlib, at about the same size.
    compressor = isal_zlib.compressobj(level=1, wbits=31)
    yield from map(compressor.compress, chunks)
    yield compressor.flush()


def read_description(path: Path) -> str:
    """Return the description that `write_scan` stored in `path`, or "" if it is unreadable."""
    try:
        return _read_scan_description(open_scan(path))
    except SrzooError:
        return ""


def is_srzoo_output(scan: Scan) -> bool:
    """Return whether the description of `scan` says that srzoo wrote it."""
    return _read_scan_description(scan).startswith("srzoo ")


def _read_scan_description(scan: Scan) -> str:
    if not isinstance(scan.template, nib.MGHImage):
        return scan.description
    footer_size = nib.freesurfer.mghformat.footer_dtype.itemsize
    with nib.openers.ImageOpener(str(scan.template.get_filename())) as file:
        file.seek(scan.template.header.get_footer_offset() + footer_size + _MGH_COMMAND_TAG.size)
        return file.read(200).partition(b"\0")[0].decode("latin-1")

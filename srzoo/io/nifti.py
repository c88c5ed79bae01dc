"""Reading NIfTI, Analyze and MGH files, one 3D volume at a time."""

import logging
import math
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache, partial
from pathlib import Path
from typing import Any

import nibabel as nib
import numpy as np

from srzoo.errors import SrzooError
from srzoo.geometry import Grid, ImageType, split_volumes
from srzoo.io import ColourError, Scan, Sidecar, filenames, headers, sidecars

_TYPE_BY_INTENT = {
    **dict.fromkeys([*range(2, 25), 1001], ImageType.MAP),  # Statistics and parameter estimates.
    **dict.fromkeys([1002, 1003], ImageType.LABELS),
    **dict.fromkeys([1004, 1005, 1006, 1007, 1010, *range(2006, 2010)], ImageType.VECTORS),
}
_CIFTI_INTENTS = range(3000, 3100)
_READ_CHUNK_BYTES = 1 << 24
_MAX_EXTRA_BYTES = 1 << 26
"""The limit on the bytes before a file's voxels, and on those after them."""


@contextmanager
def _guard_read(name: object) -> Iterator[None]:
    """Convert the errors that a corrupt file raises to a `SrzooError` that starts with `name`."""
    try:
        yield
    except EOFError as error:
        raise SrzooError(f"{name} is truncated. Copy or export it again.") from error
    except (
        OSError,
        ValueError,
        KeyError,
        TypeError,
        OverflowError,
        zlib.error,
        nib.spatialimages.HeaderDataError,
        nib.wrapstruct.WrapStructError,
        nib.freesurfer.mghformat.MGHError,
    ) as error:
        raise SrzooError(f"{name} is damaged or cannot be read: {error}.") from error


def _load_image(path: Path) -> Any:
    """Load `path` like `nib.load`, which misses a pair or an extension in mixed letter case."""
    if (suffix := filenames.get_suffix(path)) in filenames.MGH_SUFFIXES:
        return nib.MGHImage.from_file_map(nib.MGHImage.make_file_map({"image": str(path)}))
    is_single, stem = suffix in filenames.NIFTI_SUFFIXES, filenames.get_stem(path)
    header_path, data_path = (
        path if is_single else filenames.find_sibling(path, suffixes)
        for suffixes in (filenames.HEADER_SUFFIXES, filenames.DATA_SUFFIXES)
    )
    if not header_path or not data_path:
        missing_name = stem + (".img" if header_path else ".hdr")
        raise SrzooError(f"{path} is incomplete: its paired file, {missing_name}, is missing.")
    with nib.openers.ImageOpener(str(header_path)) as file:
        block = file.read(nib.Nifti2Header.sizeof_hdr)
    classes: tuple[Any, ...] = (
        (nib.Nifti1Image, nib.Nifti2Image)
        if is_single
        else (nib.Nifti1Pair, nib.Nifti2Pair, nib.Spm2AnalyzeImage)
    )
    cls = next((cls for cls in classes if cls.header_class.may_contain_header(block)), None)
    if not cls:
        raise SrzooError(f"{path} is not an image: it has no NIfTI or Analyze header.")
    if cls is nib.Spm2AnalyzeImage:
        paths = {"header": header_path, "image": data_path, "mat": path.with_name(stem + ".mat")}
        return cls.from_file_map(cls.make_file_map({key: str(paths[key]) for key in paths}))
    # Header extensions are not read: nothing needs them, and their size is unbounded.
    header = cls.header_class(block[: cls.header_class.sizeof_hdr], check=False)
    _repair_header(header, path).check_fix(logging.Logger("quiet", logging.CRITICAL))
    return cls(nib.arrayproxy.ArrayProxy(str(data_path), header), header.get_best_affine(), header)


def _repair_header(header: Any, name: object) -> Any:
    """Edit and return `header` to match NIfTI's reference library, where nibabel differs."""
    quaternion_fields = ("quatern_b", "quatern_c", "quatern_d")
    norm = math.hypot(*(header[field] for field in quaternion_fields))
    if 1 < norm < 1.01:  # A rounding error.
        for field in quaternion_fields:
            header[field] /= norm
    elif norm > 1 and header["sform_code"]:
        header["qform_code"] = 0
    if header.is_single:
        header["vox_offset"] = max(header["vox_offset"], header.single_vox_offset)
    if header["vox_offset"] > _MAX_EXTRA_BYTES:
        raise SrzooError(f"{name} is damaged: its voxels start at byte {header['vox_offset']:.3g}.")
    if header["qform_code"] and not header["sform_code"] and header["pixdim"][1:4].min() < 0:
        raise SrzooError(
            f"{name} has a negative voxel size and no sform, so programs disagree on whether it is "
            "mirrored. Save it again from a program that displays its orientation correctly."
        )
    return header


def _read_volumes(image: Any, name: str) -> Iterator[np.ndarray]:
    """Yield each 3D volume of the nibabel `image`, from memory or from its file."""
    if type(proxy := image.dataobj) is not nib.arrayproxy.ArrayProxy:
        yield from split_volumes(np.asarray(proxy))
        return
    shape = tuple(map(int, (*proxy.shape, 1)[:3]))
    is_gzipped = str(proxy.file_like).lower().endswith("gz")
    is_scaled = (proxy.slope, proxy.inter) != (1, 0)
    # The file is opened once: slicing the proxy would decompress it from the start each time.
    with _guard_read(name), nib.openers.ImageOpener(proxy.file_like) as file:
        file.seek(proxy.offset)
        for remaining_count in reversed(range(math.prod(map(int, proxy.shape[3:])))):
            # Untouched pages take no memory, so a header that overstates the size is harmless.
            buffer = np.empty(math.prod(shape) * proxy.dtype.itemsize, np.uint8)
            for chunk in np.split(buffer, range(_READ_CHUNK_BYTES, buffer.size, _READ_CHUNK_BYTES)):
                if file.readinto(chunk.data) != chunk.size:
                    raise EOFError
            # gzip verifies its checksum only at the end of the stream.
            must_verify = is_gzipped and not remaining_count
            if must_verify and len(file.read(_MAX_EXTRA_BYTES)) == _MAX_EXTRA_BYTES:
                raise SrzooError(f"{name} is damaged: it holds far more than its header says.")
            voxels = buffer.view(proxy.dtype).reshape(shape, order="F")
            yield (
                voxels * np.float64(proxy.slope) + np.float64(proxy.inter) if is_scaled else voxels
            )


def get_grid(image: Any) -> Grid:
    """Return the grid of a nibabel `image` in mm, or without units if its affine is singular."""
    affine = image.header.get_best_affine() if image.affine is None else image.affine
    if not np.isfinite(affine).all() or np.linalg.matrix_rank(affine[:3, :3]) < 3:
        return Grid.from_shape(tuple(map(int, image.shape)))
    to_mm = np.diag([headers.get_mm_per_unit(image.header)] * 3 + [1])
    return Grid(tuple(map(int, (*image.shape, 1, 1)[:3])), to_mm @ affine)


def from_nibabel(image: Any, name: str = "The image", path: Path | None = None) -> Scan:
    """Wrap a nibabel `image` as a scan called `name`. Its sidecars are those of `path`, if any."""
    is_nifti = isinstance(image.header, nib.Nifti1Header)
    intent = int(image.header["intent_code"]) if is_nifti else 0
    if intent in _CIFTI_INTENTS or not isinstance(image, nib.spatialimages.SpatialImage):
        raise SrzooError(f"{name} is not an image: it holds surface or connectivity data (CIFTI).")
    header: Any = image.header
    if is_nifti:
        # The constructor updates the header from an affine that was edited in memory.
        image = type(image)(image.dataobj, image.affine, _repair_header(header.copy(), name))
        with _guard_read(name):
            (header := image.header).get_qform(coded=True)  # Raises for an invalid quaternion.
    if image.dataobj.dtype.names:
        raise ColourError(name)
    if not image.dataobj.dtype.itemsize:
        raise SrzooError(f"{name} is damaged: its header declares no usable data type.")
    has_description = isinstance(header, nib.AnalyzeHeader)
    return Scan(
        name=name,
        shape=tuple(map(int, image.shape)),
        grid=get_grid(image),
        read=partial(_read_volumes, image, name),
        template=image,
        declared_axis=header.get_dim_info()[2] if is_nifti else None,
        description=header["descrip"].item().decode("latin-1") if has_description else "",
        declared_type=_TYPE_BY_INTENT.get(intent),
        sidecar=cache(lambda: sidecars.read_sidecar(path) if path else Sidecar({}, {})),
        has_position=headers.has_position(image),
    )


def open_nifti(path: Path, name: str | None = None) -> Scan:
    """Open the NIfTI, Analyze or MGH file `path`. Messages call it `name`, if that is given."""
    with _guard_read(name or path):
        return from_nibabel(_load_image(path), name or str(path), path)

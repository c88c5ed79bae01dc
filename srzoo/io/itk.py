"""NRRD and MetaImage files and SimpleITK images, converted through nibabel images."""

import dataclasses
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import nibabel as nib
import numpy as np

from srzoo.atomic_io import reserve_atomic_path
from srzoo.errors import SrzooError
from srzoo.io import Scan, filenames, nifti, nrrd

_LPS_TO_RAS = np.diag([-1.0, -1, 1, 1])  # From ITK's world to NIfTI's. It is its own inverse.
_DESCRIPTION_KEY = "srzoo"


@contextmanager
def _use_simpleitk(name: object) -> Iterator[Any]:
    """Yield the SimpleITK module, and convert its errors to a `SrzooError` about `name`."""
    import SimpleITK  # Slow to import.

    try:
        yield SimpleITK
    except RuntimeError as error:
        reason = str(error).strip().rpartition("\n")[2].rstrip(".")
        raise SrzooError(f"SimpleITK cannot handle {name}: {reason}.") from error


def is_image(image: Any) -> bool:
    """Return whether `image` is a SimpleITK object, without importing SimpleITK."""
    return type(image).__module__.startswith("SimpleITK")


def _build_nibabel_image(source: Any, component_count: int, voxels: Any = None) -> Any:
    """Return a NIfTI image with the geometry of `source`, and with components on the fifth axis.

    `source` is an image, or a reader that has read a header. `voxels` are in ITK's axis order, and
    default to a placeholder.
    """
    size, rank = source.GetSize(), source.GetDimension()
    axes = np.reshape(source.GetDirection(), (rank, rank)) * source.GetSpacing()
    affine, spatial_rank = np.eye(4), min(rank, 3)
    affine[:spatial_rank, :spatial_rank] = axes[:spatial_rank, :spatial_rank]
    affine[:spatial_rank, 3] = source.GetOrigin()[:spatial_rank]
    shape = size if component_count == 1 else (*(*size, 1, 1)[:4], component_count)
    if voxels is None:
        voxels = np.broadcast_to(np.float32(0), shape)
    else:
        voxels = (voxels if component_count == 1 else np.moveaxis(voxels, -1, 0)).T.reshape(shape)
    image = nib.Nifti1Image(voxels, _LPS_TO_RAS @ affine, dtype=voxels.dtype)
    image.set_qform(image.affine, "scanner")
    image.header["pixdim"][4] = (*source.GetSpacing(), 1, 1)[3]
    image.header.set_xyzt_units("mm")
    image.header.set_intent("none" if component_count == 1 else "vector")
    return image


def to_nibabel(image: Any) -> Any:
    """Convert the SimpleITK `image` to a NIfTI image."""
    with _use_simpleitk("The image") as sitk:
        return _build_nibabel_image(
            image, image.GetNumberOfComponentsPerPixel(), sitk.GetArrayFromImage(image)
        )


def from_nibabel(image: Any, name: object = "The image", rank: int | None = None) -> Any:
    """Convert the nibabel `image`, called `name` in errors, to a SimpleITK image of `rank` axes.

    A fifth axis becomes the components of each voxel.
    """
    voxels, has_components = np.asarray(image.dataobj), image.ndim > 4
    rank = rank or (3 if has_components and image.shape[3] == 1 else min(image.ndim, 4))
    voxels = voxels.reshape(*image.shape[:rank], -1, order="F").transpose(*range(rank)[::-1], rank)
    affine, spatial_rank = _LPS_TO_RAS @ nifti.get_grid(image).affine, min(rank, 3)
    axes = np.diag([1, 1, 1, float((*image.header.get_zooms(), 1, 1)[3]) or 1])[:rank, :rank]
    axes[:spatial_rank, :spatial_rank] = affine[:spatial_rank, :spatial_rank]
    spacing = np.linalg.norm(axes, axis=0)
    with _use_simpleitk(name) as sitk:
        result = sitk.GetImageFromArray(
            voxels if has_components else voxels[..., 0], has_components
        )
        result.SetSpacing(spacing.tolist())
        result.SetDirection((axes / spacing).ravel().tolist())
        result.SetOrigin([*affine[:3, 3].tolist(), 0][:rank])
    return result


def open_itk(path: Path) -> Scan:
    """Open the NRRD or MetaImage file `path`, reading only its header."""
    with _use_simpleitk(path) as sitk:
        reader = sitk.ImageFileReader()
        reader.SetFileName(str(path))
        reader.ReadImageInformation()

    def read_volumes() -> Iterator[np.ndarray]:
        with _use_simpleitk(path):
            return nifti.from_nibabel(to_nibabel(reader.Execute()), str(path)).read()

    template, metadata = _build_nibabel_image(reader, reader.GetNumberOfComponents()), None
    if filenames.get_suffix(path) == ".nrrd":
        metadata = nrrd.read_metadata(path)
        template = _apply_nrrd_metadata(template, metadata)
    return dataclasses.replace(
        nifti.from_nibabel(template, str(path), path),
        read=read_volumes,
        description=reader.GetMetaData(_DESCRIPTION_KEY)
        if reader.HasMetaDataKey(_DESCRIPTION_KEY)
        else "",
        nrrd_metadata=metadata,
    )


def _apply_nrrd_metadata(template: Any, metadata: nrrd.NrrdMetadata) -> Any:
    """Return `template` in mm, and with a list axis as the fourth: ITK takes it for a vector."""
    voxels, header = template.dataobj, template.header
    if metadata.is_list and template.shape[3:4] == (1,):
        voxels = voxels.reshape(*voxels.shape[:3], -1)
        header.set_intent("none")
    if metadata.is_segmentation:
        header.set_intent("label")
    image = nib.Nifti1Image(voxels, np.diag([*metadata.mm_per_unit, 1]) @ template.affine, header)
    image.set_qform(image.affine, "scanner")
    return image


def write_itk(
    path: Path, image: Any, description: str, metadata: nrrd.NrrdMetadata | None = None
) -> None:
    """Write the nibabel `image` to the NRRD or MetaImage file `path`, with `description`.

    A NRRD file also gets `metadata`, that of the input.
    """
    if metadata and metadata.is_list and image.ndim == 4:
        image = type(image)(np.asarray(image.dataobj)[:, :, :, None], image.affine, image.header)
    result = from_nibabel(image, path)
    result.SetMetaData(_DESCRIPTION_KEY, description)
    with reserve_atomic_path(path) as temporary_path, _use_simpleitk(path) as sitk:
        sitk.WriteImage(result, str(temporary_path), useCompression=True, compressionLevel=1)
        if metadata and filenames.get_suffix(path) == ".nrrd":
            nrrd.insert_metadata(temporary_path, metadata, image.shape[:3])

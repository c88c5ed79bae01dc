"""PNG, JPEG and BMP files through Pillow, and TIFF through tifffile. A TIFF's pages are slices."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import ExifTags, Image

from srzoo.atomic_io import open_atomic
from srzoo.errors import SrzooError
from srzoo.geometry import Grid, Volume
from srzoo.io import ColourError, Scan, filenames


class RasterInfo(NamedTuple):
    """The properties of a raster file that its output keeps."""

    dtype: np.dtype
    page_count: int = 1
    dpi: tuple[float, ...] | None = None
    """The horizontal and the vertical resolution."""
    is_colour: bool = False

    @property
    def suffixes(self) -> list[str]:
        """The extensions of the formats that can store `page_count` pages of `dtype`."""
        single_page_formats = {"uint8": ("PNG", "JPEG", "BMP"), "uint16": ("PNG",)}
        formats = single_page_formats.get(self.dtype.name, ()) if self.page_count == 1 else ()
        return [
            suffix
            for suffix, file_format in filenames.RASTER_FORMATS.items()
            if file_format in ("TIFF", *formats)
        ]


class _RasterFile(NamedTuple):
    """An open raster file, whichever library reads it."""

    shape: tuple[int, ...]
    """(pages, height, width), before `orientation` is applied."""
    dtype: np.dtype
    is_stored_as_grey: bool
    dpi: tuple[float, ...] | None
    description: str
    orientation: int
    """The EXIF orientation, from 1 to 8."""
    decode: Callable[[], np.ndarray]
    """Returns (pages, height, width, 1 or 3)."""


@contextmanager
def _open_with_pillow(path: Path) -> Iterator[_RasterFile]:
    with Image.open(path, formats=["BMP", "JPEG", "PNG"]) as image:
        is_grey = image.mode == "L" or image.mode.startswith("I")
        # The base class's method is called because PNG's override decodes the entire image.
        exif = Image.Image.getexif(image)

        def decode_pixels() -> np.ndarray:
            return (
                np.asarray(image)[None, ..., None]
                if is_grey
                else np.asarray(image.convert("RGBA"))[None, ..., :3]
            )

        yield _RasterFile(
            (1, image.height, image.width),
            np.dtype(np.uint16 if image.mode.startswith("I") else np.uint8),
            is_grey,
            image.info.get("dpi"),
            str(exif.get(ExifTags.Base.ImageDescription, "")),
            exif.get(ExifTags.Base.Orientation, 1),
            decode_pixels,
        )


@contextmanager
def _open_with_tifffile(path: Path) -> Iterator[_RasterFile]:
    from tifffile import PHOTOMETRIC, TiffFile

    with TiffFile(path) as file:
        stacks: list[Any] = [stack for stack in file.series if not stack.keyframe.is_reduced]
        page = stacks[0].keyframe
        if any((stack.keyframe.shape, stack.dtype) != (page.shape, page.dtype) for stack in stacks):
            raise ValueError("its pages differ in size or bit depth")
        is_grey = page.photometric in (PHOTOMETRIC.MINISBLACK, PHOTOMETRIC.MINISWHITE)
        has_palette = page.photometric == PHOTOMETRIC.PALETTE
        if not (is_grey or has_palette or page.photometric == PHOTOMETRIC.RGB or page.jpegtables):
            raise ValueError(f"its colour space is {page.photometric.name}. Save it as grey or RGB")

        def decode_pixels() -> np.ndarray:
            # `page.shaped` is (sample planes, depth, height, width, interleaved samples).
            pages = np.concatenate([stack.asarray().reshape(-1, *page.shaped) for stack in stacks])
            pixels = np.moveaxis(pages, 1, -1).reshape(-1, *page.shaped[2:4], page.samplesperpixel)
            if has_palette:
                return (page.colormap.T[pixels[..., 0]] >> 8).astype(np.uint8)
            pixels = pixels[..., : 1 if is_grey else 3]
            pixels = ~pixels if page.photometric == PHOTOMETRIC.MINISWHITE else pixels
            return pixels * np.uint8(255) if pixels.dtype == bool else pixels

        yield _RasterFile(
            (sum(stack.size for stack in stacks) // math.prod(page.shape), *page.shaped[2:4]),
            np.dtype(np.uint8 if has_palette or page.dtype == bool else page.dtype),
            is_grey,
            page.get_resolution("inch") if page.resolutionunit > 1 else None,
            page.description,
            page.tags.valueof("Orientation", 1),
            decode_pixels,
        )


@contextmanager
def _open_file(path: Path) -> Iterator[_RasterFile]:
    is_tiff = filenames.RASTER_FORMATS[filenames.get_suffix(path)] == "TIFF"
    try:
        with _open_with_tifffile(path) if is_tiff else _open_with_pillow(path) as file:
            yield file
    except Image.UnidentifiedImageError as error:
        raise SrzooError(f"{path} is not an image: it is not a PNG, JPEG or BMP file.") from error
    except Exception as error:  # Neither library's errors for a corrupt file have a base class.
        raise SrzooError(f"{path} is damaged or cannot be read: {error}.") from error


def _has_colour(pixels: np.ndarray) -> bool:
    # Viewers and editors often save a grey image with a palette, or with three equal channels.
    return pixels.shape[-1] == 3 and bool((pixels != pixels[..., :1]).any())


def is_colour(path: Path) -> bool:
    """Return whether the raster image `path` has a pixel that is not grey."""
    with _open_file(path) as file:
        return not file.is_stored_as_grey and _has_colour(file.decode())


def open_raster(path: Path, is_photo: bool = False) -> Scan:
    """Open the raster image `path`. Its third axis is pages, or with `is_photo` channels."""
    with _open_file(path) as file:
        page_count, step = file.shape[0], -1 if file.orientation > 4 else 1
        size, dpi = file.shape[1:][::step], file.dpi and file.dpi[::step]
    info = RasterInfo(file.dtype, page_count, dpi, is_photo and not file.is_stored_as_grey)
    if is_photo and (page_count > 1 or info.dtype != np.uint8):
        raise SrzooError(
            f"{path} is not one 8-bit image, which a photo model or protocol requires."
        )

    def read_volumes() -> Iterator[np.ndarray]:
        with _open_file(path) as file:
            # The EXIF orientation is applied, as viewers do.
            pixels = file.decode().swapaxes(1, 2) if file.orientation > 4 else file.decode()
        pixels = np.flip(pixels, [(), (2,), (1, 2), (1,)][(file.orientation - 1) % 4])
        if not info.is_colour and _has_colour(pixels):
            raise ColourError(str(path))
        yield pixels[0] if info.is_colour else np.moveaxis(pixels[..., 0], 0, 2)

    return Scan(
        name=str(path),
        shape=(*size, page_count) if page_count > 1 else size,
        grid=Grid.from_shape((*size, 3 if info.is_colour else page_count)),
        read=read_volumes,
        template=info,
        description=file.description,
        declared_axis=2,
        may_be_photo=info.dtype == np.uint8,
    )


def write_raster(path: Path, volume: Volume, template: RasterInfo, description: str) -> None:
    """Write `volume` to `path` with `description`, at the bit depth and print size of `template`.

    `volume` is (height, width, pages or channels), with a voxel size in the template's pixels.
    """
    voxels, pixel_size, dtype = np.asarray(volume.voxels), volume.grid.voxel_size, template.dtype
    if dtype.kind != "f":
        voxels = np.rint(voxels, dtype=np.float64).clip(np.iinfo(dtype).min, np.iinfo(dtype).max)
    is_rgb = template.is_colour and voxels.shape[2] == 3
    pages = (voxels[None] if is_rgb else np.moveaxis(voxels, 2, 0)).astype(dtype, order="C")
    dpi = (
        (float(template.dpi[0] / pixel_size[1]), float(template.dpi[1] / pixel_size[0]))
        if template.dpi and min(template.dpi) > 1
        else None
    )
    file_format = filenames.RASTER_FORMATS[filenames.get_suffix(path)]
    with open_atomic(path) as file:
        if file_format == "TIFF":
            import tifffile

            tifffile.imwrite(
                file,
                pages,
                photometric="rgb" if is_rgb else "minisblack",
                description=description,
                metadata=None,
                resolution=dpi,
            )
        else:
            exif = Image.Exif()
            exif[ExifTags.Base.ImageDescription] = description
            options: dict[str, Any] = {"dpi": dpi} if dpi else {}
            options |= {"JPEG": {"quality": 95}, "PNG": {"compress_level": 3}}.get(file_format, {})
            Image.fromarray(pages[0]).save(file, file_format, exif=exif, **options)

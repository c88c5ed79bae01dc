"""Classifying and listing image files by name, in any letter case."""

import os
from collections.abc import Iterable, Iterator
from pathlib import Path

NIFTI_SUFFIXES = (".nii", ".nii.gz")
HEADER_SUFFIXES = (".hdr", ".hdr.gz")
DATA_SUFFIXES = (".img", ".img.gz")
MGH_SUFFIXES = (".mgz", ".mgh")
ITK_SUFFIXES = (".nrrd", ".mha")
VOLUME_SUFFIXES = NIFTI_SUFFIXES + HEADER_SUFFIXES + DATA_SUFFIXES + MGH_SUFFIXES + ITK_SUFFIXES
RASTER_FORMATS = {
    ".png": "PNG",
    ".tif": "TIFF",
    ".tiff": "TIFF",
    ".jpg": "JPEG",
    ".jpeg": "JPEG",
    ".bmp": "BMP",
}
PREVIEW_SUFFIX = ".preview.png"
ERROR_MAP_SUFFIX = "_error.nii.gz"
EXCLUDED_DIRECTORIES = ("derivatives", "sourcedata")
"""BIDS directories that hold processed data, or originals that may identify a person."""


def get_suffix(path: Path) -> str:
    """Return the extension of `path` in lower case, with both parts of one like `.nii.gz`."""
    double_suffix = "".join(path.suffixes[-2:]).lower()
    return double_suffix if double_suffix in VOLUME_SUFFIXES else path.suffix.lower()


def get_stem(path: Path) -> str:
    """Return the name of `path` without the extension that `get_suffix` returns."""
    return path.name[: len(path.name) - len(get_suffix(path))]


def is_image(path: Path) -> bool:
    """Return whether `path` has the extension of a volume or of a raster image."""
    return get_suffix(path) in (*VOLUME_SUFFIXES, *RASTER_FORMATS)


def find_sibling(path: Path, suffixes: tuple[str, ...]) -> Path | None:
    """Return the existing file with the directory and stem of `path` and one of `suffixes`."""
    if get_suffix(path) in suffixes:
        return path
    candidates = (
        path.with_name(get_stem(path) + variant)
        for suffix in suffixes
        for variant in (suffix.lower(), suffix.upper(), suffix.title())
    )
    return next(filter(Path.exists, candidates), None)


def get_image_files(path: Path) -> list[Path]:
    """Return `[path]`, or the data file and the header file if `path` is one of such a pair."""
    suffix = get_suffix(path)
    if suffix not in HEADER_SUFFIXES + DATA_SUFFIXES:
        return [path]
    is_header = suffix in HEADER_SUFFIXES
    paired_suffix = (".img" if is_header else ".hdr") + suffix[4:]
    is_upper = path.name[-len(suffix) :].isupper()
    paired = path.with_name(get_stem(path) + (paired_suffix.upper() if is_upper else paired_suffix))
    return [paired, path] if is_header else [path, paired]


def list_visible_files(directory: Path, excluded_directory: Path | None = None) -> Iterator[Path]:
    """Yield the files below `directory` in sorted order, following links but not cycles.

    Hidden entries such as `.DS_Store`, and everything in `excluded_directory`, are skipped.
    """
    visited = {excluded_directory.resolve()} if excluded_directory else set()
    for parent, subdirectories, files in os.walk(directory, followlinks=True):
        visited.add(resolved := Path(parent).resolve())
        subdirectories[:] = sorted(
            name
            for name in subdirectories
            if not name.startswith((".", "__MACOSX")) and (resolved / name).resolve() not in visited
        )
        yield from (Path(parent, name) for name in sorted(files) if not name.startswith("."))


def find_excluded_directory(relative_path: Path) -> str | None:
    """Return the first of `EXCLUDED_DIRECTORIES` above `relative_path`, in any letter case.

    `relative_path` starts below the input directory, so the input itself is never excluded.
    """
    directories = map(str.lower, relative_path.parts[:-1])
    return next((name for name in directories if name in EXCLUDED_DIRECTORIES), None)


def select_images(files: Iterable[Path]) -> list[Path]:
    """Return the images in `files`, without previews. A `.hdr`/`.img` pair gives its header."""
    return [
        path
        for path in filter(is_image, files)
        if not path.name.endswith(PREVIEW_SUFFIX)
        and not (get_suffix(path) in DATA_SUFFIXES and find_sibling(path, HEADER_SUFFIXES))
    ]

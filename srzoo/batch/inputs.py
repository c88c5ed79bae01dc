"""Finding the scans of an input directory, and the files that each is read from."""

import contextlib
import itertools
import logging
import re
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from srzoo.atomic_io import hash_file
from srzoo.errors import SrzooError
from srzoo.estimation.slice_axis import infer_shared_slice_axes
from srzoo.io import Scan, bids, dicom, filenames, gradients, reading, sidecars, writing
from srzoo.io.dicom_series import Series, find_containing_series, find_series, is_dicom
from srzoo.progress import format_count, format_truncated_list

log = logging.getLogger(__name__)

_UPSCALED_DESCRIPTION = re.compile(r"srzoo (?!degrade ).+ (x\d+|voxel-size|like) [0-9a-f]{12}")
_ERROR_MAP_DESCRIPTION = re.compile(r"srzoo .+ error [0-9a-f]{12}")


def is_upscaled(description: str) -> bool:
    """Return whether the header text `description` is that of an image that srzoo upscaled."""
    return bool(_UPSCALED_DESCRIPTION.fullmatch(description))


def is_error_map(description: str) -> bool:
    """Return whether the header text `description` is that of one of srzoo's error maps."""
    return bool(_ERROR_MAP_DESCRIPTION.fullmatch(description))


class Input(NamedTuple):
    """One image file or DICOM series to convert."""

    source: Path | Series
    slice_axis: int | None = None
    """The slice axis that any header on the same grid declares, so that a mask follows its scan."""

    @property
    def path(self) -> Path:
        """The file's path, or the NIfTI path that stands for a series in the input directory."""
        return self.source.path if isinstance(self.source, Series) else self.source

    def list_files(self) -> list[Path]:
        """List the files that the scan is read from, including its sidecars."""
        if isinstance(source := self.source, Series):
            return source.files
        pair_suffixes = (filenames.HEADER_SUFFIXES, filenames.DATA_SUFFIXES, (".mat",))
        pair_files = filter(None, (filenames.find_sibling(source, s) for s in pair_suffixes))
        image_files = [source] if len(filenames.get_image_files(source)) == 1 else pair_files
        return [*image_files, *sidecars.find_sidecars(source)]

    def list_gradient_files(self) -> list[Path]:
        """List the `.bval` and `.bvec` of an image file. A series gets them on conversion."""
        return [] if isinstance(self.source, Series) else gradients.find_gradient_files(self.source)

    def list_all_files(self) -> list[Path]:
        """List the image's files, its sidecars and its gradient tables."""
        return [*self.list_files(), *self.list_gradient_files()]

    def hash_content(self) -> bytes:
        """Return the digests of the files that the scan is read from. Their form is stored."""
        return b"".join(sorted(map(hash_file, self.list_files())))

    @contextlib.contextmanager
    def open_parts(self, is_photo: bool = False) -> Iterator[list[dicom.SeriesPart]]:
        """Yield the parts of a DICOM series, or a file as one part. `is_photo` is `open_scan`'s."""
        if isinstance(self.source, Series):
            with dicom.convert_series(self.source) as parts:
                yield parts
        else:
            scan = reading.open_scan(self.source, is_photo)
            axis = scan.declared_axis if self.slice_axis is None else self.slice_axis
            scan = replace(scan, declared_axis=axis)
            yield [dicom.SeriesPart(scan, "", self.list_gradient_files())]


class InputSet(NamedTuple):
    """The contents of an input directory."""

    inputs: list[Input]
    """The scans to convert, in order. Never empty."""
    files: list[Path]
    """Every visible file outside the excluded directories, image or not."""
    known_files: list[Path]
    """The DICOM files, and those of earlier outputs. They need no further message."""
    failures: list[SrzooError]
    """Errors of DICOM files that could not be assigned to a series."""


def find_single_input(path: Path, flag: str) -> Input:
    """Return the one scan in the file or directory `path`, which is the value of `flag`."""
    if not path.is_dir():
        if is_dicom(path):
            return Input(find_containing_series(path))
        reading.open_scan(path)
        return Input(path)
    input_set = find_inputs(path, None, set())
    if len(sources := [item.source for item in input_set.inputs]) > 1:
        raise SrzooError(
            f"{flag} takes one scan, but {path} holds {format_truncated_list(sources, 3)}. Give "
            "one file of it: a DICOM file selects its series."
        )
    return input_set.inputs[0]


def list_sibling_volumes(path: Path) -> list[Input]:
    """List the volume files in the directory of `path`, without srzoo's own outputs."""
    paths = filenames.select_images(sorted(path.parent.glob("[!.]*")))
    volumes = (x for x in paths if filenames.get_suffix(x) in filenames.VOLUME_SUFFIXES)
    return [Input(volume) for volume in volumes if not _is_earlier_output(volume, True)]


def _is_earlier_output(path: Path, includes_upscaled: bool) -> bool:
    description = writing.read_description(path)
    return is_error_map(description) or (includes_upscaled and is_upscaled(description))


def find_inputs(
    root: Path,
    output_directory: Path | None,
    series_numbers: set[int],
    excludes_upscaled: bool = False,
) -> InputSet:
    """Find the scans below `root` and outside `output_directory`, reading only their headers.

    A non-empty `series_numbers` selects those DICOM series and nothing else. Error maps are left
    out, and with `excludes_upscaled` so are the images that srzoo upscaled.
    """
    files = _list_files(root, output_directory)
    candidates = [path for path in files if not bids.is_auxiliary_file(path, root)]
    dicom_files = list(filter(is_dicom, candidates))
    all_series, failures = find_series(dicom_files)
    available_numbers = [series.number for series in all_series]
    if missing_numbers := sorted(series_numbers - set(available_numbers)):
        raise SrzooError(
            f"{root} has no DICOM series {format_truncated_list(missing_numbers)}. "
            f"It has: {format_truncated_list(available_numbers, 50) or 'none'}."
        )
    image_paths = [] if series_numbers else filenames.select_images(candidates)
    earlier_outputs = [x for x in image_paths if _is_earlier_output(x, excludes_upscaled)]
    image_paths = list(itertools.filterfalse(set(earlier_outputs).__contains__, image_paths))
    slice_axes = infer_shared_slice_axes(_open_volumes(image_paths))
    inputs = [Input(path, slice_axes.get(path)) for path in image_paths] + [
        Input(series)
        for series in all_series
        if not series_numbers or series.number in series_numbers
    ]
    earlier_names = format_truncated_list([path.relative_to(root) for path in earlier_outputs])
    if earlier_outputs and not inputs:
        raise SrzooError(
            f"{root} holds only srzoo's own outputs: {earlier_names}. Upscaling a result again "
            "degrades it. Give the directory of the original scans."
        )
    if earlier_outputs:
        count = format_count(len(earlier_outputs), "earlier output")
        log.info("Left out %s of srzoo: %s.", count, earlier_names)
    if not inputs:
        contents = f", only {format_truncated_list([path.name for path in files])}" if files else ""
        raise failures[0] if failures else SrzooError(f"{root} holds no images{contents}.")
    earlier_files = [file for path in earlier_outputs for file in Input(path).list_all_files()]
    return InputSet(inputs, files, dicom_files + earlier_files, failures)


def _list_files(root: Path, output_directory: Path | None) -> list[Path]:
    """List the files below `root`, outside `output_directory` and the excluded BIDS directories.

    Only the excluded directories are logged, since the paths in them may identify a person.
    """
    excluded = {
        path: filenames.find_excluded_directory(path.relative_to(root))
        for path in filenames.list_visible_files(root, output_directory)
    }
    if directories := sorted({f"{name}/" for name in excluded.values() if name}):
        log.info(
            "Left out %s. To process such a directory, give it as the input.",
            " and ".join(directories),
        )
    return [path for path, directory in excluded.items() if not directory]


def _open_volumes(paths: Iterable[Path]) -> Iterator[tuple[Path, Scan]]:
    """Open the volume files among `paths`. An unreadable file is reported when it is converted."""
    for path in paths:
        if filenames.get_suffix(path) in filenames.VOLUME_SUFFIXES:
            with contextlib.suppress(SrzooError):
                yield path, reading.open_scan(path)

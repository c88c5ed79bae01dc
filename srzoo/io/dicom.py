"""DICOM series, converted to NIfTI by dcm2niix and then validated against their headers.

dcm2niix can merge or drop files, or get the slice spacing wrong, and still report success.
"""

import dataclasses
import logging
import math
import subprocess
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import numpy as np

from srzoo.errors import SrzooError
from srzoo.io import MAX_VOXEL_COUNT, ColourError, Scan, bids, filenames, nifti, sidecars
from srzoo.io.dicom_series import DicomHeader, Series
from srzoo.progress import format_count

log = logging.getLogger(__name__)

POSITION_TOLERANCE = 0.15
"""The largest error of a slice's position, in mm. Some scanners round positions to 0.1 mm."""


class SeriesPart(NamedTuple):
    """One output of dcm2niix: an echo, a phase image, or a complete series."""

    scan: Scan
    postfix: str
    """What dcm2niix appends to the file name, such as `_e2` or `_ph`."""
    gradient_files: list[Path]
    """The diffusion gradient tables."""


@contextmanager
def convert_series(series: Series) -> Iterator[list[SeriesPart]]:
    """Yield the parts of `series`. Their files are private, and removed when the block ends."""
    import dcm2niix

    _validate_headers(series)
    with tempfile.TemporaryDirectory(prefix="srzoo-") as directory:
        # dcm2niix converts every file in a directory, so it is given links to this series alone.
        for index, header in enumerate(series.headers):
            if header.frame_indices:
                _extract_frames(header, Path(directory, f"{index:06}.dcm"))
            else:
                Path(directory, f"{index:06}.dcm").symlink_to(header.path.resolve())
        # No defaults file, a sidecar, no compression, and no reorientation of the slices.
        options = ["-g", "i", "-b", "y", "-z", "n", "-x", "i", "-f", "image", "-o", directory]
        result = subprocess.run(
            [dcm2niix.bin, *options, directory], capture_output=True, check=False
        )
        paths = sorted(
            path for path in Path(directory).glob("image*.nii") if "_Eq" not in path.name
        )
        if result.returncode or not paths:
            lines = (result.stdout + result.stderr).decode(errors="replace").splitlines()
            reason = next((line for line in lines if line.startswith("Error")), "it found no image")
            raise SrzooError(
                f"{series} is incomplete or damaged. dcm2niix says: {reason.replace(directory, '')}"
            )
        # `X_ADC` repeats the diffusion series `X`, followed by the scanner's derived volume.
        repeats = {path: path.with_stem(f"{path.stem}_ADC") for path in paths}
        paths = [path for path in paths if path not in repeats.values()]
        complete_paths = [repeats[path] if repeats[path].exists() else path for path in paths]
        _validate_counts(series, [nifti.open_nifti(path, str(series)) for path in complete_paths])
        if complete_paths != paths:
            log.info("%s: left out the volume that the scanner derived from the others.", series)
        parts = [_open_part(series, path, len(paths) == 1) for path in paths]
        yield [part._replace(scan=_correct_slice_positions(series, part.scan)) for part in parts]


def _extract_frames(header: DicomHeader, path: Path) -> None:
    """Write the enhanced file of `header` to `path`, with only the frames that it describes."""
    import pydicom
    from pydicom.encaps import encapsulate, generate_frames

    dataset, indices = pydicom.dcmread(header.path, force=True), header.frame_indices
    groups, data = dataset.PerFrameFunctionalGroupsSequence, dataset.get("PixelData", b"")
    if is_encapsulated := bool(data) and dataset["PixelData"].is_undefined_length:
        frames = list(generate_frames(data, number_of_frames=len(groups)))
    else:
        size = dataset.Rows * dataset.Columns * dataset.BitsAllocated // 8
        frames = [data[start : start + size] for start in range(0, len(data) - size + 1, size)]
    if len(frames) < len(groups):
        raise SrzooError(f"{header.path} is truncated. Copy or export it again.")
    frames = [frames[index] for index in indices]
    dataset.PixelData = encapsulate(frames) if is_encapsulated else b"".join(frames)
    dataset.PerFrameFunctionalGroupsSequence = [groups[index] for index in indices]
    dataset.NumberOfFrames = len(indices)
    dataset.save_as(path)


def _open_part(series: Series, path: Path, is_only_part: bool) -> SeriesPart:
    postfix = path.stem.removeprefix("image")
    if is_only_part:  # It needs no postfix to be unique, but `_ph` identifies a phase image.
        postfix = "_ph" if postfix.endswith("_ph") else ""
    name = str(series.path.with_name(filenames.get_stem(series.path) + postfix))
    scan, sidecar = nifti.open_nifti(path, name), sidecars.read_sidecar(path, "DICOM")
    return SeriesPart(
        dataclasses.replace(scan, declared_axis=2, sidecar=lambda: sidecar),
        postfix,
        list(filter(Path.exists, map(path.with_suffix, bids.GRADIENT_SUFFIXES))),
    )


def _count_positions(series: Series) -> tuple[np.ndarray, np.ndarray]:
    """Return the distinct slice positions, (count, 3) in LPS mm, and how often each occurs."""
    positions = [position for header in series.headers for position in header.positions]
    return np.unique(np.round(positions, 2), axis=0, return_counts=True)


def _validate_headers(series: Series) -> None:
    """Raise if the headers of `series` show that it is incomplete or cannot be converted."""
    if series.damaged_file:
        raise SrzooError(f"{series} is incomplete: {series.damaged_file.name} cannot be read.")
    if any(header.is_colour for header in series.headers):
        raise ColourError(str(series))
    if series.voxel_count > MAX_VOXEL_COUNT:
        raise SrzooError(
            f"{series} declares {series.voxel_count:,} voxels, more than the limit of 2^31."
        )

    positions, counts = _count_positions(series)
    if len(set(counts)) > 1:
        raise SrzooError(
            f"{series} is incomplete: some slices occur {counts.max()} times, and others "
            f"{counts.min()}. Export it again."
        )
    if len(positions) > 2:
        stack_direction = np.linalg.svd(positions - positions.mean(0), False)[2][0]
        if (
            np.ptp(spacings := np.diff(np.sort(positions @ stack_direction)))
            > 2 * POSITION_TOLERANCE
        ):
            raise SrzooError(
                f"{series} is incomplete, or not a single stack: its slices are "
                f"{spacings.min():.3g} to {spacings.max():.3g} mm apart."
            )
    _validate_volume_count(series, int(counts[0]) if len(positions) else len(series.headers))


def _has_gap(numbers: Iterable[int]) -> bool:
    return len(set(np.diff(sorted(set(numbers))))) > 1


def _validate_volume_count(series: Series, volume_count: int) -> None:
    """Raise if a volume within `series` is missing. Report its `volume_count` if one may be.

    DICOM promises neither consecutive instance numbers, nor that every prescribed temporal position
    is acquired. So a volume is only known to be missing if the time indices skip it too.
    """
    volumes, expected_count = (
        format_count(volume_count, "volume"),
        series.headers[0].time_point_count,
    )
    has_gap = volume_count > 1 and _has_gap(series.instance_numbers)
    if has_gap and _has_gap(header.time_index for header in series.headers):
        raise SrzooError(
            f"{series} is incomplete: its instance numbers and its time indices both show that a "
            "volume is missing. Export it again."
        )
    if volume_count < expected_count:
        log.warning("%s has %s of the %d that were prescribed.", series, volumes, expected_count)
    elif has_gap:
        log.info("%s has %s. Its instance numbers have gaps, which DICOM allows.", series, volumes)


def _validate_counts(series: Series, scans: list[Scan]) -> None:
    """Raise unless `scans`, the outputs of dcm2niix, account for every file of `series`."""
    file_count = len(series.headers)
    is_complete = (
        sum(scan.volume_count for scan in scans) >= file_count
        if series.headers[0].is_mosaic
        else sum(math.prod(scan.shape) for scan in scans) >= series.voxel_count
    )
    if not is_complete and len(series.instance_numbers) < file_count:
        raise SrzooError(
            f"{series} cannot be converted: its instance numbers repeat, so dcm2niix cannot sort "
            "its files. Export it again with new numbers."
        )
    if not is_complete:
        raise SrzooError(
            f"{series} is incomplete: not all of its {format_count(file_count, 'file')} could be "
            "converted. Export it again."
        )


def _correct_slice_positions(series: Series, scan: Scan) -> Scan:
    """Return `scan` with an affine that puts each slice at its position in `series`."""
    positions = _count_positions(series)[0].reshape(-1, 3) * [-1, -1, 1]  # From LPS to RAS.
    if len(positions) < 2:
        return scan
    affine, (_, row_count, slice_count) = scan.grid.affine.copy(), scan.grid.shape
    if not scan.grid.in_mm or len(positions) != slice_count:
        raise SrzooError(
            f"{series} cannot be converted: dcm2niix does not stack its {len(positions)} slice "
            "positions in order. Its instance numbers may repeat, or it is several stacks."
        )
    # dcm2niix reverses the rows, and takes the slice spacing from the first two slices alone.
    normal = np.cross(affine[:3, 0], affine[:3, 1])
    normal *= np.sign(normal @ affine[:3, 2]) / np.linalg.norm(normal)
    positions = positions[np.argsort(positions @ normal)] - (row_count - 1) * affine[:3, 1]
    indices = np.arange(slice_count)
    if np.abs(affine[:3, 3] + np.outer(indices, affine[:3, 2]) - positions).max() < 0.02:
        return scan
    spacing, offset = np.polyfit(indices, positions @ normal, 1)
    affine[:3, 2] = spacing * normal
    affine[:3, 3] += (offset - affine[:3, 3] @ normal) * normal
    residuals = affine[:3, 3] + np.outer(indices, affine[:3, 2]) - positions
    if (max_error := np.linalg.norm(residuals, axis=1).max()) > POSITION_TOLERANCE:
        raise SrzooError(
            f"{series} cannot be converted: its slices are sheared or out of order, and lie up to "
            f"{max_error:.2g} mm from a straight stack."
        )
    scan.template.set_sform(affine)
    scan.template.set_qform(affine)
    return dataclasses.replace(scan, grid=nifti.get_grid(scan.template))

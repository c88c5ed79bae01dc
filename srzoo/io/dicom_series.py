"""Grouping DICOM files into series by their headers."""

import hashlib
import math
import warnings
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from difflib import SequenceMatcher
from pathlib import Path
from typing import Any, NamedTuple

from srzoo.errors import SrzooError, summarise_error
from srzoo.io import filenames


class DicomHeader(NamedTuple):
    """What grouping and validation need of one DICOM file, or of its frames in one plane."""

    path: Path
    series_uid: str
    instance_uid: str
    series_number: int
    instance_number: int | None
    patient_id: str
    study_uid: str
    voxel_count: int
    """0 for a report, a DICOMDIR, or any other object without pixel data."""
    positions: tuple[tuple[float, ...], ...]
    """The position of each frame's first pixel, in LPS mm. Empty for a mosaic."""
    orientation: tuple[float, ...]
    is_mosaic: bool
    is_colour: bool
    time_point_count: int
    """The number of temporal positions that were prescribed, which may exceed those acquired."""
    time_index: int
    """The TemporalPositionIdentifier, or else the AcquisitionNumber, or else 0."""
    frame_indices: tuple[int, ...] = ()
    """Which frames these are, if the file has others in another plane."""


@dataclass(frozen=True)
class Series:
    """One stack of a DICOM series. Only a localiser or a multi-slab scan has several."""

    path: Path
    """The nominal path of its NIfTI file, `series-NUMBER.nii.gz` in its DICOM files' directory."""
    headers: tuple[DicomHeader, ...]
    """The headers of its images."""
    instance_numbers: frozenset[int]
    """The instance numbers of every object in the series, with or without pixel data."""
    damaged_file: Path | None = None
    """An unreadable file that most likely belongs to the series."""

    @property
    def number(self) -> int:
        """The DICOM SeriesNumber."""
        return self.headers[0].series_number

    @property
    def patient_id(self) -> str:
        """The DICOM PatientID."""
        return self.headers[0].patient_id

    @property
    def study_uid(self) -> str:
        """The DICOM StudyInstanceUID, or an empty string if the files have none."""
        return self.headers[0].study_uid

    @property
    def files(self) -> list[Path]:
        """The paths of its images."""
        return [header.path for header in self.headers]

    @property
    def voxel_count(self) -> int:
        """The number of voxels in all its images."""
        return sum(header.voxel_count for header in self.headers)

    def __str__(self) -> str:
        return f"DICOM series {self.number} in {self.path.parent}"


def is_dicom(path: Path) -> bool:
    """Return whether `path` is DICOM, by its extension or, as many have none, by its content."""
    if filenames.get_suffix(path) in (".dcm", ".ima"):
        return True
    if filenames.is_image(path) or not path.is_file():
        return False
    try:
        with path.open("rb") as file:
            prefix = file.read(132)
    except OSError:
        return False
    # Old archives omit the preamble, and start with a low-numbered element of group 2 or 8.
    return prefix[128:] == b"DICM" or (prefix[:4:3] in (b"\2\0", b"\x08\0") and prefix[1] == 0)


def _get_frame_positions(dataset: Any, frame_count: int) -> tuple[tuple[float, ...], ...]:
    planes = [
        frame.PlanePositionSequence[0]
        for frame in dataset.get("PerFrameFunctionalGroupsSequence", [])
        if "PlanePositionSequence" in frame
    ] or ([dataset] if frame_count == 1 else [])
    positions = (plane.get("ImagePositionPatient") for plane in planes)
    return tuple(tuple(map(float, position)) for position in positions if position)


def _split_planes(header: DicomHeader, dataset: Any) -> list[DicomHeader]:
    """Return one `header` for each orientation among the frames of the enhanced `dataset`."""
    shared_groups = dataset.get("SharedFunctionalGroupsSequence") or []
    frames = []
    for index, group in enumerate(dataset.get("PerFrameFunctionalGroupsSequence") or []):
        planes = (x for g in (group, *shared_groups) for x in g.get("PlaneOrientationSequence", []))
        orientation = next((x.get("ImageOrientationPatient") for x in planes), None)
        orientation = orientation or header.orientation
        frames.append(
            header._replace(orientation=tuple(map(float, orientation)), frame_indices=(index,))
        )
    if len(stacks := _split_stacks(frames)) < 2 or len(header.positions) != len(frames):
        return [header._replace(orientation=frames[0].orientation) if frames else header]
    return [
        stack[0]._replace(
            voxel_count=header.voxel_count // len(frames) * len(stack),
            positions=tuple(header.positions[frame.frame_indices[0]] for frame in stack),
            frame_indices=tuple(frame.frame_indices[0] for frame in stack),
        )
        for stack in stacks
    ]


def _read_headers(path: Path) -> list[DicomHeader]:
    try:
        import dcm2niix  # noqa: F401
        import pydicom
    except ImportError as error:
        raise SrzooError(
            f"{path} is DICOM, which needs srzoo's dicom extra: pip install dcm2niix pydicom."
        ) from error
    try:
        with warnings.catch_warnings(action="ignore"):  # Real files often violate the standard.
            dataset = pydicom.dcmread(path, defer_size=4096, force=True)
            sop_class = dataset.get("SOPClassUID") or dataset.file_meta.MediaStorageSOPClassUID
            has_pixels = any(
                f"{prefix}PixelData" in dataset for prefix in ("", "Float", "DoubleFloat")
            )
            if has_pixels or "Image Storage" not in sop_class.name:
                return _split_planes(_parse_header(path, dataset, has_pixels), dataset)
    except Exception as error:  # pydicom's errors for a corrupt file have no common base class.
        raise SrzooError(f"{path} is damaged or not DICOM: {summarise_error(error)}.") from error
    raise SrzooError(f"{path} is truncated. Copy or export it again.")


def _parse_header(path: Path, dataset: Any, has_pixels: bool) -> DicomHeader:
    series_number, instance_number = dataset.get("SeriesNumber"), dataset.get("InstanceNumber")
    frame_count = int(dataset.get("NumberOfFrames") or 1)
    is_mosaic = "MOSAIC" in (dataset.get("ImageType") or ())
    return DicomHeader(
        path,
        series_uid=str(dataset.get("SeriesInstanceUID") or (path.parent, series_number)),
        instance_uid=str(dataset.get("SOPInstanceUID")),
        series_number=int(series_number or 0),
        instance_number=None if instance_number in (None, "") else int(instance_number),
        patient_id=str(dataset.get("PatientID")),
        study_uid=str(dataset.get("StudyInstanceUID") or ""),
        voxel_count=dataset.Rows * dataset.Columns * frame_count if has_pixels else 0,
        positions=() if is_mosaic else _get_frame_positions(dataset, frame_count),
        orientation=tuple(map(float, dataset.get("ImageOrientationPatient") or [0] * 6)),
        is_mosaic=is_mosaic,
        is_colour=dataset.get("SamplesPerPixel", 1) > 1,
        time_point_count=int(dataset.get("NumberOfTemporalPositions") or 1),
        time_index=int(
            dataset.get("TemporalPositionIdentifier") or dataset.get("AcquisitionNumber") or 0
        ),
    )


def find_series(paths: Iterable[Path]) -> tuple[list[Series], list[SrzooError]]:
    """Return the image series in the DICOM files `paths`, and an error for each unreadable file.

    Of several copies of one image, the first is used.
    """
    headers_by_uid: defaultdict[str, dict[Any, DicomHeader]] = defaultdict(dict)
    entries: list[DicomHeader | Path] = []
    errors = []
    for path in paths:
        try:
            headers = _read_headers(path)
        except SrzooError as error:
            entries.append(path)
            errors.append(error)
        else:
            entries.append(headers[0])
            for header in headers:
                key = (header.instance_uid, header.instance_number, header.positions)
                headers_by_uid[header.series_uid].setdefault((key, header.frame_indices), header)

    stacks = [
        stack for headers in headers_by_uid.values() for stack in _split_stacks(headers.values())
    ]
    stems = [stack[0].path.with_name(f"series-{stack[0].series_number}") for stack in stacks]
    stem_counts, damaged_files, all_series = Counter(stems), _assign_damaged_files(entries), []
    for stack, stem in zip(stacks, stems, strict=True):
        # Stacks that share a number are distinguished by their UIDs, so file order has no effect.
        uid, instance_uid = stack[0].series_uid, min(header.instance_uid for header in stack)
        identity = " ".join(map(str, [uid, instance_uid, *stack[0].frame_indices]))
        digest = hashlib.sha256(identity.encode()).hexdigest()[:6]
        path = Path(f"{stem}-{digest}.nii.gz" if stem_counts[stem] > 1 else f"{stem}.nii.gz")
        instance_numbers = frozenset(
            header.instance_number
            for header in headers_by_uid[uid].values()
            if header.instance_number is not None
        )
        all_series.append(Series(path, tuple(stack), instance_numbers, damaged_files.get(uid)))
    return sorted(all_series, key=lambda series: series.path), errors


def _split_stacks(headers: Iterable[DicomHeader]) -> list[list[DicomHeader]]:
    """Group those `headers` that have pixel data by their orientation."""
    stacks: list[list[DicomHeader]] = []
    for header in (header for header in headers if header.voxel_count):
        for stack in stacks:
            if math.dist(stack[0].orientation, header.orientation) < 0.005:
                stack.append(header)
                break
        else:
            stacks.append([header])
    return stacks


def _assign_damaged_files(entries: list[DicomHeader | Path]) -> dict[str, Path]:
    """Return the unreadable files, which are the paths in `entries`, by series UID.

    Each is assigned to the adjacent entry of its directory that has the most similar name.
    """
    damaged_files: dict[str, Path] = {}
    for index, path in enumerate(entries):
        if isinstance(path, Path):
            similarities = {
                header: SequenceMatcher(None, header.path.name, path.name).ratio()
                for header in entries[max(0, index - 1) : index + 2]
                if isinstance(header, DicomHeader) and header.path.parent == path.parent
            }
            damaged_files |= {
                header.series_uid: path
                for header, similarity in similarities.items()
                if similarity == max(similarities.values())
            }
    return damaged_files


def find_containing_series(path: Path) -> Series:
    """Return the series of the DICOM file `path`, which may continue in a sibling directory."""
    if not (header := _read_headers(path)[0]).voxel_count:
        raise SrzooError(f"{path} is not an image: it is DICOM without pixel data.")
    # The file itself comes first, so that it takes precedence over any copy of it.
    paths, parent = [path, *sorted(path.parent.glob("[!.]*"))], path.absolute().parent
    for directory in sorted(set(parent.parent.glob("[!.]*/")) - {parent}):
        # An export that fills one directory continues in the next, so its ends are enough to test.
        files = sorted(directory.glob("[!.]*"))
        end_series = find_series(filter(is_dicom, {*files[:1], *files[-1:]}))[0]
        if any(series.headers[0].series_uid == header.series_uid for series in end_series):
            paths += files
    candidates = find_series(file for file in paths if file == path or is_dicom(file))[0]
    return next(series for series in candidates if path in series.files)

"""A directory of the user's scans or photos. It is read in place: patient data is never copied."""

import logging
from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

from srzoo.datasets.case import Case, CaseData, Dataset, Split, UnusableCaseError
from srzoo.datasets.degradation import DegradationConfig
from srzoo.datasets.file_matching import index_paired_files, parse_path_tags
from srzoo.datasets.paired_volumes import load_paired_volume
from srzoo.datasets.subject_inference import match_subject_pattern, parse_ixi_id
from srzoo.errors import SrzooError
from srzoo.estimation.image_type import get_declared_type, has_non_intensity_name, infer_image_type
from srzoo.estimation.slice_axis import infer_slice_axis
from srzoo.geometry import ImageType, split_volumes
from srzoo.io import ColourError, Scan, dicom, filenames, raster, reading, writing
from srzoo.io.dicom_series import Series, find_containing_series, find_series, is_dicom
from srzoo.progress import format_truncated_list

log = logging.getLogger(__name__)

_SPLIT_DIRECTORIES: dict[str, Split] = {
    "train": "train",
    "training": "train",
    "val": "validation",
    "valid": "validation",
    "validation": "validation",
    "test": "test",
    "testing": "test",
}


def contains_photos(path: Path) -> bool:
    """Return whether `path`, a directory or a file, has only raster images, and one in colour."""
    files = list(filenames.list_visible_files(path)) if path.is_dir() else [path]
    images = filenames.select_images(files)
    return (
        all(filenames.get_suffix(image) in filenames.RASTER_FORMATS for image in images)
        and not any(map(is_dicom, files))
        and any(map(raster.is_colour, images))
    )


def read_ground_truth(
    scan: Scan, config: DegradationConfig, axis: int | None, validate: bool = True
) -> CaseData:
    """Read `scan` as a ground truth for `config`, with slice axis `axis` (None to infer it).

    With `validate`, raise `UnusableCaseError` for an output of srzoo or a non-intensity image.
    """
    if validate and writing.is_srzoo_output(scan):
        raise UnusableCaseError("made by srzoo")
    # A through-plane acquisition selects its own axis, independent of the scan's slice axis.
    is_in_plane = not config.acquisition.is_through_plane
    axis, reason = infer_slice_axis(scan, axis if is_in_plane else None)
    ground_truth = scan.read_all(axis)
    if (
        validate
        and not config.preprocessing.is_for_photos
        and (volumes := [volume for volume in split_volumes(ground_truth.voxels) if volume.any()])
    ):
        image_type = infer_image_type(scan, volumes[0], lambda: volumes).value
        if image_type is not ImageType.INTENSITY:
            raise UnusableCaseError(image_type.value)
    return CaseData(
        ground_truth,
        axis_reason=reason if scan.grid.in_mm and is_in_plane else "",
        has_position=scan.has_world_position,
    )


def _read_case(
    source: Path | Series,
    name: Path,
    find_low_res: Callable[[Path], Path] | None,
    config: DegradationConfig,
    axis: int | None,
    validate: bool = True,
) -> CaseData:
    try:
        if isinstance(source, Path):
            scan = reading.open_scan(source, is_photo=config.preprocessing.is_for_photos)
            case_data = read_ground_truth(scan, config, axis, validate)
        else:
            with dicom.convert_series(source) as parts:
                # A series may also convert to phase images or maps, which declare their type.
                scan = min((part.scan for part in parts), key=lambda s: bool(get_declared_type(s)))
                case_data = read_ground_truth(scan, config, axis, validate)
    except ColourError as error:
        raise UnusableCaseError("in colour") from error
    if find_low_res is None:
        return case_data
    acquisition = config.acquisition
    grid = acquisition.get_low_res_grid(acquisition.crop_to_multiple(case_data.ground_truth).grid)
    low_res = load_paired_volume(find_low_res(name), case_data, [grid], config)
    return replace(case_data, low_res=low_res.voxels)


def _find_images(path: Path) -> dict[Path, Path | Series]:
    """Return each image file and DICOM series in `path`, by its relative path."""
    if not path.is_dir():
        return {Path(path.name): find_containing_series(path) if is_dicom(path) else path}
    files = list(filenames.list_visible_files(path))
    included = (f for f in files if not filenames.find_excluded_directory(f.relative_to(path)))
    all_series, errors = find_series(filter(is_dicom, included))
    if errors:
        raise errors[0]
    return {
        **{image.relative_to(path): image for image in filenames.select_images(files)},
        **{series.path.relative_to(path): series for series in all_series},
    }


def _get_split(path: Path) -> Split | None:
    return _SPLIT_DIRECTORIES.get(path.parts[0].lower()) if len(path.parts) > 1 else None


def _select_ground_truths(files: list[Path], scale: int) -> tuple[dict[Path, Path], list[Path]]:
    """Return each ground truth of `files` with its untagged path, and the low-resolution files."""
    tags = {file: parse_path_tags(file) for file in files}
    low_res, high_res, untagged = (
        [file for file in files if tags[file].role == role]
        for role in ("low_res", "high_res", None)
    )
    if not high_res or (untagged and not low_res):
        return {file: file for file in files}, []
    if untagged:
        log.info("Skipped, as marked neither HR nor LR: %s.", format_truncated_list(untagged))
    return {
        file: Path(f"{tags[file].key}{filenames.get_suffix(file)}")
        for file in high_res
        if tags[file].scale in (None, scale)
    }, low_res


def open_directory(
    directory: Path,
    config: DegradationConfig,
    subject_pattern: str | None = None,
    axis: int | None = None,
    low_res_directory: Path | None = None,
) -> Dataset:
    """List one case for each ground truth, without reading any voxels.

    Args:
        directory: The directory to search recursively, or a single file.
        config: Decides the scale of paired files, and whether the images are photos.
        subject_pattern: A regular expression that extracts the subject from a relative path.
        axis: The slice axis. By default inferred for each scan.
        low_res_directory: The precomputed low-resolution files. By default those files of
            `directory` that are tagged as such, if any.
    """
    sources, is_photo = _find_images(directory), config.preprocessing.is_for_photos
    paths, low_res_files = _select_ground_truths(list(sources), config.acquisition.scale)
    find_low_res = None
    if low_res_directory or low_res_files:
        find_low_res = index_paired_files(
            low_res_directory or directory,
            config.acquisition.scale,
            None if low_res_directory else low_res_files,
        )
    has_splits = any(map(_get_split, paths.values()))
    cases, unfiltered_cases, skipped = [], [], defaultdict(list)
    for name, path in paths.items():
        source, split = sources[name], _get_split(path)
        if filenames.find_excluded_directory(path):
            skipped["in derivatives/ or sourcedata/"].append(name)
            continue
        if has_splits and not split:
            skipped["outside train/, validation/ and test/"].append(name)
            continue
        read = partial(_read_case, source, name, find_low_res, config, axis)
        subject_path = Path(*path.parts[1:]) if split else path
        case = Case(
            name.as_posix(),
            subject_path.with_suffix("").as_posix() if is_photo else "",
            read,
            split,
            parse_ixi_id(str(name)),
            subject_path=subject_path,
            patient_id=source.patient_id if isinstance(source, Series) else None,
            study_uid=source.study_uid if isinstance(source, Series) else None,
        )
        unfiltered_cases.append(replace(case, read=partial(read, validate=False)))
        if not is_photo and has_non_intensity_name(path):
            skipped["masks, phase images or maps"].append(name)
        elif subject_pattern is None:
            cases.append(case)
        else:
            subject = match_subject_pattern(subject_path.as_posix(), subject_pattern)
            cases.append(replace(case, subject=subject))
    for reason, names in skipped.items():
        log.info("Skipped, as %s: %s.", reason, format_truncated_list(names))
    if not cases:
        raise SrzooError(
            f"{directory} holds no scans. Give a directory of NIfTI, DICOM or raster images."
        )
    if find_low_res:
        log.info("The low-resolution images are the precomputed files.")
    return Dataset(str(directory), cases, None, bool(find_low_res), unfiltered_cases)

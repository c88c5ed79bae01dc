"""BIDS JSON sidecars: reading those of inputs, and deriving those of outputs."""

import functools
import json
import math
from collections.abc import Iterator
from importlib import resources
from pathlib import Path
from typing import Any

import numpy as np

from srzoo.errors import SrzooError
from srzoo.geometry import Grid
from srzoo.io import Sidecar, filenames

DATASET_DESCRIPTION = "dataset_description.json"

_SLICE_FIELDS = (
    *("SliceTiming", "SliceThickness", "SpacingBetweenSlices", "SliceEncodingDirection"),
    "MultibandAccelerationFactor",
)
"""The fields that become invalid when the slices change."""

_PHASE_ENCODING_FIELDS = (
    *("PhaseEncodingDirection", "PhaseEncodingAxis", "InPlanePhaseEncodingDirectionDICOM"),
    *("ReconMatrixPE", "AcquisitionMatrixPE", "PhaseEncodingSteps", "PercentPhaseFOV"),
    *("TotalReadoutTime", "EstimatedTotalReadoutTime", "BandwidthPerPixelPhaseEncode"),
    *("EffectiveEchoSpacing", "EstimatedEffectiveEchoSpacing", "WaterFatShift"),
)
"""The fields that become invalid on other axes, or in another field of view."""

_SAFE_TEXT_FIELDS = {
    *("Modality", "Manufacturer", "ManufacturersModelName", "ImageType", "Units", "TaskName"),
    *("ScanningSequence", "SequenceVariant", "ScanOptions", "PulseSequenceType", "BodyPart"),
    *("PhaseEncodingAxis", "InPlanePhaseEncodingDirectionDICOM", "ConversionSoftware"),
    *("IntendedFor", "B0FieldIdentifier", "B0FieldSource", "SpatialReference"),
    *("ContrastBolusIngredient", "ReceiveCoilName", "Density"),
}
"""Text fields that the scanner or the dataset's layout sets, so that they hold no person's name."""

_SAFE_NUMERIC_FIELDS = {
    *("SliceThickness", "SpacingBetweenSlices", "ReconMatrixPE", "AcquisitionMatrixPE"),
    *("PhaseEncodingSteps", "BandwidthPerPixelPhaseEncode", "PixelBandwidth", "EchoTrainLength"),
    *("EchoNumber", "SeriesNumber", "ImagingFrequency", "PercentPhaseFOV", "PercentSampling"),
    *("EstimatedEffectiveEchoSpacing", "EstimatedTotalReadoutTime", "WaterFatShift"),
}
"""Numeric fields that dcm2niix writes and BIDS does not define."""


def read_json_object(path: Path) -> dict[str, Any]:
    """Return the JSON object in `path`, or raise if the file holds anything else."""
    try:
        fields = json.loads(path.read_bytes())
    except UnicodeError as error:
        raise SrzooError(f"{path} is neither UTF-8 nor UTF-16. Save it as UTF-8.") from error
    except (OSError, ValueError, RecursionError) as error:
        raise SrzooError(f"{path} cannot be read as JSON: {error}. Fix or remove it.") from error
    if not isinstance(fields, dict):
        raise SrzooError(f"{path} is not a sidecar: it holds no JSON object.")
    return fields


def encode_json(fields: dict[str, Any]) -> bytes:
    """Return `fields` as the content of an indented JSON file."""
    return json.dumps(fields, indent=2).encode() + b"\n"


@functools.lru_cache(maxsize=64)
def _index_files(directory: Path, extension: str, mtime_ns: int) -> dict[str, Path]:
    """Return the files with `extension` in `directory` by lower-case stem, most entities first.

    The cache, which `mtime_ns` invalidates, avoids listing a large directory once for each scan.
    """
    paths = directory.glob(f"*{extension}", case_sensitive=False)
    return {x.stem.lower(): x for x in sorted(paths, key=lambda x: (-x.stem.count("_"), x))}


def find_sidecars(image_path: Path, extension: str = ".json") -> Iterator[Path]:
    """Yield the `extension` file of `image_path`, then those it inherits in BIDS, nearest first."""

    def index_files(directory: Path) -> dict[str, Path]:
        mtime_ns = directory.stat().st_mtime_ns if directory.is_dir() else 0
        return _index_files(directory, extension, mtime_ns)

    stem = filenames.get_stem(image_path)
    parents = list(image_path.absolute().parents[:4])  # Data type, session, subject and root.
    sibling = filenames.find_sibling(image_path, (extension,))
    if sibling := sibling or index_files(parents[0]).get(stem.lower()):
        yield sibling
    *entities, suffix = stem.split("_")
    root_indices = (i for i, path in enumerate(parents) if (path / DATASET_DESCRIPTION).exists())
    for directory in parents[: next(root_indices, -1) + 1]:
        for path in index_files(directory).values():
            *sidecar_entities, sidecar_suffix = path.stem.split("_")
            if sidecar_suffix.lower() == suffix.lower() and set(sidecar_entities) <= set(entities):
                yield path


def read_sidecar(image_path: Path, source: str | None = None) -> Sidecar:
    """Merge the sidecars of `image_path`. `source` replaces their file names in `sources`."""
    sidecar = Sidecar({}, {})
    for path in reversed(list(find_sidecars(image_path))):
        sidecar.fields.update(fields := normalise_field_names(read_json_object(path)))
        sidecar.sources.update(dict.fromkeys(fields, source or path.name))
    return sidecar


def normalise_field_names(fields: dict[str, Any]) -> dict[str, Any]:
    """Return `fields`, with each name that BIDS or dcm2niix defines in its defined letter case."""
    normalised = {}
    for name, value in fields.items():
        is_defined = name in _load_field_definitions()
        spelling = name if is_defined else _load_field_names().get(name.strip().lower(), name)
        normalised[name if spelling in fields else spelling] = value
    return normalised


@functools.cache
def _load_field_names() -> dict[str, str]:
    names = (*_load_field_definitions(), *_SAFE_TEXT_FIELDS, *_SAFE_NUMERIC_FIELDS)
    return {name.lower(): name for name in names}


def is_positive_number(value: Any) -> bool:
    """Return whether the JSON `value` is a finite number above zero, and not a boolean."""
    return type(value) in (int, float) and 0 < value < math.inf


@functools.cache
def load_bids_schema() -> dict[str, Any]:
    """Return the BIDS schema as plain JSON.

    Its library's own objects leave a reference cycle with each access, which keeps the arrays of
    all calling frames in memory.
    """
    return json.loads(resources.files("bidsschematools").joinpath("data/schema.json").read_bytes())


@functools.cache
def _load_field_definitions() -> dict[str, Any]:
    return {field["name"]: field for field in load_bids_schema()["objects"]["metadata"].values()}


def _is_non_identifying(name: str, value: Any) -> bool:
    """Return whether a field is known to be safe. An unknown number can be a patient's ID."""
    if name in _SAFE_TEXT_FIELDS:
        return True
    if isinstance(value, list):
        return all(_is_non_identifying(name, item) for item in value)
    if isinstance(value, str):
        return value == "n/a" or value in _load_field_definitions().get(name, {}).get("enum", ())
    return isinstance(value, int | float) and (
        name in _SAFE_NUMERIC_FIELDS
        or _load_field_definitions().get(name, {"type": "string"}).get("type") != "string"
    )


def requires_own_axes(fields: dict[str, Any], stem: str) -> bool:
    """Return whether BIDS requires axis-bound metadata of the scan with `fields` and `stem`."""
    suffix = stem.rpartition("_")[2]
    return suffix in ("epi", "TB1EPI") or _requires_slice_timing(fields, stem)


def _requires_slice_timing(fields: dict[str, Any], stem: str) -> bool:
    return stem.endswith(("_asl", "_m0scan")) and fields.get("MRAcquisitionType") == "2D"


def derive_realigned_fields(fields: dict[str, Any]) -> dict[str, Any]:
    """Return those of an input's `fields` that identify nobody and are valid on any grid."""
    return {
        name: value
        for name, value in _remove_slice_fields(fields).items()
        if _is_non_identifying(name, value) and name not in _PHASE_ENCODING_FIELDS
    }


def _get_times(fields: dict[str, Any], name: str) -> list[float]:
    times = fields.get(name)
    is_valid = isinstance(times, list) and all(type(time) in (int, float) for time in times)
    return list(fields[name]) if is_valid else []


def _remove_slice_fields(fields: dict[str, Any]) -> dict[str, Any]:
    """Return `fields` without those of the slices. `VolumeTiming` then needs a frame duration."""
    remaining = {name: value for name, value in fields.items() if name not in _SLICE_FIELDS}
    times = np.unique(_get_times(fields, "SliceTiming"))
    if "VolumeTiming" in fields and "RepetitionTime" not in fields and len(times) > 1:
        duration = times[-1] + np.diff(times).min()  # The last slice takes as long as the others.
        remaining.setdefault("FrameAcquisitionDuration", round(float(duration), 9))
    return remaining


def _resample_slice_timing(
    fields: dict[str, Any], input_grid: Grid, output_grid: Grid, axis: int
) -> dict[str, Any]:
    """Return timing fields that give each output slice the time of the nearest input slice."""
    times = _get_times(fields, "SliceTiming")
    if len(times) != input_grid.shape[axis]:
        return {}
    times = times[::-1] if str(fields.get("SliceEncodingDirection")).endswith("-") else times
    indices = output_grid.get_positions(input_grid, axis).round().clip(0, len(times) - 1)
    return {
        "SliceTiming": [times[int(index)] for index in indices],
        "SliceEncodingDirection": "ijk"[axis],
    }


def derive_fields(
    fields: dict[str, Any], input_grid: Grid, output_grid: Grid, slice_axis: int, stem: str = ""
) -> dict[str, Any]:
    """Return those of an input's `fields` that identify nobody and are valid on `output_grid`.

    `input_grid`, `output_grid` and `slice_axis` are in file orientation, and the grids share their
    axes. `stem` is the output's file name, whose BIDS suffix may require slice timing.
    """
    derived = {name: value for name, value in fields.items() if _is_non_identifying(name, value)}
    changed_axes = output_grid.get_changed_axes(input_grid)
    encoded_slice_axis = "ijk".find(str(derived.get("SliceEncodingDirection", "x"))[0])
    if slice_axis in changed_axes or encoded_slice_axis in changed_axes:
        derived = _remove_slice_fields(derived)
        if _requires_slice_timing(fields, stem):
            axis = slice_axis if encoded_slice_axis < 0 else encoded_slice_axis
            derived |= _resample_slice_timing(fields, input_grid, output_grid, axis)

    # A distortion is the same in mm, so it spans more voxels: the echo spacing is unchanged, and
    # the matrix size and the readout time grow.
    letter = str(derived.get("PhaseEncodingDirection") or derived.get("PhaseEncodingAxis") or "x")[
        0
    ]
    phase_axes = {"ijk".index(letter)} if letter in "ijk" else {0, 1, 2} - {slice_axis}
    if phase_axes.intersection(changed_axes):
        ratios = {
            round(input_grid.voxel_size[axis] / output_grid.voxel_size[axis], 6)
            for axis in phase_axes
        }
        matrix = derived.pop("ReconMatrixPE", None)
        readout_times = {
            name: derived.pop(name, None)
            for name in ("TotalReadoutTime", "EstimatedTotalReadoutTime")
        }
        input_size = matrix if is_positive_number(matrix) else input_grid.shape[min(phase_axes)]
        if len(ratios) == 1 and input_size > 1:
            output_size = round(input_size * ratios.pop())
            derived |= {"ReconMatrixPE": output_size} if matrix else {}
            growth = (output_size - 1) / (input_size - 1)
            derived |= {
                name: round(seconds * growth, 9)
                for name, seconds in readout_times.items()
                if is_positive_number(seconds)
            }
    return derived

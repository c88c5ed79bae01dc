"""The sidecar and the gradient tables that accompany one output image."""

import json
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from srzoo.batch.operation import WritePlan
from srzoo.errors import SrzooError
from srzoo.geometry import format_shape
from srzoo.io import Scan, bids, bids_names, filenames, gradients, sidecars

log = logging.getLogger(__name__)

QUALITY_KEY = "SrzooQuality"
"""The sidecar field that holds the scan's row of `qc.csv`."""


def build_gradient_files(
    files: Sequence[Path], scan: Scan, plan: WritePlan | None
) -> dict[str, bytes]:
    """Return the content of the gradient `files` of `scan` by extension, on the axes of `plan`."""
    contents = {file.suffix.lower(): bids.read_bytes(file) for file in files}
    for file in files:
        if plan and plan.like_path and file.suffix.lower() == ".bvec":
            rotated = gradients.rotate_gradients(file, scan.volume_count, scan.grid, plan.grid)
            contents[".bvec"] = rotated
    return contents


def build_sidecar_fields(scan: Scan, plan: WritePlan, path: Path) -> dict[str, Any]:
    """Return the metadata of `scan` that is valid for the output of `plan` at `path`."""
    fields, stem = scan.sidecar().fields, filenames.get_stem(path)
    if not plan.like_path:
        derived = sidecars.derive_fields(fields, scan.grid, plan.grid, plan.slice_axis, stem)
        return derived | dict(plan.sidecar_fields)
    if sidecars.requires_own_axes(fields, stem):
        log.warning(
            "%s is not valid BIDS: the phase encoding or slice timing that BIDS requires of it "
            "does not apply on the grid of %s.",
            *(path, plan.like_path),
        )
    return sidecars.derive_realigned_fields(fields) | dict(plan.sidecar_fields)


def add_derivative_fields(
    fields: dict[str, Any], scan: Scan, plan: WritePlan, path: Path, root: Path, is_renamed: bool
) -> dict[str, Any]:
    """Return `fields` with what a BIDS derivative says of the image at `path`.

    Args:
        scan: The input, of which `plan` makes that image.
        root: The input dataset.
        is_renamed: Whether the derivative's images get a `desc` entity.
    """
    fields = bids.get_required_fields(path) | fields
    if is_renamed and "IntendedFor" in fields:
        fields["IntendedFor"] = bids_names.derive_intended_for(fields["IntendedFor"])
    if "res" in bids_names.parse_entities(path.name):
        fields["Resolution"] = f"{format_shape(plan.grid.voxel_size)} mm"
    if plan.like_path:
        fields["SpatialReference"] = bids_names.get_source_uri(plan.like_path, root)
    paths = filter(None, [Path(scan.name), *plan.reference_paths, plan.like_path])
    uris = (bids_names.get_source_uri(source, root) for source in paths)
    fields["Sources"] = list(dict.fromkeys(filter(None, uris)))
    return {name: value for name, value in fields.items() if value is not None}


def read_quality_fields(path: Path) -> dict[str, Any]:
    """Return the object under `QUALITY_KEY` in the sidecar at `path`. It is empty without one."""
    fields = sidecars.read_json_object(path).get(QUALITY_KEY) if path.exists() else None
    return fields if isinstance(fields, dict) else {}


def differs_only_in_quality(path: Path, content: bytes) -> bool:
    """Return whether `path` is a sidecar that equals `content` apart from `QUALITY_KEY`."""
    if path.suffix != ".json" or QUALITY_KEY.encode() not in content:
        return False
    try:
        existing = sidecars.read_json_object(path)
    except SrzooError:
        return False
    return existing | {QUALITY_KEY: None} == json.loads(content) | {QUALITY_KEY: None}


def build_error_map_fields(fields: dict[str, Any]) -> dict[str, Any]:
    """Return the sidecar of the error map of an image with `fields`. It is never a field map."""
    kept = {x: fields[x] for x in fields if x not in ("IntendedFor", "B0FieldIdentifier")}
    return kept | {"Description": "The expected absolute error of the image, in its units."}

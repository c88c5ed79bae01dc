"""What the report shows of each scan, stored so that a later run need not compute it again."""

import base64
import hashlib
import io
import json
import os
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path, PurePath
from typing import Any

import numpy as np
from PIL import Image

from srzoo.atomic_io import write_atomically
from srzoo.batch.companions import read_quality_fields
from srzoo.batch.operation import Output
from srzoo.batch.planes import Plane, extract_planes
from srzoo.batch.upscaled_scan import UpscaledScan
from srzoo.geometry import ImageType
from srzoo.inference.quality import NOT_REQUESTED, describe_metadata
from srzoo.inference.references import Reference

FORMAT_VERSION = 1
"""A record of another version is computed again."""
MAX_IMAGE_SIZE = 640
"""In pixels. A larger plane is downsampled for the page."""
_EDGE_PALETTE = [0, 0, 0, 60, 230, 255]

type Record = dict[str, Any]
"""A scan's `row` of the table, its `planes` with their images as data URLs, and their captions."""


@dataclass(frozen=True)
class RecordStore:
    """The records in `directory`, for scans below `input_root` and results below `output_root`."""

    directory: Path
    input_root: Path
    output_root: Path

    def get_path(self, output_path: Path) -> Path:
        """Return the path of the record for the result at `output_path`."""
        name = os.fsencode(output_path.relative_to(self.output_root).as_posix())
        return self.directory / f"{hashlib.sha256(name).hexdigest()[:16]}.json"

    def format_input(self, path: Path) -> str:
        """Return the input `path` relative to `input_root`, or else only its name."""
        is_inside = path.is_relative_to(self.input_root)
        return path.relative_to(self.input_root).as_posix() if is_inside else path.name

    def is_current(self, output: Output) -> bool:
        """Return whether the record for `output` matches its image, error map and sidecar."""
        record = read_record(self.get_path(output.path))
        if not record or record["key"] != [output.description, output.has_error_map()]:
            return False
        # Writing the same image again without a report takes the self-check out of its sidecar.
        fields = read_quality_fields(output.sidecar_path)
        return fields.get("holdout_skip_reason") != NOT_REQUESTED

    def write_record(self, upscaled: UpscaledScan, references: Sequence[Reference]) -> None:
        """Store the record of `upscaled`, with the edges of the registered `references`."""
        plan, output, result = upscaled
        is_mask = result.volume.image_type is ImageType.LABELS
        row = {
            "input": self.format_input(Path(plan.scan.name)),
            "output": output.path.relative_to(self.output_root).as_posix(),
            **describe_metadata(plan),
        }
        record = {
            "format": FORMAT_VERSION,
            "key": [output.description, bool(result.error_map)],
            "row": row,
            "sizes": upscaled.format_sizes(has_voxel_size=plan.scan.grid.in_mm),
            "layer_names": upscaled.layer_names,
            "edge_names": [PurePath(reference.name).name for reference in references],
            "has_error_map": bool(result.error_map),
            "volume_count": plan.scan.volume_count,
            "planes": [_encode_plane(x, is_mask) for x in extract_planes(plan, result, references)],
        }
        write_atomically(self.get_path(output.path), json.dumps(record))

    def remove_orphans(self, output_paths: Collection[Path]) -> None:
        """Delete the records whose result is gone. Those of `output_paths` are not checked."""
        for path in set(self.directory.glob("[!.]*.json")) - set(map(self.get_path, output_paths)):
            record = read_record(path)
            if not (record and (self.output_root / record["row"]["output"]).exists()):
                path.unlink(missing_ok=True)


def read_record(path: Path) -> Record | None:
    """Return the record at `path`, or None if it is missing, damaged or of another version."""
    try:
        record = json.loads(path.read_bytes())
    except OSError, ValueError:
        return None
    return record if isinstance(record, dict) and record.get("format") == FORMAT_VERSION else None


def _encode_plane(plane: Plane, is_mask: bool) -> dict[str, Any]:
    images = {"baseline": plane.baseline, "result": plane.result, "error": plane.error}
    urls = {name: _encode_pixels(x, is_mask) for name, x in images.items() if x is not None}
    for index, edges in enumerate(plane.edges):
        image = Image.fromarray(edges.astype(np.uint8))
        image.putpalette(_EDGE_PALETTE)
        urls[f"edges-{index}"] = _encode_image(image, "png", transparency=0)
    size = [round(length, 2) for length in plane.size]
    return {"name": plane.name, "letters": plane.letters, "size": size, "images": urls}


def _encode_pixels(pixels: np.ndarray, is_lossless: bool) -> str:
    image = Image.fromarray(pixels)
    image.thumbnail((MAX_IMAGE_SIZE, MAX_IMAGE_SIZE))
    return _encode_image(image, "webp", quality=88, lossless=is_lossless)


def _encode_image(image: Image.Image, file_format: str, **options: Any) -> str:
    image.save(file := io.BytesIO(), file_format, **options)
    return f"data:image/{file_format};base64,{base64.b64encode(file.getvalue()).decode()}"

"""Running one scan's plan, and writing its image, error map, preview and summary."""

import contextlib
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np

from srzoo.atomic_io import guard_write, write_atomically
from srzoo.batch.operation import Output
from srzoo.batch.planes import extract_planes
from srzoo.batch.preview import render_preview
from srzoo.geometry import Volume, format_shape
from srzoo.inference.plan import Plan
from srzoo.inference.problem import Reconstruction
from srzoo.inference.summary import describe_plan
from srzoo.io import reading, writing
from srzoo.io.headers import adopt_geometry
from srzoo.io.scan import find_first_nonzero
from srzoo.progress import Progress


class UpscaledScan(NamedTuple):
    """A finished scan: its plan, its files, and the result for `plan.first_volume`."""

    plan: Plan
    output: Output
    result: Reconstruction
    """It has an error map only if that is also a file."""

    @property
    def layer_names(self) -> tuple[str, str]:
        """The captions of the interpolated input and of the result."""
        return self.result.volume.image_type.kernel, f"result of {self.plan.model.name}"

    def write_preview(self) -> None:
        """Write the image of the result beside an interpolation of the input."""
        planes = extract_planes(self.plan, self.result)
        png = render_preview(planes, self.output.path.name, self.layer_names)
        write_atomically(self.output.preview_path, png)

    def format_sizes(self, has_voxel_size: bool) -> str:
        """Return the shapes of the input and the result, if `has_voxel_size` also in mm."""
        grids = (x.to_file_orientation().grid for x in (self.plan.first_volume, self.result.volume))
        return " to ".join(
            format_shape(self.plan.scan.get_shape_on(grid))
            + (f" of {format_shape(grid.voxel_size)} mm" if has_voxel_size else "")
            for grid in grids
        )

    def summarise(self) -> str:
        """Return the line that tells the user what was done."""
        sizes = self.format_sizes(bool(self.plan.options.voxel_size or self.plan.alignment))
        return f"{self.output.path}: {sizes}, {describe_plan(self.plan)}."


def upscale_scan(
    plan: Plan, output: Output, extra_paths: Sequence[Path], progress: Progress
) -> UpscaledScan:
    """Write the image of `plan` to `output`, unless it is current, and the files in `extra_paths`.

    The model runs only if the image or the error map is needed, and reports to `progress`.
    """
    has_error_map = output.error_map_path in extra_paths
    if output.is_current and not has_error_map:
        result = Reconstruction(_read_volume(plan, output.path), plan.metadata)
        if output.has_error_map():
            result = replace(result, error_map=_read_volume(plan, output.error_map_path))
    else:
        result = _write_images(plan, output, has_error_map, progress)
        result = result if output.has_error_map() else replace(result, error_map=None)
    upscaled = UpscaledScan(plan, output, result)
    if output.preview_path in extra_paths:
        upscaled.write_preview()
    return upscaled


def _read_volume(plan: Plan, path: Path) -> Volume:
    scan = reading.open_scan(path, is_photo=plan.model.preprocessing.channels == 3)
    axis = 2 if plan.alignment else plan.first_volume.slice_axis
    voxels = find_first_nonzero(scan.read_volumes(axis))[0].voxels
    grid = plan.alignment.grid if plan.alignment else plan.grid
    return Volume(voxels, grid, plan.first_volume.image_type, axis)


def _write_images(
    plan: Plan, output: Output, has_error_map: bool, progress: Progress
) -> Reconstruction:
    """Run `plan`, and return the result for its first volume. No other one stays in memory."""
    retained: list[Reconstruction] = []

    def generate_volumes(stack: contextlib.ExitStack) -> Iterator[Volume]:
        if has_error_map:
            stack.enter_context(guard_write(output.error_map_path))
            spool = stack.enter_context(tempfile.TemporaryFile(dir=output.path.parent))  # noqa: SIM115
        for count, (volume, result) in enumerate(plan.reconstruct_volumes(progress), 1):
            if not retained or volume.voxels is plan.first_volume.voxels:
                retained[:] = [result]
            if has_error_map:
                assert result.error_map
                np.save(spool, result.error_map.voxels)
                # The image appears last, since it marks the scan as finished.
                if count == plan.scan.volume_count:
                    _write_error_map(plan, output, result.error_map, spool)
                    stack.push(remove_error_map_on_failure)
            yield result.volume

    def remove_error_map_on_failure(error_type: type[BaseException] | None, *_: object) -> None:
        if error_type:
            output.error_map_path.unlink(missing_ok=True)

    with contextlib.ExitStack() as stack:
        volumes = generate_volumes(stack)
        if not output.is_current:
            writing.write_scan(output.path, plan.output_scan, volumes, output.description)
        for _ in volumes:
            pass
    return retained[0]


def _write_error_map(plan: Plan, output: Output, template: Volume, spool: IO[bytes]) -> None:
    """Write the volumes in `spool`, which have the grid of `template`, as the error map."""
    scan = adopt_geometry(plan.output_scan, plan.output_scan)  # A copy, with a NIfTI header.
    scan = replace(scan, nrrd_metadata=None)
    scan.template.header.set_intent("estimate")  # No reader then takes it for an intensity.
    spool.seek(0)
    volumes = (template.with_voxels(np.load(spool)) for _ in range(scan.volume_count))
    writing.write_scan(output.error_map_path, scan, volumes, output.error_map_description)

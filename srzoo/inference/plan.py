"""From a scan and options to a plan. Whatever can be refused is refused here, before any work."""

import logging
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

from srzoo.errors import SrzooError
from srzoo.estimation.image_type import infer_image_type, may_be_bounded_map
from srzoo.estimation.slice_axis import infer_slice_axis
from srzoo.estimation.slice_model import infer_slice_model
from srzoo.geometry import Grid, ImageType, Volume, format_shape, get_slices_last_order
from srzoo.inference.alignment import Alignment
from srzoo.inference.options import UpscaleOptions
from srzoo.inference.pipeline import estimate_metadata, reconstruct_series
from srzoo.inference.problem import Flag, Measurement, Metadata, Problem, Reconstruction, Stage
from srzoo.inference.quality import find_flags
from srzoo.inference.references import Exam, require_position
from srzoo.inference.stages import find_network_steps, get_kernel, select_stages
from srzoo.io import MAX_VOXEL_COUNT, Inferred, Scan
from srzoo.io.headers import adopt_geometry
from srzoo.io.scan import find_first_nonzero
from srzoo.models import BASELINES
from srzoo.operators import SPACING_RANGE, ThickSlices
from srzoo.progress import Progress
from srzoo.runtime.memory import require_memory

if TYPE_CHECKING:
    from srzoo.inference.model import Model

log = logging.getLogger(__name__)

BYTES_PER_VOXEL = 20
"""The peak memory for each voxel of the largest grid in the pipeline."""


@dataclass(frozen=True)
class Plan:
    """The stages that all volumes of a scan go through."""

    scan: Scan
    first_volume: Volume
    """The scan's first volume that is not all zero, with the slices last."""
    volumes: Iterator[Volume]
    """All of its volumes, for one pass."""
    grid: Grid
    """The result's, with the slices last. With an `alignment`, that before it is applied."""
    metadata: Metadata
    stages: list[Stage]
    model: Model
    options: UpscaleOptions
    output_scan: Scan
    """What the output's header derives from: `scan`, with the geometry of any `Exam.like`."""
    alignment: Alignment | None

    @property
    def output_grid(self) -> Grid:
        """The result's grid, in file orientation."""
        own = self.first_volume.with_voxels(self.first_volume.voxels, self.grid)
        return self.alignment.grid if self.alignment else own.to_file_orientation().grid

    @property
    def has_error_map(self) -> bool:
        members = [stage.model for stage in self.stages if stage.model]
        return any(not x.is_baseline and x.module.predicts_error for x in members)

    @cached_property
    def is_bounded(self) -> bool:
        """Whether results are clipped to their input's range, since the scan may be a map."""
        is_inferred = self.options.labels is None and not self.model.kernel
        return is_inferred and may_be_bounded_map(self.scan, self.first_volume)

    def reconstruct_volumes(self, progress: Progress) -> Iterator[tuple[Volume, Reconstruction]]:
        """Lazily yield each volume with its result, and report to `progress`."""

        def report(index: int, task: str, done: int, total: int, detail: str = "") -> None:
            progress(task, index * total + done, self.scan.volume_count * total, detail)

        problem = Problem(Measurement(self.first_volume, self.metadata), self.grid, self.options)
        results = reconstruct_series(problem, self.stages, self.volumes, self.model, report)
        kernel = get_kernel(self.first_volume, self.model)
        for volume, result in results:
            result = self.alignment.apply(result, kernel) if self.alignment else result
            if self.is_bounded:
                clipped = result.volume.clip_to_range_of(volume, include_zero=bool(self.alignment))
                result = replace(result, volume=clipped)
            yield volume, result


def make_plan(scan: Scan, model: Model, options: UpscaleOptions, exam: Exam = Exam()) -> Plan:  # noqa: B008
    """Plan how `model` upscales `scan` under `options`, with the other scans in `exam`.

    This reads one volume, does all registration, and logs each flag as a warning.
    """
    changes_slices = bool(options.voxel_size or exam.like)
    _validate_exam(scan, options, exam, changes_slices)
    axis = infer_slice_axis(scan, options.axis, prefer_coarsest=changes_slices)
    output_scan = adopt_geometry(scan, exam.like) if exam.like else scan
    keeps_grid = exam.like and not options.voxel_size
    order = 2 if exam.like else axis.value
    grid = output_scan.grid if keeps_grid else get_output_grid(output_scan, model, options, order)
    first_volume, volumes = find_first_nonzero(scan.read_volumes(axis.value))
    image_type, type_source = _infer_type(scan, first_volume, model, options)
    if image_type is ImageType.MIXED:
        raise SrzooError(
            f"{scan.name} is {image_type.value}, which are resampled differently. Split it into "
            "two files. If every volume is a phase, end its name in _ph."
        )
    first_volume = replace(first_volume, image_type=image_type)
    volumes = (replace(volume, image_type=image_type) for volume in volumes)
    _require_memory(scan, [grid], image_type, uses_network=False)

    metadata = Metadata(
        sources={"slice_axis": axis.reason, "image_type": type_source},
        image_type=image_type,
        slice_axis=axis.value,
    )
    alignment = Alignment.estimate(first_volume, scan.name, exam, grid) if exam.like else None
    problem = Problem(Measurement(first_volume, metadata), grid, options)
    if alignment:
        metadata = replace(metadata, motion=alignment.motion)
        if scan.nrrd_metadata:
            rotated = scan.nrrd_metadata.rotate_gradients(alignment.motion.matrix[:3, :3].T)
            output_scan = replace(output_scan, nrrd_metadata=rotated)
        grid = alignment.get_network_grid(first_volume.grid)
        problem = Problem(Measurement(first_volume, metadata), grid, options)
        if not any(find_network_steps(problem, model)):
            problem = problem._replace(grid=first_volume.grid)
    problem = estimate_metadata(add_slice_model(problem, scan, model), model, exam)
    stages, metadata = select_stages(problem, model), problem.measurement.metadata
    grid = problem.grid
    _require_original(scan, options, first_volume, stages)
    grids = [grid, *(stage.grid for stage in stages)]
    _require_memory(scan, grids, image_type, any(stage.model for stage in stages))
    if not scan.has_position:
        log.warning(
            "%s has neither a qform nor an sform, so it has no agreed position: viewers may show "
            "it and the result in different positions.",
            scan.name,
        )
    plan = Plan(
        scan, first_volume, volumes, grid, metadata, stages, model, options, output_scan, alignment
    )
    for flag in (flags := find_flags(plan)):
        log_flag(scan, flag)
    return replace(plan, metadata=replace(metadata, flags=tuple(flags)))


def log_flag(scan: Scan, flag: Flag) -> None:
    """Warn that `scan` has `flag`."""
    log.warning("%s is flagged %s: %s.", scan.name, flag.code, flag.reason)


def _validate_exam(scan: Scan, options: UpscaleOptions, exam: Exam, changes_slices: bool) -> None:
    needs_thinner_slices = {
        "--slice-thickness": options.slice_thickness,
        "--slice-profile": options.slice_profile,
        "--reference": exam.references,
    }
    for flag, value in needs_thinner_slices.items():
        if value and not changes_slices:
            raise SrzooError(f"{flag} is for making slices thinner. Add --voxel-size.")
    if exam.references or exam.like:
        require_position(scan)
        require_position(exam.like or scan)


def _require_original(
    scan: Scan, options: UpscaleOptions, volume: Volume, stages: list[Stage]
) -> None:
    """Refuse a scan that has been upscaled already. The networks take its voxels as measured."""
    members = [stage.model for stage in stages if stage.model]
    tool, _, job = scan.description.partition(" ")
    is_predicted = tool == "srzoo" and job.partition(" ")[0] not in (*BASELINES, "degrade")
    if is_predicted and any(member.is_for_scans for member in members):
        raise SrzooError(
            f"{scan.name} was made by a network of srzoo, and a second pass would be worse than a "
            "spline. Upscale the original in one step, or use --checkpoint spline."
        )
    spacing, thickness = volume.grid.voxel_size[2], options.slice_thickness or 0
    is_thinned = any(
        stage.grid.voxel_size[2] < spacing / SPACING_RANGE[0] + 1e-3 for stage in stages
    )
    if thickness > 2 * spacing and not is_thinned and volume.image_type is ImageType.INTENSITY:
        raise SrzooError(
            f"The slices of {scan.name} are {spacing:.3g} mm apart and get no thinner, so a "
            f"--slice-thickness of {thickness:.3g} mm would have no effect. If the file was "
            "resampled from thick slices, upscale those."
        )


def add_slice_model(problem: Problem, scan: Scan, model: Model) -> Problem:
    """Return `problem` with the slice thickness and profile of `scan`, if `model` needs them."""
    if not find_network_steps(problem, model)[1]:
        return problem
    (volume, metadata), options = problem.measurement, problem.options
    spacing = float(volume.grid.voxel_size[2])
    thickness, profile = infer_slice_model(
        scan, spacing, options.slice_thickness, options.slice_profile
    )
    sources = {"slice_thickness": thickness.reason, "slice_profile": profile.reason}
    slices = ThickSlices(thickness.value, spacing, volume.slice_axis, profile.value)
    metadata = replace(metadata, slices=slices, sources=metadata.sources | sources)
    return problem._replace(measurement=Measurement(volume, metadata))


def get_output_grid(scan: Scan, model: Model, options: UpscaleOptions, slice_axis: int) -> Grid:
    """Return the grid that `model` and `options` give `scan`, with `slice_axis` last."""
    grid, order = scan.grid, get_slices_last_order(slice_axis)
    if model.preprocessing.is_for_photos and not scan.may_be_photo:
        raise SrzooError(f"{scan.name} is not an 8-bit image, and this model is for photos.")
    if not options.voxel_size:
        return grid.transpose(order).scale_in_plane(model.scale)
    if not grid.in_mm:
        raise SrzooError(
            f"{scan.name} does not say how large its voxels are, which --voxel-size needs. Use "
            "--scale, a format with a voxel size such as NIfTI, or for an array spacing=."
        )
    if min(grid.shape) == 1:
        raise SrzooError(
            f"{scan.name} is a single slice, and --voxel-size needs a stack. Use --scale to "
            "enlarge within the slice."
        )
    sizes = grid.voxel_size.min() if options.voxel_size == "iso" else options.voxel_size
    with np.errstate(over="ignore"):
        count = np.maximum(1, grid.voxel_size * grid.shape / sizes).prod() * scan.volume_count
    if count > MAX_VOXEL_COUNT:
        raise SrzooError(
            f"At that --voxel-size, {scan.name} would have {count:.3g} voxels, more than the "
            "limit of 2^31. Choose a larger one."
        )
    return grid.with_voxel_size(sizes).transpose(order)


def _infer_type(
    scan: Scan, first: Volume, model: Model, options: UpscaleOptions
) -> Inferred[ImageType]:
    if options.labels is not None:
        return Inferred(ImageType.LABELS if options.labels else ImageType.INTENSITY, "as asked")
    if model.preprocessing.is_for_photos:  # A drawing's flat colours are not labels.
        return Inferred(ImageType.INTENSITY, "as a photo")
    return infer_image_type(
        scan, first.voxels, lambda: (each.voxels for each in scan.read_volumes(first.slice_axis))
    )


def _require_memory(
    scan: Scan, grids: list[Grid], image_type: ImageType, uses_network: bool
) -> None:
    # A spline peaks at 14 bytes per voxel or more, and a label map needs little but its result.
    interpolation_bytes = 14 if image_type is ImageType.INTENSITY else 1
    bytes_per_voxel = BYTES_PER_VOXEL if uses_network else interpolation_bytes
    require_memory(
        bytes_per_voxel * max(math.prod(grid.shape) for grid in grids),
        f"A volume of {format_shape(grids[0].shape)} from {scan.name}",
        "Choose larger voxels",
    )

"""Quality control without a ground truth: flags, a self-check, and a plan's metadata as a row."""

import math
import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import PurePath
from typing import TYPE_CHECKING

import numpy as np

from srzoo.estimation.artefacts import TISSUE_LEVEL, detect_artefacts
from srzoo.geometry import ImageType, Volume, format_shape, resample, to_float_voxels
from srzoo.inference.options import UpscaleOptions
from srzoo.inference.pipeline import reconstruct_volume
from srzoo.inference.problem import Flag, Measurement, Metadata, Problem, Reconstruction, SelfCheck
from srzoo.inference.references import Reference, to_finite_volume
from srzoo.inference.stages import MAX_SLICE_SPACING, MIN_NETWORK_RATIO, select_stages
from srzoo.operators import SPACING_RANGE, ThickSlices
from srzoo.progress import format_truncated_list, no_progress

if TYPE_CHECKING:
    from srzoo.inference.plan import Plan

type JsonValue = str | float | list[str] | list[float] | None

_SIDECAR_NAME = re.compile(r"from .*\.json", re.IGNORECASE | re.DOTALL)

VOXEL_SIZE_MARGIN = 1.5
"""The factor by which a pixel size may lie outside a model's training range without a flag."""
MAX_MOTION_DISTANCE = 10.0
"""In mm."""
MAX_MOTION_ANGLE = 10.0
"""In degrees."""
HARMLESS_EXCLUSIONS = (
    "the others have more detail across the slices",
    "the slices get no thinner",
    " takes none",
    *(f"it is {image_type.value}" for image_type in ImageType),
)
"""The suffixes of the reasons in `Metadata.excluded_references` that are no failed registration."""
SELF_CHECK_SHAPE = (64, 64, 15)
"""The largest crop. With 8 of its slices visible, the network gets at most 64³ voxels."""
MIN_SELF_CHECK_SLICES = 7
NOT_REQUESTED = "no report was requested"


def find_flags(plan: Plan) -> list[Flag]:
    """Return the flags of `plan` that need no network pass. Of a series, one volume is tested."""
    return [*_flag_artefacts(plan.first_volume), *_flag_registration(plan), *_flag_voxel_size(plan)]


def _flag_artefacts(volume: Volume) -> Iterator[Flag]:
    if volume.image_type is not ImageType.INTENSITY or not volume.grid.in_mm:
        return
    dark_slices, motion = detect_artefacts(to_float_voxels(volume.voxels), volume.grid)
    if dark_slices:
        subject = "slices {} are" if len(dark_slices) > 1 else "slice {} is"
        yield Flag(
            "dark_slice",
            f"{subject.format(format_truncated_list(dark_slices))} dark or missing "
            f"(axis {volume.slice_axis}, counted from 0)",
        )
    if motion:
        yield Flag("slice_motion", f"adjacent slices are displaced by about {motion:.1f} mm")


def _flag_registration(plan: Plan) -> Iterator[Flag]:
    metadata = plan.metadata
    for name, reason in metadata.excluded_references.items():
        if not reason.endswith(HARMLESS_EXCLUSIONS):
            message = f"reference {PurePath(name).name} could not be registered: {reason}"
            yield Flag("poor_registration", message)
    motions = [(f"reference {PurePath(x.name).name}", x.motion) for x in metadata.references]
    for name, motion in [*motions, ("the grid of --like", metadata.motion)]:
        if motion and (motion.distance > MAX_MOTION_DISTANCE or motion.angle > MAX_MOTION_ANGLE):
            yield Flag(
                "poor_registration",
                f"registration moved {name} by {motion}, more than {MAX_MOTION_DISTANCE:g} mm or "
                f"{MAX_MOTION_ANGLE:g}°",
            )


def _flag_voxel_size(plan: Plan) -> Iterator[Flag]:
    for stage in plan.stages:
        if stage.grid.in_mm and stage.model and (trained := stage.model.card.voxel_sizes):
            sizes, finest, coarsest = stage.grid.voxel_size[:2], min(trained), max(trained)
            if min(sizes) * VOXEL_SIZE_MARGIN < finest or max(sizes) > coarsest * VOXEL_SIZE_MARGIN:
                yield Flag(
                    "voxel_size",
                    f"the network makes pixels of {format_shape(sizes)} mm, and was trained on "
                    f"{finest:.2f} to {coarsest:.2f} mm",
                )
    volume = plan.first_volume
    target = plan.alignment.get_network_grid(volume.grid) if plan.alignment else plan.grid
    spacing = volume.grid.voxel_size[2]
    is_thinned = spacing / target.voxel_size[2] >= MIN_NETWORK_RATIO
    needs_network = volume.image_type is ImageType.INTENSITY and not plan.model.kernel
    if needs_network and is_thinned and spacing > MAX_SLICE_SPACING:
        yield Flag(
            "voxel_size",
            f"the slices are {spacing:.3g} mm apart, more than the network's limit of "
            f"{MAX_SLICE_SPACING:g} mm, so they are only interpolated",
        )


def get_self_check_skip_reason(plan: Plan) -> str | None:
    """Return why `run_self_check` gives None for `plan`, or None if it gives a result."""
    if not plan.metadata.slices:
        return "no network makes the slices thinner"
    if (spacing := 2 * plan.metadata.slices.spacing) > MAX_SLICE_SPACING:
        return (
            f"twice the slice spacing is {spacing:.3g} mm, more than the network's limit of "
            f"{MAX_SLICE_SPACING:g} mm"
        )
    if (count := _crop_padding(plan.first_volume).grid.shape[2]) < MIN_SELF_CHECK_SLICES:
        return f"it needs {MIN_SELF_CHECK_SLICES} slices, and the stack has {count}"
    return None


def run_self_check(plan: Plan) -> SelfCheck | None:
    """Hide every other slice of a central crop of the stack in `plan`, and score their prediction.

    Returns None where `get_self_check_skip_reason` gives a reason. Of a series, one volume is used.
    """
    if get_self_check_skip_reason(plan) or not (slices := plan.metadata.slices):
        return None
    stack = to_finite_volume(_crop_padding(plan.first_volume))
    grid = stack.grid.with_voxel_size([*plan.grid.voxel_size[:2], slices.spacing])
    crop = _crop_centre(stack.with_voxels(resample(stack.voxels, stack.grid, grid, "spline"), grid))
    voxels, hidden = crop.voxels[..., ::2], crop.voxels[..., 1::2]
    spacing, pixel_size = 2 * slices.spacing, grid.voxel_size[:2]
    visible_grid = crop.grid.with_voxel_size([*pixel_size, spacing], voxels.shape)
    step = np.clip(pixel_size.min(), spacing / SPACING_RANGE[1], slices.spacing)
    visible, thin_grid = crop.with_voxels(voxels, visible_grid), visible_grid.resize_axis(2, step)
    acquisition = ThickSlices(slices.thickness, spacing, slices.axis, slices.profile)
    # Slices are centred on the grid, so one slice fewer gives the positions of the hidden ones.
    operator = acquisition.make_operator(thin_grid, hidden.shape[2])

    def compute_error_db(thin: np.ndarray) -> float:
        error = np.square(operator.forward(thin) - hidden, dtype=np.float64).mean()
        return 10 * math.log10(error + np.finfo(np.float64).tiny)

    def measure_gain(references: tuple[Reference, ...]) -> float:
        metadata = Metadata(acquisition, references=references)
        problem = Problem(Measurement(visible, metadata), thin_grid, UpscaleOptions())
        stages, start = select_stages(problem, plan.model), Reconstruction(visible, metadata)
        result = reconstruct_volume(stages, start, plan.model, no_progress)
        return spline_error_db - compute_error_db(result.volume.voxels)

    spline_error_db = compute_error_db(resample(voxels, visible_grid, thin_grid, "spline"))
    references = plan.metadata.references
    return SelfCheck(measure_gain(()), measure_gain(references) if references else None)


def add_self_check(plan: Plan) -> Plan:
    """Return `plan` with the result of `run_self_check`, and any flag of it, in its metadata."""
    check = run_self_check(plan)
    flags = (*plan.metadata.flags, *filter(None, [check and check.flag]))
    return replace(plan, metadata=replace(plan.metadata, self_check=check, flags=flags))


def _crop_padding(volume: Volume) -> Volume:
    """Return `volume` without the constant or missing slices at its ends."""
    voxels = to_float_voxels(volume.voxels)
    indices = np.flatnonzero(np.fmax.reduce(voxels, (0, 1)) > np.fmin.reduce(voxels, (0, 1)))
    start, stop = (indices[0], indices[-1] + 1) if indices.size else (0, 0)
    return volume.crop(np.s_[:, :, start:stop])


def _crop_centre(volume: Volume) -> Volume:
    """Return the most central crop of `volume` that is rich in tissue, with an odd slice count."""
    low, high = np.percentile(volume.voxels[::2, ::2], [2, 99])
    counts = is_tissue = volume.voxels > low + TISSUE_LEVEL * (high - low)
    shape = np.minimum(SELF_CHECK_SHAPE, is_tissue.shape)
    shape[2] -= 1 - shape[2] % 2
    for length in shape:  # The tissue in each possible crop. The axes rotate once in all.
        sums = np.cumulative_sum(counts, axis=0, dtype=np.int32, include_initial=True)
        counts = np.moveaxis(sums[length:] - sums[:-length], 0, 2)
    starts = np.argwhere(counts >= 0.9 * counts.max())
    offsets = (starts - np.subtract(is_tissue.shape, shape) / 2) * volume.grid.voxel_size
    start = starts[np.square(offsets).sum(axis=1).argmin()]
    return volume.crop([*map(slice, start, start + shape, strict=True)])


def describe_metadata(plan: Plan) -> dict[str, JsonValue]:
    """Return the flags of `plan` and all that it assumed or estimated.

    Every plan has the same keys. A value is None where it was not needed. The lists for flags are
    parallel, as are those for references.
    """
    volume, metadata = plan.first_volume, plan.metadata
    # A sidecar has its input's name, which must not reach an output that the user has renamed.
    sources = {k: _SIDECAR_NAME.sub("from a sidecar", v) for k, v in metadata.sources.items()}
    slices, kspace_filter, motion = metadata.slices, metadata.kspace_filter, metadata.motion
    motions = [x.motion for x in metadata.references if x.motion]
    excluded = metadata.excluded_references
    check = metadata.self_check
    gains = (check.gain, *check) if check else (None, None, None)
    gain, without_references, with_references = (x and round(x, 2) for x in gains)
    return {
        "flags": [flag.code for flag in metadata.flags],
        "flag_reasons": [flag.reason for flag in metadata.flags],
        "holdout_gain_db": gain,
        "holdout_gain_without_references_db": without_references,
        "holdout_gain_with_references_db": with_references,
        "holdout_skip_reason": (
            None if check else get_self_check_skip_reason(plan) or NOT_REQUESTED
        ),
        "model": plan.model.name,
        "image_type": volume.image_type.name.lower(),
        "image_type_source": sources["image_type"],
        "slice_axis": int(volume.slice_axis),
        "slice_axis_source": sources["slice_axis"],
        "slice_spacing_mm": _round_value(volume.grid.voxel_size[2]) if volume.grid.in_mm else None,
        "slice_thickness_mm": _round_value(slices.thickness) if slices else None,
        "slice_thickness_source": sources.get("slice_thickness"),
        "slice_profile": slices.profile if slices else None,
        "slice_profile_source": sources.get("slice_profile"),
        "stripe_strength": _round_value(metadata.stripes.strength) if metadata.stripes else None,
        "kspace_sampled_fractions": (
            [*map(_round_value, kspace_filter.sampled_fractions)] if kspace_filter else None
        ),
        "kspace_radius": (
            _round_value(kspace_filter.radius)
            if kspace_filter and math.isfinite(kspace_filter.radius)
            else None
        ),
        "kspace_taper": _round_value(kspace_filter.taper) if kspace_filter else None,
        "kspace_confidence": _round_value(kspace_filter.confidence) if kspace_filter else None,
        "references": [PurePath(x.name).name for x in metadata.references],
        "reference_motions_mm": [_round_value(x.distance) for x in motions],
        "reference_motions_degrees": [_round_value(x.angle) for x in motions],
        "excluded_references": [PurePath(name).name for name in excluded],
        "excluded_reference_reasons": [*excluded.values()],
        "like_motion_mm": _round_value(motion.distance) if motion else None,
        "like_motion_degrees": _round_value(motion.angle) if motion else None,
    }


def _round_value(value: float) -> float:
    return round(float(value), 4)

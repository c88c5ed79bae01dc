"""From a `Problem` to its `Reconstruction`: estimating its metadata, and running its stages.

Validation, evaluation, upscaling and the pure function all use these, so they cannot disagree.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from srzoo.errors import SrzooError
from srzoo.estimation.filter_estimation import estimate_kspace_filter
from srzoo.estimation.stripes import estimate_stripes
from srzoo.geometry import (
    Array,
    ImageType,
    Volume,
    resample,
    to_float_voxels,
)
from srzoo.geometry.labels import resample_nearest
from srzoo.inference.background import fill_empty_slices, find_background_value, resample_background
from srzoo.inference.in_plane import KSPACE_DEGRADATIONS
from srzoo.inference.problem import Measurement, Problem, Reconstruction, Stage
from srzoo.inference.references import Exam, select_references, to_finite_volume
from srzoo.inference.stages import find_network_steps, run_stages
from srzoo.operators import fill_missing
from srzoo.operators.intensity import remove_offset_and_outliers
from srzoo.progress import Progress
from srzoo.runtime.devices import move_to_accelerator

if TYPE_CHECKING:
    from srzoo.inference.model import Model


def estimate_metadata(problem: Problem, model: Model, exam: Exam) -> Problem:
    """Return `problem` with what `model` needs estimated from its voxels and from `exam`."""
    volume, metadata = problem.measurement
    in_plane, through_plane = find_network_steps(problem, model)
    finite = _condition_volume(volume) if in_plane or through_plane else volume
    if in_plane and model.degradation in KSPACE_DEGRADATIONS and model.is_for_scans:
        metadata = replace(metadata, kspace_filter=estimate_kspace_filter(finite.voxels))
    if (
        through_plane and not problem.options.keep_stripes
    ):  # Thinning the slices would sharpen their stripes.
        metadata = replace(metadata, stripes=estimate_stripes(finite.voxels, volume.grid))
    if exam.references and through_plane and model.reference_slots:
        selected, reasons = select_references(exam, finite, problem.grid, model.reference_slots)
        metadata = replace(metadata, references=selected, excluded_references=reasons)
    elif exam.references and volume.image_type is ImageType.INTENSITY:
        reason = (
            "the slices get no thinner" if model.reference_slots else f"{model.name} takes none"
        )
        if exam.is_strict and not model.reference_slots:
            raise SrzooError(f"{model.name} takes no references. Use --checkpoint mri.")
        reasons = {reference.name: reason for reference in exam.references}
        metadata = replace(metadata, excluded_references=reasons)
    return problem._replace(measurement=Measurement(volume, metadata))


def _condition_volume(volume: Volume) -> Volume:
    volume = to_finite_volume(volume)
    return volume.with_voxels(_condition_voxels(volume.voxels, has_padding=True).inliers)


class _Conditioned(NamedTuple):
    inliers: Array
    offset: Array
    excess: Array
    background_value: Array


def _condition_voxels(voxels: Array, has_padding: bool) -> _Conditioned:
    """Separate what a network must not see: an offset, outliers and, if asked, empty slices."""
    background_value = find_background_value(voxels)
    filled = fill_empty_slices(voxels, voxels == background_value) if has_padding else voxels
    return _Conditioned(*remove_offset_and_outliers(filled), background_value)


def apply_stages(
    stages: Sequence[Stage], start: Reconstruction, model: Model, progress: Progress
) -> Reconstruction:
    """Apply `stages` of `model` to the finite float32 volume in `start`.

    This is pure, and takes NumPy or JAX voxels. It reports to `progress`.
    """
    volume, xp = start.volume, start.volume.voxels.__array_namespace__()
    if not (stages and model.is_for_scans and volume.image_type is ImageType.INTENSITY):
        return run_stages(stages, start, model, progress)
    source, target = volume.grid, stages[-1].grid
    conditioned = _condition_voxels(volume.voxels, 2 in target.get_changed_axes(source))
    if not model.removes_offset:
        conditioned = conditioned._replace(
            inliers=conditioned.inliers + conditioned.offset, offset=0
        )
    result = run_stages(stages, start.with_voxels(conditioned.inliers), model, progress)
    voxels = result.volume.voxels + conditioned.offset
    if xp is not np or conditioned.excess.any():
        voxels += resample(conditioned.excess, source, target, "linear")
    is_background = resample_background(
        volume.voxels == conditioned.background_value, source, target
    )
    return result.with_voxels(xp.where(is_background, conditioned.background_value, voxels))


def reconstruct_volume(
    stages: Sequence[Stage], start: Reconstruction, model: Model, progress: Progress
) -> Reconstruction:
    """Like `apply_stages`, for a host volume of any data type. Missing voxels stay NaN."""
    volume, grid = start.volume, stages[-1].grid if stages else start.volume.grid
    if volume.image_type.kernel == "nearest":
        voxels = volume.voxels  # Labels keep their data type, since float32 would merge large ones.
        is_real = voxels.dtype.kind in "iuf"
        voxels = (
            voxels.astype(voxels.dtype.newbyteorder("=")) if is_real else to_float_voxels(voxels)
        )
        return start.with_voxels(resample_nearest(volume.with_voxels(voxels), grid), grid)

    voxels, missing = fill_missing(to_float_voxels(volume.voxels))
    has_network = any(stage.model for stage in stages)
    voxels = move_to_accelerator(voxels) if has_network else voxels.copy("K")
    result = apply_stages(stages, start.with_voxels(voxels), model, progress)
    is_missing = missing is not None and resample(missing, volume.grid, grid, "nearest")

    def move_to_host(output: Volume) -> Volume:
        voxels = np.require(output.voxels, requirements="W")
        voxels[is_missing] = np.nan
        return output.with_voxels(voxels)

    error_map = result.error_map and move_to_host(result.error_map)
    return Reconstruction(move_to_host(result.volume), result.metadata, error_map)


def reconstruct_series(
    problem: Problem,
    stages: Sequence[Stage],
    volumes: Iterable[Volume],
    model: Model,
    report: Callable[..., None],
) -> Iterator[tuple[Volume, Reconstruction]]:
    """Yield each of `volumes` with its result from `stages` and `model`.

    They share the metadata of `problem`, and what the first one adds to it, but each has its own
    stripes. `report` is a `Progress` that takes the volume's index first.
    """
    first, metadata = problem.measurement
    has_stripes = find_network_steps(problem, model)[1] and not problem.options.keep_stripes
    for index, volume in enumerate(volumes):
        if has_stripes and (index or volume.voxels is not first.voxels):
            stripes = estimate_stripes(_condition_volume(volume).voxels, volume.grid)
            metadata = replace(metadata, stripes=stripes)
        start = Reconstruction(volume, metadata)
        result = reconstruct_volume(stages, start, model, partial(report, index))
        metadata = result.metadata
        yield volume, result

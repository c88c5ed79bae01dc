"""Choosing the stages that take a `Problem` to its grid."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from srzoo.errors import SrzooError
from srzoo.geometry import Grid, ImageType, Kernel, Volume, format_shape, resample
from srzoo.inference.in_plane import InPlaneStep
from srzoo.inference.problem import Problem, Reconstruction, Stage
from srzoo.inference.through_plane import MAX_AXIS_LENGTH, ThroughPlaneStep
from srzoo.operators import SPACING_RANGE, KSpaceFilter
from srzoo.progress import Progress

if TYPE_CHECKING:
    from srzoo.inference.model import Model

MIN_NETWORK_RATIO = SPACING_RANGE[0] - 1e-3
"""An axis that gets finer by less than this ratio is interpolated."""
MAX_SLICE_SPACING = 14.0
"""In mm. Slices further apart are far outside the networks' training, and are interpolated."""
SIGNED_UNDERSHOOT = 10
"""A result's lower limit in multiples of its input's negative minimum, unless the offset has been
removed. It recedes continuously from a magnitude's limit of zero to none for a signed image."""


def find_network_steps(problem: Problem, model: Model) -> tuple[bool, bool]:
    """Return whether `problem` needs the in-plane and the through-plane network of `model`."""
    volume = problem.measurement.volume
    if model.kernel or volume.image_type is not ImageType.INTENSITY:
        return False, False
    is_finer = volume.grid.voxel_size / problem.grid.voxel_size >= MIN_NETWORK_RATIO
    is_finer[2] &= volume.grid.voxel_size[2] <= MAX_SLICE_SPACING
    return bool(is_finer[:2].any()) or problem.options.denoise, bool(is_finer[2])


def get_kernel(volume: Volume, model: Model) -> Kernel:
    """Return the kernel that interpolates `volume` where `model` runs no network on it."""
    is_intensity = volume.image_type is ImageType.INTENSITY
    return model.kernel if is_intensity and model.kernel else volume.image_type.kernel


def select_stages(problem: Problem, model: Model) -> list[Stage]:
    """Return the stages that solve `problem` with `model`: downsample, in-plane, through-plane."""
    (volume, metadata), target, options = problem
    if model.kernel or volume.image_type is not ImageType.INTENSITY:
        return [_make_interpolation(target, get_kernel(volume, model))]
    source, (in_plane, through_plane) = volume.grid, find_network_steps(problem, model)
    ratios = source.voxel_size / target.voxel_size
    # Noise is told from anatomy in the slices as they were measured, so denoising comes first.
    coarse = source if options.denoise else source.merge_axes(target, ratios <= 1)
    pixels = coarse.merge_axes(target, [True, True, not through_plane])
    # What a network adds beyond the new pixels' Nyquist limit is too faint to alias.
    to_pixels = _make_interpolation(pixels, "spline", options.denoise and min(ratios) < 1)

    def select_in_plane(kspace_filter: KSpaceFilter | None) -> list[Stage]:
        is_filtered = bool(kspace_filter) and not options.denoise
        if in_plane and (member := model.get_in_plane_model(max(ratios[:2]), is_filtered)):
            grid = coarse.scale_in_plane(member.scale)
            return [
                Stage(grid, InPlaneStep(grid, member, options, kspace_filter), member),
                to_pixels,
            ]
        if in_plane and not through_plane:
            raise SrzooError(
                f"{model.name} is a through-plane model, and cannot enlarge within slices. Give a "
                "--voxel-size with thinner slices, or use --checkpoint mri."
            )
        return [to_pixels]

    stages = select_in_plane(kspace_filter := metadata.kspace_filter)
    if kspace_filter and kspace_filter.confidence < 1:
        stages = [_blend_stages(select_in_plane(None), stages, kspace_filter.confidence, model)]
    stages = [_make_interpolation(coarse, "spline"), *stages]
    stages += [_make_through_plane_stage(problem, model)] if through_plane else []
    inputs = [source, *(stage.grid for stage in stages)]
    stages = [
        s for s, old in zip(stages, inputs, strict=False) if s.model or s.grid.get_changed_axes(old)
    ]
    return [Stage(source, _remove_stripes), *stages] if through_plane else stages


def run_stages(
    stages: Sequence[Stage], current: Reconstruction, model: Model, progress: Progress
) -> Reconstruction:
    """Apply `stages` to `current`, with an intensity held to the limits of `model` after each."""
    volume = current.volume
    minimum, maximum = model.preprocessing.get_limits(volume.voxels)
    minimum *= 1 if model.removes_offset else SIGNED_UNDERSHOOT
    for stage in stages:
        current = stage.apply(current, progress)
        if volume.image_type is ImageType.INTENSITY:
            current = current.with_voxels(current.volume.voxels.clip(minimum, maximum))
    return current


def _blend_stages(first: list[Stage], second: list[Stage], weight: float, model: Model) -> Stage:
    """Mix two ways to one grid, with `weight` on the `second`, so that no choice is abrupt."""

    def blend(current: Reconstruction, progress: Progress) -> Reconstruction:
        a, b = (run_stages(stages, current, model, progress) for stages in (first, second))
        return b.with_voxels((1 - weight) * a.volume.voxels + weight * b.volume.voxels)

    return Stage(second[-1].grid, blend, second[0].model)


def _make_through_plane_stage(problem: Problem, model: Model) -> Stage:
    metadata, target = problem.measurement.metadata, problem.grid
    slices = metadata.slices
    assert slices
    if not (member := model.get_through_plane_model()):
        raise SrzooError(
            f"{model.name} works within slices, and cannot make those of {slices.spacing:.3g} mm "
            f"into {target.voxel_size[2]:.3g} mm. Use --checkpoint mri or spline, or a model that "
            "was trained with --degradation slices."
        )
    is_ensemble = bool(problem.options.ensemble)
    step = ThroughPlaneStep(target, member, slices, metadata.references, is_ensemble)
    if max(target.shape[2], step.working_grid.shape[2]) > MAX_AXIS_LENGTH:
        raise SrzooError(
            f"A volume of {format_shape(target.shape)} exceeds the limit of {MAX_AXIS_LENGTH} "
            "voxels along the slice axis. Choose a larger --voxel-size, or split the scan."
        )
    return Stage(target, step, member)


def _make_interpolation(grid: Grid, kernel: Kernel, antialias: bool = True) -> Stage:
    def interpolate(current: Reconstruction, _: Progress) -> Reconstruction:
        voxels, source = current.volume.voxels, current.volume.grid
        return current.with_voxels(
            resample(voxels, source, grid, kernel, antialias=antialias), grid
        )

    return Stage(grid, interpolate)


def _remove_stripes(current: Reconstruction, _: Progress) -> Reconstruction:
    stripes, volume = current.metadata.stripes, current.volume
    return current.with_voxels(stripes.remove(volume.voxels, volume.grid)) if stripes else current

"""A plan in words, for the terminal."""

import math

from srzoo.geometry import Grid, ImageType, format_shape
from srzoo.inference.in_plane import KSPACE_DEGRADATIONS
from srzoo.inference.plan import Plan
from srzoo.operators import KSpaceFilter


def describe_plan(plan: Plan) -> str:
    """Return what `plan` inferred of its scan, and the source of each fact."""
    volume, metadata, sources = plan.first_volume, plan.metadata, plan.metadata.sources
    parts = [
        f"slice axis {volume.slice_axis} ({sources['slice_axis']})",
        f"{volume.image_type.value} ({sources['image_type']})",
    ]
    if volume.image_type is not ImageType.INTENSITY:
        is_nearest = volume.image_type.kernel == "nearest"
        parts.append(f"so by {'nearest neighbour' if is_nearest else 'linear interpolation'}")
    parts += ["clipped to the input's range, in case it is a map"] * plan.is_bounded
    if slices := metadata.slices:
        parts.append(f"slices {slices.thickness:.3g} mm thick ({sources['slice_thickness']})")
        parts.append(f"{slices.profile} profile ({sources['slice_profile']})")
    if metadata.stripes:
        parts.append(f"stripes of ±{metadata.stripes.strength:.1%} from slice to slice evened out")
    parts += [f"reference {x.name} (moved by {x.motion})" for x in metadata.references]
    parts += [f"{name} not used ({why})" for name, why in metadata.excluded_references.items()]
    parts += [f"aligned by a motion of {metadata.motion}"] if metadata.motion else []
    degradations = [stage.model.degradation for stage in plan.stages if stage.model]
    if set(degradations) & set(KSPACE_DEGRADATIONS):
        parts.append(_describe_filter(volume.grid, metadata.kspace_filter))
    is_intensity = volume.image_type is ImageType.INTENSITY
    if plan.options.voxel_size and is_intensity and not plan.model.kernel:
        is_finer = volume.grid.voxel_size > 1.001 * plan.grid.voxel_size
        is_interpolated = {
            "within": is_finer[:2].any() and not set(degradations) - {"slices"},
            "between": is_finer[2] and "slices" not in degradations,
        }
        parts += [f"only interpolated {k} the slices" for k, v in is_interpolated.items() if v]
    return ", ".join(parts)


def _describe_filter(grid: Grid, kspace_filter: KSpaceFilter | None) -> str:
    if not kspace_filter:
        return "k-space measured in full"
    fractions, taper = kspace_filter.sampled_fractions, kspace_filter.taper
    parts = [f"k-space measured to {fractions[0]:.0%}×{fractions[1]:.0%}"]
    parts += [f"(pixels of {format_shape(grid.voxel_size[:2] / fractions)} mm)"] * grid.in_mm
    parts += ["without its corners"] * (kspace_filter.radius < math.hypot(*fractions))
    parts += [f"and tapered by {taper:.0%}"] * bool(taper)
    confidence = kspace_filter.confidence
    return " ".join(parts + [f"(with a confidence of {confidence:.0%})"] * (confidence < 1))

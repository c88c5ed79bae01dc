"""The whole pipeline as a pure JAX function from an array to an array."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp
import numpy as np

from srzoo.errors import SrzooError
from srzoo.estimation.slice_axis import infer_slice_axis
from srzoo.inference.options import UpscaleOptions
from srzoo.inference.pipeline import apply_stages
from srzoo.inference.plan import add_slice_model, get_output_grid
from srzoo.inference.problem import Measurement, Metadata, Problem, Reconstruction
from srzoo.inference.stages import select_stages
from srzoo.io.reading import to_scan
from srzoo.operators.kspace import KSpaceWeighting
from srzoo.operators.kspace_filter import invert_gains
from srzoo.progress import no_progress

if TYPE_CHECKING:
    from srzoo.inference.model import Model


def build_upscale_function(
    model: Model,
    shape: tuple[int, ...],
    spacing: Sequence[float] | None,
    options: UpscaleOptions,
    metadata: Metadata,
) -> Callable[[jax.Array], jax.Array]:
    """Return the jitted pipeline of `model` for arrays of `shape` and `spacing` in mm.

    Nothing is estimated from the voxels: `options` and `metadata` say it all.
    """
    if len(shape) not in (2, 3) or min(shape) < 1:
        raise SrzooError(
            f"shape must be (height, width) or (height, width, slices), not {shape}. For a series "
            "or a batch, apply jax.vmap to the function."
        )
    scan = to_scan(np.broadcast_to(np.float32(0), shape), options.axis, spacing)
    axis = infer_slice_axis(scan, options.axis, prefer_coarsest=bool(options.voxel_size)).value
    volume, grid = next(scan.read_volumes(axis)), get_output_grid(scan, model, options, axis)
    if metadata.references or metadata.motion:
        raise SrzooError("This function takes one array, so `metadata` must be of one scan alone.")
    if metadata.kspace_filter and not metadata.kspace_weighting:
        size = np.minimum(volume.grid.shape, grid.shape)[:2]
        gains = metadata.kspace_filter.get_gain_map(tuple(size))
        metadata = replace(metadata, kspace_weighting=KSpaceWeighting(gains, invert_gains(gains)))
    problem = Problem(Measurement(volume, metadata), grid, options)
    problem = problem if metadata.slices else add_slice_model(problem, scan, model)
    stages, template = select_stages(problem, model), volume.to_file_orientation()

    @jax.jit
    def upscale(array: jax.Array) -> jax.Array:
        if array.shape != shape:
            raise SrzooError(f"This function takes an array of {shape}, not {array.shape}.")
        voxels = (jnp.abs(array) if jnp.iscomplexobj(array) else array).astype(jnp.float32)
        volume = replace(template, voxels=jnp.atleast_3d(voxels)).with_slice_axis(axis)
        start = Reconstruction(volume, problem.measurement.metadata)
        result = apply_stages(stages, start, model, no_progress).volume.to_file_orientation()
        return result.voxels.reshape(scan.get_shape_on(result.grid))

    return upscale

"""The input features of a through-plane network, from its stack and from reference scans."""

from collections.abc import Sequence

import numpy as np

from srzoo.geometry import (
    Array,
    apply_matrix,
    mirror_indices,
    pad_to_size,
    pixel_shuffle,
    pixel_unshuffle,
)
from srzoo.geometry.arrays import make_gaussian_matrix
from srzoo.operators import SliceSelection

FEATURE_COUNT = 4
"""The initial estimate, its uncertainty, and its differences to the two adjacent planes."""

REFERENCE_FEATURE_COUNT = 7
"""Those of `compute_reference_features`, and the first one's differences to the adjacent planes."""

HIGH_PASS_SIGMA = 2.0
WINDOW_SIGMAS = (3.0, 8.0)
"""In voxels: the local and the regional window in which a reference is regressed on the stack."""
CONFLICT_SIGMA, CONFLICT_RATIO = 1.5, 2.0
"""A reference's detail is halved where its squared misfit to the slices, in a window of this many
voxels, is this many times the regional one. There it shows what the stack does not."""
PEAK_RATIO = 1.3
"""Where its contrast is the stack's inverse, a reference is clipped at this many regional means."""
NOISE_VARIANCE = 1e-4
"""In squared normalised intensity. It keeps the regression from fitting flat regions."""


def build_input_features(planes: Array, posterior_std: Array, scale: int) -> Array:
    """Return a network's input, with the features of `scale`×`scale` voxels in each pixel.

    Args:
        planes: (batch, slice axis, in-plane axis, 3): the initial estimate of the plane to refine,
            between its two adjacent planes.
        posterior_std: (batch, slice axis): the estimate's uncertainty, which locates the slices.
        scale: The network's.
    """
    xp = planes.__array_namespace__()
    previous, estimate, following = (planes[..., index] for index in range(3))
    uncertainty = xp.abs(estimate) * posterior_std[..., None]
    features = [estimate, uncertainty, previous - estimate, following - estimate]
    return pixel_unshuffle(xp.stack(features, axis=-1), scale)


def extract_initial_estimate(features: Array, scale: int) -> Array:
    """Return the full-size initial estimate in the `features` of a network of `scale`."""
    return pixel_shuffle(features[..., : FEATURE_COUNT * scale**2 : FEATURE_COUNT], scale)


def gather_plane_features(
    estimate: Array,
    posterior_std: np.ndarray,
    references: Sequence[Sequence[Array] | None],
    indices: np.ndarray,
    step: int,
    scale: int,
) -> Array:
    """Return a network's input for some planes of a volume, padded to a multiple of `scale`.

    Args:
        estimate: (planes, slice axis, in-plane axis): the initial estimate.
        posterior_std: (slice axis,): its uncertainty.
        references: For each of the network's slots, `compute_reference_features` in the layout of
            `estimate`, or None if the slot is empty.
        indices: The planes to refine.
        step: The distance to the adjacent planes: 1, or 0 where they are too far apart to be used.
        scale: The network's.
    """
    xp, (count, height, width) = estimate.__array_namespace__(), estimate.shape
    before, after = (mirror_indices(indices + offset, count) for offset in (-step, step))
    size = [n + -n % scale for n in (height, width)]

    def stack(planes: Sequence[Array]) -> Array:
        return pad_to_size(xp.stack(planes, axis=-1), size)

    planes = stack([estimate[before], estimate[indices], estimate[after]])
    std = posterior_std[mirror_indices(np.arange(size[0]), height)]
    inputs = [build_input_features(planes, std[None], scale)]
    for volumes in references:
        if volumes is None:
            shape = (*inputs[0].shape[:3], REFERENCE_FEATURE_COUNT * scale**2)
            inputs.append(xp.zeros(shape, estimate.dtype))
        else:
            features = [volume[indices] for volume in volumes]
            features += [volumes[0][adjacent] - features[0] for adjacent in (before, after)]
            inputs.append(pixel_unshuffle(stack(features), scale))
    return xp.concatenate(inputs, axis=-1) if references else inputs[0]


def compute_reference_features(
    low_res: Array,
    reference: Array,
    coverage: Array,
    operator: SliceSelection,
    is_inference: bool = False,
) -> list[Array]:
    """Return five volumes that tell a network what a reference has between the stack's slices.

    The detail is the part of the reference that those slices could not have measured. The volumes
    are: the detail in the stack's contrast, by local regression; the same by regional regression,
    times its R²; the detail itself; the rest of the reference; and the local regression's residual.

    Args:
        low_res: (height, width, slices): the normalised stack.
        reference: (height, width, depth): the normalised reference, registered to the fine grid.
        coverage: Like `reference`: true where the reference has data.
        operator: The stack's slices on that grid.
        is_inference: Whether to attenuate the detail that the stack may not share.
    """
    forward, inverse = operator.forward_matrix, operator.pseudo_inverse_matrix
    measured, coverage = operator.forward(reference), coverage.astype(np.float32)
    projected = operator.pseudo_inverse(measured)
    detail, weights = (reference - projected) * coverage, operator.forward(coverage).clip(0, 1)

    # The regression runs on slices, of which there are several times fewer than fine voxels.
    def smooth(slices: Array, sigma: float, matrix: np.ndarray) -> Array:
        for axis in (0, 1):
            slices = apply_matrix(make_gaussian_matrix(slices.shape[axis], sigma), slices, axis)
        return apply_matrix(matrix, slices, 2)

    low_pass = forward @ make_gaussian_matrix(len(inverse), HIGH_PASS_SIGMA) @ inverse
    y, x = (each - smooth(each, HIGH_PASS_SIGMA, low_pass) for each in (low_res, measured))

    def average(product: Array, sigma: float) -> Array:
        window = make_gaussian_matrix(len(inverse), sigma) @ forward.T.clip(0) + np.float32(1e-12)
        return smooth(product * weights, sigma, window / window.sum(axis=1, keepdims=True))

    local, regional = WINDOW_SIGMAS
    slope = average(x * y, local) / (average(x * x, local) + NOISE_VARIANCE)
    covariance = average(x * y, regional)
    regional_slope = covariance / (average(x * x, regional) + NOISE_VARIANCE)
    r_squared = regional_slope * covariance / (average(y * y, regional) + NOISE_VARIANCE)
    residual = operator.pseudo_inverse(y) - slope * operator.pseudo_inverse(x)
    if is_inference:  # In training, a network would learn to undo this.
        # In an inverse contrast, an enhancing vessel would become a black dot.
        mean = average(measured, regional) / (average(weights**0, regional) + NOISE_VARIANCE)
        peaks = (reference - PEAK_RATIO * mean).clip(0) * (-10 * regional_slope).clip(0, 1)
        detail -= (peaks - operator.pseudo_inverse(operator.forward(peaks))) * coverage
        misfit = (y - operator.forward(regional_slope) * x) ** 2
        excess = average(misfit, CONFLICT_SIGMA) / (average(misfit, regional) + NOISE_VARIANCE)
        detail /= 1 + (excess / CONFLICT_RATIO) ** 4
    transferred = [slope * detail, r_squared * regional_slope * detail]
    return [*transferred, detail, projected * coverage, residual * coverage]

"""Patches for through-plane super-resolution, each degraded by a random `SliceSelection`."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from srzoo.datasets.case import CaseData, CaseMetadata
from srzoo.geometry import Array, mirror_indices, split_volumes
from srzoo.models.features import build_input_features
from srzoo.operators import (
    IntensityNormalisation,
    SliceGeometry,
    SliceSelection,
    apply_rician_noise,
    fill_missing,
)
from srzoo.training.sampling import FOREGROUND_THRESHOLD, DeviceBuffer, Patches, PatchSampler

OPERATOR_COUNT = 1024
"""The number of random slice geometries in a buffer."""

OVERLAP_NOISE_STD = 0.01
"""In normalised intensity. Real slices that overlap share their anatomy, but not their noise."""

MAX_LOG_GAMMA = 0.3
"""The largest absolute logarithm of a patch's random gamma."""

CENTRE_PLANE = np.s_[..., 1:2]
"""The plane to refine, in an array whose last axis holds it between its two neighbours."""


class OperatorStack(NamedTuple):
    """Random slice geometries, stacked along the first axis of each array."""

    operators: SliceSelection
    """Padded with zeros to one slice count. Each acts on the first axis of a patch."""
    overlaps: Array
    """Each geometry's `SliceGeometry.overlap`."""


class ThroughPlaneSampler(PatchSampler):
    """Simulates thick slices on the device, with a random geometry for each patch.

    A buffer row is a ground-truth voxel, and an image is a volume with its finest axes first. A
    nearly isotropic volume provides planes in all six orientations, with their neighbours. A 2D
    image or a stack of thick slices provides only its own slices. The fourth entry of an image's
    shape is 1 in the first case, and 0 in the second.
    """

    @property
    def _patch_size(self) -> int:
        """The side of a patch, in ground-truth voxels."""
        return self.recipe.patch_size * self.module.scale

    def get_layout(self, metadata: CaseMetadata) -> tuple[int, int]:
        return math.prod(metadata.shape[3:]), math.prod(metadata.shape[:3])

    def get_sampling_weight(self, metadata: CaseMetadata) -> float:
        return math.prod(metadata.shape[:3])

    def write_case(
        self, case_data: CaseData, rows: np.ndarray, rng: np.random.Generator
    ) -> tuple[int, ...]:
        fine_axes = case_data.ground_truth.grid.get_fine_axes()
        order = sorted(range(3), key=lambda axis: axis not in fine_axes)
        shape = case_data.ground_truth.grid.transpose(order).shape
        volumes = split_volumes(fill_missing(case_data.ground_truth.voxels)[0])
        for voxels, output in zip(volumes, rows.reshape(-1, *shape), strict=True):
            # Thick slices keep the intensity of bright tissue, so the ground truth sets the scale.
            output[...] = IntensityNormalisation.estimate(voxels).normalise(voxels).transpose(order)
        return (*shape, len(fine_axes) == 3)

    def sample_operators(self, rng: np.random.Generator) -> OperatorStack:
        profile, size = self.degradation_config.acquisition.flags["slice_profile"], self._patch_size
        geometries = [SliceGeometry.sample(size, profile, rng) for _ in range(OPERATOR_COUNT)]
        return OperatorStack(
            stack_operators([geometry.make_operator() for geometry in geometries]),
            np.array([geometry.overlap for geometry in geometries], np.float32),
        )

    def _sample_patch(self, buffer: DeviceBuffer, key: Array) -> Patches:
        position_key, gamma_key, operator_key, overlap_key = jax.random.split(key, 4)
        planes, has_neighbours = self._sample_planes(buffer, position_key)
        gamma = jnp.exp(jax.random.uniform(gamma_key, minval=-MAX_LOG_GAMMA, maxval=MAX_LOG_GAMMA))
        planes = jnp.sign(planes) * jnp.abs(planes) ** gamma

        index = jax.random.randint(operator_key, (), 0, OPERATOR_COUNT)
        operator, overlap = jax.tree.map(lambda leaf: leaf[index], buffer.operators)
        slices, ground_truth = operator.forward(planes), planes[CENTRE_PLANE]

        def sample_noise(key: Array) -> Array:
            noise = jax.random.normal(key, slices.shape)
            return jnp.where(has_neighbours, noise, noise[CENTRE_PLANE])

        if self.recipe.noisy_share:
            level_key, *noise_keys = jax.random.split(jax.random.fold_in(key, 4), 3)
            quantile, exponent = jax.random.uniform(level_key, (2,))
            noise_std = 0.02 * 10**exponent * (quantile < self.recipe.noisy_share)
            magnitude = apply_rician_noise(
                slices, *(noise_std * sample_noise(k) for k in noise_keys)
            )
            noisy = jnp.copysign(magnitude, slices)
            # The ground truth gets the initial estimate's noise, which a network must preserve.
            ground_truth += operator.pseudo_inverse((noisy - slices)[CENTRE_PLANE])
            slices = noisy
        slices += OVERLAP_NOISE_STD * overlap * sample_noise(overlap_key)
        estimate, posterior_std = operator.pseudo_inverse(slices), operator.posterior_std
        features = build_input_features(estimate[None], posterior_std[None], self.module.scale)[0]
        return Patches(
            features, ground_truth, estimate[CENTRE_PLANE], operator, slices[CENTRE_PLANE]
        )

    def _sample_planes(self, buffer: DeviceBuffer, key: Array) -> tuple[Array, Array]:
        """Sample three adjacent ground-truth planes, (size, size, 3), mirrored at the borders.

        Also return whether the outer two are true neighbours, and not copies of the centre plane.
        """
        position_key, orientation_key = jax.random.split(key)
        quantiles = jax.random.uniform(position_key, (12 if self.recipe.skips_air else 1, 4))
        image_indices = buffer.select_images(quantiles[:, 0])
        shapes, offsets = buffer.shapes[image_indices, :3], buffer.offsets[image_indices]
        strides = jnp.stack([shapes[:, 1] * shapes[:, 2], shapes[:, 2], jnp.ones_like(offsets)], 1)
        centres = jnp.minimum((quantiles[:, 1:] * shapes).astype(int), shapes - 1)
        centre_values = buffer.rows[offsets + (centres * strides).sum(axis=1), 0]
        selected = jnp.argmax(jnp.abs(centre_values) > FOREGROUND_THRESHOLD)

        axis_ranks, flip_quantiles = jax.random.uniform(orientation_key, (2, 3))
        is_isotropic, size = buffer.shapes[image_indices[selected], 3], self._patch_size
        axes = jnp.argsort(axis_ranks.at[2].add(1 - is_isotropic))
        shape, centre, axis_strides = (x[selected][axes] for x in (shapes, centres, strides))
        clipped = jnp.where(shape > size, centre.clip(size // 2, shape - size // 2), centre)
        in_plane, through_plane = jnp.arange(size) - size // 2, jnp.arange(-1, 2) * is_isotropic
        coordinates = [clipped[0] + in_plane, clipped[1] + in_plane, centre[2] + through_plane]
        rows, columns, planes = (
            mirror_indices(jnp.where(quantile < 0.5, indices, indices[::-1]), length) * stride
            for indices, quantile, length, stride in zip(
                coordinates, flip_quantiles, shape, axis_strides, strict=True
            )
        )
        voxel_indices = offsets[selected] + rows[:, None, None] + columns[:, None] + planes
        return buffer.rows[voxel_indices, 0], is_isotropic > 0


def stack_operators(operators: list[SliceSelection]) -> SliceSelection:
    """Stack `operators` for the first axis of a patch, padded with slices of zero weight."""
    slice_count = max(len(operator.forward_matrix) for operator in operators)
    paddings = [(0, slice_count - len(operator.forward_matrix)) for operator in operators]
    pairs = list(zip(operators, paddings, strict=True))
    return SliceSelection(
        np.stack([np.pad(x.forward_matrix, (padding, (0, 0))) for x, padding in pairs]),
        np.stack([np.pad(x.pseudo_inverse_matrix, ((0, 0), padding)) for x, padding in pairs]),
        np.stack([operator.posterior_std for operator in operators]),
        axis=0,
    )

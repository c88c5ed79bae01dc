"""Patches for a through-plane network with references, from simulated blocks of exams."""

import functools
import itertools
import math
from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np

from srzoo.datasets.case import CaseData, CaseMetadata
from srzoo.geometry import Array, pixel_shuffle, pixel_unshuffle, split_volumes
from srzoo.models.features import (
    compute_reference_features,
    extract_initial_estimate,
    gather_plane_features,
)
from srzoo.operators import SliceGeometry, SliceSelection, fill_missing
from srzoo.training import exam_simulation as simulation
from srzoo.training.exam_simulation import SplineVolume
from srzoo.training.sampling import DeviceBuffer, Patches, PatchSampler
from srzoo.training.through_plane_sampling import MAX_LOG_GAMMA, OPERATOR_COUNT, stack_operators

BLOCK_DEPTH = 24
"""The planes of a block with references, whose features need a 3D neighbourhood."""
PLAIN_BLOCK_DEPTH = 6
"""The planes of a block without references."""
PLAIN_BLOCK_PROBABILITY = 0.5
"""With the two depths, this leaves about a sixth of the patches without references."""
MAX_CASE_VOXELS = 600_000
"""A buffer holds a twelfth of a case's voxels as patches, up to this many."""


@functools.cache
def _make_geometries(size: int, seed: int) -> list[tuple[SliceGeometry, SliceSelection]]:
    rng = np.random.default_rng(seed)
    geometries = [simulation.sample_slice_geometry(size, rng) for _ in range(OPERATOR_COUNT)]
    return [(geometry, geometry.make_operator()) for geometry in geometries]


class ExamSampler(PatchSampler):
    """Simulates whole patches on the host, with all four slice profiles.

    A buffer image is one patch. Its rows hold the network's input, the blocks of the target and
    of the noiseless ground truth that each input pixel covers, and the index of the patch's
    slice operator.
    """

    needs_resampling = True
    epochs_per_buffer = 2

    @property
    def _size(self) -> int:
        return self.recipe.patch_size * self.module.scale

    @property
    def column_count(self) -> int:
        return self.module.spec.input_channels + 2 * self.module.scale**2 + 1

    def get_layout(self, metadata: CaseMetadata) -> tuple[int, int]:
        voxel_count = min(math.prod(metadata.shape) // 12, MAX_CASE_VOXELS)
        return max(1, voxel_count // self._size**2), self.recipe.patch_size**2

    def sample_operators(self, rng: np.random.Generator) -> SliceSelection:
        return stack_operators([x for _, x in _make_geometries(self._size, self.recipe.seed)])

    def write_case(
        self, case_data: CaseData, rows: np.ndarray, rng: np.random.Generator
    ) -> tuple[int, ...]:
        ground_truth, shape = case_data.ground_truth, (self.recipe.patch_size,) * 2
        volumes = split_volumes(fill_missing(ground_truth.voxels)[0])
        volume = ground_truth.with_voxels(volumes[rng.integers(len(volumes))])
        grid = volume.to_file_orientation().grid
        thick_axes = sorted({0, 1, 2} - set(grid.get_fine_axes()), key=lambda a: grid.shape[a])
        volume = volume.with_slice_axis(thick_axes[0] if thick_axes else 2)
        scans = [volume, *case_data.other_scans.values()]
        source, *others = (SplineVolume.from_volume(scan, volume.grid) for scan in scans)
        blocks = (
            self._simulate_block(source, others, not thick_axes, rng) for _ in itertools.count()
        )
        patches = rows.reshape(-1, *shape, self.column_count)
        for output, patch in zip(patches, itertools.chain.from_iterable(blocks), strict=False):
            output[...] = patch
        return shape

    def _simulate_block(
        self,
        source: SplineVolume,
        other_scans: list[SplineVolume],
        is_isotropic: bool,
        rng: np.random.Generator,
    ) -> Iterator[np.ndarray]:
        """Return the patches of one random block, in the layout of the buffer."""
        slot_count, scale = self.module.reference_slots, self.module.scale
        has_references = is_isotropic and rng.random() > PLAIN_BLOCK_PROBABILITY
        depth = BLOCK_DEPTH if has_references else PLAIN_BLOCK_DEPTH if is_isotropic else 1
        points = simulation.sample_block_points(
            source, (depth, self._size, self._size), is_isotropic, rng
        )
        gamma = np.exp(rng.uniform(-MAX_LOG_GAMMA, MAX_LOG_GAMMA))
        ground_truth = simulation.apply_gamma(source.sample(points)[0], gamma)
        if has_references and rng.random() < 0.25:
            ground_truth = simulation.add_lesions(ground_truth, rng)
        index = rng.integers(OPERATOR_COUNT)
        geometry, operator = _make_geometries(self._size, self.recipe.seed)[index]
        low_res, target = simulation.simulate_stack(
            ground_truth, geometry, operator, self.recipe.noisy_share, rng
        )

        references: list[list[np.ndarray] | None] = [None] * slot_count
        types, first_axis = self.recipe.references, int(rng.integers(2))
        # Real other contrasts are scarce, so a case that has them mostly uses them.
        probability = (0.75 if other_scans else 0.15) if len(types) > 1 else "contrasts" in types
        is_other_contrast = rng.random() < probability
        for slot in range(rng.integers(1, slot_count + 1) if has_references else 0):
            if slot and rng.random() < 0.4:
                is_other_contrast = rng.random() < probability
            reference = simulation.simulate_reference(
                source, other_scans, points, gamma, (first_axis + slot) % 2, is_other_contrast, rng
            )
            features = compute_reference_features(low_res, *reference, operator)
            references[slot] = [feature.swapaxes(1, 2) for feature in features]

        indices = np.arange(1, depth - 1) if is_isotropic else np.arange(1)
        estimate = operator.pseudo_inverse(low_res).swapaxes(1, 2)
        inputs = gather_plane_features(
            estimate, operator.posterior_std, references, indices, int(is_isotropic), scale
        )
        targets = pixel_unshuffle(
            np.stack([target, ground_truth], -1).swapaxes(1, 2)[indices], scale
        )
        return iter(np.concatenate([inputs, targets, np.full_like(inputs[..., :1], index)], -1))

    def _sample_patch(self, buffer: DeviceBuffer, key: Array) -> Patches:
        size, scale = self.recipe.patch_size, self.module.scale
        offset = buffer.offsets[buffer.select_images(jax.random.uniform(key))]
        patch = jax.lax.dynamic_slice_in_dim(buffer.rows, offset, size**2).reshape(
            1, size, size, -1
        )
        inputs, targets = jnp.split(patch[..., :-1], [self.module.spec.input_channels], -1)
        operator = jax.tree.map(lambda x: x[patch[0, 0, 0, -1].astype(int)], buffer.operators)
        estimate = extract_initial_estimate(inputs, scale)[0]
        target, noiseless = jnp.split(pixel_shuffle(targets, scale)[0], 2, -1)
        return Patches(inputs[0], target, estimate, operator, operator.forward(estimate), noiseless)

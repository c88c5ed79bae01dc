"""Patch samplers: how cases are packed into a device buffer, and how a step samples from it."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from srzoo.datasets.case import CaseData, CaseMetadata
from srzoo.datasets.degradation import DegradationConfig
from srzoo.errors import SrzooError
from srzoo.geometry import (
    PLANE_AXES,
    Array,
    pixel_shuffle,
    pixel_unshuffle,
    split_volumes,
    to_batch,
)
from srzoo.models import Network, make_dummy_inputs
from srzoo.operators import (
    IntensityNormalisation,
    KSpaceFilter,
    Scanner,
    add_rician_noise,
    enforce_data_consistency,
    fill_missing,
    truncate_kspace,
)
from srzoo.training.recipes import Recipe

FOREGROUND_THRESHOLD = 0.1
"""The normalised intensity above which a patch's centre is tissue, and not air."""

NOISE_STD_RANGE = (0.02, 0.1)
"""The range of the standard deviation of `noisy_share`'s noise, in normalised intensity."""


class DeviceBuffer(NamedTuple):
    """Training images of any shapes, concatenated without padding."""

    rows: Array
    """(row_count, column_count): one row for each pixel or voxel."""
    offsets: Array
    """(image_count,): the index of each image's first row."""
    shapes: Array
    """(image_count, rank): each image's shape, as `PatchSampler.write_case` returns it."""
    cumulative_probabilities: Array
    """(image_count,): the probability of sampling each image or an earlier one."""
    operators: Any = None
    """Stacked random operators, for a sampler that degrades each patch on the device."""

    def select_images(self, quantiles: Array) -> Array:
        """Return the index of the image at each of `quantiles`, which are uniform in [0, 1)."""
        return jnp.searchsorted(
            self.cumulative_probabilities, quantiles, side="right", method="compare_all"
        )


class Patches(NamedTuple):
    """A training batch. The images are (batch, height, width, channels), normalised."""

    low_res: Array
    """The network's input."""
    ground_truth: Array
    initial_estimate: Array | None = None
    """The `base` of `Network.refine`, if the network takes one."""
    operator: Any = None
    """Each patch's `LinearOperator`, stacked, if the loss includes data consistency."""
    measurement: Array | None = None
    """What `operator` measured of each patch, noise included."""
    noiseless: Array | None = None
    """`ground_truth` without the input's noise, for an error map to measure against."""

    def apply_data_consistency(self, prediction: Array) -> Array:
        """Make `prediction`, shaped as `ground_truth`, consistent with `measurement`.

        Inference ends with the same step, so the network learns only what is not measured.
        """
        if self.operator is None:
            return prediction
        return jax.vmap(enforce_data_consistency)(self.operator, prediction, self.measurement)


@dataclass(frozen=True)
class PatchSampler(ABC):
    """Writes cases into a `DeviceBuffer` on the host, and samples patches from it on a device."""

    module: Network
    degradation_config: DegradationConfig
    recipe: Recipe
    needs_resampling: ClassVar[bool] = False
    """Whether a buffer fixes so many random choices that it must be rebuilt after each epoch."""
    epochs_per_buffer: ClassVar[int] = 1

    @property
    def column_count(self) -> int:
        """The number of values in each row of a buffer."""
        return 1

    @abstractmethod
    def get_layout(self, metadata: CaseMetadata) -> tuple[int, int]:
        """Return the image count of the case with `metadata`, and the buffer rows per image."""

    def get_sampling_weight(self, metadata: CaseMetadata) -> float:
        """Return the weight of each image of the case with `metadata`, within its dataset."""
        return 1

    def validate_case(self, name: str, metadata: CaseMetadata) -> None:  # noqa: B027
        """Raise `SrzooError` if the case `name`, with `metadata`, cannot provide a patch."""

    @abstractmethod
    def write_case(
        self, case_data: CaseData, rows: np.ndarray, rng: np.random.Generator
    ) -> tuple[int, ...]:
        """Write `case_data` to its buffer `rows`, augmented by `rng`; return its images' shape."""

    def sample_operators(self, rng: np.random.Generator) -> Any:  # noqa: B027
        """Sample `DeviceBuffer.operators` with `rng`. By default there are none."""

    def sample_patches(self, buffer: DeviceBuffer, step: Array, indices: Array) -> Patches:
        """Sample from `buffer` the patches at `indices` in the batch of `step`.

        A patch depends on the seed, `step` and its index, and not on the device that samples it.
        """
        keys = jax.vmap(jax.random.fold_in, (None, 0))(self.recipe.get_step_key(step), indices)
        return jax.vmap(self._sample_patch, (None, 0))(buffer, keys)

    @abstractmethod
    def _sample_patch(self, buffer: DeviceBuffer, key: Array) -> Patches:
        """Sample one patch, without a batch axis, from `buffer` with the random `key`."""


class InPlaneSampler(PatchSampler):
    """Crops patches from slices that were degraded whole, since a Fourier transform is global.

    A buffer row holds one low-resolution pixel, then the scale×scale blocks of the ground truth
    and of the initial estimate that it covers.
    """

    @property
    def column_count(self) -> int:
        high_res_count = 1 if make_dummy_inputs(self.module)[1] is None else 2
        return self.module.channels * (1 + high_res_count * self.module.scale**2)

    def get_layout(self, metadata: CaseMetadata) -> tuple[int, int]:
        (height, width, slice_count, *series_shape), scale = metadata.shape, self.module.scale
        image_count = math.ceil(slice_count / self.module.channels) * math.prod(series_shape)
        return image_count, (height // scale) * (width // scale)

    def validate_case(self, name: str, metadata: CaseMetadata) -> None:
        if (max_size := min(metadata.shape[:2]) // self.module.scale) < self.recipe.patch_size:
            raise SrzooError(
                f"--patch-size {self.recipe.patch_size} is larger than the slices of {name}, whose "
                f"shorter side is {max_size} pixels at ×{self.module.scale}. Lower --patch-size, "
                "or remove that case."
            )

    def write_case(
        self, case_data: CaseData, rows: np.ndarray, rng: np.random.Generator
    ) -> tuple[int, ...]:
        module, pair = self.module, self.degradation_config.make_pair(case_data)
        shape = pair[0].grid.shape[:2]
        destinations = iter(rows.reshape(-1, 1, *shape, rows.shape[1]))
        for volumes in zip(*(split_volumes(fill_missing(x.voxels)[0]) for x in pair), strict=True):
            normalisation = IntensityNormalisation.estimate(volumes[0], self.recipe.normalisation)
            batches = (to_batch(normalisation.normalise(x), module.channels) for x in volumes)
            for low_res, ground_truth in zip(*batches, strict=True):
                low_res, ground_truth = self._augment_pair(low_res[None], ground_truth[None], rng)
                high_res = (ground_truth, module.interpolate(low_res))
                blocks = (pixel_unshuffle(x, module.scale) for x in high_res if x is not None)
                np.concatenate([low_res, *blocks], axis=-1, out=next(destinations))
        return shape

    def _augment_pair(
        self, low_res: Array, ground_truth: Array, rng: np.random.Generator
    ) -> tuple[Array, Array]:
        """Return `low_res` and `ground_truth`, batches of one image, as the buffer stores them."""
        if rng.random() < self.recipe.noisy_share:
            low_res = add_rician_noise(low_res, rng.uniform(*NOISE_STD_RANGE), rng)
        return low_res, ground_truth

    def _sample_patch(self, buffer: DeviceBuffer, key: Array) -> Patches:
        recipe, channels, scale = self.recipe, self.module.channels, self.module.scale
        size, candidate_count = recipe.patch_size, 4 if recipe.skips_air else 1
        # Each candidate's image, row and column; the last three values select the symmetry.
        quantiles = jax.random.uniform(key, (candidate_count + 1, 3))
        image_indices = buffer.select_images(quantiles[:-1, 0])
        max_corners = buffer.shapes[image_indices] - size
        top, left = jnp.minimum((quantiles[:-1, 1:] * (max_corners + 1)).astype(int), max_corners).T
        widths = buffer.shapes[image_indices, 1]
        corners = buffer.offsets[image_indices] + top * widths + left
        centre_values = buffer.rows[corners + size // 2 * (widths + 1), channels // 2]
        selected = jnp.argmax(jnp.abs(centre_values) > FOREGROUND_THRESHOLD)

        starts = corners[selected] + jnp.arange(size) * widths[selected]
        patch = jax.vmap(lambda row: jax.lax.dynamic_slice_in_dim(buffer.rows, row, size))(starts)
        boundaries = list(range(channels, patch.shape[-1], channels * scale**2))
        low_res, *blocks = jnp.split(patch, boundaries, axis=-1)
        images = [low_res, *(pixel_shuffle(x[None], scale)[0] for x in blocks)]
        if recipe.inverts:
            is_inverted = jax.random.bernoulli(jax.random.fold_in(key, 1))
            images = [jnp.where(is_inverted, recipe.invert_image(x), x) for x in images]
        return Patches(*(_apply_symmetry(image, quantiles[-1] < 0.5) for image in images))


class ScannerSampler(InPlaneSampler):
    """Degrades each slice with a random k-space filter, and often with noise.

    The ground truth gets the interpolated noise of the input. A network thus learns to preserve
    noise: neither to remove it, nor to sharpen it into structure.
    """

    needs_resampling = True

    def _augment_pair(
        self, low_res: Array, ground_truth: Array, rng: np.random.Generator
    ) -> tuple[Array, Array]:
        kspace_filter = KSpaceFilter.sample(rng) if rng.random() < 0.9 else KSpaceFilter()
        scanner, is_signed = Scanner(self.module.scale, kspace_filter), bool(ground_truth.min() < 0)
        measurement = truncate_kspace(np.moveaxis(ground_truth[0], 2, 0), scanner.scale, PLANE_AXES)
        # In normalised intensity: no noise, that of a clinical scan, or that of a diffusion series.
        noise_std = float(rng.choice([0, 0.005, 0.05], p=[0.65, 0.28, 0.07])) * 10 ** rng.random()
        noise = rng.standard_normal((*measurement.shape, 2), np.float32).view(np.complex64)[..., 0]
        clean, noisy = (
            np.moveaxis(scanner.apply_filter(image, is_signed), 0, 2)[None]
            for image in (measurement, measurement + noise_std * noise)
        )
        return noisy, ground_truth + scanner.interpolate(noisy - clean)


def _apply_symmetry(image: Array, switches: Array) -> Array:
    """Apply one of the square's eight symmetries to `image`, selected by three boolean switches."""
    image = jnp.where(switches[0], image[::-1], image)
    image = jnp.where(switches[1], image[:, ::-1], image)
    return jnp.where(switches[2], image.swapaxes(0, 1), image)

"""A network with its weights, for scans in the scanner's own units."""

import functools
import hashlib
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

import numpy as np

from srzoo.errors import SrzooError, require_choice
from srzoo.geometry import Array, Grid, Kernel, Volume, split_volumes
from srzoo.inference.function import build_upscale_function
from srzoo.inference.options import Ensemble, UpscaleOptions
from srzoo.inference.pipeline import estimate_metadata, reconstruct_series
from srzoo.inference.plan import make_plan
from srzoo.inference.problem import Measurement, Metadata, Problem, UpscaleResult
from srzoo.inference.quality import add_self_check
from srzoo.inference.references import Exam, Reference
from srzoo.inference.stages import select_stages
from srzoo.io import Scan
from srzoo.io.reading import to_scan
from srzoo.io.scan import find_first_nonzero
from srzoo.io.writing import convert_like
from srzoo.models import BASELINES, Network
from srzoo.operators import (
    NAMED_FILTERS,
    Acquisition,
    Degradation,
    FilterName,
    Preprocessing,
    SliceProfile,
)
from srzoo.progress import Progress, no_progress
from srzoo.runtime.batching import map_chunked
from srzoo.runtime.runner import NetworkRunner
from srzoo.weights.files import Params, hash_params, write_weights
from srzoo.weights.model_card import ModelCard

type VoxelSizeLike = float | Sequence[float] | Literal["iso"] | None


@dataclass(frozen=True, eq=False)
class Model:
    """A Flax `module`, its `params`, and the `card` that describes them."""

    module: Network = field(repr=False)
    params: Params = field(repr=False)
    card: ModelCard
    pretrained_name: str | None = None

    @property
    def name(self) -> str:
        return self.pretrained_name or self.card.architecture

    @property
    def scale(self) -> int:
        return self.card.scale

    def reconstruct(
        self,
        image: Any,
        *,
        voxel_size: VoxelSizeLike = None,
        spacing: Sequence[float] | None = None,
        slice_thickness: float | None = None,
        slice_profile: SliceProfile | None = None,
        denoise: bool = False,
        ensemble: Ensemble | bool | None = None,
        axis: int | None = None,
        labels: bool | None = None,
        keep_stripes: bool = False,
        references: Sequence[Any] = (),
        like: Any = None,
        self_check: bool = False,
        progress: Progress = no_progress,
    ) -> UpscaleResult:
        """Upscale `image` to float32 in the same units, and report what was assumed of it.

        Args:
            image: An image of nibabel or SimpleITK, or an array of (height, width, slices, ...).
            voxel_size: The output's in mm: one size, three, or `iso`. By default each slice is
                enlarged by the model's scale.
            spacing: An array's voxel size in mm.
            slice_thickness: The input's in mm. By default from its sidecar, or 0.8 spacings.
            slice_profile: The input's. By default `sinc` for a 3D acquisition, or `flat-top`.
            denoise: Also remove noise. By default all that was measured stays.
            ensemble: Average over flips and rotations.
            axis: The slice axis. By default from the header, or an array's third.
            labels: Whether to resample by nearest neighbour. By default a mask is detected.
            keep_stripes: Leave an alternating brightness of the slices as it is.
            references: Other images of the same visit, of any contrast, plane and grid. One that
                cannot be registered is left out, with a warning.
            like: An image of the same visit, on whose grid the result is put after registration.
            self_check: Also predict hidden slices, and give the gain as `metadata.self_check`.
            progress: Is called with (task, done, total, detail).

        Returns:
            A result whose `image` overlays the input, with its `error_map` and `metadata`.
        """
        options = UpscaleOptions(
            voxel_size,
            slice_thickness,
            axis,
            labels,
            ensemble,
            denoise,
            slice_profile,
            keep_stripes,
        )
        self.validate_options(options)
        others = list(references) if isinstance(references, list | tuple) else [references]
        exam = Exam(
            [
                Reference.from_scan(_to_named_scan(x, f"references[{i}]"))
                for i, x in enumerate(others)
            ],
            None if like is None else _to_named_scan(like, "like"),
        )
        plan = make_plan(to_scan(image, axis, spacing), self, options, exam)
        plan = add_self_check(plan) if self_check else plan
        error_maps, metadata = list[Volume](), plan.metadata

        def generate_volumes() -> Iterator[Volume]:
            nonlocal metadata
            for _, result in plan.reconstruct_volumes(progress):
                metadata = result.metadata
                error_maps.extend(filter(None, [result.error_map]))
                yield result.volume

        def convert(volumes: Iterator[Volume]) -> Any:
            return convert_like(
                image, plan.output_scan, volumes, lambda: self.get_description(options)
            )

        output = convert(generate_volumes())
        return UpscaleResult(output, convert(iter(error_maps)) if error_maps else None, metadata)

    @functools.wraps(reconstruct, assigned=())
    def upscale(self, image: Any, **options: Any) -> Any:
        """Return the upscaled `image`, in its own type and units. `options` are `reconstruct`'s."""
        return self.reconstruct(image, **options).image

    def make_upscale_function(
        self,
        shape: Sequence[int],
        *,
        spacing: Sequence[float] | None = None,
        voxel_size: VoxelSizeLike = None,
        slice_thickness: float | None = None,
        slice_profile: SliceProfile | None = None,
        window: FilterName | None = None,
        metadata: Metadata | None = None,
        denoise: bool = False,
        ensemble: Ensemble | bool | None = None,
        axis: int | None = None,
    ) -> Callable[[Array], Array]:
        """Return `upscale` as a pure function, for `jit`, `grad`, `vmap` and `jax.export`.

        It maps a finite array of intensities to float32 in the same units. `spacing`, `voxel_size`,
        `slice_thickness`, `slice_profile`, `denoise`, `ensemble` and `axis` are `reconstruct`'s.

        Args:
            shape: The input's, (height, width) or (height, width, slices).
            window: The input's k-space filter. By default k-space is fully sampled.
            metadata: What `reconstruct` read off a scan: its slices, k-space filter and stripes.
        """
        options = UpscaleOptions(
            voxel_size, slice_thickness, axis, None, ensemble, denoise, slice_profile
        )
        self.validate_options(options)
        require_choice("window", window, [None, *NAMED_FILTERS])
        metadata = metadata or Metadata()
        if window:
            metadata = replace(metadata, kspace_filter=NAMED_FILTERS[window], kspace_weighting=None)
        return build_upscale_function(self, tuple(shape), spacing, options, metadata)

    def predict(
        self,
        acquisition: Acquisition,
        low_res: Volume,
        grid: Grid,
        ensemble: Ensemble | None = None,
        references: Sequence[Reference] = (),
    ) -> np.ndarray:
        """Upscale `low_res`, a scan under `acquisition`, onto `grid`.

        `ensemble` is as in `reconstruct`, and `references` are registered here.
        """
        first, volumes = find_first_nonzero(map(low_res.with_voxels, split_volumes(low_res.voxels)))
        measurement = Measurement(first, Metadata(acquisition.get_slice_model(low_res.grid)))
        problem = Problem(measurement, grid, UpscaleOptions(ensemble=ensemble))
        problem = estimate_metadata(problem, self, Exam(references))
        stages = select_stages(problem, self)
        results = reconstruct_series(problem, stages, volumes, self, lambda *_: None)
        voxels = [result.volume.voxels for _, result in results]
        return np.stack(voxels, axis=3) if low_res.voxels.ndim > 3 else voxels[0]

    def save(
        self, path: str | os.PathLike[str], dtype: Literal["float32", "float16"] = "float32"
    ) -> None:
        """Write the card, and the weights in `dtype`, to the safetensors file `path`."""
        if Path(path).suffix != ".safetensors":
            raise SrzooError(f"The name of a weights file ends in .safetensors; {path} does not.")
        write_weights(Path(path), self.params, self.card, dtype)

    def validate_options(self, options: UpscaleOptions) -> None:
        """Raise if the model cannot follow `options` for any scan."""
        member = self.get_in_plane_model(self.scale, is_filtered=False)
        if options.denoise and not (member and member.removes_noise):
            raise SrzooError(
                f"{self.name} was not trained to remove noise. For --denoise use mri, or a model "
                "that was trained with --noisy-share."
            )
        if options.ensemble == "++" and not self.select_model(None).card.recipe.get("inverts"):
            raise SrzooError(
                "The ++ ensemble is for photo models trained on inverted images, and "
                f"{self.name} is not one. Use +."
            )

    def get_digest(self, options: UpscaleOptions, degradation: Degradation | None = None) -> str:
        """Return a digest of all that determines a result under `options` and `degradation`."""
        member = self.select_model(degradation)
        precision = "float32" if self.is_baseline else np.dtype(member.module.dtype).name
        settings = map(repr, (self._hash_weights(), member.card.fields, self.scale, precision))
        key = f"({', '.join(settings)}, {options.digest_key})"
        return hashlib.sha256(key.encode()).hexdigest()[:12]

    def get_description(self, options: UpscaleOptions) -> str:
        """Return the header text of an output that was made with `options`."""
        job = "voxel-size" if options.voxel_size else f"x{self.scale}"
        return f"srzoo {self.name[:48]} {job} {self.get_digest(options)}"

    # What the pipeline asks of a model. A `ModelSelector` answers with its members.

    def select_model(self, degradation: Degradation | None) -> Model:
        """Return the single network whose module, weights and card count under `degradation`."""
        return self

    def get_in_plane_model(self, ratio: float, is_filtered: bool) -> Model | None:
        """Return the network that enlarges slices by about `ratio`, given `is_filtered` k-space."""
        return None if self.degradation == "slices" else self

    def get_through_plane_model(self) -> Model | None:
        """Return the network that makes slices thinner, if there is one."""
        return self if self.degradation == "slices" else None

    @property
    def degradation(self) -> Degradation | None:
        return self.select_model(None).card.degradation

    @property
    def preprocessing(self) -> Preprocessing:
        return self.select_model(None).card.preprocessing

    @property
    def channels(self) -> int:
        return 1 if self.is_baseline else self.select_model(None).module.channels

    @property
    def reference_slots(self) -> int:
        """How many references its through-plane network takes."""
        member = self.get_through_plane_model()
        return member.module.reference_slots if member else 0

    @property
    def is_for_scans(self) -> bool:
        """Whether it was trained, and on scans."""
        return bool(self.degradation) and not self.preprocessing.is_for_photos

    @property
    def removes_offset(self) -> bool:
        """Whether its networks see a scan without its offset. Only those without biases do."""
        return self.is_for_scans and self.select_model(None).module.is_scale_equivariant

    @property
    def removes_noise(self) -> bool:
        return bool(self.card.recipe.get("noisy_share"))

    @property
    def is_baseline(self) -> bool:
        return isinstance(self, BaselineModel)

    @property
    def kernel(self) -> Kernel | None:
        """Set for a separable interpolation, which reaches any grid."""
        return BASELINES[self.name].kernel if self.is_baseline else None

    def apply_network(
        self, low_res: Array, progress: Progress = no_progress, restores: bool = True
    ) -> Array:
        """Run the module on the normalised batch `low_res`. `restores` includes its `restore`."""
        base = map_chunked(self.module.get_initial_estimate, low_res)
        high_res = self._runner.refine(low_res, base, progress)
        is_final = self.module.is_through_plane or not restores
        return high_res if is_final else map_chunked(self.module.restore, high_res, low_res)

    @functools.cached_property
    def _runner(self) -> NetworkRunner:
        return NetworkRunner(self.module, self.params, self.card.architecture)

    def _hash_weights(self) -> str:
        return hash_params(self.params)


def _to_named_scan(image: Any, argument: str) -> Scan:
    """Wrap `image`. Unless it was loaded from a file, messages call it by its `argument`."""
    scan = to_scan(image)
    return scan if getattr(image, "get_filename", bool)() else replace(scan, name=argument)


class BaselineModel(Model):
    """A method of `BASELINES`. Its `module` is None, and its `params` are empty."""

    def __init__(self, name: str, scale: int) -> None:
        card = ModelCard(name, {"scale": scale, "channels": 1, "degradation": "kspace"}, scale)
        super().__init__(None, {}, card)  # type: ignore[arg-type]

    def apply_network(
        self, low_res: Array, progress: Progress = no_progress, restores: bool = True
    ) -> Array:
        return map_chunked(lambda batch: BASELINES[self.name].upscale(batch, self.scale), low_res)

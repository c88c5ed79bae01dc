"""The methods that an evaluation compares: models, and the output files of other tools."""

import hashlib
import time
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np

from srzoo.atomic_io import hash_file
from srzoo.datasets.case import Case, CaseData
from srzoo.datasets.degradation import DegradationConfig
from srzoo.datasets.file_matching import index_paired_files
from srzoo.datasets.paired_volumes import load_paired_volume
from srzoo.errors import SrzooError
from srzoo.evaluation.references import ReferenceCache
from srzoo.geometry import Volume, split_volumes
from srzoo.inference.model import Model
from srzoo.inference.options import Ensemble, UpscaleOptions
from srzoo.inference.references import Reference
from srzoo.io.filenames import get_image_files
from srzoo.parallel import get_core_count, map_threaded


class EvaluationSample(NamedTuple):
    """One case, with the input that every method gets and the ground truth that scores it."""

    case: Case
    config: DegradationConfig
    low_res: Volume
    ground_truth: Volume
    """Cropped to the field of view of `low_res`."""
    case_data: CaseData
    """The case as it was read, before cropping."""
    reference_cache: ReferenceCache

    @classmethod
    def from_case(
        cls, case: Case, config: DegradationConfig, reference_cache: ReferenceCache | None = None
    ) -> Self:
        """Read `case`, and degrade it according to `config`.

        Its references are made on first use, and kept in `reference_cache` or else with the sample.
        """
        low_res, ground_truth = config.make_pair(case_data := case.read())
        return cls(
            case, config, low_res, ground_truth, case_data, reference_cache or ReferenceCache()
        )

    def load_paired_voxels(self, path: Path, is_mask: bool = False) -> np.ndarray:
        """Read `path`, a file on the cropped or uncropped ground truth's grid, and crop it.

        Unless `is_mask` is set, the file must have the units of the ground truth.
        """
        uncropped = self.case_data.ground_truth.with_slice_axis(self.ground_truth.slice_axis)
        grids = [self.ground_truth.grid, uncropped.grid]
        volume = load_paired_volume(path, self.case_data, grids, self.config, is_mask)
        is_uncropped = volume.grid.shape[:2] != grids[0].shape[:2] or volume.grid is grids[1]
        return (self.config.acquisition.crop_to_multiple(volume) if is_uncropped else volume).voxels


@dataclass(frozen=True)
class ModelMethod:
    """A network or a baseline, which predicts each case when it is scored."""

    model: Model
    ensemble: Ensemble | None = None
    run_directory: Path | None = None
    """The training run that the checkpoint was loaded from, if any."""
    degradation: str | None = None
    """The degradation that selects the member of a `ModelSelector`."""

    @property
    def member(self) -> Model:
        """The single model whose card and cost represent `model`."""
        return self.model.select_model(self.degradation)

    @property
    def is_through_plane(self) -> bool:
        """Whether the network reduces the slice spacing. False for a baseline."""
        return self.member.get_through_plane_model() is not None

    def get_digest(self) -> str:
        """Return a digest of the weights and options that determine the predictions."""
        return self.model.get_digest(UpscaleOptions(ensemble=self.ensemble), self.degradation)

    def get_references(self, sample: EvaluationSample) -> tuple[Reference, ...]:
        """Return the registered references of `sample` that the model takes, if any."""
        if not (sample.config.references and self.member.reference_slots):
            return ()
        return sample.reference_cache.get_references(sample, self.member.reference_slots)

    def predict(self, sample: EvaluationSample, references: Sequence[Reference] = ()) -> np.ndarray:
        """Return the prediction for `sample` with `references`, shaped as its ground truth."""
        acquisition, grid = sample.config.acquisition, sample.ground_truth.grid
        return self.model.predict(acquisition, sample.low_res, grid, self.ensemble, references)

    def measure_seconds_per_slice(self, sample: EvaluationSample) -> float:
        """Time the photo or a few input slices of `sample`, which must have been predicted.

        It gets no references, since a few slices are too few to register.
        """
        low_res = sample.low_res.with_voxels(split_volumes(sample.low_res.voxels)[0])
        is_photo = sample.config.preprocessing.is_for_photos
        if not is_photo:
            low_res = low_res.crop(np.s_[:, :, : 2 * get_core_count() * self.member.channels])
        grid = low_res.grid.with_voxel_size(sample.ground_truth.grid.voxel_size)

        def time_prediction(_: int) -> float:
            start = time.perf_counter()
            self.model.predict(sample.config.acquisition, low_res, grid, self.ensemble)
            return time.perf_counter() - start

        # A worker thread reuses the executable that scoring compiled. A through-plane network sees
        # a new plane shape when there are fewer slices, so it needs a warm-up call.
        durations = [
            next(map_threaded(time_prediction, [0])) for _ in range(1 + self.is_through_plane)
        ]
        return durations[-1] / (1 if is_photo else low_res.grid.shape[2])


def hash_case_files(paths: Mapping[str, Path]) -> str:
    """Return a digest of the contents of the images in `paths`, which is keyed by case name."""
    files = (file for _, path in sorted(paths.items()) for file in get_image_files(path))
    return hashlib.sha256(b"".join(map(hash_file, files))).hexdigest()[:12]


@dataclass(frozen=True)
class ExternalMethod:
    """Another tool's predictions, in one file for each case."""

    paths: Mapping[str, Path]
    """By case name."""

    @classmethod
    def from_directory(cls, directory: Path, cases: Iterable[Case], scale: int) -> Self:
        """Match each of `cases` with a file in `directory`, ignoring those of another `scale`."""
        find_file = index_paired_files(directory, scale)
        paths = {case.name: find_file(Path(case.name)) for case in cases}
        if len(set(paths.values())) < len(paths):
            raise SrzooError(
                f"Several cases share a file name, so {directory} needs the same subdirectories "
                "as --data."
            )
        return cls(paths)

    def get_digest(self) -> str:
        """Return a digest of the contents of the files."""
        return hash_case_files(self.paths)

    def predict(self, sample: EvaluationSample) -> np.ndarray:
        """Read the prediction for `sample`, in the shape of its ground truth."""
        voxels = sample.load_paired_voxels(self.paths[sample.case.name])
        return sample.config.preprocessing.convert_channels(voxels)


Method = ModelMethod | ExternalMethod

"""A run's training and validation cases, read and checked before anything compiles."""

import dataclasses
import hashlib
import logging
from typing import NamedTuple

import numpy as np

from srzoo.datasets import inspection, loading, splits
from srzoo.datasets.case import SPLITS, Case, Dataset
from srzoo.datasets.digests import hash_cases, hash_low_res_inputs
from srzoo.datasets.other_scans import attach_other_scans, find_other_cases
from srzoo.errors import SrzooError
from srzoo.progress import Progress, format_count, format_truncated_list
from srzoo.training.plan import RANDOM_DEGRADATION_SAMPLERS, TrainingPlan
from srzoo.training.settings import TrainSettings
from srzoo.training.shards import WeightedCases
from srzoo.weights.model_card import ModelCard

log = logging.getLogger(__name__)


class TrainingData(NamedTuple):
    """The cases of a run, by their use."""

    datasets: list[WeightedCases]
    """The training cases of each `--data`."""
    validation_cases: list[Case]
    cases: list[Case]
    """The cases of all splits."""

    @property
    def digests(self) -> dict[str, str]:
        """The digests that identify this data, under their keys in a run's manifest."""
        used_cases = [case for case in self.cases if case.split != "test"]
        return {
            "data": self.hash_split(),
            "layout": hash_cases(used_cases, lambda case: case.digests.layout),
            "low": hash_low_res_inputs(used_cases),
        }

    def hash_split(self, synthetic_by_name: bool = True) -> str:
        """Return a digest of the cases, their split and the datasets' weights.

        With `synthetic_by_name`, a synthetic case is identified by its name and not by its voxels,
        whose rounding depends on the processor.
        """

        def get_key(case: Case) -> tuple[str, tuple[int, ...]]:
            by_name = case.is_synthetic and synthetic_by_name
            return case.name if by_name else case.metadata.fingerprint, case.metadata.shape

        weights = [dataset.weight for dataset in self.datasets]
        fractions = np.round(np.divide(weights, sum(weights)), 9).tolist()
        groups = [*(dataset.cases for dataset in self.datasets), self.validation_cases]
        *train, validation = (sorted(map(get_key, cases)) for cases in groups)
        return hashlib.sha256(repr([fractions, train, validation]).encode()).hexdigest()[:16]

    def add_to_card(self, card: ModelCard) -> ModelCard:
        """Return `card` with this split, and with these training cases added to its own."""
        cases = [case for dataset in self.datasets for case in dataset.cases]
        ixi_ids = {case.ixi_id for case in cases if case.ixi_id is not None}
        sizes = {round(size, 2) for case in cases for size in case.metadata.pixel_size or ()}
        return dataclasses.replace(
            card,
            ixi_subjects=sorted({*card.ixi_subjects, *ixi_ids}),
            fingerprints=sorted({*card.fingerprints, *(c.metadata.fingerprint for c in cases)}),
            voxel_sizes=sorted({*card.voxel_sizes, *sizes}),
            split=splits.serialize_split(self.cases),
        )


def load_training_data(
    settings: TrainSettings, plan: TrainingPlan, progress: Progress
) -> TrainingData:
    """Read and split the `settings.data` of a new run with `plan`, reporting `progress`."""
    datasets = open_datasets(settings, plan, progress)
    split = splits.split_datasets(datasets, settings.split_seed, set(plan.history.fingerprints))
    data = build_training_data(split, settings, plan)
    for name, cases, training in zip(settings.data, split, data.datasets, strict=True):
        if not training.cases:
            raise SrzooError(
                f"--data {name}: the training split is empty (0 of "
                f"{format_count(len({case.subject for case in cases}), 'subject')}). Add subjects "
                "or remove this dataset."
            )
    return data


def open_datasets(settings: TrainSettings, plan: TrainingPlan, progress: Progress) -> list[Dataset]:
    """Open each of `settings.data` for `plan` and inspect its cases, reporting `progress`."""
    if settings.low and len(settings.data) > 1:
        raise SrzooError("--low requires a single --data. For several, use HR/ and LR/ in each.")
    datasets, config = [], plan.degradation_config
    for name in settings.data:
        dataset = loading.open_dataset(name, settings, config, progress)
        if dataset.has_low_res_files and plan.network.degradation in RANDOM_DEGRADATION_SAMPLERS:
            raise SrzooError(
                f"--data {name} has low-resolution files, but --degradation "
                f"{plan.network.degradation} simulates its own. Provide only the ground truth."
            )
        cases = [case for case in dataset.cases if not (case.is_synthetic and case.split == "test")]
        datasets.append(
            dataclasses.replace(dataset, cases=inspection.inspect_cases(cases, config, progress))
        )
    return datasets


def build_training_data(
    split: list[list[Case]], settings: TrainSettings, plan: TrainingPlan
) -> TrainingData:
    """Group the cases of `split`, one list for each of `settings.data`; check them for `plan`."""
    datasets, weights = [], settings.data_weights or [1.0] * len(split)
    for name, cases, weight in zip(settings.data, split, weights, strict=True):
        _log_split(name, cases)
        if training_cases := [case for case in cases if case.split == "train"]:
            smallest = min(training_cases, key=lambda case: min(case.metadata.shape[:2]))
            plan.sampler.validate_case(smallest.name, smallest.metadata)
        if "contrasts" in plan.recipe.references:
            training_cases = attach_other_scans(training_cases, registers=True)
        datasets.append(WeightedCases(training_cases, weight))
    # Synthetic cases select the best step only if there are no real validation cases.
    held_out = [[case for case in cases if case.split == "validation"] for cases in split]
    validation = [c for cases in held_out for c in cases if not c.is_synthetic] or held_out[-1]
    inspection.require_scorable(validation)
    if "contrasts" in plan.recipe.references:
        if not any(any(find_other_cases(dataset.cases)) for dataset in datasets):
            log.warning(
                "--references contrasts: no training case has another scan of the same subject and "
                "visit, so all other contrasts are simulated."
            )
        validation = attach_other_scans(validation, registers=False)
    return TrainingData(datasets, validation, [case for cases in split for case in cases])


def _log_split(name: str, cases: list[Case]) -> None:
    for split in SPLITS:
        if subjects := [case.subject for case in cases if case.split == split]:
            log.info(
                "%s, %s: %s of %s (%s).",
                *(name, split, format_count(len(subjects), "case")),
                format_count(len(set(subjects)), "subject"),
                format_truncated_list(sorted(set(subjects)), 3),
            )

"""Resuming a run of any version: `restore_run` is all that training knows about earlier ones.

`weights.migrations` has already converted the manifest's format. What remains depends on the
command or on the data: the defaults, the split and the digests of the version that started the run.
"""

import json
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

from srzoo.datasets import inspection, legacy_splits, splits, subjects
from srzoo.datasets.case import Case, Dataset
from srzoo.errors import SrzooError
from srzoo.models.registry import ARCHITECTURES, get_fields
from srzoo.operators import ThickSlices
from srzoo.progress import Progress
from srzoo.runs.distributed import is_primary_process
from srzoo.runs.manifest import RunManifest, lock_workdir
from srzoo.settings import format_flag
from srzoo.training.data import TrainingData, build_training_data, open_datasets
from srzoo.training.plan import TrainingPlan
from srzoo.training.settings import TrainSettings


def restore_run(
    workdir: Path,
    manifest: RunManifest,
    settings: TrainSettings,
    plan: TrainingPlan,
    input_flags: dict[str, Any],
    exit_stack: ExitStack,
    progress: Progress,
) -> tuple[TrainingPlan, TrainingData]:
    """Return the plan and the data that the run in `workdir` started with, and lock the run.

    Raises `SrzooError` if the command describes another run. The flags are compared before the
    data is read.

    Args:
        workdir: The run's directory.
        manifest: What the run recorded when it started.
        settings: The command that is to resume it.
        plan: The plan for `settings`, with the current defaults.
        input_flags: The flags to compare in addition to `plan.flags`.
        exit_stack: Holds the lock on `workdir`.
        progress: Reports the reading of the data.
    """
    card, plan = manifest.card, _apply_recorded_defaults(plan, settings, manifest)
    # A field that the model has gained since then had its default value. If the subject pattern
    # was not recorded, a different one shows as a different split.
    implied_flags = get_fields(ARCHITECTURES[plan.architecture].module)
    implied_flags["subject_pattern"] = settings.subject_pattern
    _require_same_flags(workdir, implied_flags | manifest.flags, plan.flags | input_flags)
    if is_primary_process():
        exit_stack.enter_context(lock_workdir(workdir))

    datasets, config = open_datasets(settings, plan, progress), plan.degradation_config
    if card.split:
        if manifest.flags.get("has_legacy_cases"):
            datasets = [_select_saved_cases(x, card.split, plan) for x in datasets]
        split = _restore_split(datasets, card.split)
    else:  # Early versions did not save the split.
        split = [
            legacy_splits.restore_legacy_split(x, config, card, settings.subject_pattern)
            for x in datasets
        ]
    data = build_training_data(split, settings, plan)
    _require_same_data(workdir, manifest.flags, data)
    return plan, data


def _apply_recorded_defaults(
    plan: TrainingPlan, settings: TrainSettings, manifest: RunManifest
) -> TrainingPlan:
    """Restore the defaults that depend on the device or on the version, and the card's history."""
    flags, config = manifest.flags, plan.degradation_config
    recipe = replace(
        plan.recipe,
        precision=settings.precision or flags["precision"],
        optimiser=flags["optimiser"],
    )
    if isinstance(config.acquisition, ThickSlices) and not settings.slice_profile:
        recipe = replace(recipe, slice_profile=(profile := flags["slice_profile"]))
        config = replace(config, acquisition=replace(config.acquisition, profile=profile))
    return replace(plan, recipe=recipe, degradation_config=config, history=manifest.card)


def _select_saved_cases(
    dataset: Dataset, saved_split: splits.SavedSplit, plan: TrainingPlan
) -> Dataset:
    """Return `dataset` with the images in `saved_split`, whatever type they are taken for today."""
    fingerprints = {x for subjects in saved_split.values() for cases in subjects for x in cases}
    names = {case.name for case in dataset.cases}
    skipped = [case for case in dataset.unfiltered_cases if case.name not in names]
    cases = [*dataset.cases, *inspection.inspect_cases(skipped, plan.degradation_config)]
    saved = [
        case for case in cases if case.is_synthetic or case.metadata.fingerprint in fingerprints
    ]
    return replace(dataset, cases=saved)


def _restore_split(datasets: list[Dataset], saved_split: splits.SavedSplit) -> list[list[Case]]:
    """Apply `saved_split`. A case that is new, or was moved out of training, gets no split."""
    unique = subjects.remove_duplicates([dataset.cases for dataset in datasets])
    restored = splits.apply_saved_split([case for cases in unique for case in cases], saved_split)
    by_fingerprint = {case.metadata.fingerprint: case for case in restored}

    def restore_case(case: Case) -> Case:
        saved = case if case.is_synthetic else by_fingerprint.get(case.metadata.fingerprint)
        if saved and (case.split in (None, "train") or saved.split != "train"):
            return saved
        return replace(case, split=None)

    return [list(map(restore_case, cases)) for cases in unique]


def _require_same_flags(workdir: Path, recorded: dict[str, Any], flags: dict[str, Any]) -> None:
    recorded, flags = json.loads(json.dumps([recorded, flags]))  # JSON stores a tuple as a list.
    for name, value in flags.items():
        if (previous := recorded.get(name)) != value:
            raise _make_mismatch_error(workdir, f"{format_flag(name)} was {previous}, not {value}")


def _require_same_data(workdir: Path, recorded: dict[str, Any], data: TrainingData) -> None:
    # Version 0.1 identified synthetic cases by their voxels.
    valid_digests = (data.hash_split(), data.hash_split(synthetic_by_name=False))
    if recorded.get("data") not in valid_digests or not all(case.split for case in data.cases):
        raise _make_mismatch_error(workdir, "--data had other cases, or another split or weights")
    # The manifests of early versions lack these two digests.
    for key, difference in [
        ("layout", "--data had the same values, flipped, rotated or with other voxel sizes"),
        ("low", "--low, or the directory of low-resolution files, had other images"),
    ]:
        if key in recorded and recorded[key] != data.digests[key]:
            raise _make_mismatch_error(workdir, difference)


def _make_mismatch_error(workdir: Path, difference: str) -> SrzooError:
    return SrzooError(
        f"{workdir} holds another run: its {difference}. Repeat its command to resume it, or "
        f"choose another --workdir, with --init {workdir} to start from its weights."
    )

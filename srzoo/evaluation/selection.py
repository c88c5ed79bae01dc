"""Selection of the cases to score, so that no method is scored on any method's training data."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from srzoo.datasets.case import SPLITS, Case, Dataset
from srzoo.datasets.degradation import DegradationConfig
from srzoo.datasets.inspection import inspect_cases
from srzoo.datasets.legacy_splits import restore_legacy_split
from srzoo.datasets.splits import apply_saved_split, split_datasets
from srzoo.datasets.subjects import SubjectGrouping, identify_subjects, remove_duplicates
from srzoo.errors import SrzooError
from srzoo.evaluation.settings import EvalSettings
from srzoo.progress import Progress, format_count
from srzoo.weights.model_card import ModelCard

log = logging.getLogger(__name__)

MAX_CACHE_BYTES = 250e6
"""The limit on the voxels that stay in memory between selecting the cases and scoring them."""


class CaseSelection(NamedTuple):
    """The result of `select_cases`."""

    cases: list[Case]
    split: str
    excluded_count: int
    """The number of cases in the split whose subject a checkpoint trained on."""
    candidates: list[Case]
    """Every case that may be a ground truth, in any split."""


def select_cases(
    dataset: Dataset,
    config: DegradationConfig,
    cards: Sequence[ModelCard],
    settings: EvalSettings,
    progress: Progress,
) -> CaseSelection:
    """Select the cases of `dataset` to score under `config`, reporting the reads to `progress`.

    `settings` name the split. Every subject that one of `cards` trained on is excluded.
    """
    has_test_split = dataset.assign_splits or any(case.split == "test" for case in dataset.cases)
    split = settings.split or ("test" if has_test_split else None)
    is_predefined = bool(split) and any(case.split == split for case in dataset.cases)
    other_cases = [case for case in dataset.cases if is_predefined and case.split != split]
    cases = _filter_by_subjects_in_split(dataset.cases, split) if is_predefined else dataset.cases
    dataset = replace(dataset, cases=inspect_cases(cases, config, progress, MAX_CACHE_BYTES))
    grouping = _group_by_subject(dataset.cases, cards, settings)
    cases = grouping.cases[0]

    # One case in a training set excludes its entire subject.
    fingerprints = {fingerprint for card in cards for fingerprint in card.fingerprints}
    ixi_ids = {ixi_id for card in cards for ixi_id in card.ixi_subjects}
    trained_subjects = {
        case.subject
        for case in cases
        if case.metadata.fingerprint in fingerprints or case.ixi_id in ixi_ids
    }
    if not is_predefined and split != "all":
        split_cases = _restore_run_split(dataset, config, cards, settings)
        if split is None and split_cases:
            split = "validation" if any(case.split for case in cases) else "test"
        if split and not split_cases:
            seed = cards[0].split_seed if cards else 0
            seed = seed if settings.split_seed is None else settings.split_seed
            split_cases = split_datasets([dataset], seed)[0]
        splits = {case.name: case.split for case in split_cases}
        cases = [replace(case, split=splits.get(case.name)) for case in cases]
    cases = remove_duplicates([[case for case in cases if split in (None, "all", case.split)]])[0]

    selected = [case for case in cases if case.subject not in trained_subjects]
    excluded_count = len(cases) - len(selected)
    ambiguous_subjects = {case.subject for case in cases}.intersection(grouping.ambiguous_subjects)
    ambiguity = grouping.describe_ambiguity(min(ambiguous_subjects)) if ambiguous_subjects else ""
    if not selected:
        reason = "a checkpoint trained on every subject" if cases else "it has no usable case"
        raise SrzooError(
            f"Nothing to score in {settings.data}: {reason}. {ambiguity or 'Give other --data.'}"
        )
    if ambiguity:
        log.warning("%s Until then, they count as one.", ambiguity)
    if excluded_count:
        log.warning(
            "Left out %s, whose subjects a checkpoint trained on.",
            format_count(excluded_count, "case"),
        )
    return CaseSelection(selected, split or "all", excluded_count, [*dataset.cases, *other_cases])


def _filter_by_subjects_in_split(cases: list[Case], split: str | None) -> list[Case]:
    """Return the `cases` in `split`, and those whose paths suggest the same subjects."""
    identified = identify_subjects([cases]).cases[0]
    subjects = {case.subject for case in identified if case.split == split}
    return [
        case
        for case, identified_case in zip(cases, identified, strict=True)
        if identified_case.subject in subjects
    ]


def _group_by_subject(
    cases: list[Case], cards: Sequence[ModelCard], settings: EvalSettings
) -> SubjectGrouping:
    """Assign subjects to `cases`, from the saved split of a card that covers them all, if any.

    Training refuses ambiguous subjects, so a saved split is more reliable than the paths.
    """
    for card in cards if settings.subject_pattern is None else ():
        if card.split and len(saved_cases := apply_saved_split(cases, card.split)) == len(cases):
            cases = [
                replace(case, subject=saved.subject)
                for case, saved in zip(cases, saved_cases, strict=True)
            ]
            return SubjectGrouping([cases], {})
    return identify_subjects([cases])


def _restore_run_split(
    dataset: Dataset, config: DegradationConfig, cards: Sequence[ModelCard], settings: EvalSettings
) -> list[Case]:
    """Return the cases as split by the first of `cards` whose run split `dataset`, or none."""
    for card in (card for card in cards if settings.split_seed in (None, card.split_seed)):
        if card.split:
            cases = apply_saved_split(dataset.cases, card.split)
            # A dataset that only overlaps the run's has additional cases, and lacks a split.
            splits = {case.split for case in cases}
            has_all_splits = splits == {split for split in SPLITS if card.split[split]}
            if splits - {"train"} and (has_all_splits or len(cases) == len(dataset.cases)):
                return cases
        elif cases := restore_legacy_split(
            dataset, config, card, settings.subject_pattern, verify=True
        ):
            return cases
    return []

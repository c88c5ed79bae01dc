"""Assigning subjects to the training, validation and test splits, and saving a run's split."""

import hashlib
import logging
import os
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace

from srzoo.datasets.case import SPLITS, Case, Dataset, Split
from srzoo.datasets.subjects import SubjectGrouping, identify_subjects, remove_duplicates
from srzoo.errors import SrzooError
from srzoo.progress import format_count, format_truncated_list

log = logging.getLogger(__name__)

SavedSplit = dict[str, list[list[str]]]
"""A model card's `split`: for each split, the fingerprints of each subject's cases."""


def assign_splits(
    subjects: Iterable[str],
    seed: int,
    validation_count: int,
    test_count: int,
    trained_subjects: Collection[str] = (),
) -> dict[str, Split]:
    """Return the split of each of `subjects`, ranked by a hash of `seed` and its id.

    The first `test_count` are for testing, and the next `validation_count` for validation.
    `trained_subjects` rank last, so they are held out only if there are too few others.
    """
    ranked = sorted(
        set(subjects),
        key=lambda s: (s in trained_subjects, hashlib.sha256(os.fsencode(f"{seed}:{s}")).digest()),
    )
    return {
        **dict.fromkeys(ranked[:test_count], "test"),
        **dict.fromkeys(ranked[test_count : test_count + validation_count], "validation"),
        **dict.fromkeys(ranked[test_count + validation_count :], "train"),
    }


def split_datasets(
    datasets: Sequence[Dataset], seed: int, trained_fingerprints: Collection[str] = ()
) -> list[list[Case]]:
    """Return the inspected cases of each of `datasets`, deduplicated, with subjects and splits.

    A subject has the same split in all datasets, which depends on `seed`. Subjects with a case in
    `trained_fingerprints`, on which the initial weights were trained, are held out last.
    """
    grouping = identify_subjects([_apply_benchmark_split(dataset, seed) for dataset in datasets])
    all_predefined = [
        _get_predefined_splits(dataset.name, cases, grouping)
        for dataset, cases in zip(datasets, grouping.cases, strict=True)
    ]
    splits: dict[str, Split] = {}
    for predefined in all_predefined:
        has_validation = "validation" in predefined.values()
        for subject, split in predefined.items():
            # Training subjects stay unassigned if validation subjects must be taken from them.
            if split != "train" or has_validation:
                splits[subject] = max(split, splits.get(subject, split), key=SPLITS.index)
    trained_subjects = {
        case.subject
        for cases in grouping.cases
        for case in cases
        if case.metadata.fingerprint in trained_fingerprints
    }

    unique_cases = remove_duplicates(grouping.cases)
    # Smallest dataset first, so that it gets all three splits before others assign its subjects.
    for dataset, cases, predefined in sorted(
        zip(datasets, unique_cases, all_predefined, strict=True), key=lambda item: len(item[1])
    ):
        if not {"train", "validation"} <= set(predefined.values()):
            case_counts = Counter(case.subject for case in cases if case.split in (None, "train"))
            counts = _count_held_out(dataset.name, case_counts, grouping, splits, bool(predefined))
            splits |= assign_splits(case_counts.keys() - splits, seed, *counts, trained_subjects)
        if moved := sorted(s for s in predefined if predefined[s] != splits[s] != "validation"):
            log.warning(
                "In %s, held out as in another dataset: %s.",
                dataset.name,
                format_truncated_list(moved),
            )
    return [[replace(case, split=splits[case.subject]) for case in cases] for cases in unique_cases]


def _apply_benchmark_split(dataset: Dataset, seed: int) -> list[Case]:
    splits = dataset.assign_splits(seed) if dataset.assign_splits else {}
    return [replace(case, split=splits.get(case.subject, case.split)) for case in dataset.cases]


def _get_predefined_splits(
    dataset_name: str, cases: Sequence[Case], grouping: SubjectGrouping
) -> dict[str, Split]:
    """Return the split of each subject whose `cases` have one. Raise if a subject has two."""
    first_cases: dict[str, Case] = {}
    for case in cases:
        if case.split and (first := first_cases.setdefault(case.subject, case)).split != case.split:
            hint = (
                grouping.describe_ambiguity(case.subject)
                if case.subject in grouping.ambiguous_subjects
                else "Move or remove one, or give --subject-pattern if they are different subjects."
            )
            raise SrzooError(
                f"In {dataset_name}, {case.subject} is in both {first.split}/ and {case.split}/, "
                f"as {first.name} and {case.name}. {hint}"
            )
    return {subject: case.split for subject, case in first_cases.items() if case.split}


def _count_held_out(
    dataset_name: str,
    case_counts: Counter[str],
    grouping: SubjectGrouping,
    splits: dict[str, Split],
    has_predefined_splits: bool,
) -> tuple[int, int]:
    """Return how many (validation, test) subjects a dataset needs in addition to those in `splits`.

    `case_counts` has the number of cases of each subject that is available for training.
    """
    validation_count = min(12, max(1, round(len(case_counts) * 0.08)))
    test_count = 0 if has_predefined_splits else max(1, round(len(case_counts) * 0.12))
    has_too_few = len(case_counts) <= validation_count + test_count
    for subject in grouping.ambiguous_subjects:
        if 2 * case_counts[subject] > case_counts.total() or (case_counts[subject] and has_too_few):
            raise SrzooError(f"In {dataset_name}: {grouping.describe_ambiguity(subject)}")
    if has_too_few:
        raise SrzooError(
            f"{dataset_name} has {format_count(len(case_counts), 'subject')} to train on"
            f"{f' ({format_truncated_list(sorted(case_counts))})' if case_counts else ''}, too few "
            f"to hold any out: training needs {validation_count + test_count + 1}. Add scans, or "
            "give --subject-pattern if the files are grouped incorrectly."
        )
    assigned = Counter(map(splits.get, case_counts))
    return max(0, validation_count - assigned["validation"]), max(0, test_count - assigned["test"])


def serialize_split(cases: Iterable[Case]) -> SavedSplit:
    """Return the subjects and splits of the inspected `cases`, in a model card's form.

    Synthetic cases are omitted: their split is fixed, and their rounding depends on the machine.
    """
    groups: dict[Split | None, dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
    for case in cases:
        if not case.is_synthetic:
            groups[case.split][case.subject].append(case.metadata.fingerprint)
    return {split: sorted(map(sorted, groups[split].values())) for split in SPLITS}


def apply_saved_split(cases: Sequence[Case], saved_split: SavedSplit) -> list[Case]:
    """Return those of the inspected `cases` that are in `saved_split`, grouped and split as there.

    If several saved subjects get the same inferred label, each takes its first case's name.
    """
    groups = {
        fingerprint: (split, index)
        for split in SPLITS
        for index, fingerprints in enumerate(saved_split[split])
        for fingerprint in fingerprints
    }
    members = [
        (groups[case.metadata.fingerprint], case)
        for case in identify_subjects([cases]).cases[0]
        if case.metadata.fingerprint in groups
    ]
    first_cases = dict(reversed(members))
    label_counts = Counter(case.subject for case in first_cases.values())
    labels = {
        group: case.name if label_counts[case.subject] > 1 else case.subject
        for group, case in first_cases.items()
    }
    return [replace(case, subject=labels[group], split=group[0]) for group, case in members]

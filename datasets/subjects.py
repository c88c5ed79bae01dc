"""Grouping cases by subject, over all datasets at once. Training and evaluation share this rule."""

import logging
import re
import shlex
from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

from srzoo.datasets.case import Case
from srzoo.datasets.subject_inference import get_common_prefix, infer_subject_hints
from srzoo.progress import format_count, format_truncated_list

log = logging.getLogger(__name__)


class SubjectGrouping(NamedTuple):
    """The result of `identify_subjects`."""

    cases: list[list[Case]]
    """Each dataset's cases, with `subject` set."""
    ambiguous_subjects: dict[str, list[str]]
    """For each subject that may be several people, the labels that were merged into it."""

    def describe_ambiguity(self, subject: str) -> str:
        """Return a message for the ambiguous `subject`, with an example of `--subject-pattern`."""
        labels = self.ambiguous_subjects[subject]
        prefix = re.sub(r"\d+$", "", get_common_prefix(labels))
        example = shlex.quote((re.escape(prefix).replace(r"\-", "-") or "^") + "[^-_./ ]+")
        return (
            f"Cannot infer from the paths whether {format_truncated_list(labels, 3)} are one "
            f"subject. Specify the subject's part of a path, as in --subject-pattern {example}, or "
            "give --subject-pattern '.+' if every file is a different subject. For a subject at "
            "the start of the file name, in any directory, the pattern is '([^-_./ ]+)[^/]*$'."
        )


def identify_subjects(datasets: Sequence[Sequence[Case]]) -> SubjectGrouping:
    """Give one subject to all cases of `datasets` that share a subject key or a fingerprint.

    Ambiguous cases are merged too, so that no person can be in two splits.
    """
    groups: dict[Hashable, dict[tuple[int, int], Case]] = defaultdict(dict)
    for dataset_index, cases in enumerate(datasets):
        for case_index, case in enumerate(cases):
            groups[dataset_index, case.split][dataset_index, case_index] = case
    ordered = {position: case for group in groups.values() for position, case in group.items()}
    all_hints = infer_subject_hints([list(group.values()) for group in groups.values()])
    certain_keys = [
        hints.certain_keys | ({("voxels", c.metadata.fingerprint)} if c.cached_metadata else set())
        for hints, c in zip(all_hints, ordered.values(), strict=True)
    ]
    labels = _merge_labels([hints.label for hints in all_hints], certain_keys)
    subjects = _merge_labels(
        labels,
        (keys | hints.candidate_keys for keys, hints in zip(certain_keys, all_hints, strict=True)),
    )

    subject_at, merged_labels = dict(zip(ordered, subjects, strict=True)), defaultdict(set)
    for label, subject in zip(labels, subjects, strict=True):
        merged_labels[subject].add(label)
    return SubjectGrouping(
        [
            [replace(case, subject=subject_at[dataset_index, i]) for i, case in enumerate(cases)]
            for dataset_index, cases in enumerate(datasets)
        ],
        {subject: sorted(merged) for subject, merged in merged_labels.items() if len(merged) > 1},
    )


def _merge_labels(labels: Sequence[str], keys: Iterable[set[Hashable]]) -> list[str]:
    """Map each of `labels` to the smallest label that shared `keys` connect it to."""
    from scipy.cluster.hierarchy import DisjointSet  # Slow to import.

    components, first_label = DisjointSet(labels), dict[Hashable, str]()
    for label, label_keys in zip(labels, keys, strict=True):
        for key in label_keys:
            components.merge(label, first_label.setdefault(key, label))
    smallest = {components[label]: label for label in sorted(labels, reverse=True)}
    return [smallest[components[label]] for label in labels]


def remove_duplicates(datasets: Sequence[Sequence[Case]]) -> list[list[Case]]:
    """Keep only the first inspected case with each fingerprint, over all `datasets`."""
    originals: dict[str, Case] = {}
    unique_cases = [
        [case for case in cases if originals.setdefault(case.metadata.fingerprint, case) is case]
        for cases in datasets
    ]
    if duplicates := [
        f"{case.name} is {original.name}"
        for cases in datasets
        for case in cases
        if (original := originals[case.metadata.fingerprint]) is not case
    ]:
        log.warning(
            "Skipped %s with duplicate voxels: %s.",
            format_count(len(duplicates), "case"),
            format_truncated_list(duplicates),
        )
    return unique_cases

"""The split rules of versions 0.1 and 0.2, for runs that did not store their split.

The behaviour must never change. The heuristics here are therefore frozen copies: do not replace
them with imports of the current ones.
"""

import hashlib
import os
import re
from dataclasses import replace
from pathlib import Path

import numpy as np

from srzoo.datasets.case import Case, Dataset, Split
from srzoo.datasets.degradation import DegradationConfig
from srzoo.datasets.inspection import inspect_cases
from srzoo.datasets.subject_inference import match_subject_pattern
from srzoo.weights.model_card import ModelCard

_LABEL_NAME = r"([a-z]*mask|[ad]?seg|segmentation|probseg|aparc|wmparc|label(map)?s?)\d*"
_SKIPPED_STEM = re.compile(
    rf"^{_LABEL_NAME}($|[-_.+ ])|[-_.+ ]{_LABEL_NAME}$|part-phase|(^|[-_. ])(phase(diff|\d)?|ph)$",
    re.IGNORECASE,
)


def _get_stem(path: Path) -> str:
    is_compressed = "".join(path.suffixes[-2:]).lower() in (".nii.gz", ".hdr.gz", ".img.gz")
    return Path(path.stem).stem if is_compressed else path.stem


def _measure_regions(voxels: np.ndarray, background: float) -> tuple[float, int]:
    """Return the fraction of foreground voxels in constant regions or isolated, and their count."""
    padded = np.pad(
        np.where(np.isfinite(voxels), voxels, background), 1, constant_values=background
    )
    constant_axis_count, is_isolated = np.zeros(padded.shape, np.uint8), True
    for axis in range(padded.ndim):
        neighbours = np.stack([np.roll(padded, shift, axis) for shift in (-1, 1)])
        constant_axis_count += (neighbours == padded).any(0)
        is_isolated &= ((neighbours == padded) | (neighbours == background)).all(0)
    is_label = ((constant_axis_count >= 2) | is_isolated)[padded != background]
    return int(is_label.sum()) / max(is_label.size, 1), is_label.size


def _is_label_map(voxels: np.ndarray) -> bool:
    """Return whether `voxels` has two values, or integers that form regions or isolated points."""
    sample = voxels.ravel("K")[:: voxels.size // 100_003 + 1].astype(float)
    values, counts = np.unique(sample[np.isfinite(sample)], return_counts=True)
    if not values.size or (
        values.size > 2 and (np.abs(values - values.round()).max() >= 0.1 or np.ptp(values) < 0.9)
    ):
        return False
    if values.size <= 2 and np.unique(voxels[np.isfinite(voxels)]).size == 2:
        return True
    background = float(values[counts.argmax()])
    centre = tuple(slice(max(0, size // 2 - 24), size // 2 + 24) for size in voxels.shape)
    fraction, count = _measure_regions(voxels[centre], background)
    return (count <= 5000 or fraction >= 0.5) and _measure_regions(voxels, background)[0] > 0.85


def _select_cases(dataset: Dataset, config: DegradationConfig, model_card: ModelCard) -> list[Case]:
    """Return the cases that those versions used, which include maps, copies and srzoo's outputs."""
    candidates = [
        case
        for case in dataset.unfiltered_cases or dataset.cases
        if config.preprocessing.is_for_photos
        or not _SKIPPED_STEM.search(_get_stem(case.subject_path))
    ]
    usable = {case.name: case for case in dataset.cases}
    usable |= {
        case.name: case
        for case in inspect_cases([c for c in candidates if c.name not in usable], config)
        if case.metadata.fingerprint in model_card.fingerprints
        or not _is_label_map(case.read().ground_truth.voxels)
    }
    splits = dataset.assign_splits(model_card.split_seed) if dataset.assign_splits else {}
    return [
        replace(usable[case.name], split=splits.get(case.subject, case.split))
        for case in candidates
        if case.name in usable
    ]


def _infer_subject(case: Case, config: DegradationConfig, subject_pattern: str | None) -> str:
    if (path := case.subject_path) == Path():
        return case.subject
    if subject_pattern is not None:
        return match_subject_pattern(path.as_posix(), subject_pattern)
    if config.preprocessing.is_for_photos:
        return path.with_suffix("").as_posix()
    if case.patient_id is not None and len(path.parts) == 1:
        return case.patient_id
    if match := re.search(r"(?<![a-z])sub-[a-z0-9]+", path.as_posix(), re.IGNORECASE):
        return match[0]
    if match := re.search(r"(?<![a-z])IXI[-_]?(\d{3})(?!\d)", path.as_posix(), re.IGNORECASE):
        return f"IXI{match[1]}"
    return path.parts[0] if len(path.parts) > 1 else _get_stem(path)


def _split_cases(cases: list[Case], seed: int) -> list[Case]:
    splits: dict[str, Split] = {case.subject: case.split for case in cases if case.split}
    if not {"train", "validation"} <= set(splits.values()):
        subjects = sorted(
            {case.subject for case in cases if case.split in (None, "train")},
            key=lambda subject: hashlib.sha256(os.fsencode(f"{seed}:{subject}")).digest(),
        )
        test_count = 0 if splits else max(1, round(len(subjects) * 0.12))
        held_out_count = test_count + min(12, max(1, round(len(subjects) * 0.08)))
        splits |= {
            subject: "test" if i < test_count else "validation" if i < held_out_count else "train"
            for i, subject in enumerate(subjects)
        }
    return [replace(case, split=splits[case.subject]) for case in cases]


def restore_legacy_split(
    dataset: Dataset,
    config: DegradationConfig,
    model_card: ModelCard,
    subject_pattern: str | None,
    verify: bool = False,
) -> list[Case]:
    """Return the cases that a legacy run used, with their subjects and splits.

    Args:
        dataset: One dataset, with inspected cases. Those versions split each dataset separately.
        config: The configuration with which `dataset` was inspected.
        model_card: The run's model card, for its split seed and training fingerprints.
        subject_pattern: The run's `--subject-pattern`.
        verify: Accept a split only if the run trained on all of its training cases. If the split
            by `subject_pattern` fails this, try without a pattern, and then return no cases.
    """
    candidates = _select_cases(dataset, config, model_card)
    for pattern in (subject_pattern, None):
        cases = _split_cases(
            [replace(c, subject=_infer_subject(c, config, pattern)) for c in candidates],
            model_card.split_seed,
        )
        training = {case.metadata.fingerprint for case in cases if case.split == "train"}
        if not verify or (training and training.issubset(model_card.fingerprints)):
            return cases
    return []

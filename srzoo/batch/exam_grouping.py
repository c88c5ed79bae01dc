"""Grouping scans into exams: the scans of one person at one visit."""

import functools
import re
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

from srzoo.batch.inputs import Input
from srzoo.errors import SrzooError
from srzoo.io import filenames
from srzoo.io.dicom_series import Series
from srzoo.io.sidecars import load_bids_schema
from srzoo.progress import format_truncated_list

_SUBJECT = re.compile(r"sub-.+")
_VISIT = re.compile(r"ses-.+|(ses|session|visit|tp|timepoint)-?\d+", re.IGNORECASE)
"""BIDS's `ses-`. Its common variants also separate scans, so that two visits are not joined."""


class ExamId(NamedTuple):
    """What the scans of one exam have in common."""

    is_dicom: bool
    subject: frozenset[str]
    visit: frozenset[str]
    directory: tuple[str, ...] = ()
    """The path above the data type. It separates datasets that both have a `sub-01`."""

    def contradicts(self, other: ExamId) -> bool:
        """Return whether `other` is known to be of another person or another visit."""
        has_visits = bool(self.visit and other.visit)
        is_different = self.subject != other.subject or (has_visits and self.visit != other.visit)
        return self.is_dicom == other.is_dicom and is_different


@functools.cache
def _load_data_types() -> set[str]:
    return {x["value"] for x in load_bids_schema()["objects"]["datatypes"].values()}


def identify_exam(item: Input, root: Path) -> ExamId | None:
    """Return the exam of `item`, which is below `root`, or None if nothing identifies it."""
    series = item.source if isinstance(item.source, Series) else None
    if series and series.study_uid:
        return ExamId(True, frozenset([series.patient_id]), frozenset([series.study_uid]))
    directories = list(item.path.parent.relative_to(root).parts)
    for name in reversed(root.resolve().parts):  # The input may be a directory of one subject.
        if not (name in _load_data_types() or _VISIT.fullmatch(name) or _SUBJECT.fullmatch(name)):
            break
        directories.insert(0, name)
        if _SUBJECT.fullmatch(name):
            break
    words = [
        word for name in (*directories, filenames.get_stem(item.path)) for word in name.split("_")
    ]
    if not (subject := frozenset(filter(_SUBJECT.fullmatch, words))):
        return None
    directory = [name for name in directories if name not in _load_data_types()]
    directory += [series.patient_id] if series else []
    return ExamId(False, subject, frozenset(filter(_VISIT.fullmatch, words)), tuple(directory))


def group_by_exam(inputs: list[Input], root: Path) -> dict[ExamId | None, list[Input]]:
    """Return `inputs`, the scans below `root`, by their exam. None collects those without one."""
    groups = defaultdict(list)
    for item in inputs:
        groups[identify_exam(item, root)].append(item)
    return dict(groups)


def make_layout_error(flag: str, inputs: list[Input], root: Path) -> SrzooError:
    """Return the error that `flag` needs the exam of `inputs`, which are below `root`."""
    names = format_truncated_list([item.path.relative_to(root) for item in inputs], 3)
    return SrzooError(
        f"{flag} joins only scans of one person and visit, and nothing identifies those of {names} "
        f"in {root}. Put each exam in a directory sub-LABEL/ or sub-LABEL/ses-LABEL/, or start "
        "its file names that way. Or upscale one file at a time, with the others as --reference."
    )

"""Subject keys from paths and DICOM headers.

Cases are separated only on positive evidence: a declared id, a labelled number, or a directory
of known contrasts. Otherwise every token of a path is a candidate id, unless all paths contain it.
"""

import re
from collections import Counter
from collections.abc import Collection, Hashable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from srzoo.datasets.case import Case
from srzoo.errors import SrzooError
from srzoo.io.filenames import get_stem

_BIDS = re.compile(r"(?<![a-z])sub-([a-z0-9]+)", re.IGNORECASE)
_IXI = re.compile(r"(?<![a-z])IXI[-_]?(\d{3})(?!\d)", re.IGNORECASE)
_LABELLED_NUMBER = re.compile(
    r"(?<![a-z])(?:sub|subj|subject|pat|patient|participant|volunteer)[-_. ]?(\d+)", re.IGNORECASE
)
_DESCRIPTION = re.compile(
    r"(?<![a-z])((t1|t2|pd)(w|c|ce|gd|n|f|star)?|flair|dwi|adc|swi|bold|mprage|anat|func"
    r"|ax|axial|tra|cor|coronal|sag|sagittal|pre|post|baseline|followup"
    r"|(slice|frame|echo|run|ses|session|visit|series|(?<=[-_ ])(z|sl))[-_ ]?\d+)(?![a-z0-9])",
    re.IGNORECASE,
)
"""Removed from subject labels. Splits are hashed from labels, so add new terms to `_SEQUENCE`."""

_SEQUENCE = re.compile(
    r"(?<![a-z])(stir|tirm|ciss|fiesta|haste|b?ssfp|trufi|[tf]se|gre|spgr|flash|vibe|dixon"
    r"|mp2rage|tof|mra|angio|dti|asl|dce|localizer)(?![a-z0-9])"
    r"|^(19|20)\d\d[-_.]?(0[1-9]|1[0-2])[-_.]?[0-3]\d$",
    re.IGNORECASE,
)
"""A sequence name, or a path component that is a date. Removed from keys, but not from labels."""

_LABELLED_DIRECTORY = re.compile(r"(p|id|case)[-_ ]?\d+", re.IGNORECASE)
_GENERIC_FILE_NAME = re.compile(
    r"(scan|image|img|mri?|volume|raw|orig|new|old|brain|head|spine|knee)[-_ ]?[1-9]?\.[a-z.]+"
    r"|(im|img|image)?[-_ ]?\d+\.(png|tiff?|jpe?g|bmp)",
    re.IGNORECASE,
)
_ID_PREFIX = re.compile(r"(?<!\d)(0\d+|(?!19|20)\d{3,})\D|(?<![a-z])(p|s|id)\d+\D", re.IGNORECASE)
_CASE_BOUNDARY = re.compile(r"(?<=[a-z])(?=[A-Z])|(?<=[A-Z]{2})(?=[a-z])")
_TOKEN = re.compile(
    r"(?:19|20)\d\d-\d\d-\d\d|\b(?=\d*[a-f])[0-9a-f]{8}[-0-9a-f]*\b|\d+|[^\W\d]+", re.IGNORECASE
)
"""A date or a hexadecimal id is one token."""

_ALPHANUMERIC_ID = re.compile(r"\b(?![a-f\d]+\b)[^\W\d]+\d+\b", re.IGNORECASE)
"""Such as `P01`, which must match the key of `sub-P01`. Excludes groups of a hexadecimal id."""


class SubjectHints(NamedTuple):
    """The evidence for the subject of one case."""

    label: str
    """The proposed name of the subject."""
    certain_keys: set[Hashable]
    """Cases that share one of these are the same subject."""
    candidate_keys: set[Hashable]
    """Cases that share one of these may be the same subject."""
    shared_id: str = ""
    """The common prefix of the group's names, if it resembles an id. It is a candidate key too."""


def parse_ixi_id(name: str) -> int | None:
    """Return the IXI subject number in `name`, or None if it has none."""
    return int(match[1]) if (match := _IXI.search(name)) else None


def match_subject_pattern(path: str, pattern: str) -> str:
    """Return the first group, or else the whole match, of the regex `pattern` in `path`."""
    try:
        match = re.search(pattern, path)
    except re.error as error:
        raise SrzooError(
            f"--subject-pattern '{pattern}' is not a valid regular expression: {error}."
        ) from error
    if not match or not (subject := match[1 if match.lastindex else 0]):
        raise SrzooError(f"--subject-pattern '{pattern}' finds no subject in {path}.")
    return subject


def infer_subject_hints(groups: Sequence[Sequence[Case]]) -> list[SubjectHints]:
    """Return the hints of all cases of `groups` in order. A group shares one naming convention."""
    all_hints = [_infer_group_hints(group, len(groups)) for group in groups]
    # A token in every name of one group still identifies a subject if it does in another group.
    distinguishing_keys = {
        key
        for group in all_hints
        for key, count in Counter(key for hints in group for key in hints.candidate_keys).items()
        if count < len(group)
    } | {key for group in all_hints for hints in group for key in hints.certain_keys}
    return [
        hints._replace(
            candidate_keys=hints.candidate_keys & distinguishing_keys | {hints.shared_id} - {""}
        )
        for group in all_hints
        for hints in group
    ]


def _normalize_id(text: str) -> str:
    """Fold the case of `text`, and remove zero padding and separators other than between digits."""
    return re.sub(r"(?<!\d)0+(?=\d)|(?<!\d)[-_. ]|[-_. ](?!\d)", "", text.casefold())


def _make_certain_hints(label: str, subject_id: str) -> SubjectHints:
    return SubjectHints(label, {_normalize_id(subject_id)}, set())


def _infer_group_hints(cases: Sequence[Case], group_count: int) -> list[SubjectHints]:
    declared = list(map(_read_declared_id, cases))
    undeclared = [case for case, hints in zip(cases, declared, strict=True) if not hints]
    matches = [m for c in undeclared if (m := _LABELLED_NUMBER.search(c.subject_path.as_posix()))]
    inferred = (
        (_make_certain_hints(match[0], match[1]) for match in matches)
        if len(matches) == len(undeclared)
        else _infer_ids(undeclared, group_count)
    )
    return [hints or next(inferred) for hints in declared]


def _read_declared_id(case: Case) -> SubjectHints | None:
    """Return the id from the dataset or the user, BIDS, IXI, or a top-level series' PatientID."""
    if not case.subject and (match := _BIDS.search(case.subject_path.as_posix())):
        return _make_certain_hints(match[0], match[1])
    ixi_id = parse_ixi_id(case.subject_path.as_posix())
    patient_id = case.patient_id if len(case.subject_path.parts) == 1 else None
    label = case.subject or (patient_id if ixi_id is None else f"IXI{ixi_id:03}")
    return None if label is None else _make_certain_hints(label, label)


def _split_path(path: Path) -> list[tuple[str, str]]:
    """Return (label, key) for each component of `path` that is more than a scan description."""
    labels = (_DESCRIPTION.sub("", p).strip("-_. ") for p in (*path.parts[:-1], get_stem(path)))
    return [(label, key) for label in labels if (key := _SEQUENCE.sub("", label).strip("-_. "))]


def _tokenize(text: str) -> set[Hashable]:
    """Return the tokens of `text`. Numbers also get their index, so `1_2` and `2_1` differ."""
    text = text.replace("_", " ")
    tokens = list(map(_normalize_id, _TOKEN.findall(text)))
    variants = _TOKEN.findall(_CASE_BOUNDARY.sub(" ", text)) + _ALPHANUMERIC_ID.findall(text)
    return {*tokens, *map(_normalize_id, variants), *enumerate(filter(str.isdecimal, tokens))}


def _find_subject_directories(cases: Sequence[Case], keys: Sequence[list[str]]) -> set[str]:
    """Return the first components of `keys` with evidence of being subjects, if most have it.

    Evidence is a labelled number, a file with only a known contrast below that component
    (`anna/t1.nii`), or only generic file names below it (`anna/scan1.nii`, `anna/012.png`).
    """
    confirmed = {
        top
        for top, *below in keys
        if not below
        or _LABELLED_DIRECTORY.fullmatch(top)
        or (set(below) == {top} and not top.isdecimal())
    }
    unconfirmed = {
        top
        for case, (top, *below) in zip(cases, keys, strict=True)
        if len(below) > 1 or not _GENERIC_FILE_NAME.fullmatch(case.subject_path.name)
    } - confirmed
    directories = {top for top, *_ in keys} - unconfirmed
    return directories if len(directories) > len(unconfirmed) else set()


def _infer_ids(cases: Sequence[Case], group_count: int) -> Iterator[SubjectHints]:
    """Label each of `cases` by its first path component, with all candidate ids as keys."""
    components = [
        _split_path(case.subject_path)
        or [(case.patient_id or get_stem(case.subject_path), case.patient_id or "")]
        for case in cases
    ]
    keys = [[key for _, key in pairs] for pairs in components]
    patient_ids = {case.patient_id for case in cases}
    # If all the data's files are named 1 or 2, those are scan indices: a split needs 3 subjects.
    has_only_indices = group_count == 1 and all(below in (["1"], ["2"]) for _, *below in keys)
    ignores_files = has_only_indices or (len(patient_ids) > 1 and all(patient_ids))
    subject_directories = _find_subject_directories(cases, keys)
    prefix = get_common_prefix(tops := {top for top, *_ in keys})
    shared_id = prefix if len(tops) > 1 and _ID_PREFIX.search(prefix) else ""
    for case, ((label, top), *_), case_keys in zip(cases, components, keys, strict=True):
        candidates = top if ignores_files or top in subject_directories else "/".join(case_keys)
        candidate_keys = _tokenize(candidates) | {_normalize_id(case.patient_id or "")}
        yield SubjectHints(label, {_normalize_id(top)}, candidate_keys - {""}, shared_id)


def get_common_prefix(texts: Collection[str]) -> str:
    """Return the longest string with which all of `texts` start."""
    first, last = min(texts, default=""), max(texts, default="")
    mismatches = (i for i, (a, b) in enumerate(zip(first, last, strict=False)) if a != b)
    return first[: next(mismatches, len(first))]

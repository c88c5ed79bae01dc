"""A case's other scans: those of the same subject and visit, for `--references contrasts`."""

import functools
import logging
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from srzoo.datasets.case import Case, CaseData
from srzoo.estimation.registration import RegistrationError, register_rigid
from srzoo.geometry import Grid, RigidTransform, Volume, split_volumes
from srzoo.operators import fill_missing

log = logging.getLogger(__name__)

_SESSION = re.compile(r"(?<![a-z])ses-([a-z0-9]+)", re.IGNORECASE)


def find_other_cases(cases: Sequence[Case]) -> list[list[Case]]:
    """Return for each of `cases`, whose subjects are known, the others of its subject and visit."""
    exams = defaultdict(list)
    for case in cases:
        exams[_get_exam_key(case)].append(case)
    return [[other for other in exams[_get_exam_key(case)] if other is not case] for case in cases]


def attach_other_scans(cases: Sequence[Case], *, registers: bool) -> list[Case]:
    """Return `cases`, whose subjects are known, each also reading the rest of its exam.

    With `registers`, only isotropic ground truths get other scans, which are aligned to them.
    Scans that share a grid then count as co-registered already.
    """

    def attach(case: Case, others: list[Case]) -> Case:
        motions: dict | None = {} if registers else None
        return replace(case, read=functools.partial(_read_exam, case, others, motions))

    return list(map(attach, cases, find_other_cases(cases), strict=True))


def _get_exam_key(case: Case) -> tuple[str, ...]:
    sessions = {session.casefold() for session in _SESSION.findall(case.name)}
    return case.subject, case.study_uid or "", *sorted(sessions)


def _get_first_volume(case_data: CaseData) -> Volume:
    volume = case_data.ground_truth
    return volume.with_voxels(fill_missing(split_volumes(volume.voxels)[0])[0])


def _read_exam(
    case: Case, others: list[Case], motions: dict[str, RigidTransform | None] | None
) -> CaseData:
    """Read `case` with `others`. If they are to be aligned, `motions` caches their motions."""
    case_data = case.read()
    is_isotropic = len(case_data.ground_truth.grid.get_fine_axes()) == 3
    if not case_data.has_position or not (is_isotropic or motions is None):
        return case_data
    scans = {
        other.name: _get_first_volume(x) for other in others if (x := other.read()).has_position
    }
    if motions is None:
        return replace(case_data, other_scans=scans)
    for name in scans.keys() - motions.keys():
        fixed, moving = _get_first_volume(case_data), scans[name]
        grids = (volume.to_file_orientation().grid for volume in (fixed, moving))
        try:
            is_aligned = not Grid.get_changed_axes(*grids)
            motions[name] = RigidTransform() if is_aligned else register_rigid(fixed, moving)
        except RegistrationError as error:
            log.warning("%s is no reference for %s: %s", name, case.name, error)
            motions[name] = None
    aligned = {
        name: replace(scan, grid=scan.grid.transform(motion))
        for name, scan in scans.items()
        if (motion := motions[name])
    }
    return replace(case_data, other_scans=aligned)

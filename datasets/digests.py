"""Digests by which runs and results recognise their data. They are stored, and must not change."""

import hashlib
import zlib
from collections.abc import Callable, Iterable

import numpy as np

from srzoo.datasets.case import Case, CaseData, CaseDigests


def hash_voxels(voxels: np.ndarray) -> str:
    """Return the CRC-32 of `voxels` (any shape), independent of their memory layout."""
    return f"{zlib.crc32(np.ascontiguousarray(voxels.T + 0).data):08x}"


def compute_digests(case_data: CaseData) -> CaseDigests:
    """Return the digests of the ground truth and of the low-resolution image in `case_data`."""
    axes = case_data.ground_truth.grid.affine[:3, :3].round(3) + 0
    return CaseDigests(
        f"{hash_voxels(case_data.ground_truth.voxels)} {axes.tolist()}",
        "" if case_data.low_res is None else hash_voxels(case_data.low_res),
    )


def _hash_texts(texts: Iterable[str]) -> str:
    return hashlib.sha256(repr(sorted(texts)).encode()).hexdigest()[:16]


def hash_cases(cases: Iterable[Case], get_key: Callable[[Case], object]) -> str:
    """Hash `get_key(case)`, a string or a plain tuple, over `cases` in any order."""
    return _hash_texts(repr(get_key(case)) for case in cases)


def hash_low_res_inputs(cases: Iterable[Case]) -> str:
    """Hash the precomputed low-resolution images of `cases`, each with its ground truth."""
    # These texts are the stored form, independent of the names in `CaseDigests`.
    return _hash_texts(
        f"Digests(layout={digests.layout!r}, low={digests.low_res!r})" if digests.low_res else "''"
        for digests in (case.digests for case in cases)
    )

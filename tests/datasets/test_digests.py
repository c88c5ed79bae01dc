"""Fingerprints and digests. The literal values are those that version 0.3.0 computes and stores."""

import numpy as np
import pytest

from srzoo.datasets.case import Case, CaseData, UnusableCaseError
from srzoo.datasets.digests import compute_digests, hash_cases, hash_low_res_inputs
from srzoo.geometry.volume import Volume

VOXELS = np.arange(24, dtype=np.float32).reshape(2, 3, 4)


def compute_fingerprint(voxels):
    return CaseData(Volume.from_array(voxels)).compute_metadata().fingerprint


def test_fingerprint_ignores_orientation_but_not_a_changed_voxel(make_phantom):
    voxels = make_phantom()
    original = compute_fingerprint(voxels)
    assert compute_fingerprint(voxels[::-1].T) == original
    voxels[0, 0, 0] += 1
    assert compute_fingerprint(voxels) != original


@pytest.mark.parametrize("values", [[3, 3], [-2, 0], [np.nan, np.inf], [-np.inf, 3, np.inf]])
def test_compute_metadata_rejects_blank_volume(values):
    with pytest.raises(UnusableCaseError, match="blank"):
        compute_fingerprint(np.resize(np.float32(values), VOXELS.shape))


def test_digests_equal_released_values():
    cases = [
        Case("", "", None, digests=compute_digests(CaseData(Volume.from_array(VOXELS), low_res)))
        for low_res in (VOXELS[:1], None)
    ]
    assert compute_fingerprint(VOXELS) == "45a99655901702d5"
    assert hash_low_res_inputs(cases) == "4928e4a75d07c82c"
    assert hash_cases(cases, lambda case: case.digests.layout) == "ac3cb8bf333796d1"

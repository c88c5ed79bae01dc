"""The expected splits are those that version 0.3.0 restores for a run of version 0.1 or 0.2."""

from pathlib import Path

import numpy as np
import pytest

from srzoo.datasets.case import Case, CaseData, CaseMetadata, Dataset
from srzoo.datasets.degradation import DegradationConfig
from srzoo.datasets.legacy_splits import restore_legacy_split
from srzoo.geometry.volume import Volume
from srzoo.weights.model_card import ModelCard

EXPECTED = {
    "sub-0/t1.nii.gz": ("sub-0", "validation"),
    **{f"sub-{index}/t1.nii.gz": (f"sub-{index}", "train") for index in range(1, 8)},
    "x/IXI_012-T1.nii": ("IXI012", "test"),
    "anna/a.nii": ("anna", "train"),
    "anna/b.nii": ("anna", "train"),
    "bert.nii.gz": ("bert", "train"),
    "bert_t2.nii": ("bert_t2", "train"),
}
TRAINING_NAMES = [name for name, (_, split) in EXPECTED.items() if split == "train"]


def make_case(name):
    metadata = CaseMetadata((), None, "", fingerprint=name)
    return Case(name, "", None, subject_path=Path(name), cached_metadata=metadata)


def restore_split(fingerprints=(), subject_pattern=None, verify=False, unfiltered_cases=()):
    cases = [make_case(name) for name in [*EXPECTED, "sub-1/brain_mask.nii.gz"]]
    dataset = Dataset("scans", cases, unfiltered_cases=[*cases, *unfiltered_cases])
    model_card = ModelCard("csn", {}, 2, "kspace", split_seed=3, fingerprints=list(fingerprints))
    cases = restore_legacy_split(dataset, DegradationConfig(), model_card, subject_pattern, verify)
    return {case.name: (case.subject, case.split) for case in cases}


def test_restore_legacy_split_equals_released_split():
    assert restore_split() == EXPECTED


def test_restore_legacy_split_verifies_training_cases_with_and_without_pattern():
    assert restore_split(TRAINING_NAMES, verify=True) == EXPECTED
    assert restore_split(TRAINING_NAMES, subject_pattern=".+", verify=True) == EXPECTED
    assert restore_split(TRAINING_NAMES[1:], verify=True) == {}


@pytest.mark.parametrize("label_count", [2, 4, None])
def test_restore_legacy_split_includes_filtered_case_unless_label_map(make_phantom, label_count):
    voxels = make_phantom()
    if label_count:
        labels = np.arange(32, dtype=np.float32) // (32 // label_count)
        voxels = np.broadcast_to(labels[:, None, None], voxels.shape)
    case_data = CaseData(Volume.from_array(voxels))
    case = Case("extra.nii", "", lambda: case_data, subject_path=Path("extra.nii"))
    assert ("extra.nii" in restore_split(unfiltered_cases=[case])) == (label_count is None)

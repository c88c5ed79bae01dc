"""The flags, the self-check and the metadata of a plan."""

import json
from dataclasses import replace

import nibabel as nib
import numpy as np
import pytest

import srzoo
from benchmarks.slice_profiles import simulate_slices
from srzoo.datasets.synthetic import generate_isotropic
from srzoo.geometry.transforms import RigidTransform
from srzoo.inference import references as references_module
from srzoo.inference.options import UpscaleOptions
from srzoo.inference.plan import make_plan
from srzoo.inference.problem import SelfCheck
from srzoo.inference.quality import (
    describe_metadata,
    find_flags,
    get_self_check_skip_reason,
    run_self_check,
)
from srzoo.inference.references import Exam, Reference
from srzoo.io.reading import open_scan, to_scan

SPACING = 3


def plan_stack(voxels, spacing=SPACING, checkpoint="mri-slices", references=(), **options):
    affine = nib.affines.from_matvec(np.diag([1, 1, spacing]), [0, 0, (spacing - 1) / 2])
    scan = to_scan(nib.Nifti1Image(voxels.astype(np.float32), affine))
    options = UpscaleOptions(**{"voxel_size": 1} | options)
    return make_plan(scan, srzoo.load(checkpoint), options, Exam(references))


def make_reference(voxels, motion=None, origin=(0, 0, 0), name="study/sub-01/t1.nii.gz"):
    image = nib.Nifti1Image(voxels, nib.affines.from_matvec(np.eye(3), origin))
    return replace(Reference.from_scan(to_scan(image)), name=name, motion=motion)


def get_codes(plan):
    return [flag.code for flag in find_flags(plan)]


@pytest.fixture(scope="module")
def anatomy():
    return 900 * abs(generate_isotropic(0).ground_truth.voxels[:48, :48, :48])


@pytest.fixture
def stack(anatomy):
    return simulate_slices(anatomy, "flat-top", SPACING, SPACING)


def test_find_flags_is_empty_for_clean_stack(stack):
    assert find_flags(plan_stack(stack)) == []


def test_find_flags_names_dark_slice_of_intensity_only(stack):
    stack[..., 6] = 0
    ((code, reason),) = find_flags(plan_stack(stack))
    assert code == "dark_slice"
    assert reason.startswith("slice 6 is dark")
    assert find_flags(plan_stack(stack.round(), labels=True)) == []


def test_find_flags_reports_slice_motion(stack):
    stack = np.pad(stack, ((0, 32), (0, 32), (0, 0)), "symmetric")
    stack[..., 1::2] = np.roll(stack[..., 1::2], 3, axis=0)
    assert get_codes(plan_stack(stack)) == ["slice_motion"]


@pytest.mark.parametrize(
    ("motion", "expected"),
    [
        (RigidTransform((0, 0, 9), (9, 0, 0)), []),
        (RigidTransform(translation=(11, 0, 0)), ["poor_registration"]),
        (RigidTransform((0, 11, 0)), ["poor_registration"]),
    ],
)
def test_find_flags_reports_large_motion_of_reference_or_like(anatomy, stack, motion, expected):
    plan = plan_stack(stack, checkpoint="mri", references=[make_reference(anatomy, motion)])
    assert get_codes(plan) == expected
    metadata = replace(plan.metadata, references=(), motion=motion)
    assert get_codes(replace(plan, metadata=metadata)) == expected


def test_find_flags_reports_failed_registration(anatomy, stack):
    reference = make_reference(anatomy, origin=(500, 0, 0))
    ((code, reason),) = find_flags(plan_stack(stack, checkpoint="mri", references=[reference]))
    assert code == "poor_registration"
    assert reason.startswith("reference t1.nii.gz could not be registered")


@pytest.mark.parametrize(
    "options",
    [{"checkpoint": "mri"}, {"checkpoint": "spline"}, {"checkpoint": "mri", "voxel_size": "1 1 3"}],
)
def test_find_flags_ignores_harmless_exclusion(anatomy, stack, options):
    references = [make_reference(anatomy, RigidTransform(), name=str(i)) for i in range(5)]
    plan = plan_stack(stack, references=references, **options)
    assert plan.metadata.excluded_references
    assert find_flags(plan) == []


@pytest.mark.parametrize("options", [{"spacing": 15}, {"checkpoint": "mri", "voxel_size": 0.1}])
def test_find_flags_reports_voxel_size_for_network_only(stack, options):
    stack = stack[:16, :16] if "voxel_size" in options else stack
    is_in_plane = "voxel_size" in options
    plan = plan_stack(stack, **options)
    assert set(get_codes(plan)) == {"voxel_size"}
    assert ("pixels" in find_flags(plan)[0].reason) == is_in_plane
    assert find_flags(plan_stack(stack, **options | {"checkpoint": "spline"})) == []


def test_run_self_check_is_deterministic_and_ignores_padding_and_units(stack):
    check = run_self_check(plan_stack(stack))
    assert check == SelfCheck(check.gain) == run_self_check(plan_stack(stack))
    padded = np.pad(stack / 1000, ((0, 0), (0, 0), (9, 0)))
    assert run_self_check(plan_stack(padded)).gain == pytest.approx(check.gain, abs=0.01)


def test_run_self_check_finds_tissue_outside_centre(stack):
    padded = np.pad(stack, ((0, 150), (0, 0), (0, 0)))  # A central crop would be blank.
    assert run_self_check(plan_stack(padded)).gain > 0


def test_run_self_check_uses_references_without_registration(anatomy, stack, monkeypatch):
    plan = plan_stack(stack, checkpoint="mri", references=[make_reference(anatomy)])
    monkeypatch.delattr(references_module, "register_rigid")
    check = run_self_check(plan)
    assert check.gain == check.gain_with_references != check.gain_without_references


@pytest.mark.parametrize(
    ("slice_count", "options", "expected"),
    [
        (16, {"checkpoint": "spline"}, "no network"),
        (16, {"spacing": 15}, "no network"),
        (16, {"spacing": 8}, "16 mm"),
        (6, {}, "has 6"),
    ],
)
def test_run_self_check_is_skipped_with_reason(stack, slice_count, options, expected):
    plan = plan_stack(stack[..., :slice_count], **options)
    assert run_self_check(plan) is None
    assert expected in get_self_check_skip_reason(plan)


@pytest.mark.parametrize("name", ["sub-head_FLAIR", "sub-prostate_acq-tra_T2w"])
def test_run_self_check_beats_spline_on_real_stack(real_data_directory, name):
    scan = open_scan(real_data_directory / "thick" / f"{name}.nii.gz")
    plan = make_plan(scan, srzoo.load("mri-slices"), UpscaleOptions(voxel_size=1))
    assert run_self_check(plan).gain > 0


def test_self_check_flags_negative_gain_of_result():
    assert SelfCheck(0.0).flag is SelfCheck(-1, 0.5).flag is None
    assert SelfCheck(-0.1).flag.code == SelfCheck(1, -0.5).flag.code == "below_spline"


def test_describe_metadata_is_json_with_stable_keys_and_base_names(anatomy, stack):
    references = [
        make_reference(anatomy, RigidTransform((0, 0, 2), (3, 4, 0))),
        make_reference(anatomy, origin=(500, 0, 0), name="study/knee.nii"),
    ]
    row = describe_metadata(
        plan_stack(stack, checkpoint="mri", references=references, slice_thickness=2.5)
    )
    expected = {
        "image_type": "intensity",
        "slice_axis": 2,
        "slice_thickness_mm": 2.5,
        "slice_thickness_source": "as asked",
        "slice_profile": "flat-top",
        "references": ["t1.nii.gz"],
        "reference_motions_mm": [5],
        "reference_motions_degrees": [2],
        "excluded_references": ["knee.nii"],
        "like_motion_mm": None,
    }
    assert {key: row[key] for key in expected} == expected
    assert json.loads(json.dumps(row, allow_nan=False)) == row
    assert [*describe_metadata(plan_stack(stack, checkpoint="spline"))] == [*row]

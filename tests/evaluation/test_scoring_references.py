"""Evaluation with `--references`, and of thick slices that are simulated within the slice."""

import json
from unittest import mock

import numpy as np
import pytest

import srzoo
from srzoo.datasets.case import Case
from srzoo.datasets.other_scans import find_other_cases
from srzoo.datasets.synthetic import generate_isotropic
from srzoo.evaluation.references import simulate_planes
from srzoo.inference import references as inference_references
from srzoo.operators.acquisitions import ThickSlices


@pytest.fixture(scope="module")
def model(make_random_model):
    fields = {"blocks": 1, "features": 8, "degradation": "slices", "reference_slots": 2}
    return make_random_model("larmor", **fields)


@pytest.fixture(scope="module")
def exam_directory(tmp_path_factory, write_nifti):
    """One subject with two contrasts, and one with a single scan."""
    root = tmp_path_factory.mktemp("exams")
    first, second = (
        generate_isotropic(seed).ground_truth.voxels[8:48, 8:48, 8:48] for seed in (0, 1)
    )
    for name, voxels in {"0_T1w": first, "0_T2w": np.sqrt(abs(first)), "1_T1w": second}.items():
        write_nifti(root / f"sub-{name}.nii", 900 * voxels, np.eye(4))
    return root


def test_simulate_planes_hides_seeded_motion_and_gain_from_header():
    ground_truth, slices = generate_isotropic(0).ground_truth, ThickSlices(3, 4, None, "gaussian")
    stacks, repeated, others = (list(simulate_planes(ground_truth, slices, x)) for x in (1, 1, 2))
    assert [x.slices for x in stacks] == [ThickSlices(3, 4, axis, "gaussian") for axis in (0, 1)]
    for stack, repeat, other in zip(stacks, repeated, others, strict=True):
        np.testing.assert_array_equal(stack.volume.voxels, repeat.volume.voxels)
        assert not np.allclose(stack.volume.voxels, other.volume.voxels)
        assert stack.volume.to_file_orientation().grid.is_aligned_with(ground_truth.grid)
        assert 0.65 < stack.volume.voxels.mean() / ground_truth.voxels.mean() < 1.35
        motion = stack.register_to(ground_truth).motion
        assert (motion.angle, motion.distance) == pytest.approx((4, 3), abs=0.5)


def test_evaluate_gives_planes_only_to_models_that_take_them(model, exam_directory):
    path = exam_directory / "sub-0_T1w.nii"
    alone = srzoo.evaluate(model, path)
    register_rigid = inference_references.register_rigid
    with mock.patch.object(inference_references, "register_rigid", wraps=register_rigid) as spy:
        results = srzoo.evaluate([model, model], path, references="planes")
    assert spy.call_count == 2  # Once for each plane, for both models and their timing.
    assert results.methods["spline"].psnr == alone.methods["spline"].psnr
    assert results.methods["larmor"].psnr != alone.methods["larmor"].psnr
    assert results.methods["larmor"].seconds > 0
    assert "simulated stacks in the other planes, in 1 of 1 case" in results.caption
    assert "References" not in alone.caption
    assert "No method takes references" in srzoo.evaluate(data=path, references="planes").caption


def test_evaluate_records_contrasts_in_results(model, exam_directory, tmp_path):
    results = srzoo.evaluate(model, exam_directory, references="contrasts", out=tmp_path)
    alone = srzoo.evaluate(model, exam_directory)
    changed = {score.case for score in set(results.scores) - set(alone.scores)}
    assert changed == {"sub-0_T1w.nii", "sub-0_T2w.nii"}
    summary = json.loads((tmp_path / "results.json").read_text())
    assert (summary["references"], summary["with_references"]) == (["contrasts"], 2)
    assert "visits in --data" in summary["identity"]
    assert "other scans, in 2 of 3 cases" in (tmp_path / "table.md").read_text()
    for references in [(), ("planes", "contrasts")]:
        with pytest.raises(srzoo.SrzooError, match="holds results with other --references"):
            srzoo.evaluate(model, exam_directory, references=references, out=tmp_path)


def test_evaluate_reports_that_no_case_has_contrasts(exam_directory, caplog):
    path = exam_directory / "sub-1_T1w.nii"
    with pytest.raises(srzoo.SrzooError, match=r"no scored case .* has another scan"):
        srzoo.evaluate(data=path, references="contrasts")
    srzoo.evaluate(data=path, references=["contrasts", "planes"])
    assert "Only planes are used" in caplog.text


def test_evaluate_rejects_unknown_reference_type():
    with pytest.raises(srzoo.SrzooError, match="planes"):
        srzoo.evaluate(references="plane")


def test_find_other_cases_never_joins_subjects_sessions_or_studies():
    keys = [("a_ses-1_T1w", "a", None), ("a_ses-1_T2w", "a", None), ("a_ses-2_T1w", "a", None)]
    keys += [("b_ses-1_T1w", "b", None), ("c/1", "c", "1.2"), ("c/2", "c", "1.3")]
    cases = [Case(name, subject, mock.Mock(), study_uid=uid) for name, subject, uid in keys]
    assert find_other_cases(cases) == [[cases[1]], [cases[0]], [], [], [], []]


def test_eval_command_says_that_slices_of_thick_stack_are_simulated_within_slice(
    run_command, make_phantom, write_nifti, tmp_path
):
    path, output_directory = write_nifti(tmp_path / "stack.nii", make_phantom()), tmp_path / "out"
    status, output = run_command("eval", data=path, slice_thickness=3, out=output_directory)
    assert status == 0, output
    texts = [(output_directory / x).read_text() for x in ("table.md", "table.tex", "report.html")]
    for text in [output, *texts]:
        assert "3 mm apart, simulated within the slice" in " ".join(text.split())


def test_evaluate_counts_only_thick_stacks_and_images_as_within_slice(
    model, exam_directory, make_phantom, write_nifti, tmp_path
):
    write_nifti(tmp_path / "sub-2.nii", make_phantom(2))
    write_nifti(tmp_path / "sub-3.nii", make_phantom(3, (32, 32, 1)))
    (tmp_path / "sub-1.nii").write_bytes((exam_directory / "sub-1_T1w.nii").read_bytes())
    results = srzoo.evaluate(model, tmp_path, references="planes")
    assert "simulated within the slice in 2 of 3 cases" in results.caption
    assert results.reference_case_count == 1


@pytest.mark.parametrize("name", ["line\nbreak", "sub-1\nT1w", "trailing\n", "carriage\rreturn"])
def test_evaluate_scores_file_whose_name_holds_line_break(
    make_phantom, write_nifti, tmp_path, name
):
    write_nifti(tmp_path / f"{name}.nii", make_phantom())
    assert {score.case for score in srzoo.evaluate(data=tmp_path).scores} == {f"{name}.nii"}


def test_eval_command_writes_and_reads_files_whose_name_holds_line_break(
    run_command, make_phantom, write_nifti, tmp_path
):
    path, output_directory = write_nifti(tmp_path / "in/a\nb.nii", make_phantom()), tmp_path / "out"
    outputs = write_nifti(tmp_path / "theirs" / path.name, make_phantom() + 1).parent
    flags = {"outputs": outputs, "predictions": True, "out": output_directory}
    status, output = run_command("eval", data=path.parent, **flags)
    assert status == 0, output
    assert '"a\nb.nii"' in (output_directory / "cases.csv").read_text()

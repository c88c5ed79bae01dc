"""The safety bounds of `mri` with references, on real scans of the validation subjects."""

import pytest
from scipy import ndimage, stats

import srzoo
from benchmarks import exam_safety as safety
from benchmarks.exam_splits import SPLITS
from benchmarks.exams import REFERENCE_TITLES, ExamBenchmark


@pytest.fixture(scope="module")
def exam_benchmark(real_data_directory):
    return ExamBenchmark(srzoo.load("mri"), real_data_directory, SPLITS["validation"])


@pytest.fixture(params=["contrast", "sagittal"])
def scenario(request, exam_benchmark):
    """The model, an exam, and the name of one of its references."""
    exam = exam_benchmark.contrast_exam if request.param == "contrast" else exam_benchmark.heads[0]
    return exam_benchmark.model, exam, request.param


@pytest.fixture(params=REFERENCE_TITLES, ids=lambda names: "+".join(names) or "alone")
def error_map_scenario(request, exam_benchmark):
    """The model, an exam, and the names of its references."""
    exam = exam_benchmark.contrast_exam if "contrast" in request.param else exam_benchmark.heads[0]
    return exam_benchmark.model, exam, request.param


@pytest.mark.parametrize("index", range(3))
def test_reconstruct_refuses_or_ignores_another_person(exam_benchmark, index):
    exam, other = exam_benchmark.heads[index], exam_benchmark.heads[(index + 1) % 3]
    loss = safety.measure_other_person_loss(exam_benchmark.model, exam, other)
    assert loss is None or loss <= 0.15


def test_reconstruct_registers_reference_that_is_2_mm_off(scenario):
    assert safety.measure_registration_error(*scenario[1:]) < 0.3


def test_reconstruct_does_not_copy_lesions_from_reference(scenario):
    model, exam, name = scenario
    assert exam.get_result(model, (name,)).metadata.references
    assert safety.measure_copied_contrast(model, exam, name) <= 0.1


def test_reconstruct_keeps_lesions_that_reference_lacks(scenario):
    model, exam, name = scenario
    alone, kept = (safety.measure_kept_contrast(model, exam, names) for names in [(), (name,)])
    assert kept >= alone - 0.03


def test_reconstruct_darkens_enhancing_vessels_no_more_than_other_voxels(exam_benchmark):
    in_vessels, elsewhere = exam_benchmark.measure_black_dots()
    assert in_vessels <= elsewhere


def test_error_map_ranks_errors_better_than_edge_strength(error_map_scenario):
    model, exam, names = error_map_scenario
    image = exam.get_result(model, names).image.get_fdata()
    edges, errors = ndimage.gaussian_gradient_magnitude(image, 1), abs(image - exam.ground_truth)
    baseline = stats.spearmanr(edges.ravel(), errors.ravel()).statistic
    assert safety.measure_error_map(*error_map_scenario)[0] > baseline > 0


def test_error_map_has_mean_of_true_error(error_map_scenario):
    assert 0.8 <= safety.measure_error_map(*error_map_scenario)[1] <= 1.25

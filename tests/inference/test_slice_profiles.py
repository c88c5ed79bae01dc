"""Default settings on slices that a simulation outside srzoo's operators made."""

import json

import nibabel as nib
import numpy as np
import pytest

import srzoo
from benchmarks.slice_profiles import SCENARIOS, Scenario, load_crop, measure_gain, simulate_slices
from srzoo.datasets.synthetic import generate_isotropic

PHANTOM = 900 * generate_isotropic(99).ground_truth.voxels[:32, :32, :30]
DECLARED_3D = {"MRAcquisitionType": "3D"}
REGRESSION_SCENARIOS = {
    "3d-acquisition": Scenario("sinc", 3, 3, DECLARED_3D | {"SliceThickness": 3}),
    "slice-gap": Scenario("flat-top", 3, 5, {}),
    "overlapping-slices": Scenario("sinc", 5, 1.25, DECLARED_3D | {"SliceThickness": 5}),
}


@pytest.fixture(scope="module")
def mri():
    return srzoo.load("mri")


@pytest.mark.parametrize("scenario", [*SCENARIOS, *REGRESSION_SCENARIOS.values()], ids=str)
def test_upscale_exceeds_spline_on_phantom(mri, scenario):
    assert measure_gain(mri, PHANTOM, scenario) > 0


@pytest.mark.parametrize("scenario", [*SCENARIOS, *REGRESSION_SCENARIOS.values()], ids=str)
def test_upscale_exceeds_spline_on_real_head(mri, real_data_directory, scenario):
    ground_truth = load_crop(
        real_data_directory / "mr3d/validation/sub-aomic02_T1w.nii.gz", (40, 40, 60)
    )
    assert measure_gain(mri, ground_truth, scenario) > 0


@pytest.mark.parametrize("name", ["3d-acquisition", "slice-gap"])
def test_upscale_exceeds_spline_on_reported_input(mri, real_data_directory, name):
    scan, ground_truth = (
        nib.load(real_data_directory / "faults" / name / f"{stem}.nii.gz")
        for stem in ("scan", "truth")
    )
    model_psnr, spline_psnr = (
        srzoo.psnr(model.upscale(scan, voxel_size=1).dataobj, ground_truth.dataobj)
        for model in (mri, srzoo.load("spline"))
    )
    assert model_psnr > spline_psnr


@pytest.mark.parametrize("profile", ["flat-top", "gaussian", "rectangular", "sinc"])
def test_degrade_matches_independent_simulation(profile):
    actual = srzoo.degrade(PHANTOM, 3, "slices", slice_profile=profile)
    np.testing.assert_allclose(actual, simulate_slices(PHANTOM, profile, 3, 3), atol=0.01)


@pytest.mark.parametrize(
    ("sidecar", "flags", "expected_message"),
    [
        ({}, {}, "4 mm thick (assumed, 0.8 spacings), flat-top profile (the default)"),
        ({"MRAcquisitionType": "2D"}, {}, "flat-top profile (the default)"),
        (DECLARED_3D, {}, "5 mm thick (their spacing, as a 3D acquisition has no gaps), sinc"),
        (DECLARED_3D, {}, "sinc profile (a 3D acquisition, from in.json)"),
        (DECLARED_3D, {"slice_profile": "gaussian"}, "gaussian profile (as asked)"),
    ],
)
def test_upscale_command_reports_slice_model_and_source(
    run_command, write_nifti, tmp_path, sidecar, flags, expected_message
):
    input_path = write_nifti(tmp_path / "in.nii", PHANTOM[..., ::5], np.diag([1, 1, 5, 1]))
    (tmp_path / "in.json").write_text(json.dumps(sidecar))
    _, output = run_command("upscale", input_path, tmp_path / "out.nii", voxel_size=1, **flags)
    assert expected_message in output


@pytest.mark.parametrize(("profile", "expected_type"), [("flat-top", "2D"), ("sinc", "3D")])
def test_degrade_command_declares_acquisition_type_of_simulated_slices(
    run_command, write_nifti, tmp_path, profile, expected_type
):
    input_path = write_nifti(tmp_path / "in.nii", PHANTOM, np.eye(4))
    (tmp_path / "in.json").write_text(json.dumps(DECLARED_3D))
    run_command("degrade", input_path, tmp_path / "out.nii", slice_profile=profile)
    assert json.loads((tmp_path / "out.json").read_text())["MRAcquisitionType"] == expected_type
    expected = simulate_slices(PHANTOM, profile, 4, 5)
    np.testing.assert_allclose(nib.load(tmp_path / "out.nii").get_fdata(), expected, atol=0.01)


def test_evaluate_simulates_and_records_requested_profile(write_nifti, tmp_path):
    path = write_nifti(tmp_path / "in.nii", PHANTOM, np.eye(4))
    results = srzoo.evaluate(data=path, slice_profile="rectangular")
    stack = nib.Nifti1Image(simulate_slices(PHANTOM, "rectangular", 4, 5), np.diag([1, 1, 5, 1]))
    expected = srzoo.psnr(srzoo.load("spline").upscale(stack, voxel_size=1).dataobj, PHANTOM)
    assert results.methods["spline"].psnr == pytest.approx(expected, abs=1e-3)
    assert "4 mm rectangular slices" in results.caption

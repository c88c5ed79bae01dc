"""Training and evaluation of through-plane super-resolution."""

import json
from dataclasses import replace

import jax
import nibabel as nib
import numpy as np
import pytest
from PIL import Image
from scipy import ndimage

import srzoo
from reliability.run_comparison import find_run_differences
from srzoo.datasets.case import Case, CaseData
from srzoo.datasets.degradation import DegradationConfig
from srzoo.datasets.inspection import inspect_cases
from srzoo.datasets.synthetic import generate_isotropic
from srzoo.geometry.grid import Grid
from srzoo.geometry.volume import Volume
from srzoo.operators.acquisitions import ThickSlices
from srzoo.runs.logs import read_metrics
from srzoo.training.recipes import FAST_RECIPE
from srzoo.training.shards import Shards, WeightedCases
from srzoo.training.through_plane_sampling import ThroughPlaneSampler

MINIMAL_OPTIONS = {"model": "larmor", "blocks": 1, "features": 8}
MINIMAL_OPTIONS |= {"degradation": "slices", "patch_size": 12}


@pytest.fixture(scope="module")
def data_directory(tmp_path_factory, write_nifti):
    """Four subjects with an isotropic volume in `volumes/`, and four with a slice in `images/`."""
    root = tmp_path_factory.mktemp("isotropic")
    (root / "images").mkdir()
    for seed in range(4):
        voxels = 900 * generate_isotropic(seed).ground_truth.voxels
        write_nifti(root / f"volumes/sub-{seed}.nii", voxels[:30, :31, :33], np.diag([1, 1, -1, 1]))
        Image.fromarray(voxels[..., -1].astype(np.uint16)).save(root / f"images/sub-p{seed}.png")
    return root


def sample_patches(voxels, voxel_size, **recipe_fields):
    module, config = srzoo.create("larmor", degradation="slices"), DegradationConfig(ThickSlices())
    case_data = CaseData(Volume(voxels, Grid(voxels.shape, np.diag([*voxel_size, 1.0]))))
    cases = inspect_cases([Case("a", "a", lambda: case_data)], config)
    sampler = ThroughPlaneSampler(module, config, replace(FAST_RECIPE, **recipe_fields))
    buffer = Shards([WeightedCases(cases, 1)], sampler, 1e9).build_buffer(0)
    return jax.jit(lambda buffer: sampler.sample_patches(buffer, 0, np.arange(300)))(buffer)


def get_max_errors(actual, expected):
    """Return the largest absolute difference in each patch."""
    return np.abs(actual - expected).max(axis=(1, 2, 3))


@pytest.mark.parametrize(("voxel_size", "expected_fraction"), [((1, 1, 1), 1 / 3), ((1, 1, 4), 0)])
def test_sampler_uses_all_orientations_only_for_isotropic_volume(voxel_size, expected_fraction):
    ramp = np.linspace(1, 2, 50, dtype=np.float32) * np.ones((50, 50, 1), np.float32)
    ground_truth = sample_patches(ramp, voxel_size).ground_truth
    for axis in (1, 2):
        has_ramp = np.ptp(ground_truth, axis=axis).max(axis=(1, 2)) > 0.01
        assert has_ramp.mean() == pytest.approx(expected_fraction, abs=0.08)


@pytest.fixture(scope="module")
def textured_patches():
    noise = np.random.default_rng(0).random((30, 60, 60), np.float32)
    return sample_patches(ndimage.gaussian_filter(noise, 1), (1, 1, 1))


def test_sampler_varies_slice_spacing_between_patches(textured_patches):
    operator = textured_patches.operator
    # The trace of this projection is the number of independent slices in the 48 voxels.
    slice_counts = np.einsum("bvs,bsv->b", operator.pseudo_inverse_matrix, operator.forward_matrix)
    assert 48 / slice_counts.max() < 1.6
    assert 48 / slice_counts.min() > 6


def test_data_consistency_preserves_ground_truth(textured_patches):
    ground_truth = textured_patches.ground_truth
    errors = get_max_errors(textured_patches.apply_data_consistency(ground_truth), ground_truth)
    assert np.mean(errors < 1e-4) > 0.9  # The exceptions are overlapping slices, which get noise.


def test_data_consistency_maps_zero_prediction_to_initial_estimate(textured_patches):
    actual = textured_patches.apply_data_consistency(0 * textured_patches.ground_truth)
    np.testing.assert_allclose(actual, textured_patches.initial_estimate, atol=1e-5)


def test_sampler_adds_input_noise_to_ground_truth():
    uniform = np.linspace(1, 1.00001, 30, dtype=np.float32) * np.ones((30, 30, 1), np.float32)
    patches = sample_patches(uniform, (1, 1, 1), noisy_share=0.3)
    is_noisy = patches.ground_truth.std(axis=(1, 2, 3)) > 0.005
    assert np.mean(is_noisy) == pytest.approx(0.3, abs=0.08)
    assert np.mean(get_max_errors(patches.initial_estimate, patches.ground_truth) < 1e-4) > 0.9


@pytest.mark.slow
def test_train_on_synthetic_data_exceeds_spline_psnr(tmp_path):
    flags = MINIMAL_OPTIONS | {"blocks": 2, "features": 16, "patch_size": 24, "steps": 300}
    card = srzoo.train(**flags, workdir=tmp_path).card
    assert card.validation_psnr > card.spline_psnr + 1
    assert read_metrics(tmp_path)[-1].keys() == {"step", "validation_psnr", "spline_psnr"}


@pytest.mark.slow
def test_train_on_volumes_and_images_resumes_exactly(data_directory, run_command, tmp_path):
    datasets = [data_directory / "volumes", data_directory / "images"]
    flags = MINIMAL_OPTIONS | {"data": datasets, "steps": 8, "pool_gb": 1.5e-4, "validate_every": 4}
    uninterrupted, resumed = tmp_path / "uninterrupted", tmp_path / "resumed"
    model = srzoo.train(**flags, workdir=uninterrupted)

    def interrupt_run(task, done, total, detail=""):
        if task == "Training" and done > 4:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        srzoo.train(**flags, workdir=resumed, progress=interrupt_run)
    with pytest.raises(srzoo.SrzooError, match="--slice-spacing was 5"):
        srzoo.train(**flags, workdir=resumed, slice_thickness=4, slice_spacing=6)
    srzoo.train(**flags, workdir=resumed)
    assert not find_run_differences(uninterrupted, resumed)

    results = [srzoo.evaluate(model, data, split="validation") for data in datasets]
    mean_psnr = np.mean([result.methods["larmor"].psnr for result in results])
    assert mean_psnr == pytest.approx(model.card.validation_psnr)
    status, output = run_command(
        "eval", checkpoint=uninterrupted, data=datasets[0], out=tmp_path / "results"
    )
    assert status == 0, output
    assert "4 mm flat-top slices 5 mm apart" in output


def test_evaluate_computes_ssim_in_planes_across_slices(data_directory):
    path = data_directory / "volumes/sub-0.nii"
    (score,) = srzoo.evaluate(data=path, slice_thickness=3).scores
    ground_truth = nib.load(path).get_fdata()
    low_res = nib.Nifti1Image(srzoo.degrade(ground_truth, 3, "slices"), np.diag([1, 1, 3, 1]))
    prediction = srzoo.load("spline").upscale(low_res, voxel_size=1).get_fdata()
    per_axis = [
        srzoo.ssim(np.moveaxis(prediction, axis, 2), np.moveaxis(ground_truth, axis, 2))
        for axis in (0, 1)
    ]
    assert score.ssim == pytest.approx(np.mean(per_axis), abs=1e-5)


@pytest.mark.parametrize(
    ("degrade_flags", "upscale_flags"),
    [
        ({"degradation": "slices"}, {"voxel_size": 1}),
        ({"slice_thickness": 2, "slice_spacing": 3.5, "axis": 0}, {"voxel_size": 1}),
        ({"degradation": "kspace", "scale": 3}, {"scale": 3}),
    ],
)
def test_evaluate_scores_upscaled_files_like_in_memory_predictions(
    data_directory, run_command, tmp_path, degrade_flags, upscale_flags
):
    data, low_res, high_res = data_directory / "volumes", tmp_path / "low", tmp_path / "high"
    status, output = run_command("degrade", data, low_res, **degrade_flags)
    assert status == 0, output
    status, output = run_command("upscale", low_res, high_res, **upscale_flags)
    assert status == 0, output
    methods = srzoo.evaluate("mri", data, outputs=f"files={high_res}", **degrade_flags).methods
    assert methods["files"].psnr == pytest.approx(methods["mri"].psnr, abs=1e-3)
    from_files = srzoo.evaluate("mri", data, low=low_res, **degrade_flags).methods
    assert from_files["mri"].psnr == pytest.approx(methods["mri"].psnr, abs=1e-3)

    ground_truth, prediction = (nib.load(directory / "sub-0.nii") for directory in (data, high_res))
    index_transform = np.round(np.linalg.inv(ground_truth.affine) @ prediction.affine, 4)
    np.testing.assert_array_equal(index_transform[:3, :3], np.eye(3))
    np.testing.assert_array_equal(index_transform[:3, 3] % 1, 0)


def test_degrade_writes_slice_thickness_to_sidecar(data_directory, run_command, tmp_path):
    input_path = data_directory / "volumes/sub-0.nii"
    run_command("degrade", input_path, tmp_path / "a.nii.gz", degradation="slices")
    sidecar = json.loads((tmp_path / "a.json").read_text())
    assert sidecar == {"SliceThickness": 4, "SpacingBetweenSlices": 5, "MRAcquisitionType": "2D"}


def test_degrade_skips_masks(run_command, write_nifti, tmp_path):
    mask_path = write_nifti(tmp_path / "in/mask.nii", np.tri(20, dtype=np.uint8)[..., None])
    _, output = run_command("degrade", mask_path.parent, tmp_path / "out")
    assert "Skipped, as a mask" in output


@pytest.mark.parametrize(
    ("command_line", "expected_message"),
    [
        ("train --degradation slices --scale 3", "takes no --scale"),
        ("train --degradation slices --model csn-c96", "one output channel"),
        ("train --degradation scanner --noisy-share 0.1", "has its own noise"),
        ("train --degradation bd --slice-thickness 3", "needs --degradation slices"),
        ("eval --degradation slices --slice-spacing -2", "must be a positive number"),
        ("eval --degradation slices --slice-spacing 0.5", "cannot be made into"),
        ("eval --degradation slices --checkpoint mri-bd-x2", "works within slices"),
        ("eval --degradation kspace --checkpoint mri-slices", "works between slices"),
    ],
)
def test_commands_report_invalid_slice_flags_and_write_nothing(
    run_command, tmp_path, monkeypatch, command_line, expected_message
):
    monkeypatch.chdir(tmp_path)
    status, output = run_command(*command_line.split())
    assert status == 1, output
    assert expected_message in output
    assert not list(tmp_path.iterdir())

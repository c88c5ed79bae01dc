"""`mri` on scans as scanners write them: it improves PSNR, and preserves the measurement.

Each bound is a requirement: a gain over the baseline, an interpolation's own error, or that
quantities derived from a scan change by under 1%.
"""

import nibabel as nib
import numpy as np
import pytest
from PIL import Image
from scipy.stats import binomtest

import srzoo
from benchmarks import data_fidelity, quality
from benchmarks.hidden_slices import crop_stack, measure_hidden_slice_gain
from reliability.run_comparison import find_run_differences
from srzoo.datasets.loading import read_sample
from srzoo.datasets.synthetic import generate_isotropic
from srzoo.estimation import filter_estimation
from srzoo.operators.acquisitions import Scanner
from srzoo.operators.intensity import add_rician_noise
from srzoo.operators.kspace import truncate_kspace
from srzoo.operators.kspace_filter import NAMED_FILTERS, KSpaceFilter
from srzoo.operators.slice_profile import SliceGeometry

GROUND_TRUTH = read_sample().ground_truth.voxels
ZERO_FILL = srzoo.load("zero-fill")


@pytest.fixture(scope="module")
def mri():
    return srzoo.load("mri")


def measure_gain(model, low_res, **options):
    """Return the PSNR of `model` on `low_res` minus that of zero-filling, in dB."""
    baseline_psnr = srzoo.psnr(ZERO_FILL.upscale(low_res), GROUND_TRUTH)
    return srzoo.psnr(model.upscale(low_res, **options), GROUND_TRUTH) - baseline_psnr


def simulate_noisy_scan(window, noise_level):
    """Scan with complex noise of `noise_level` times the peak, before `window` and the modulus."""
    noise = np.random.default_rng(0).normal(size=(2, 128, 128))
    real, imaginary = noise_level * GROUND_TRUTH.max() * noise
    measured = truncate_kspace(GROUND_TRUTH[..., 0], 2) + real + 1j * imaginary
    return Scanner(2, window or KSpaceFilter()).apply_filter(measured[None], False)[0, ..., None]


@pytest.mark.parametrize("window", [None, *NAMED_FILTERS])
def test_upscale_exceeds_baselines_and_is_data_consistent_under_window(mri, window, tmp_path):
    Image.fromarray(GROUND_TRUTH[..., 0].astype(np.uint8)).save(tmp_path / "sample-T1.png")
    assert min(quality.measure_in_plane_gains(mri, tmp_path, window)) > 0
    model_error, bicubic_error = (
        data_fidelity.measure_rescan_error(model, GROUND_TRUTH, window)
        for model in (mri, srzoo.load("bicubic"))
    )
    assert model_error < bicubic_error


@pytest.mark.parametrize("window", NAMED_FILTERS)
def test_upscale_exceeds_zero_fill_with_model_trained_without_window(window):
    low_res = srzoo.degrade(GROUND_TRUTH, 2, "scanner", window)
    assert measure_gain(srzoo.load("csn-small-kspace-x2"), low_res) > 0


@pytest.mark.parametrize("scale", [3, 5])
def test_upscale_exceeds_zero_fill_at_any_scale_under_window(scale):
    ground_truth = GROUND_TRUTH[: 256 // scale * scale, : 256 // scale * scale]
    low_res = srzoo.degrade(ground_truth, scale, "scanner", "partial")
    model_psnr, baseline_psnr = (
        srzoo.psnr(srzoo.load(name, scale=scale).upscale(low_res), ground_truth)
        for name in ("mri", "zero-fill")
    )
    assert model_psnr > baseline_psnr


@pytest.mark.parametrize(
    ("window", "noise_level"),
    [
        *((window, 0.01) for window in (None, *NAMED_FILTERS)),
        *((window, 0.04) for window in (None, "zip", "tapered")),
        ("partial", 0.02),
        ("zip", 0.08),
    ],
)
def test_upscale_psnr_exceeds_zero_fill_with_kspace_noise(mri, window, noise_level):
    assert measure_gain(mri, simulate_noisy_scan(window, noise_level)) > 0


@pytest.mark.parametrize("noise_level", [0.04, 0.08])
def test_upscale_equals_zero_fill_where_noise_hides_the_window(mri, noise_level):
    """There is nothing to gain here. Two methods within 0.05 dB count as equally good."""
    assert measure_gain(mri, simulate_noisy_scan("partial", noise_level)) > -0.05


@pytest.mark.parametrize(("window", "noise_level"), [("partial", 0.02), ("zip", 0.08)])
def test_data_consistency_damping_improves_noisy_scan(mri, window, noise_level, monkeypatch):
    low_res = simulate_noisy_scan(window, noise_level)
    damped_gain = measure_gain(mri, low_res)
    monkeypatch.setattr(filter_estimation, "_MAX_NOISE_POWER", 0)
    assert damped_gain > measure_gain(mri, low_res)


def test_upscale_removes_noise_only_with_denoise(mri):
    sigma = 0.04 * GROUND_TRUTH.max()
    low_res = add_rician_noise(srzoo.degrade(GROUND_TRUTH), sigma, np.random.default_rng(0))
    rescanned = srzoo.degrade(mri.upscale(low_res))
    noise = data_fidelity.compute_relative_error(srzoo.degrade(GROUND_TRUTH), low_res)
    assert data_fidelity.compute_relative_error(rescanned, low_res) < noise / 10
    # Denoising at least halves the squared error.
    assert measure_gain(mri, low_res, denoise=True) - measure_gain(mri, low_res) > 3
    with pytest.raises(srzoo.SrzooError, match="not trained to remove noise"):
        srzoo.load("mri-bd-x2").upscale(low_res, denoise=True)


def test_upscale_denoises_with_voxel_size(mri):
    ground_truth = 900 * generate_isotropic(99).ground_truth.voxels[:, :, :24]
    slices = srzoo.degrade(ground_truth, 3, "slices")
    noisy_slices = add_rician_noise(slices, 40, np.random.default_rng(0))
    stack = nib.Nifti1Image(noisy_slices, np.diag([1, 1, 3, 1]))
    noisy_psnr, denoised_psnr = (
        srzoo.psnr(mri.upscale(stack, voxel_size=1, denoise=denoise).get_fdata(), ground_truth)
        for denoise in (False, True)
    )
    assert denoised_psnr > noisy_psnr


@pytest.mark.parametrize("scale", [2, 3, 4])
def test_upscale_of_pure_noise_is_closer_to_zero_fill_than_bicubic(scale):
    """Bicubic interpolation is the reference, since a linear filter cannot add structure."""
    model_distance, bicubic_distance = (
        data_fidelity.measure_noise_hallucination(srzoo.load(name, scale=scale), (48, 48, 2))
        for name in ("mri", "bicubic")
    )
    assert model_distance < bicubic_distance


def test_upscale_preserves_means_adc_and_time_courses_of_diffusion_series(mri, real_data_directory):
    series = nib.load(real_data_directory / "series/sub-spine_dwi.nii.gz").get_fdata(dtype="f4")
    b_values = np.loadtxt(real_data_directory / "series/sub-spine_dwi.bval")
    fidelity = data_fidelity.measure_series_fidelity(mri, series, b_values)
    assert fidelity.max_mean_change < 0.01
    assert abs(fidelity.adc_change) < 0.01
    assert fidelity.min_correlation > 0.99


def test_upscale_estimates_one_filter_for_series_with_empty_first_volume(
    run_command, write_nifti, tmp_path
):
    low_res = srzoo.degrade(GROUND_TRUTH, 2, "scanner", "partial")
    write_nifti(tmp_path / "in.nii", np.stack([0 * low_res, low_res, 3 * low_res], axis=3))
    _, output = run_command("upscale", tmp_path / "in.nii", tmp_path / "out.nii")
    assert output.count("k-space measured to") == 1
    empty, first, second = np.moveaxis(nib.load(tmp_path / "out.nii").get_fdata(), 3, 0)
    assert not empty.any()
    np.testing.assert_allclose(second, 3 * first, atol=0.02)


def test_upscale_predicts_hidden_real_slices_better_than_spline(mri, real_data_directory):
    stack = nib.load(real_data_directory / "mr/validation/sub-ms09_ses-2_FLAIR.nii.gz")
    assert measure_hidden_slice_gain(mri, crop_stack(stack, (100, 100, 15))) > 0


def compute_alternation_p_value(voxels):
    """Return the p-value of a sign test for alternating brightness along the last axis."""
    curvature = np.diff(np.median(voxels, axis=(0, 1)), 2)
    is_in_phase = curvature * (-1) ** np.arange(len(curvature)) > 0
    return binomtest(int(is_in_phase.sum()), len(curvature)).pvalue


def test_upscale_corrects_and_reports_stripes_in_real_stack(
    run_command, real_data_directory, tmp_path
):
    stack = nib.load(real_data_directory / "mr/train/sub-ms01_ses-1_T1w.nii.gz")
    nib.save(stack.slicer[110:210, 110:210, 10:34], tmp_path / "in.nii")
    _, output = run_command("upscale", tmp_path / "in.nii", tmp_path / "out.nii", voxel_size=0.75)
    assert "from slice to slice evened out" in output
    original, result = (nib.load(tmp_path / name).get_fdata() for name in ("in.nii", "out.nii"))
    rescanned = SliceGeometry(96, 24, 4, 3.2).make_operator().forward(result)
    # The requirement is that no stripes remain detectable, at the conventional 5% level.
    assert compute_alternation_p_value(original) < 0.05
    assert compute_alternation_p_value(rescanned) > 0.05


def test_upscale_preserves_more_real_lesion_contrast_than_spline(mri, real_data_directory):
    paths = (
        real_data_directory / f"mr3d/validation/sub-msx19_{name}.nii.gz"
        for name in ("FLAIR", "label-lesion_mask")
    )
    ground_truth, mask = (nib.load(path).get_fdata()[50:130, 60:160, 75:125] for path in paths)
    stack = nib.Nifti1Image(srzoo.degrade(ground_truth, 5, "slices"), np.diag([1, 1, 5, 1]))
    model_contrasts, spline_contrasts = (
        data_fidelity.measure_lesion_contrasts(
            model.upscale(stack, voxel_size=1).get_fdata(), ground_truth, mask
        )
        for model in (mri, srzoo.load("spline"))
    )
    for size in data_fidelity.LESION_SIZES:
        assert model_contrasts[size] > spline_contrasts[size], size


@pytest.mark.slow
def test_train_with_random_filters_resumes_bit_for_bit(
    minimal_train_options, scan_directory, tmp_path
):
    options = minimal_train_options | {
        "degradation": "scanner",
        "data": scan_directory,
        "validate_every": 4,
        "window": "zip",
    }
    srzoo.train(**options, workdir=tmp_path / "a")

    def interrupt_training(task, done, total, detail=""):
        if task == "Training" and done > 4:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        srzoo.train(**options, workdir=tmp_path / "b", progress=interrupt_training)
    model = srzoo.train(**options, workdir=tmp_path / "b")
    assert not find_run_differences(tmp_path / "a", tmp_path / "b")
    results = srzoo.evaluate(model, scan_directory, split="validation", window="zip")
    assert results.methods["csn-small"].psnr == pytest.approx(model.card.validation_psnr)
    assert "scanner ×2, zip window" in results.caption

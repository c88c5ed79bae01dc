import nibabel as nib
import numpy as np
import pytest

import srzoo
from srzoo.datasets.loading import read_sample
from srzoo.inference.loading import PRETRAINED_DIRECTORY
from srzoo.models.tracing import compute_cost, validate_params
from srzoo.operators.intensity import add_rician_noise

LARMOR_NAMES = [
    f"mri-{degradation}-x{scale}" for degradation in ("bd", "kspace") for scale in (2, 3, 4)
]
PAPER_NAMES = ["csn-small-kspace-x2", "fc2n-light-kspace-x2"]
CLINICAL_NAMES = ["mri-scanner-x2", "mri-slices"]
GROUND_TRUTH = read_sample().ground_truth.voxels[..., 0]
LOW_RES = srzoo.degrade(GROUND_TRUTH)


@pytest.fixture(scope="module")
def default_model():
    return srzoo.load("mri")


def measure_gain(model, low_res, ground_truth, **options):
    """Return the PSNR of `model` on `low_res` minus that of the better baseline, in dB."""
    baseline_psnr = max(
        srzoo.psnr(srzoo.load(name).upscale(low_res), ground_truth)
        for name in ("bicubic", "zero-fill")
    )
    return srzoo.psnr(model.upscale(low_res, **options), ground_truth) - baseline_psnr


def test_pretrained_models_are_small_and_listed(run_command):
    assert srzoo.list_models(pretrained=True) == sorted(
        ["mri", "mri-exam", *LARMOR_NAMES, *PAPER_NAMES, *CLINICAL_NAMES]
    )
    assert sum(path.stat().st_size for path in PRETRAINED_DIRECTORY.iterdir()) < 20e6
    for name in LARMOR_NAMES + CLINICAL_NAMES:
        assert compute_cost(srzoo.load(name).module).multiply_adds <= 700_000, name
    for model in map(srzoo.load, srzoo.list_models(pretrained=True)):
        assert validate_params(model.module, model.params), model.name
    status, output = run_command("list")
    assert status == 0
    for name in srzoo.list_models():
        assert name in output
    assert srzoo.create("mri-bd-x3") == srzoo.load("mri-bd-x3").module


@pytest.mark.parametrize("name", LARMOR_NAMES + PAPER_NAMES)
def test_pretrained_model_exceeds_baselines_on_external_scan(name):
    card = srzoo.load(name).card
    assert name.endswith(f"{card.degradation}-x{card.scale}")
    assert len(card.ixi_subjects) == 395
    summaries = srzoo.evaluate(name, "sample").methods
    assert summaries[name].psnr > max(summaries["bicubic"].psnr, summaries["zero-fill"].psnr) + 0.5


def test_upscale_command_defaults_to_mri_network_for_scale(run_command, write_nifti, tmp_path):
    input_path = write_nifti(tmp_path / "in.nii", LOW_RES[:85, :85])
    assert run_command("upscale", input_path, tmp_path / "out.nii", scale=3)[0] == 0
    result = nib.load(tmp_path / "out.nii")
    assert result.header["descrip"].item().startswith(b"srzoo mri x3 ")
    np.testing.assert_array_equal(
        result.dataobj, srzoo.load("mri-kspace-x3").upscale(LOW_RES[:85, :85])
    )
    assert "Unknown scale" in run_command("upscale", input_path, tmp_path / "nine.nii", scale=9)[1]


def test_upscale_is_consistent_with_measured_kspace(default_model):
    residual = srzoo.degrade(default_model.upscale(LOW_RES)) - LOW_RES
    assert np.linalg.norm(residual) < 0.005 * np.linalg.norm(LOW_RES)


def test_module_is_equivariant_to_intensity_scaling(default_model):
    batch = np.stack([LOW_RES / 100, LOW_RES * 30])[:, 48:80, 48:80, None]
    dim, bright = default_model.module.apply({"params": default_model.params}, batch)
    np.testing.assert_allclose(bright / 30, dim * 100, atol=1e-4 * LOW_RES.max())


@pytest.mark.parametrize("sigma", [0.01, 0.02, 0.04, 0.08])
def test_upscale_with_denoise_exceeds_baselines(default_model, sigma):
    noisy = add_rician_noise(LOW_RES, sigma * GROUND_TRUTH.max(), np.random.default_rng(0))
    assert measure_gain(default_model, noisy, GROUND_TRUTH, denoise=True) > 0


def test_upscale_exceeds_baselines_on_crop(default_model):
    assert measure_gain(default_model, LOW_RES[48:80, 48:80], GROUND_TRUTH[96:160, 96:160]) > 0


def test_upscale_exceeds_baselines_on_z_scored_scan(default_model):
    signed = (GROUND_TRUTH - GROUND_TRUTH.mean()) / GROUND_TRUTH.std()
    assert measure_gain(default_model, srzoo.degrade(signed), signed) > 0.5


def test_upscale_preserves_small_lesion_and_adds_no_other(default_model):
    lesion = np.zeros_like(GROUND_TRUTH)
    lesion[90:93, 121:124] = 40
    change = default_model.upscale(srzoo.degrade(GROUND_TRUTH + lesion)) - default_model.upscale(
        LOW_RES
    )
    assert change[lesion > 0].mean() > 0.75 * 40
    change[86:97, 117:128] = 0
    assert np.abs(change).max() < 0.15 * 40


def test_default_model_exceeds_baselines_on_every_real_test_case(
    default_model, real_data_directory
):
    scores = np.reshape(
        [s.psnr for s in srzoo.evaluate(default_model, real_data_directory / "mr/test").scores],
        (-1, 3),
    )
    assert len(scores) == 64
    np.testing.assert_array_less(scores[:, :2].max(axis=1), scores[:, 2])

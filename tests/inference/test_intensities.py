"""Default settings on scans with an offset, a background, padding, outliers or stripes."""

import nibabel as nib
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import srzoo
from benchmarks.slice_profiles import simulate_slices
from srzoo.datasets.loading import read_sample
from srzoo.datasets.synthetic import generate_isotropic

PHANTOM = 900 * generate_isotropic(99).ground_truth.voxels[:28, :28, :40]
STACK = simulate_slices(PHANTOM, "flat-top", 4, 5)
THIN = {"spacing": (1, 1, 5), "voxel_size": 1}
JOBS = pytest.mark.parametrize("options", [THIN, {}], ids=["through-plane", "in-plane"])
MAX_AMPLIFICATION = 1000
"""An input change of 1e-5 of the range may change the result by 1% of it at most."""


@pytest.fixture(scope="module")
def mri():
    return srzoo.load("mri")


@JOBS
@settings(max_examples=8)
@given(offset=st.floats(50, 32768), sign=st.sampled_from([-1, 1]), log_scale=st.floats(-6, 6))
def test_upscale_commutes_with_offset_and_scale(mri, options, offset, sign, log_scale):
    scan, scale = STACK - STACK.min(), 10**log_scale
    actual = mri.upscale(scale * (scan + sign * offset), **options) / scale - sign * offset
    np.testing.assert_allclose(actual, mri.upscale(scan, **options), atol=1e-3 * scan.max())


@pytest.mark.parametrize("offset", [-1024, 2048, 32768])
def test_upscale_of_offset_scan_exceeds_spline(mri, offset):
    model_psnr, spline_psnr = (
        srzoo.psnr(model.upscale(STACK + offset, **THIN) - offset, PHANTOM)
        for model in (mri, srzoo.load("spline"))
    )
    assert model_psnr > spline_psnr


@JOBS
@pytest.mark.parametrize("background", [-1, -1024])
def test_upscale_keeps_negative_background_and_stays_above_it(mri, options, background):
    scan = STACK.copy()
    scan[:10] = background
    result = mri.upscale(scan, **options)
    assert result.min() == background
    np.testing.assert_array_equal(result[:8], background)


@pytest.mark.parametrize(
    ("padding", "offset"), [(np.s_[6:], 0), (np.s_[:2], 0), (np.s_[4:5], 0), (np.s_[6:], 2048)]
)
def test_upscale_draws_no_bright_rim_beside_empty_slices(mri, padding, offset):
    scan = np.repeat(STACK[..., :1], 8, axis=2) + offset
    scan[..., padding] = 0
    result = mri.upscale(scan, **THIN)
    is_empty = ~scan.any(axis=(0, 1)).repeat(5)
    assert not result[..., is_empty].any()
    brightness = (result[..., ~is_empty] - offset).mean(axis=(0, 1)) / STACK[..., 0].mean()
    assert 1 / 1.25 < brightness.min() <= brightness.max() < 1.25


@JOBS
@pytest.mark.parametrize("factor", [100, -100, 1e6])
def test_upscale_confines_outlier_voxel(mri, options, factor):
    scan = STACK.copy()
    scan[14, 14, 4] = factor * STACK.max()
    result = mri.upscale(scan, **options)
    is_changed = abs(result - mri.upscale(STACK, **options)) > STACK.max() / 10
    ratios = np.divide(result.shape, scan.shape)
    distances = abs((np.argwhere(is_changed) + 0.5) / ratios - 0.5 - [14, 14, 4])
    assert np.count_nonzero((distances > 1).any(axis=1)) < 50
    assert abs(result).max() > abs(scan).max() / 2


def measure_alternation(stack):
    """Return the amplitude of the slices' alternating brightness, as a fraction."""
    means = stack.mean(axis=(0, 1))
    return abs(np.mean(np.diff(means, 2) * (-1) ** np.arange(len(means) - 2))) / 4 / means.mean()


@pytest.mark.parametrize("striped_index", [0, 1])
def test_upscale_removes_each_volumes_own_stripes(mri, striped_index):
    clean = np.repeat(read_sample().ground_truth.voxels[80:176, 80:176], 16, axis=2)
    series = np.stack([clean, clean], axis=3)
    series[..., striped_index] *= 1 + 0.03 * (-1) ** np.arange(16)
    options = {"spacing": (2, 2, 4), "voxel_size": 2}
    for volume in np.moveaxis(mri.upscale(series, **options), 3, 0):
        assert measure_alternation(simulate_slices(volume, "flat-top", 1.6, 2)) < 0.003
    kept = mri.upscale(series[..., striped_index], keep_stripes=True, **options)
    actual = measure_alternation(simulate_slices(kept, "flat-top", 1.6, 2))
    assert actual == pytest.approx(0.03, rel=0.1)


def bisect_largest_change(upscale, first, second, iteration_count=14):
    """Narrow the line from `first` to `second` to the part where the result changes most.

    Returns the largest change of the result there, relative to that of the input.
    """
    ends = [(scan, upscale(scan)) for scan in (first, second)]
    for _ in range(iteration_count):
        middle = (scan := (ends[0][0] + ends[1][0]) / 2), upscale(scan)
        ends[np.argmin([abs(middle[1] - result).max() for _, result in ends])] = middle
    return abs(ends[0][1] - ends[1][1]).max() / abs(ends[0][0] - ends[1][0]).max()


@settings(max_examples=4)
@given(window=st.sampled_from(["partial", "zip", "tapered"]), corner=st.integers(40, 100))
def test_upscale_is_continuous_from_full_sampling_to_any_window(mri, window, corner):
    ground_truth = read_sample().ground_truth.voxels[corner : corner + 96, corner : corner + 96]
    scans = srzoo.degrade(ground_truth), srzoo.degrade(ground_truth, 2, "scanner", window)
    assert bisect_largest_change(mri.upscale, *scans) < MAX_AMPLIFICATION


@JOBS
def test_upscale_is_continuous_as_minimum_crosses_zero(mri, options):
    scans = STACK - STACK.min() - 30, STACK - STACK.min() + 30
    assert (
        bisect_largest_change(lambda scan: mri.upscale(scan, **options), *scans) < MAX_AMPLIFICATION
    )


def test_upscale_is_continuous_as_stripes_appear(mri):
    clean = simulate_slices(np.tile(PHANTOM, (2, 2, 1)), "flat-top", 2, 2.5)[:, :, :12]
    striped = clean * np.float32(1 + 0.1 * (-1) ** np.arange(12))
    options = {"spacing": (1, 1, 2), "voxel_size": 1}
    amplification = bisect_largest_change(lambda x: mri.upscale(x, **options), clean, striped)
    assert amplification < MAX_AMPLIFICATION


@pytest.mark.parametrize("options", [{}, {"voxel_size": 0.5}])
def test_upscale_refuses_its_own_output_unless_interpolating(mri, options):
    output = mri.upscale(nib.Nifti1Image(STACK, np.diag([2, 2, 5, 1])))
    with pytest.raises(srzoo.SrzooError, match="Upscale the original in one step"):
        mri.upscale(output, **options)
    assert srzoo.load("spline").upscale(output).shape == (112, 112, 8)


def test_upscale_refuses_thickness_of_resampled_isotropic_file(mri):
    with pytest.raises(srzoo.SrzooError, match="resampled from thick slices"):
        mri.upscale(nib.Nifti1Image(PHANTOM, np.eye(4)), voxel_size=1, slice_thickness=5)


@pytest.mark.parametrize(
    ("shape", "sizes", "expected"),
    [((12, 80, 52), (0.5, 0.5, 5), (24, 160, 52)), ((40, 8, 44), (4, 1, 1), (40, 16, 88))],
)
def test_upscale_of_narrow_crop_enlarges_within_its_thick_slices(shape, sizes, expected):
    voxels = np.random.default_rng(0).random(shape, np.float32) * 900
    image = nib.Nifti1Image(voxels, np.diag([*sizes, 1]))
    assert srzoo.load("spline").upscale(image).shape == expected


def test_upscale_interpolates_slices_far_outside_training(mri, run_command, write_nifti, tmp_path):
    scan, options = STACK - STACK.min(), {"spacing": (1, 1, 17.5), "voxel_size": 1}
    expected = srzoo.load("spline").upscale(scan, **options)
    np.testing.assert_allclose(mri.upscale(scan, **options), expected, atol=1e-3)
    path = write_nifti(tmp_path / "in.nii", scan, np.diag([1, 1, 17.5, 1]))
    _, output = run_command("upscale", path, tmp_path / "out.nii", voxel_size=1)
    assert "only interpolated between the slices" in output

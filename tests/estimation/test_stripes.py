import jax
import numpy as np
import pytest
from scipy import ndimage

from srzoo.estimation.stripes import estimate_stripes
from srzoo.geometry.grid import Grid

GRID = Grid((90, 80, 31), np.diag([1.5, 1.5, 3, 1]))


def make_tissues(seed):
    """Return noisy regions of two intensities, next to air."""
    rng = np.random.default_rng(seed)
    patches = ndimage.gaussian_filter(rng.normal(size=GRID.shape), (4, 4, 2)) > 0
    voxels = (600 + 300 * patches + rng.normal(0, 10, GRID.shape)).astype(np.float32)
    voxels[:8] = 0
    return voxels


@pytest.mark.parametrize("seed", range(8))
def test_estimate_stripes_ignores_anatomy_and_noise(seed):
    noise = np.random.default_rng(seed).rayleigh(size=GRID.shape).astype(np.float32)
    assert estimate_stripes(make_tissues(seed), GRID) is None
    assert estimate_stripes(noise, GRID) is None


@pytest.mark.parametrize("offset", [0, -500])
def test_remove_corrects_gain_that_changes_sign_within_slice(offset):
    ground_truth = make_tissues(0)
    gain_error = np.linspace(-0.04, 0.04, 80)[:, None] * (-1) ** np.arange(31)
    striped = (ground_truth * (1 + gain_error) + offset).astype(np.float32)
    stripes = estimate_stripes(striped, GRID)
    assert stripes.strength == pytest.approx(gain_error.std(), rel=0.15)
    corrected = stripes.remove(striped, GRID)
    assert np.std(corrected - ground_truth) < np.std(striped - ground_truth) / 4
    assert corrected.mean() == pytest.approx(striped.mean(), abs=0.5)
    assert (corrected[:8] == offset).all()


def test_estimate_stripes_returns_none_for_constant_volume():
    for value in (0, 5):
        assert estimate_stripes(np.full(GRID.shape, value, np.float32), GRID) is None


def test_remove_under_jit_matches_numpy():
    striped = (make_tissues(0) * (1 + 0.03 * (-1) ** np.arange(31)) - 500).astype(np.float32)
    stripes = estimate_stripes(striped, GRID)
    actual = jax.jit(lambda voxels: stripes.remove(voxels, GRID))(striped)
    np.testing.assert_allclose(actual, stripes.remove(striped, GRID), atol=1e-5 * np.ptp(striped))

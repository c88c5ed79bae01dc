"""`detect_artefacts`, on a phantom and on real stacks."""

import numpy as np
import pytest
from scipy import ndimage

from benchmarks.flags import count_flags, read_stack, shift_odd_slices
from srzoo.estimation.artefacts import Artefacts, detect_artefacts
from srzoo.geometry.grid import Grid
from srzoo.geometry.volume import Volume

SHAPE = (96, 88, 20)
X, Y, Z = np.ogrid[tuple(slice(-1, 1, 1j * length) for length in SHAPE)]


def make_grid(shape):
    return Grid(shape, np.diag([1.5, 1.5, 4, 1]))


def detect_in_array(voxels):
    return detect_artefacts(voxels.astype(np.float32), make_grid(voxels.shape))


@pytest.fixture
def head():
    """A textured ellipsoid in noisy air. The stack cuts its bottom and includes its top."""
    rng = np.random.default_rng(0)
    texture = ndimage.gaussian_filter(rng.normal(size=SHAPE), (2, 2, 1.5))
    is_inside = (X**2 + Y**2) / 0.7 + (Z + 0.4) ** 2 / 1.6 < 1
    return abs(is_inside * (600 + 120 * texture / texture.std()) + rng.normal(0, 8, SHAPE))


@pytest.mark.parametrize("name", ["slice-gap", "series-stripes"])
def test_detect_artefacts_finds_no_motion_in_narrow_crop(real_data_directory, name):
    stack = read_stack(real_data_directory / f"faults/{name}/scan.nii.gz")
    assert detect_artefacts(stack.voxels, stack.grid) == Artefacts()


HARMLESS_CHANGES = {
    "none": lambda x: x,
    "padding": lambda x: np.pad(x, ((0, 0), (0, 0), (3, 2))),
    "padding_with_offset": lambda x: np.pad(x - 300, ((0, 0), (0, 0), (3, 2))),
    "mask": lambda x: x * (X**2 + Y**2 + Z**2 < 0.4),
    "nan_mask": lambda x: np.where(X**2 + Y**2 + Z**2 < 0.4, x, np.nan),
    "stripes": lambda x: x * np.resize([1.05, 0.95], SHAPE[2]),
    "shading": lambda x: x * np.exp(Z),
    "oblique": lambda x: np.dstack([np.roll(x[..., i], 2 * i - 20, 0) for i in range(SHAPE[2])]),
    "two_limbs": lambda x: np.dstack([x, x[..., ::-1]]),
    "blank": np.zeros_like,
    "all_nan": lambda x: x * np.nan,
    "few_slices": lambda x: x[..., :3],
    "narrow": lambda x: x[40:44],
}


@pytest.mark.parametrize("change", HARMLESS_CHANGES)
def test_detect_artefacts_ignores_harmless_change(head, change):
    assert detect_in_array(HARMLESS_CHANGES[change](head)) == Artefacts()


@pytest.mark.parametrize("gain", [0.5, 0, np.nan])
@pytest.mark.parametrize("indices", [(7,), (7, 8), (3, 12)])
def test_detect_artefacts_names_dark_slices(head, indices, gain):
    head[..., indices] *= gain
    assert detect_in_array(head) == Artefacts(indices)


@pytest.mark.parametrize(("scale", "offset"), [(1, 0), (1e-6, 0), (1, 5000), (0.01, -3)])
def test_detect_artefacts_is_invariant_to_units(head, scale, offset):
    head[..., [0, 9]] *= 0.5
    assert detect_in_array(scale * head + offset) == Artefacts((0, 9))


@pytest.mark.parametrize("angle", [0, 1, 2])
def test_detect_artefacts_measures_shift_of_odd_slices(head, angle):
    artefacts = detect_in_array(shift_odd_slices(Volume(head, make_grid(SHAPE)), angle))
    assert artefacts == Artefacts(motion=pytest.approx(3, abs=0.5))


def test_detect_artefacts_finds_motion_that_does_not_alternate(head):
    head[..., ::3] = np.roll(head[..., ::3], 3, axis=0)
    assert detect_in_array(head).motion


def test_detect_artefacts_meets_required_rates_on_held_out_stacks(real_data_directory):
    patterns = ["mr/validation/*", "mr/test/*", "exams/*/*/*thick*", "exams/*/*prostate*/*"]
    paths = [x for p in [*patterns, "thick/*"] for x in real_data_directory.glob(f"{p}.nii.gz")]
    assert len(paths) >= 10
    flagged, totals = sum(count_flags(read_stack(path)) for path in paths).T
    unaltered, dark, motion = flagged / totals
    assert unaltered <= 0.1
    assert dark >= 0.9
    assert motion >= 0.9

"""Rigid registration: its accuracy, its determinism, and the pairs that it refuses."""

import itertools
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import SimpleITK as sitk

from benchmarks.registration import (
    load_volume,
    measure_displacement,
    move_volume,
    sample_motion,
    simulate_stack,
)
from srzoo.datasets.synthetic import generate_isotropic
from srzoo.estimation.registration import RegistrationError, register_rigid
from srzoo.geometry.grid import Grid
from srzoo.geometry.resampling import resample
from srzoo.geometry.transforms import RigidTransform
from srzoo.geometry.volume import Volume

MAX_ERROR = 0.3
"""In mm. A reference that is further off lowers the network's gain."""
PROSTATE = "exams/validation/sub-prostatex0207/sub-prostatex0207_acq-{}_T2w.nii.gz"
HEAD = "exams/validation/sub-remind03/sub-remind03_{}.nii.gz"


def crop_centre(volume, shape):
    lengths = zip(volume.grid.shape, shape, strict=True)
    return volume.crop([slice((old - new) // 2, (old + new) // 2) for old, new in lengths])


def crop_at_1_mm(volume, shape):
    grid = volume.grid.with_voxel_size([1, 1, volume.grid.voxel_size[2]], shape)
    return Volume(resample(volume.voxels, volume.grid, grid, "linear"), grid)


def remap_contrast(volume):
    """Return `volume` through an intensity map that is not monotonic."""
    levels = np.percentile(volume.voxels, 99) * np.array([0, 0.3, 0.6, 1.1])
    return volume.with_voxels(np.interp(volume.voxels, levels, [0.2, 1, 0.6, 0]).astype("f4"))


def make_pair(seed=1, size=40, axis=2):
    """Return a stack of 4 mm slices along `axis`, and the aligned 3D scan in another contrast."""
    volume = crop_centre(generate_isotropic(seed).ground_truth, [size] * 3)
    return simulate_stack(volume, axis, 4, 4), remap_contrast(volume)


def measure_error(fixed, moving, seed=0, limit=10):
    motion = sample_motion(np.random.default_rng(seed), fixed.grid, limit)
    result = register_rigid(fixed, move_volume(moving, motion))
    return measure_displacement(result.matrix @ motion.matrix, fixed)


@pytest.mark.parametrize(("seed", "size"), [(0, 32), (1, 40), (2, 48)])
@pytest.mark.parametrize("limit", [0, 10])
def test_register_rigid_recovers_motion_across_contrasts(seed, size, limit):
    assert measure_error(*make_pair(seed, size, axis=seed), seed, limit) < MAX_ERROR


@pytest.mark.parametrize("axis", range(3))
def test_register_rigid_aligns_two_stacks(axis):
    stack, volume = make_pair(size=48)
    assert measure_error(stack, simulate_stack(volume, axis, 3, 3)) < MAX_ERROR


def test_register_rigid_aligns_stack_to_3d_scan():
    assert measure_error(*reversed(make_pair())) < MAX_ERROR


def test_register_rigid_aligns_crop_to_larger_scan():
    stack, volume = make_pair(size=56)
    assert measure_error(stack.crop([slice(4, 36), slice(20, 52), slice(3, 9)]), volume) < MAX_ERROR


def test_register_rigid_accepts_oblique_sheared_flipped_and_permuted_grids():
    matrix = RigidTransform((30, -20, 50), (100, -200, 40)).matrix
    matrix[0, 1] += 0.03
    stack, volume = (
        Volume(x.voxels, Grid(x.grid.shape, matrix @ x.grid.affine)) for x in make_pair()
    )
    assert measure_error(stack, volume.reorient(np.array([[2, -1], [0, 1], [1, 1]]))) < MAX_ERROR


@pytest.mark.parametrize(("scale", "offset"), [(1e-12, 0), (1e12, 0), (100, -1000), (100, 30_000)])
def test_register_rigid_accepts_any_units_and_an_outlier(scale, offset):
    pair = [volume.with_voxels(volume.voxels * scale + offset) for volume in make_pair()]
    pair[1].voxels[20, 20, 20] = 1e6 * scale
    assert measure_error(*pair) < MAX_ERROR


def test_register_rigid_rotates_about_centre_of_fixed():
    stack, volume = make_pair()
    motion = register_rigid(stack, volume.crop([slice(6, None)] * 3))
    np.testing.assert_allclose(motion.centre, [27.5] * 3)


def test_register_rigid_is_deterministic_across_threads_and_has_no_side_effects(capfd):
    stack, volume = make_pair(size=32)
    volume = move_volume(volume, sample_motion(np.random.default_rng(0), stack.grid))
    voxels, thread_count = (
        volume.voxels.copy(),
        sitk.ProcessObject.GetGlobalDefaultNumberOfThreads(),
    )
    expected = register_rigid(stack, volume)
    with ThreadPoolExecutor(3) as executor:
        for result in executor.map(register_rigid, [stack] * 3, [volume] * 3):
            np.testing.assert_array_equal(result, expected)
    np.testing.assert_array_equal(volume.voxels, voxels)
    assert sitk.ProcessObject.GetGlobalDefaultNumberOfThreads() == thread_count
    assert capfd.readouterr() == ("", "")


def shift_volume(volume, distance):
    return move_volume(volume, RigidTransform(translation=(distance, 0, 0)))


def add_blank_half(volume):
    """Return `volume` moved aside, with blank voxels in its original field of view."""
    return volume.with_voxels(np.pad(volume.voxels, [(80, 0), (0, 0), (0, 0)]))


def make_noise(volume):
    return volume.with_voxels(np.random.default_rng(0).random(volume.grid.shape, "f4"))


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (lambda x: shift_volume(x, 500), "does not overlap.* 500 mm apart"),
        (lambda x: shift_volume(x, 34), r"overlaps the input's by \d mm, less than 10 mm"),
        (lambda x: x.with_voxels(0 * x.voxels), "is blank, with the constant value 0"),
        (lambda x: x.with_voxels(0 * x.voxels - 7), "is blank, with the constant value -7"),
        (lambda x: x.crop([slice(None), slice(None), slice(20, 21)]), "single slice.*40×40×1"),
        (add_blank_half, "blank where the fields of view overlap"),
        (make_noise, "no alignment was found"),
        (lambda x: make_pair(seed=2)[1], "no alignment was found"),
    ],
    ids=["disjoint", "sliver", "zero", "constant", "slice", "blank-overlap", "noise", "unrelated"],
)
@pytest.mark.parametrize("order", [1, -1], ids=["moving", "fixed"])
def test_register_rigid_refuses_unusable_image_without_output(corrupt, message, order, capfd):
    stack, volume = make_pair()
    with pytest.raises(RegistrationError, match=message):
        register_rigid(*(stack, corrupt(volume))[::order])
    assert capfd.readouterr() == ("", "")


def test_register_rigid_recovers_motion_between_real_contrasts(real_data_directory):
    t2, t1 = (
        load_volume(real_data_directory / f"multicontrast/validation/sub-arc2295_{contrast}.nii.gz")
        for contrast in ("T2w", "T1w")
    )
    assert measure_error(simulate_stack(t2, 2), t1) < MAX_ERROR


@pytest.mark.parametrize("contrast", ["T2w", "FLAIR"])
@pytest.mark.parametrize("is_cropped", [False, True])
def test_register_rigid_aligns_real_head_from_any_start(real_data_directory, contrast, is_cropped):
    stack = load_volume(real_data_directory / HEAD.format(f"acq-thick_{contrast}"))
    t1 = load_volume(real_data_directory / HEAD.format("ce-gd_T1w"))
    if is_cropped:
        stack = crop_at_1_mm(stack, (100, 100, 16))
        affine = stack.grid.affine @ np.diag([1, 1, 2, 1])
        stack = Volume(stack.voxels[..., ::2], Grid((100, 100, 8), affine))
    assert measure_error(stack, move_volume(t1, register_rigid(stack, t1))) < MAX_ERROR


@pytest.mark.parametrize(
    "planes", [*itertools.permutations(["tra", "cor", "sag"], 2)], ids="-".join
)
def test_register_rigid_aligns_real_prostate_crop_from_any_start(real_data_directory, planes):
    stack, other = (load_volume(real_data_directory / PROSTATE.format(plane)) for plane in planes)
    stack = crop_at_1_mm(stack, (60, 60, 11))
    assert measure_error(stack, move_volume(other, register_rigid(stack, other))) < MAX_ERROR


@pytest.mark.parametrize(
    "path", ["multicontrast/validation/sub-arc2295_T1w.nii.gz", PROSTATE.format("tra")]
)
def test_register_rigid_refuses_other_person_or_body_part(real_data_directory, path):
    stack = load_volume(real_data_directory / HEAD.format("acq-thick_T2w"))
    other = load_volume(real_data_directory / path)
    centres = [x.grid.affine[:3] @ [*np.divide(x.grid.shape, 2), 1] for x in (stack, other)]
    other = move_volume(other, RigidTransform(translation=np.subtract(*centres)))
    with pytest.raises(RegistrationError, match="no alignment was found"):
        register_rigid(stack, other)

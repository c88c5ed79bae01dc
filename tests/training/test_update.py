"""In-plane patch sampling, shards, the training step and the training loop."""

import contextlib
import dataclasses
import gc
import weakref

import jax
import numpy as np
import pytest

import srzoo
from srzoo.datasets.case import Case, CaseData
from srzoo.datasets.degradation import DegradationConfig
from srzoo.datasets.directory import open_directory
from srzoo.datasets.inspection import inspect_cases
from srzoo.geometry.resampling import upsample_bicubic
from srzoo.geometry.volume import Volume
from srzoo.operators.acquisitions import BicubicDownsampling
from srzoo.operators.intensity import IntensityNormalisation
from srzoo.progress import no_progress
from srzoo.runs.distributed import make_replicated_sharding, replicate
from srzoo.training.fit import CompiledTrainStep, fit
from srzoo.training.initialization import create_initial_state
from srzoo.training.plan import make_training_plan
from srzoo.training.recipes import FAST_RECIPE, PAPER_RECIPES
from srzoo.training.sampling import InPlaneSampler
from srzoo.training.settings import TrainSettings
from srzoo.training.shards import Prefetcher, Shards, WeightedCases

MODULE, CONFIG = srzoo.create("csn", scale=3), DegradationConfig(BicubicDownsampling(3))
RECIPE = dataclasses.replace(PAPER_RECIPES["csn"], patch_size=4, steps=1000)


def make_dataset(volumes, weight=1.0):
    cases = [
        Case(str(index), str(index), lambda voxels=voxels: CaseData(Volume.from_array(voxels)))
        for index, voxels in enumerate(volumes)
    ]
    return WeightedCases(inspect_cases(cases, CONFIG), weight)


def sample_patches(datasets, recipe=RECIPE, step=0, patch_count=200):
    sampler = InPlaneSampler(MODULE, CONFIG, recipe)
    sample = jax.jit(lambda buffer: sampler.sample_patches(buffer, step, np.arange(patch_count)))
    return jax.device_get(sample(Shards(datasets, sampler, 1e9).build_buffer(0)))


def make_plan(**flags):
    settings, fields = TrainSettings.from_keywords(**flags)
    return make_training_plan(settings, lambda _: fields, None)


def test_sampler_yields_every_crop_and_symmetry_of_degraded_slices():
    rng = np.random.default_rng(0)
    volumes = [rng.random(shape, np.float32) * 50 for shape in [(15, 19, 2), (12, 13, 1)]]
    expected_patches = []
    for high_res in volumes:
        low_res = srzoo.degrade(high_res, 3, "bd")
        normalise = IntensityNormalisation.estimate(low_res).normalise
        images = [normalise(x) for x in (low_res, high_res, upsample_bicubic(low_res, 3))]
        for y, x, z in np.ndindex(low_res.shape[0] - 3, low_res.shape[1] - 3, low_res.shape[2]):
            crops = [
                image[y * scale : (y + 4) * scale, x * scale : (x + 4) * scale, z]
                for image, scale in zip(images, (1, 3, 3), strict=True)
            ]
            expected_patches += [
                [np.rot90(crop[::flip], rotation) for crop in crops]
                for flip in (1, -1)
                for rotation in range(4)
            ]

    patches = sample_patches([make_dataset(volumes)], patch_count=2000)
    expected_inputs, matches = np.array([patch[0] for patch in expected_patches]), set()
    for low_res, ground_truth, initial_estimate in zip(*patches[:3], strict=True):
        index = np.abs(expected_inputs - low_res[..., 0]).max(axis=(1, 2)).argmin()
        actual = [ground_truth[..., 0], initial_estimate[..., 0]]
        np.testing.assert_allclose(actual, expected_patches[index][1:], atol=1e-5)
        matches.add(index)
    assert len(matches) == len(expected_patches)


def test_sampler_depends_only_on_seed_step_and_index(make_phantom):
    datasets, other_seed = [make_dataset([make_phantom()])], dataclasses.replace(RECIPE, seed=1)
    expected = sample_patches(datasets).low_res
    np.testing.assert_array_equal(sample_patches(datasets, patch_count=10).low_res, expected[:10])
    assert not np.array_equal(sample_patches(datasets, step=1).low_res, expected)
    assert not np.array_equal(sample_patches(datasets, other_seed).low_res, expected)


def test_sampler_follows_dataset_weights_and_not_sizes(make_phantom):
    uniform = np.ones((32, 32, 9), np.float32)
    uniform[0, 0, 0] = 2
    datasets = [make_dataset([make_phantom()], 3), make_dataset([uniform], 1)]
    is_uniform = np.ptp(sample_patches(datasets, patch_count=2000).low_res, axis=(1, 2)) < 1e-4
    assert np.mean(is_uniform) == pytest.approx(0.25, abs=0.03)


def test_sampler_prefers_foreground_with_fast_recipe():
    volume = np.zeros((90, 90, 1), np.float32)
    volume[:45] = 1
    datasets, fast_recipe = [make_dataset([volume])], dataclasses.replace(FAST_RECIPE, patch_size=4)
    assert sample_patches(datasets).low_res.mean() < 0.6
    assert sample_patches(datasets, fast_recipe).low_res.mean() > 0.85


def test_shards_cover_large_dataset_with_equal_shapes_within_budget(make_phantom):
    datasets = [make_dataset([make_phantom(seed, (30, 30 + 3 * seed, 2)) for seed in range(10)])]
    sampler = InPlaneSampler(MODULE, CONFIG, RECIPE)
    all_rows = Shards(datasets, sampler, 1e9).build_buffer(0).rows
    shards = Shards(datasets, sampler, all_rows.nbytes / 3)
    buffers = [shards.build_buffer(index) for index in range(shards.shard_count)]
    assert len({tuple(leaf.shape for leaf in jax.tree.leaves(buffer)) for buffer in buffers}) == 1
    assert buffers[0].rows.nbytes <= all_rows.nbytes / 3
    assert shards.shard_count * shards.steps_per_buffer <= RECIPE.steps
    pixels = np.concatenate([buffer.rows[:, 0] for buffer in buffers])
    np.testing.assert_array_equal(np.sort(pixels[pixels != 0]), np.sort(all_rows[:, 0]))


@pytest.fixture
def compute_losses(minimal_train_options, make_phantom):
    """Takes one dispatch of each of `step_counts`, and returns the loss of every step."""

    def run_dispatches(step_counts, device_count=2, **flags):
        plan = make_plan(**minimal_train_options | flags)
        sharding = make_replicated_sharding(device_count)
        buffer = Shards([make_dataset([make_phantom()])], plan.sampler, 1e9).build_buffer(0)
        state, buffer = replicate((create_initial_state(plan, {}), buffer), sharding)
        train_step = CompiledTrainStep(plan.sampler, sharding)
        for step_count in step_counts:
            donated_state, (state, losses) = state, train_step(state, buffer, step_count)
            assert donated_state.step.is_deleted()
        assert {leaf.dtype.name for leaf in jax.tree.leaves(state.network.params)} == {"float32"}
        return np.asarray(losses["loss"][: sum(step_counts)])

    return run_dispatches


def test_train_step_losses_are_independent_of_dispatches_and_devices(compute_losses):
    expected = compute_losses([10], precision="float32")
    np.testing.assert_array_equal(compute_losses([1, 6, 3], precision="float32"), expected)
    on_one_device = compute_losses([10], device_count=1, precision="float32")
    np.testing.assert_allclose(on_one_device, expected, rtol=1e-5)


def test_train_step_accepts_batch_not_divisible_by_device_count(compute_losses):
    expected = compute_losses([10], device_count=1, batch_size=3)
    np.testing.assert_allclose(compute_losses([10], batch_size=3), expected, rtol=1e-5)


def test_train_step_in_bfloat16_on_accelerator_approximates_float32(compute_losses, monkeypatch):
    expected = compute_losses([10], precision="float32")
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    actual = compute_losses([5, 5], precision="bfloat16")
    np.testing.assert_allclose(actual, expected, rtol=0.03)
    assert not np.array_equal(actual, expected)


class RecordingCallbacks:
    """Limits each dispatch to five steps, and records their ranges."""

    def __init__(self):
        self.dispatches = []

    def on_idle(self, state, step):
        return contextlib.nullcontext()

    def get_max_step_count(self, step):
        return 5

    def on_steps_end(self, state, start, stop, losses):
        self.dispatches.append((start, stop))


def test_build_buffer_is_freed_without_garbage_collection(
    minimal_train_options, scan_directory, request
):
    """The commands seldom collect, so a reference cycle would keep every buffer of a run."""
    sampler = make_plan(**minimal_train_options).sampler
    config = sampler.degradation_config
    cases = inspect_cases(open_directory(scan_directory, config).cases, config)
    gc.disable()
    request.addfinalizer(gc.enable)
    rows = weakref.ref(Shards([WeightedCases(cases, 1)], sampler, 1e9).build_buffer(0)[0].base)
    assert rows() is None


def test_fit_follows_callbacks_and_writes_no_files(
    minimal_train_options, make_phantom, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    plan, sharding = make_plan(**minimal_train_options), make_replicated_sharding(2)
    shards = Shards([make_dataset([make_phantom()])], plan.sampler, 1e9)
    state = fit(
        replicate(create_initial_state(plan, {}), sharding),
        CompiledTrainStep(plan.sampler, sharding),
        Prefetcher(shards, sharding, no_progress),
        callbacks := RecordingCallbacks(),
    )
    assert state.step == 12
    assert callbacks.dispatches == [(0, 5), (5, 10), (10, 12)]
    assert not list(tmp_path.iterdir())

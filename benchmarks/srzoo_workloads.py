"""srzoo's workloads. Each factory returns the callable to time."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np

import srzoo
from srzoo.datasets.degradation import DegradationConfig
from srzoo.datasets.inspection import inspect_cases
from srzoo.datasets.synthetic import make_synthetic_cases
from srzoo.layers.compiler import get_compute_dtype
from srzoo.operators.acquisitions import BicubicDownsampling, ThickSlices
from srzoo.runs.distributed import make_replicated_sharding
from srzoo.runtime.devices import configure_cpu_devices
from srzoo.training.fit import CompiledTrainStep
from srzoo.training.recipes import Recipe
from srzoo.training.sampling import DeviceBuffer, InPlaneSampler, PatchSampler
from srzoo.training.shards import Shards, WeightedCases
from srzoo.training.through_plane_sampling import ThroughPlaneSampler
from srzoo.training.update import create_state
from srzoo.weights.files import Params
from srzoo.weights.model_card import ModelCard


def _create_module(card: ModelCard, precision: str) -> srzoo.Network:
    return srzoo.create(card.architecture, **card.fields, dtype=get_compute_dtype(precision))


def make_synthetic_buffer(sampler: PatchSampler, case_count: int = 8) -> DeviceBuffer:
    """Return a device buffer of `case_count` synthetic cases for `sampler`."""
    config = sampler.degradation_config
    cases = inspect_cases(make_synthetic_cases(config)[:case_count], config)
    return Shards([WeightedCases(cases, 1)], sampler, 1e9).build_buffer(0)


def make_sampler(card: ModelCard, recipe: Recipe, precision: str = "float32") -> PatchSampler:
    """Return the patch sampler of `recipe` for the network of `card`, in `precision`."""
    module = _create_module(card, precision)
    if module.is_through_plane:
        return ThroughPlaneSampler(module, DegradationConfig(ThickSlices()), recipe)
    return InPlaneSampler(module, DegradationConfig(BicubicDownsampling(module.scale)), recipe)


def make_in_plane_workload(
    card: ModelCard, params: Params, volumes: list[np.ndarray], precision: str
) -> Callable[[], Any]:
    """Upscale the 3D `volumes` with the network of `card` and `params`, in `precision`."""
    configure_cpu_devices()  # As `srzoo.load` does, before JAX initialises.
    model = srzoo.Model(_create_module(card, precision), params, card)
    return lambda: [model.upscale(volume) for volume in volumes]


def make_through_plane_workload(image: Any) -> Callable[[], Any]:
    """Upscale the nibabel `image` to 1 mm with `mri`."""
    model = srzoo.load("mri")
    return lambda: [np.asarray(model.upscale(image, voxel_size=1).dataobj)]


def make_training_workload(
    card: ModelCard,
    params: Params,
    recipe: Recipe,
    step_count: int,
    precision: str,
    capture_convolutions: bool = True,
) -> Callable[[], Any]:
    """Train the network of `card` and `params` for `step_count` steps of `recipe`, in `precision`.

    Without `capture_convolutions`, a GPU's convolutions stay outside its CUDA graphs.
    """
    configure_cpu_devices()
    sampler = make_sampler(card, recipe, precision)
    sharding = make_replicated_sharding(recipe.batch_size)
    state = jax.device_put(create_state(params, recipe), sharding)
    buffer = jax.device_put(make_synthetic_buffer(sampler), sharding)
    train_step = CompiledTrainStep(sampler, sharding)
    if not capture_convolutions:
        train_step.compiler_options = [
            options for options in train_step.compiler_options if "CONVOLUTION" not in str(options)
        ]

    def run_steps() -> np.ndarray:
        nonlocal state
        steps_per_dispatch = train_step.get_step_count(step_count)
        for _ in range(step_count // steps_per_dispatch):
            state, losses = train_step(state, buffer, steps_per_dispatch)
        return np.asarray(losses["loss"])[:step_count]

    return run_steps


def make_metrics_workload(image: np.ndarray, ground_truth: np.ndarray) -> Callable[[], Any]:
    """Compute the PSNR and SSIM of the 3D `image` against `ground_truth`."""
    return lambda: np.array([srzoo.psnr(image, ground_truth), srzoo.ssim(image, ground_truth)])

"""Setting up each benchmark, and checking that all implementations compute the same result."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any
from unittest import mock

import jax
import nibabel as nib
import numpy as np

import srzoo
from benchmarks.reference_models import (
    SPANDREL_ARCHITECTURES,
    convert_reference_model,
    create_reference_model,
)
from benchmarks.runner import Timing, Workload, time_workloads
from benchmarks.srzoo_workloads import make_sampler, make_synthetic_buffer
from benchmarks.synthetic_inputs import make_scan
from srzoo.geometry.arrays import from_batch, to_batch
from srzoo.inference.loading import list_pretrained_names
from srzoo.models.registry import ARCHITECTURES, get_fields
from srzoo.models.tracing import compute_cost, get_parameter_shapes
from srzoo.operators.intensity import IntensityNormalisation
from srzoo.runtime.runner import NetworkRunner
from srzoo.training.recipes import FAST_RECIPE, PAPER_RECIPES
from srzoo.training.sampling import Patches
from srzoo.weights.model_card import ModelCard

TOLERANCE = 1e-4
"""For float32 outputs, relative to their range."""


@dataclass
class Comparison:
    """The result of one benchmark."""

    timings: dict[str, Timing]
    """By implementation, srzoo's first."""
    item_count: int = 1
    """The slices or steps in one timed call."""
    flop_count: float = 0
    """Of the unoptimised network, in one timed call."""
    difference: float | None = None
    note: str = ""


@dataclass(frozen=True)
class BenchmarkConfig:
    on_gpu: bool
    backends: tuple[str, ...]
    """How PyTorch runs: `eager`, `compile`, `graph` or `onnx`."""
    round_count: int

    @property
    def device(self) -> str:
        return "cuda" if self.on_gpu else "cpu"

    def time_workloads(self, workloads: dict[str, Workload]) -> dict[str, Timing]:
        return time_workloads(workloads, self.round_count, start_concurrently=self.on_gpu)


def _load_model(name: str, scale: int) -> srzoo.Model:
    """Return a pretrained model, or an architecture with random weights of realistic magnitude."""
    if name in list_pretrained_names():
        return srzoo.load(name)
    if name in SPANDREL_ARCHITECTURES:
        network = create_reference_model(name, scale, channels=1)
        return convert_reference_model(network, name, scale, normalisation="percentile-99")
    module, rng = srzoo.create(name, scale=scale), np.random.default_rng(0)

    def sample_parameter(path: Any, leaf: Any) -> np.ndarray:
        if path[-1].key == "scalars":
            return np.ones(leaf.shape, np.float32)
        std = np.prod(leaf.shape[:3]) ** -0.5 if leaf.ndim == 4 else 0.01
        return rng.normal(0, std, leaf.shape).astype(np.float32)

    params = jax.tree.map_with_path(sample_parameter, get_parameter_shapes(module))
    return srzoo.Model(module, params, ModelCard(name, get_fields(module), scale))


def _require_agreement(outputs: dict[str, Any], tolerance: float) -> float:
    """Return the largest relative difference of `outputs` from srzoo's. Exit above `tolerance`."""
    differences = []
    for name, output in outputs.items():
        for actual, expected in zip(outputs["srzoo"], output, strict=True):
            difference = float(
                np.abs(actual - expected).max() / (np.ptp(expected) or abs(expected))
            )
            if not difference <= tolerance:
                raise SystemExit(
                    f"srzoo and {name} differ by {difference:.1e} of the range, which exceeds "
                    f"the tolerance of {tolerance:g}."
                )
            differences.append(difference)
    return max(differences)


def compare_in_plane(
    config: BenchmarkConfig,
    name: str,
    scale: int,
    shapes: list[tuple[int, ...]],
    precision: str = "float32",
) -> Comparison:
    """Time the model `name` at `scale` for outputs of `shapes`, in `precision`, under `config`."""
    model = _load_model(name, scale)
    module, ground_truths = model.module, [make_scan(shape) for shape in shapes]
    volumes = [srzoo.degrade(ground_truth, scale) for ground_truth in ground_truths]
    normalisations = [IntensityNormalisation.estimate(volume) for volume in volumes]
    inputs = [to_batch(n.normalise(x), 1) for n, x in zip(normalisations, volumes, strict=True)]
    batch_size = 16 if config.on_gpu else 1
    chunks = [x[n : n + batch_size] for x in inputs for n in range(0, len(x), batch_size)]
    batches = [(x, x if (base := module.interpolate(x)) is None else base) for x in chunks]

    arguments: tuple[Any, ...] = (model.card, model.params, volumes, precision)
    workloads = {"srzoo": Workload("srzoo_workloads.make_in_plane_workload", arguments)}
    class_name = name if name in SPANDREL_ARCHITECTURES else type(module).__name__
    for backend in config.backends:
        if backend != "onnx" or precision == "float32":
            arguments = (class_name, model.params, batches, config.device, precision, backend)
            workloads[backend] = Workload("torch_workloads.make_inference_workload", arguments)
    timings = config.time_workloads(workloads)

    def postprocess_batches(results: list[np.ndarray]) -> list[np.ndarray]:
        slices, outputs = (image for batch in results for image in batch), []
        for low_res, normalisation in zip(inputs, normalisations, strict=True):
            high_res = module.restore(np.stack([next(slices) for _ in low_res]), low_res)
            outputs.append(normalisation.denormalise(from_batch(high_res, len(low_res))).clip(0))
        return outputs

    outputs = {
        key: timing.result if key == "srzoo" else postprocess_batches(timing.result)
        for key, timing in timings.items()
    }
    difference = _require_agreement(outputs, TOLERANCE if precision == "float32" else 0.1)
    note = ""
    if name in list_pretrained_names():
        psnr = {key: srzoo.psnr(outputs[key][0], ground_truths[0]) for key in ("srzoo", "eager")}
        note = f"PSNR {psnr['srzoo']:.3f} dB, eager {psnr['eager']:.3f} dB"
    flop_count = 2 * compute_cost(module).multiply_adds * sum(volume.size for volume in volumes)
    return Comparison(timings, sum(map(len, inputs)), flop_count, difference, note)


def compare_through_plane(
    config: BenchmarkConfig, shape: tuple[int, int, int], spacing: float
) -> Comparison:
    """Time `mri` on a stack of `shape`, from `spacing` mm to 1 mm, under `config`.

    The references run only its network, on the planes that srzoo prepares.
    """
    image = nib.Nifti1Image(make_scan(shape), np.diag([1, 1, spacing, 1]))
    model, batches = srzoo.load("mri"), []
    member = model.select_model("slices")

    def upscale_with(refine: Callable[[np.ndarray, np.ndarray], np.ndarray]) -> list[np.ndarray]:
        """Return srzoo's result, with `refine` substituted for its network."""
        with mock.patch.object(NetworkRunner, "refine", lambda _, x, base, *__: refine(x, base)):
            return [model.upscale(image, voxel_size=1).get_fdata()]

    def record_inputs(low_res: np.ndarray, base: np.ndarray) -> np.ndarray:
        batches.extend(zip(low_res[:, None], base[:, None], strict=True))
        return base.repeat(member.module.spec.output_channels, axis=-1)

    def replay_outputs(results: list[np.ndarray]) -> list[np.ndarray]:
        # Threads request the planes in any order, so they are looked up by content.
        by_input = {x.tobytes(): result for (x, _), result in zip(batches, results, strict=True)}
        return upscale_with(
            lambda planes, _: np.concatenate([by_input[x.tobytes()] for x in planes])
        )

    upscale_with(record_inputs)
    workloads = {"srzoo": Workload("srzoo_workloads.make_through_plane_workload", (image,))}
    for backend in config.backends:
        arguments = ("Larmor", member.params, batches, config.device, "float32", backend)
        workloads[backend] = Workload("torch_workloads.make_inference_workload", arguments)
    timings = config.time_workloads(workloads)
    outputs = {
        key: timing.result if key == "srzoo" else replay_outputs(timing.result)
        for key, timing in timings.items()
    }
    pixel_count = sum(low_res[..., 0].size for low_res, _ in batches)
    trunk = member.module.clone(reference_slots=0)  # The branch for references does not run.
    flop_count = 2 * compute_cost(trunk).multiply_adds * pixel_count
    return Comparison(timings, 1, flop_count, _require_agreement(outputs, TOLERANCE))


def _to_torch_batch(patches: Patches) -> tuple[np.ndarray, ...]:
    """Return `patches` as a batch of `torch_workloads.make_training_workload`."""
    patches = jax.tree.map(np.array, patches)
    estimate = patches.low_res if patches.initial_estimate is None else patches.initial_estimate
    batch = (patches.low_res, patches.ground_truth, estimate)
    if (operator := patches.operator) is None:
        return batch
    return (*batch, (operator.pseudo_inverse_matrix @ operator.forward_matrix)[..., None])


def compare_training(
    config: BenchmarkConfig, name: str, scale: int, step_count: int, precision: str = "float32"
) -> Comparison:
    """Time `step_count` steps of the model `name` at `scale`, in `precision`, under `config`.

    The recipe is the architecture's default.
    """
    model = _load_model(name, scale)
    preset = ARCHITECTURES[model.card.architecture]
    recipe = FAST_RECIPE if preset.recipe == "fast" else PAPER_RECIPES[preset.paper]
    recipe = replace(recipe, precision=precision)
    sampler, indices = make_sampler(model.card, recipe), np.arange(recipe.batch_size)
    buffer = make_synthetic_buffer(sampler)
    sample_patches = jax.jit(lambda buffer, step: sampler.sample_patches(buffer, step, indices))
    batches = [_to_torch_batch(sample_patches(buffer, step)) for step in range(step_count)]

    factory = "srzoo_workloads.make_training_workload"
    arguments: tuple[Any, ...] = (model.card, model.params, recipe, step_count, precision)
    workloads = {"srzoo": Workload(factory, arguments)}
    if config.on_gpu:
        workloads["srzoo, convolutions outside its graphs"] = Workload(factory, (*arguments, False))
    optimisation = (recipe.optimiser, float(recipe.make_schedule()(0)), recipe.loss)
    arguments = (type(model.module).__name__, model.params, batches, *optimisation, config.device)
    for backend in (backend for backend in config.backends if backend != "onnx"):
        workloads[backend] = Workload(
            "torch_workloads.make_training_workload", (*arguments, precision, backend)
        )
    timings = config.time_workloads(workloads)
    # The second loss depends on every gradient and on one step of the optimiser.
    losses = {key: timing.result[:2] for key, timing in timings.items()}
    difference = _require_agreement(losses, 1e-3 if precision == "float32" else 0.1)
    pixel_count = step_count * recipe.batch_size * recipe.patch_size**2
    flop_count = 6 * compute_cost(model.module).multiply_adds * pixel_count
    return Comparison(timings, step_count, flop_count, difference)


def compare_metrics(config: BenchmarkConfig, shape: tuple[int, int, int]) -> Comparison:
    """Time PSNR and SSIM on two volumes of `shape` against scikit-image, under `config`."""
    images = (make_scan(shape, 1), make_scan(shape, 2))
    workloads = {
        "srzoo": Workload("srzoo_workloads.make_metrics_workload", images),
        "scikit-image": Workload("torch_workloads.make_metrics_workload", images),
    }
    timings = config.time_workloads(workloads)
    outputs = {key: timing.result for key, timing in timings.items()}
    return Comparison(timings, difference=_require_agreement(outputs, TOLERANCE))

"""The real training and inference functions, traced for a GPU that need not be present."""

import re
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import srzoo
from benchmarks.srzoo_workloads import make_synthetic_buffer
from srzoo.layers.compiler import CompilerOptions, tracing_for
from srzoo.models.tracing import get_parameter_shapes, make_dummy_inputs
from srzoo.runtime.compilation import refine_batch
from srzoo.training.fit import CompiledTrainStep
from srzoo.training.initialization import make_zero_state
from srzoo.training.plan import TrainingPlan, make_training_plan
from srzoo.training.settings import TrainSettings

MODEL_FLAGS: dict[str, dict[str, Any]] = {
    "csn ×2": {"model": "csn"},
    "fc2n ×2": {"model": "fc2n"},
    "mri in-plane": {"model": "larmor", "degradation": "scanner"},
    "mri through-plane": {"model": "larmor", "degradation": "slices", "blocks": 9},
}


def _make_plan(flags: dict[str, Any], shallow: bool) -> TrainingPlan:
    if shallow:
        module = srzoo.create(flags["model"])
        flags = flags | {name: 1 for name in ("blocks", "stages", "groups") if name in vars(module)}
    settings, fields = TrainSettings.from_keywords(**flags, precision="bfloat16")
    return make_training_plan(settings, lambda _: fields, None)


def _replicate_abstractly(tree: Any, devices: Sequence[Any]) -> tuple[Any, NamedSharding]:
    sharding = NamedSharding(Mesh(devices, "batch"), PartitionSpec())
    tree = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding), tree)
    return tree, sharding


def trace_training(
    flags: dict[str, Any],
    devices: Sequence[Any],
    options: CompilerOptions | None = None,
    shallow: bool = False,
) -> jax.stages.Traced:
    """Trace one step of train.py with `flags` on `devices`, for compiling with `options`.

    `shallow` reduces the network to one block.
    """
    plan = _make_plan(flags, shallow)
    with tracing_for("gpu"):
        sampler = plan.sampler
    inputs = (make_zero_state(plan), make_synthetic_buffer(sampler, case_count=1))
    inputs, sharding = _replicate_abstractly(inputs, devices)
    return CompiledTrainStep(sampler, sharding, "gpu").jit(options or {}).trace(*inputs, 1)


def trace_inference(
    flags: dict[str, Any],
    devices: Sequence[Any],
    options: CompilerOptions | None = None,
    shallow: bool = False,
) -> jax.stages.Traced:
    """Trace inference on 16 slices on the last of `devices`. Arguments are `trace_training`'s."""
    module = _make_plan(flags, shallow).network.clone(dtype=jnp.bfloat16)
    low_res, base = jax.tree.map(lambda x: x.repeat(16, 0), make_dummy_inputs(module, 120))
    inputs = ({"params": get_parameter_shapes(module)}, low_res, base, np.int32(16))
    inputs, _ = _replicate_abstractly(inputs, devices[-1:])
    refine = jax.jit(partial(refine_batch, module, "gpu"), compiler_options=options)
    return refine.trace(*inputs, None, None)


TRACERS: dict[str, Callable[..., jax.stages.Traced]] = {
    f"{name}, {mode}": partial(trace, flags)
    for name, flags in MODEL_FLAGS.items()
    for mode, trace in {"training": trace_training, "inference": trace_inference}.items()
}


def parse_convolutions(stablehlo: str) -> list[tuple[str, tuple[int, ...]]]:
    """Return the dtype and the kernel's channel counts of each convolution in `stablehlo`."""
    convolutions = []
    for line in re.findall(r"stablehlo\.convolution.*", stablehlo):
        shapes = re.findall(r"tensor<([\dx]+)x(\w+)>", line)
        kernel = next(shape for shape, _ in shapes if re.match("[35]x[35]x", shape))
        convolutions.append((shapes[0][1], tuple(map(int, kernel.split("x")[2:]))))
    return convolutions

"""The target platform, and XLA's options and data types for it. No global setting is changed."""

import logging
from collections.abc import Callable
from typing import Any

import jax

from srzoo.errors import summarise_error

log = logging.getLogger(__name__)

CompilerOptions = dict[str, Any]

_platform_override = jax.make_user_context()
"""Thread-local, and part of the key of JAX's tracing and compilation caches."""

_DEFAULT_GRAPH_COMMANDS = (
    "FUSION,CUBLAS,CUBLASLT,CUDNN,CUSTOM_CALL,CONDITIONAL,DYNAMIC_SLICE_FUSION"
)
"""What XLA records in CUDA graphs by default. Its option replaces this list, so it is repeated."""


def get_platform() -> str:
    """Return the platform that is being traced for: that of `tracing_for`, or JAX's default."""
    return _platform_override.value or jax.default_backend()


def tracing_for(name: str) -> Any:
    """Return a context in which layers select their algorithms for `name`: "cpu" or "gpu".

    `jax.jit` traces a function again if its cached trace is for another platform.
    """
    # The default platform has one cache key, so it shares traces with code outside the context.
    return _platform_override(None if name == jax.default_backend() else name)


def get_compiler_options(platform: str) -> list[CompilerOptions]:
    """Return the candidate XLA options for `platform`, fastest first.

    On a GPU the last has no options, so it works with an XLA release that drops any of them.
    """
    if platform == "cpu":
        # Each core has its own slices or patches, so parallel loops only add synchronisation.
        return [{"xla_disable_hlo_passes": "cpu-parallel-task-assigner"}]
    if platform != "gpu":
        return [{}]
    # With sharded autotuning, a host with a cache hit would block the others by skipping its shard.
    multi_host: CompilerOptions = {"xla_gpu_shard_autotuning": False}
    # At the papers' batch sizes kernel launches dominate, so even short sequences become graphs.
    graphs = multi_host | {"xla_gpu_graph_min_graph_size": 1}
    commands = f"{_DEFAULT_GRAPH_COMMANDS},CONVOLUTION"
    return [graphs | {"xla_gpu_enable_command_buffer": commands}, graphs, multi_host, {}]


def compile_with_fallback[Executable](
    candidates: list[CompilerOptions],
    compile_fn: Callable[[CompilerOptions], Executable],
    run_fn: Callable[[Executable], Any],
) -> Executable:
    """Return `compile_fn(options)` for the first of `candidates` whose result `run_fn` can run.

    XLA rejects an option that it does not know. A CUDA graph cannot record some of cuDNN's
    convolutions, and that fails only at run time. The last candidate is not run.
    """
    for options in candidates[:-1]:
        try:
            executable = compile_fn(options)
            for _ in range(2):  # A graph may be recorded only on the second call.
                jax.block_until_ready(run_fn(executable))
            return executable
        except jax.errors.JaxRuntimeError as error:
            log.info("Compiling again with fewer XLA options: %s.", summarise_error(error))
    return compile_fn(candidates[-1])


def get_fastest_precision(device: Any) -> str:
    """Return the precision that trains fastest on `device`: "float32" or "bfloat16"."""
    major_version = str(getattr(device, "compute_capability", "")).partition(".")[0]
    is_pre_ampere = major_version in list("34567")  # These GPUs convolve bfloat16 in float32.
    return "float32" if device.platform == "cpu" or is_pre_ampere else "bfloat16"


def get_compute_dtype(precision: str) -> Any:
    """Return the dtype named `precision`, or float32 on a CPU, where bfloat16 is slower."""
    return jax.numpy.float32 if get_platform() == "cpu" else getattr(jax.numpy, precision)

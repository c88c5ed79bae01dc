"""Compile srzoo's training and inference for an H100, which need not be present.

It needs JAX's CUDA plugin, and no driver. Nothing is run, and there is no autotuning.
"""

import re
import tempfile
import time
from pathlib import Path
from typing import Any

import jax
import tyro
from jax.experimental.topologies import get_topology_desc

from benchmarks.gpu_tracing import TRACERS
from benchmarks.markdown import print_header, print_row
from srzoo.layers.compiler import get_compiler_options

_DEVICE_INFO = {  # From NVIDIA's data sheet of the H100 SXM, and CUDA's limits for capability 9.0.
    "core_count": 132,
    "fpus_per_core": 128,
    "clock_rate_ghz": 1.98,
    "device_memory_size": 80 * 10**9,
    "memory_bandwidth": 335 * 10**10,
    "l2_cache_size": 50 * 2**20,
    "threads_per_warp": 32,
    "threads_per_block_limit": 2**10,
    "threads_per_core_limit": 2**11,
    "registers_per_block_limit": 2**16,
    "registers_per_core_limit": 2**16,
    "shared_memory_per_block": 48 * 2**10,
    "shared_memory_per_block_optin": 227 * 2**10,
    "shared_memory_per_core": 228 * 2**10,
    "block_dim_limit_x": 2**31 - 1,
    "block_dim_limit_y": 2**16 - 1,
    "block_dim_limit_z": 2**16 - 1,
    "cuda_compute_capability": "{major: 9 feature_extension: ACCELERATED_FEATURES}",
    **dict.fromkeys(
        ["driver_version", "runtime_version", "compile_time_toolkit_version"], '"13.0.0"'
    ),
    "dnn_version": '"9.12.0"',
}
H100 = (
    f"gpu_device_info {{{' '.join(f'{name}: {value}' for name, value in _DEVICE_INFO.items())}}} "
    'platform_name: "CUDA" device_description_str: "NVIDIA H100" '
    "dnn_version_info {major: 9 minor: 12}"
)

NO_CONV_FUSION = {"xla_gpu_experimental_enable_conv_fusion": False}
"""Without a device, XLA compiles a fused convolution to plain loops, not to cuDNN."""


def measure_executable(name: str, device_count: int, options: dict[str, Any]) -> list[Any]:
    """Compile `TRACERS[name]` with `options` for `device_count` GPUs, and return table cells."""
    topology = get_topology_desc("", "cuda", target_config=H100, topology=f"1x1x{device_count}")
    with tempfile.TemporaryDirectory() as dump:
        start_time = time.perf_counter()
        traced = TRACERS[name](topology.devices, options | NO_CONV_FUSION | {"xla_dump_to": dump})
        executable = traced.lower().compile()
        seconds = time.perf_counter() - start_time
        kernel_count, launch_count = (
            len(re.findall(r"^\d+: ", next(Path(dump).glob(pattern)).read_text(), re.MULTILINE))
            for pattern in ("*thunk_sequence.txt", "*thunk_sequence_after_thunk_passes.txt")
        )
    hlo, memory = executable.as_text(), executable.memory_analysis()
    convolution_dtypes = re.findall(r"= \((\w+)\[.*custom_call_target=\"__cudnn\$conv", hlo)
    return [
        kernel_count,
        launch_count,
        len(convolution_dtypes),
        convolution_dtypes.count("f32"),
        f"{(memory.argument_size_in_bytes + memory.temp_size_in_bytes) / 1e9:.2f}",
        f"{seconds:.0f}",
    ]


def main(only: tuple[str, ...] = (), /, graphs: bool = True) -> None:
    """Compile for one H100 and for four.

    Args:
        only: Compile only the functions whose names contain one of these strings.
        graphs: Capture the convolutions in CUDA graphs too, as srzoo first tries to.
    """
    jax.config.update("jax_platforms", "cpu")
    options = get_compiler_options("gpu")[0 if graphs else 1]
    print(f"JAX {jax.__version__}, bfloat16")
    titles = ["Operations", "Launches", "Convolutions", "In float32", "GB", "Compiling, s"]
    print_header("Function", "GPUs", *titles)
    for name in (name for name in TRACERS if not only or any(text in name for text in only)):
        # Inference uses the same executable on each of any number of GPUs.
        for device_count in (1, 4) if name.endswith("training") else (1,):
            print_row(name, device_count, *measure_executable(name, device_count, options))


if __name__ == "__main__":
    tyro.cli(main)

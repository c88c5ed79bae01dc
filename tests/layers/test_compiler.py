import re
from types import SimpleNamespace

import jax
import pytest

import srzoo
from benchmarks import gpu_tracing
from srzoo.layers.compiler import (
    compile_with_fallback,
    get_compiler_options,
    get_fastest_precision,
    get_platform,
    tracing_for,
)


def parse_convolutions(stablehlo):
    """Return the dtype and the kernel's channel counts of each convolution in `stablehlo`."""
    convolutions = []
    for line in re.findall(r"stablehlo\.convolution.*", stablehlo):
        shapes = re.findall(r"tensor<([\dx]+)x(\w+)>", line)
        kernel = next(shape for shape, _ in shapes if re.match("[35]x[35]x", shape))
        convolutions.append((shapes[0][1], tuple(map(int, kernel.split("x")[2:]))))
    return convolutions


@pytest.mark.parametrize("name", gpu_tracing.TRACERS)
@pytest.mark.parametrize("device_count", [1, 2])
def test_cuda_lowering_uses_padded_bfloat16_convolutions(name, device_count):
    """The networks have their real widths, and one block."""
    traced = gpu_tracing.TRACERS[name](jax.devices()[:device_count], shallow=True)
    convolutions = parse_convolutions(traced.lower(lowering_platforms=("cuda",)).as_text())
    assert len(convolutions) > 3
    assert (
        sum(dtype == "f32" for dtype, _ in convolutions) <= 3
    )  # The last layer, and its gradients.
    assert all(
        count % 8 == 0 for dtype, counts in convolutions if dtype == "bf16" for count in counts
    )


@pytest.mark.parametrize(
    ("platform", "capability", "precision"),
    [
        ("cpu", "", "float32"),
        ("gpu", "7.5", "float32"),
        ("gpu", "8.0", "bfloat16"),
        ("gpu", "12.0", "bfloat16"),
    ],
)
def test_get_fastest_precision_selects_bfloat16_from_ampere_on(platform, capability, precision):
    device = SimpleNamespace(platform=platform, compute_capability=capability)
    assert get_fastest_precision(device) == precision


@pytest.mark.parametrize("can_record", [True, False])
def test_compile_with_fallback_drops_convolution_graphs_that_fail(can_record):
    def run_executable(options):
        if not can_record:
            raise jax.errors.JaxRuntimeError("CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED")

    options = compile_with_fallback(
        get_compiler_options("gpu"), lambda options: options, run_executable
    )
    assert ("CONVOLUTION" in str(options)) == can_record


def test_get_compiler_options_ends_with_no_option_on_a_gpu():
    *earlier, last = get_compiler_options("gpu")
    assert last == {}
    assert all(options["xla_gpu_shard_autotuning"] is False for options in earlier)


@pytest.mark.parametrize("dropped_option", get_compiler_options("gpu")[0])
def test_compile_with_fallback_compiles_after_xla_drops_an_option(dropped_option):
    lowered = jax.jit(lambda x: x + 1).lower(1.0)

    def compile_with_options(options):
        unknown = {"xla_gpu_dropped_option": True} if dropped_option in options else {}
        return options, lowered.compile(unknown)

    options, executable = compile_with_fallback(
        get_compiler_options("gpu"), compile_with_options, lambda result: result[1](1.0)
    )
    assert executable(1.0) == 2
    assert ("xla_gpu_shard_autotuning" in options) == (dropped_option != "xla_gpu_shard_autotuning")


@pytest.mark.parametrize(("platform", "dtype_name"), [("cpu", "float32"), ("gpu", "bfloat16")])
def test_load_computes_in_float32_on_a_cpu(platform, dtype_name):
    with tracing_for(platform):
        assert srzoo.load("mri-kspace-x2", precision="bfloat16").module.dtype.__name__ == dtype_name


def test_tracing_for_is_in_the_jit_cache_key():
    platforms = []
    function = jax.jit(lambda x: platforms.append(get_platform()) or x)
    for platform in ("cpu", "gpu", "cpu", "gpu"):
        with tracing_for(platform):
            function(1.0)
    function(1.0)  # The default platform is one of the two.
    assert platforms == ["cpu", "gpu"]


def test_tracing_for_restores_the_outer_platform():
    with tracing_for("gpu"):
        with tracing_for("cpu"):
            assert get_platform() == "cpu"
        assert get_platform() == "gpu"
    assert get_platform() == jax.default_backend()

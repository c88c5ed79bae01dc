"""The layers that models are built from, and all platform-specific optimisations of them."""

from srzoo.layers.attention import compute_window_attention
from srzoo.layers.compiler import (
    CompilerOptions,
    compile_with_fallback,
    get_compiler_options,
    get_compute_dtype,
    get_fastest_precision,
    get_platform,
    tracing_for,
)
from srzoo.layers.convolution import Conv, Convolution, ConvParams, Output, einsum_highest_precision
from srzoo.layers.fused_linear import LinearHead, WeightedConcatenation
from srzoo.layers.gate import apply_gate
from srzoo.layers.halo_exchange import SPATIAL_AXIS, ValidRegion, restrict_to_region
from srzoo.layers.upsampler import Upsampler

__all__ = [
    "SPATIAL_AXIS",
    "CompilerOptions",
    "Conv",
    "ConvParams",
    "Convolution",
    "LinearHead",
    "Output",
    "Upsampler",
    "ValidRegion",
    "WeightedConcatenation",
    "apply_gate",
    "compile_with_fallback",
    "compute_window_attention",
    "einsum_highest_precision",
    "get_compiler_options",
    "get_compute_dtype",
    "get_fastest_precision",
    "get_platform",
    "restrict_to_region",
    "tracing_for",
]

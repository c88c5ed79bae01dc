"""Benchmark srzoo against PyTorch and print a Markdown table. It uses a GPU if there is one."""

import os
import platform
import time
from collections.abc import Callable
from functools import partial
from importlib.metadata import version

import jax
import jax.numpy as jnp
import tyro

from benchmarks.comparisons import (
    BenchmarkConfig,
    Comparison,
    compare_in_plane,
    compare_metrics,
    compare_through_plane,
    compare_training,
)
from benchmarks.markdown import print_header, print_row
from benchmarks.process_comparisons import compare_command, compare_directory
from srzoo.parallel import get_core_count, map_threaded

VOLUME_SHAPE, SLAB_SHAPE = (240, 240, 96), (240, 240, 4)
MIXED_SHAPES = [(174 + 14 * n, 262 - 10 * n, 1) for n in range(8)]


def make_benchmarks(on_gpu: bool) -> dict[str, Callable[[BenchmarkConfig], Comparison]]:
    """Return the benchmarks by name, for a GPU if `on_gpu` and otherwise for a CPU."""

    def make_in_plane(name: str, scale: int, *shapes: tuple[int, ...], **options: str) -> Callable:
        return partial(compare_in_plane, name=name, scale=scale, shapes=list(shapes), **options)

    if on_gpu:
        bfloat16 = {"precision": "bfloat16"}
        return {
            "csn ×2, float32, per slice": make_in_plane("csn", 2, VOLUME_SHAPE),
            "csn ×2, bfloat16, per slice": make_in_plane("csn", 2, VOLUME_SHAPE, **bfloat16),
            "mri-kspace-x2, bfloat16, per slice": make_in_plane(
                "mri-kspace-x2", 2, VOLUME_SHAPE, **bfloat16
            ),
            "csn ×2, bfloat16, training step": partial(
                compare_training, name="csn", scale=2, step_count=100, **bfloat16
            ),
            "mri-slices, bfloat16, training step": partial(
                compare_training, name="mri-slices", scale=2, step_count=100, **bfloat16
            ),
            "fc2n-light ×2, bfloat16, training step": partial(
                compare_training, name="fc2n-light", scale=2, step_count=100, **bfloat16
            ),
        }
    return {
        "csn ×2, per slice": make_in_plane("csn", 2, SLAB_SHAPE),
        "csn ×4, per slice": make_in_plane("csn", 4, (240, 240, 8)),
        "csn ×2, bfloat16, per slice": make_in_plane("csn", 2, (240, 240, 4), precision="bfloat16"),
        "csn ×2, one slice": make_in_plane("csn", 2, (240, 240, 1)),
        "fc2n-light ×2, per slice": make_in_plane("fc2n-light", 2, (240, 240, 16)),
        "fc2n ×2, per slice": make_in_plane("fc2n", 2, SLAB_SHAPE),
        "vdsr ×2, per slice": make_in_plane("vdsr", 2, (240, 240, 8)),
        "edsr ×2, per slice": make_in_plane("edsr", 2, (240, 240, 2)),
        "rdn ×2, per slice": make_in_plane("rdn", 2, (240, 240, 2)),
        "rcan ×2, per slice": make_in_plane("rcan", 2, (240, 240, 2)),
        "swinir-light ×2, per slice": make_in_plane("swinir-light", 2, SLAB_SHAPE),
        "swinir ×2, per slice": make_in_plane("swinir", 2, (240, 240, 2)),
        "mri-kspace-x2, per slice": make_in_plane("mri-kspace-x2", 2, (240, 240, 32)),
        "mri-kspace-x2, bfloat16, per slice": make_in_plane(
            "mri-kspace-x2", 2, (240, 240, 32), precision="bfloat16"
        ),
        "mri-kspace-x2, one slice of 122×134": make_in_plane("mri-kspace-x2", 2, (122, 134, 1)),
        "mri-kspace-x2, one slice of 1402×1286": make_in_plane("mri-kspace-x2", 2, (1402, 1286, 1)),
        "mri-kspace-x2, 8 sizes, per slice": make_in_plane("mri-kspace-x2", 2, *MIXED_SHAPES),
        "mri, 150×134×18 of 4 mm to 1 mm": partial(
            compare_through_plane, shape=(150, 134, 18), spacing=4
        ),
        "mri-kspace-x2, training step": partial(
            compare_training, name="mri-kspace-x2", scale=2, step_count=20
        ),
        "mri-slices, training step": partial(
            compare_training, name="mri-slices", scale=2, step_count=20
        ),
        "csn ×2, training step": partial(compare_training, name="csn", scale=2, step_count=4),
        "csn ×4, training step": partial(compare_training, name="csn", scale=4, step_count=3),
        "PSNR and SSIM of 240×240×96": partial(compare_metrics, shape=VOLUME_SHAPE),
        "process: --help": partial(compare_command, command="--help"),
        "process: upscale 64×64×8": partial(compare_command, command="upscale", shape=(64, 64, 8)),
        "process: upscale 120×120×96": partial(
            compare_command, command="upscale", shape=(120, 120, 96)
        ),
        "process: upscale 64×64×30×4": partial(
            compare_command, command="upscale", shape=(64, 64, 30, 4)
        ),
        "process: upscale 64×64×30×40": partial(
            compare_command, command="upscale", shape=(64, 64, 30, 40)
        ),
        "process: 256×256×36 of 5 mm to 1 mm": partial(
            compare_command, command="upscale", shape=(256, 256, 36), spacing=5
        ),
        **{
            f"process: {count} {file_type}": partial(
                compare_directory, file_type=file_type, file_count=count
            )
            for file_type, counts in {
                "PNGs": [48],
                "volumes": [20, 200],
                "DICOM slices": [50, 500],
            }.items()
            for count in counts
        },
        "process: eval of 2 volumes": partial(compare_command, command="eval", shape=VOLUME_SHAPE),
        "process: train 200 steps": partial(
            compare_command, command="train", shape=(240, 240, 24), step_count=200
        ),
    }


def measure_peak_flops(on_gpu: bool) -> float:
    """Return the FLOP/s of a large matrix product: in bfloat16 if `on_gpu`, else in float32."""
    size, dtype = (8192, jnp.bfloat16) if on_gpu else (2048, jnp.float32)
    thread_count = 1 if on_gpu else get_core_count()
    matrix, times = jnp.ones((size, size), dtype), []

    def square_matrix(_: int) -> None:
        (matrix @ matrix).block_until_ready()

    for _ in range(8):
        start_time = time.perf_counter()
        list(map_threaded(square_matrix, range(2 * thread_count), thread_count))
        times.append(time.perf_counter() - start_time)
    return 4 * thread_count * size**3 / min(times)


def format_cells(comparison: Comparison, peak_flops: float) -> list[str]:
    """Return the table cells of `comparison`, with utilisation relative to `peak_flops`.

    A cell with two figures has srzoo's and the fastest reference's.
    """

    def format_duration(total_seconds: float) -> str:
        seconds = total_seconds / comparison.item_count
        return f"{seconds:.3g} s" if seconds >= 1 else f"{1000 * seconds:.3g} ms"

    others = dict(comparison.timings)
    srzoo_timing = others.pop("srzoo")
    references = (timing for name, timing in others.items() if "srzoo" not in name)
    pair = [srzoo_timing, *sorted(references, key=lambda timing: timing.median)[:1]]
    flop_count, difference = comparison.flop_count, comparison.difference
    notes = ["" if difference is None else f"{difference:.0e}", comparison.note]
    return [
        format_duration(srzoo_timing.median),
        ", ".join(f"{name} {format_duration(timing.median)}" for name, timing in others.items()),
        f"**{pair[1].median / srzoo_timing.median:.2f}×**" if others else "",
        " / ".join(
            f"{flop_count / timing.median / peak_flops:.0%}" for timing in pair if flop_count
        ),
        " / ".join(f"{timing.first_call_seconds:.1f}" for timing in pair) + " s",
        " / ".join(f"{timing.peak_bytes / 1e9:.2f}" for timing in pair),
        "; ".join(filter(None, notes)),
    ]


def main(only: tuple[str, ...] = (), /, rounds: int = 3, compile: bool = True) -> None:
    """Benchmark srzoo against PyTorch.

    Args:
        only: Run only the rows whose names contain one of these strings.
        rounds: How often each implementation is timed, interleaved with the others.
        compile: Include torch.compile, which takes most of the time.
    """
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # The workers share a GPU.
    on_gpu = jax.default_backend() == "gpu"
    backends = ("eager", "graph" if on_gpu else "onnx", *(["compile"] if compile else []))
    config, peak_flops = BenchmarkConfig(on_gpu, backends, rounds), measure_peak_flops(on_gpu)
    versions = ", ".join(f"{name} {version(name)}" for name in ("jax", "torch"))
    cpu_description = f"{get_core_count()} {platform.machine()} cores"
    hardware = jax.devices()[0].device_kind if on_gpu else cpu_description
    print(f"{hardware}, {peak_flops / 1e9:,.0f} GFLOP/s in a large matrix product; {versions}")
    titles = ["Speedup", "Utilisation", "First call", "Peak GB", "Difference"]
    print_header("Workload", "srzoo", "References", *titles)
    for name, run_benchmark in make_benchmarks(on_gpu).items():
        if not only or any(text in name for text in only):
            print_row(name, *format_cells(run_benchmark(config), peak_flops))


if __name__ == "__main__":
    tyro.cli(main)

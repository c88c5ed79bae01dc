"""End-to-end comparisons of srzoo's commands with a PyTorch user's script."""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import nibabel as nib
import numpy as np
import psutil

from benchmarks.comparisons import BenchmarkConfig, Comparison
from benchmarks.runner import Timing
from benchmarks.synthetic_inputs import make_scan, write_dicom_series, write_pngs, write_volumes
from srzoo.inference.loading import PRETRAINED_DIRECTORY

MODEL_NAME = "mri-kspace-x2"
WEIGHTS_PATH = PRETRAINED_DIRECTORY / f"{MODEL_NAME}.safetensors"
SRZOO_ARGV, TORCH_ARGV = ["-m", "srzoo"], ["-m", "benchmarks.torch_commands"]
FILE_WRITERS = {"volumes": write_volumes, "PNGs": write_pngs, "DICOM slices": write_dicom_series}


def _measure_process(argv: list[Any], cache_directory: Path) -> tuple[float, int]:
    """Run Python with `argv`, and return its seconds and its peak resident bytes."""
    environment = os.environ | {"JAX_COMPILATION_CACHE_DIR": str(cache_directory)}
    environment.pop("PYTHONDONTWRITEBYTECODE", None)  # An installed package has its bytecode.
    start_time, peak_bytes = time.perf_counter(), 0
    command = [sys.executable, *map(str, argv)]
    process = psutil.Popen(command, env=environment, stdout=subprocess.DEVNULL)
    while process.poll() is None:
        peak_bytes = max(peak_bytes, process.memory_info().rss)
        time.sleep(0.01)
    if process.returncode:
        raise SystemExit(f"{command} exited with status {process.returncode}.")
    return time.perf_counter() - start_time, peak_bytes


def _time_commands(
    config: BenchmarkConfig, root: Path, make_commands: Callable[[Path], dict[str, list[Any]]]
) -> Comparison:
    """Time each argv of `make_commands(output_path)`. A first round fills the cache in `root`."""
    timings: dict[str, Timing] = {}
    for round_index in range(1 + config.round_count):
        for name, argv in make_commands(root / f".out{round_index}").items():
            seconds, peak_bytes = _measure_process(argv, root / ".cache")
            if round_index:
                timings[name].round_seconds.append(seconds)
            timings.setdefault(name, Timing(seconds, None)).peak_bytes = peak_bytes
    return Comparison(timings)


def _get_script_backends(config: BenchmarkConfig) -> list[str]:
    return [backend for backend in config.backends if backend in ("eager", "compile")]


def compare_command(
    config: BenchmarkConfig,
    command: str,
    shape: tuple[int, ...] = (),
    step_count: int = 0,
    spacing: int = 0,
) -> Comparison:
    """Time `srzoo <command>` on int16 volumes of `shape`, under `config`.

    `step_count` applies to `train`. With a `spacing` in mm, `upscale` makes 1 mm slices.
    """
    with tempfile.TemporaryDirectory() as directory:
        root = Path(directory)
        for index, split in enumerate(["test", "test", "validation", "train"] if shape else []):
            (root / split).mkdir(exist_ok=True)
            voxels = (10 * make_scan(shape[:3], index)).astype(np.int16)
            series = np.stack([voxels] * shape[3], axis=3) if shape[3:] else voxels
            image = nib.Nifti1Image(series, np.diag([1, 1, spacing or 3, 1]))
            nib.save(image, root / split / f"{index}.nii.gz")
        input_path = root / "test/0.nii.gz" if command == "upscale" else root
        backends = _get_script_backends(config) if len(shape) == 3 and not spacing else []

        def make_commands(output_path: Path) -> dict[str, list[Any]]:
            upscale_flags = ["--voxel-size", 1] if spacing else []
            train_flags = ["--init", MODEL_NAME, "--recipe", "paper", "--steps", step_count]
            flags = {
                "--help": [],
                "upscale": [input_path, f"{output_path}.nii.gz", *upscale_flags],
                "eval": ["--checkpoint", MODEL_NAME, "--data", root, "--out", output_path],
                "train": [*train_flags, "--data", root, "--workdir", output_path],
            }
            arguments = [command, WEIGHTS_PATH, input_path, root / ".torch.nii.gz", step_count]
            references = {backend: [*TORCH_ARGV, backend, *arguments] for backend in backends}
            return {"srzoo": [*SRZOO_ARGV, command, *flags[command]]} | references

        return _time_commands(config, root, make_commands)


def compare_directory(config: BenchmarkConfig, file_type: str, file_count: int) -> Comparison:
    """Time `srzoo upscale` on `file_count` small files of `file_type`, under `config`."""
    with tempfile.TemporaryDirectory() as directory:
        (input_directory := Path(directory, "in")).mkdir()
        FILE_WRITERS[file_type](input_directory, file_count)
        backends = _get_script_backends(config) if file_type == "PNGs" else []

        def make_commands(output_path: Path) -> dict[str, list[Any]]:
            arguments = [file_type, WEIGHTS_PATH, input_directory]
            references = {
                backend: [*TORCH_ARGV, backend, *arguments, f"{output_path}-{backend}"]
                for backend in backends
            }
            return {"srzoo": [*SRZOO_ARGV, "upscale", input_directory, output_path]} | references

        return _time_commands(config, Path(directory), make_commands)

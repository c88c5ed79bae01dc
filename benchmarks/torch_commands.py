"""The script that a PyTorch user would write for each of srzoo's commands, to time as a process.

usage: python -m benchmarks.torch_commands {eager,compile} {upscale,PNGs,eval,train} WEIGHTS IN OUT
       [STEPS]

It uses srzoo's NumPy functions for k-space, and omits the data-consistency step.
"""

import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import nibabel as nib
import numpy as np
import torch
from PIL import Image
from safetensors.numpy import load_file
from scipy.ndimage import gaussian_laplace

from benchmarks.torch_models import create_torch_model
from benchmarks.torch_workloads import compute_skimage_metrics
from srzoo.geometry.grid import Grid
from srzoo.geometry.resampling import upsample_bicubic
from srzoo.operators.acquisitions import degrade
from srzoo.operators.intensity import IntensityNormalisation
from srzoo.operators.kspace import zero_fill, zero_fill_mirrored


def _read_network(path: str) -> torch.nn.Module:
    params: dict[str, Any] = {}
    for name, value in load_file(path).items():
        *parents, leaf = name.split("/")
        node = params
        for parent in parents:
            node = node.setdefault(parent, {})
        node[leaf] = value.astype(np.float32)
    return create_torch_model("Larmor", params, "cpu")


def _to_tensor(volume: np.ndarray) -> torch.Tensor:
    return torch.from_numpy(np.moveaxis(volume, 2, 0)[:, None].copy())


@torch.no_grad()
def _upscale_volume(network: torch.nn.Module, low_res: np.ndarray) -> np.ndarray:
    intensity_scale = IntensityNormalisation.estimate(low_res).scale
    estimates = _to_tensor(zero_fill_mirrored(low_res / intensity_scale, 2)).split(1)
    high_res = torch.cat([network(None, estimate) for estimate in estimates])
    return np.moveaxis(high_res[:, 0].clamp(0).numpy(), 0, 2) * intensity_scale


def _read_volumes(directory: Path) -> list[np.ndarray]:
    return [nib.load(path).get_fdata(dtype=np.float32) for path in sorted(directory.glob("*.gz"))]


def _train_network(network: torch.nn.Module, directory: Path, step_count: int) -> None:
    pairs = []
    for ground_truth in _read_volumes(directory / "train"):
        intensity_scale = IntensityNormalisation.estimate(low_res := degrade(ground_truth)).scale
        volumes = (zero_fill_mirrored(low_res, 2), ground_truth)
        pairs.append(torch.cat([_to_tensor(volume / intensity_scale) for volume in volumes], 1))
    buffer, rng = torch.cat(pairs), np.random.default_rng(0)
    bounds = [len(buffer), buffer.shape[2] // 2 - 23, buffer.shape[3] // 2 - 23, 4]
    optimiser = torch.optim.Adam(network.parameters(), 1e-4, fused=True)
    for _ in range(step_count):
        patches = [
            buffer[index, :, 2 * y : 2 * y + 48, 2 * x : 2 * x + 48].rot90(rotation, (1, 2))
            for index, y, x, rotation in rng.integers(bounds, size=(16, 4))
        ]
        initial_estimate, ground_truth = torch.stack(patches).chunk(2, 1)
        optimiser.zero_grad()
        (network(None, initial_estimate) - ground_truth).abs().mean().backward()
        optimiser.step()


def _filter_edges(volume: np.ndarray) -> np.ndarray:
    return gaussian_laplace(volume, 1.5, mode="constant", radius=7, axes=(0, 1))


def _print_metrics(network: torch.nn.Module, directory: Path, *baselines: Callable) -> None:
    for ground_truth in _read_volumes(directory):
        low_res, edges = degrade(ground_truth), _filter_edges(ground_truth)
        predictions = [baseline(low_res, 2) for baseline in baselines]
        for prediction in (*predictions, _upscale_volume(network, low_res)):
            error = prediction - ground_truth
            nrmse = np.linalg.norm(error) / np.linalg.norm(ground_truth)
            hfen = np.linalg.norm(_filter_edges(error)) / np.linalg.norm(edges)
            print(*compute_skimage_metrics(prediction.clip(0), ground_truth), nrmse, hfen)


def main(
    backend: str, command: str, weights: str, input_path: str, output_path: str, steps: str = "0"
) -> None:
    network = _read_network(weights)
    if backend == "compile":
        network.compile()
    match command:
        case "upscale":
            image = nib.load(input_path)
            high_res = _upscale_volume(network, image.get_fdata(dtype=np.float32))
            affine = Grid(image.shape, image.affine).scale_in_plane(2).affine
            nib.save(nib.Nifti1Image(high_res, affine), output_path)
        case "PNGs":
            Path(output_path).mkdir()
            for path in sorted(Path(input_path).iterdir()):
                low_res = np.asarray(Image.open(path), np.float32)[..., None]
                pixels = _upscale_volume(network, low_res)[..., 0].round().astype(np.uint16)
                Image.fromarray(pixels).save(Path(output_path, path.name))
        case "eval":
            _print_metrics(network, Path(input_path, "test"), upsample_bicubic, zero_fill)
        case "train":
            _print_metrics(network, Path(input_path, "validation"), upsample_bicubic)
            _train_network(network, Path(input_path), int(steps))
            torch.save(network.state_dict(), output_path)
            _print_metrics(network, Path(input_path, "validation"))
        case _:
            sys.exit(__doc__)


if __name__ == "__main__":
    main(*sys.argv[1:])

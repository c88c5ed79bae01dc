"""PyTorch's workloads: eager, compiled, as a CUDA graph, and in ONNX Runtime.

Their times exclude normalisation, interpolation and patch sampling, which srzoo's include.
"""

import io
import os
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from benchmarks.torch_models import Params, create_torch_model

Batch = tuple[np.ndarray, ...]
"""Arrays of (batch, height, width, channels)."""

WARMUP_CALL_COUNT = 3
"""The calls on a side stream that must precede the capture of a CUDA graph."""


def _to_tensors(batch: Batch, device: str) -> list[Tensor]:
    return [torch.from_numpy(array).permute(0, 3, 1, 2).to(device) for array in batch]


def _configure_torch() -> None:
    torch.backends.cudnn.benchmark = True
    torch.backends.cudnn.allow_tf32 = False  # float32 means float32 on both sides.
    warnings.simplefilter("ignore")


def _make_autocast(device: str, precision: str) -> torch.autocast:
    return torch.autocast(
        device, torch.bfloat16, precision == "bfloat16", cache_enabled=device == "cpu"
    )


def _uses_cuda_graph(backend: str, device: str) -> bool:
    # The graphs that torch.compile captures itself would omit the optimiser.
    return device == "cuda" and backend != "eager"


def _wrap_in_cuda_graph(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Return `function`, which after its warm-up calls is captured and then replayed."""
    graph, stream, call_count = torch.cuda.CUDAGraph(), torch.cuda.Stream(), 0
    static_inputs: list[Tensor] = []
    static_output = torch.empty(0)

    def replay_graph(*arguments: Tensor) -> Tensor:
        nonlocal call_count, static_inputs, static_output
        call_count += 1
        if call_count <= WARMUP_CALL_COUNT:
            torch.cuda.synchronize()
            with torch.cuda.stream(stream):
                result = function(*arguments)
            torch.cuda.synchronize()
            return result
        if call_count == WARMUP_CALL_COUNT + 1:
            static_inputs = [argument.clone() for argument in arguments]
            with torch.cuda.graph(graph):
                static_output = function(*static_inputs)
        for static_input, argument in zip(static_inputs, arguments, strict=True):
            static_input.copy_(argument)
        graph.replay()
        return static_output

    return replay_graph


def make_inference_workload(
    class_name: str, params: Params, batches: list[Batch], device: str, precision: str, backend: str
) -> Callable[[], Any]:
    """Run the port of `class_name` with `params` on `device`, in `precision`, under `backend`.

    Each of `batches` is (low_res, initial_estimate).
    """
    _configure_torch()
    network: Any = create_torch_model(class_name, params, device).eval().requires_grad_(False)
    if backend == "onnx":
        return _make_onnx_workload(network, batches)
    if backend == "compile":
        network = torch.compile(network, options={"freezing": True})
    if _uses_cuda_graph(backend, device):
        network = _wrap_in_cuda_graph(network)

    def run_batches() -> list[np.ndarray]:
        with torch.no_grad(), _make_autocast(device, precision):
            outputs = (network(*_to_tensors(batch, device)) for batch in batches)
            return [output.permute(0, 2, 3, 1).cpu().numpy() for output in outputs]

    return run_batches


def _make_onnx_workload(network: torch.nn.Module, batches: list[Batch]) -> Callable[[], Any]:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime

    names, file = ["low_res", "initial_estimate"], io.BytesIO()
    axes = {name: {2: f"{name}_height", 3: f"{name}_width"} for name in names}
    example = tuple(_to_tensors(batches[0], "cpu"))
    torch.onnx.export(network, example, file, input_names=names, dynamic_axes=axes, dynamo=False)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    session = onnxruntime.InferenceSession(file.getvalue(), options)
    used = {model_input.name for model_input in session.get_inputs()}
    feeds = [
        {n: x.transpose(0, 3, 1, 2).copy() for n, x in zip(names, batch, strict=True) if n in used}
        for batch in batches
    ]
    return lambda: [session.run(None, feed)[0].transpose(0, 2, 3, 1) for feed in feeds]


class Muon(torch.optim.Optimizer):
    """Muon for kernels, in float32. PyTorch's takes only matrices, and computes in bfloat16."""

    def __init__(self, parameters: Any, learning_rate: float) -> None:
        super().__init__(parameters, {"lr": learning_rate})

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        learning_rate = self.defaults["lr"]
        for kernel in self.param_groups[0]["params"]:
            momentum = self.state[kernel].setdefault("momentum", torch.zeros_like(kernel))
            x = kernel.grad.lerp(momentum.lerp_(kernel.grad, 0.05), 0.95).flatten(1)
            is_tall = x.shape[0] > x.shape[1]
            x = (x.T if is_tall else x) / (x.norm() + 1e-8)
            for _ in range(5):
                gram = x @ x.T
                x = torch.addmm(
                    x, torch.addmm(gram, gram, gram, beta=-4.775, alpha=2.0315), x, beta=3.4445
                )
            x = x.T * (x.shape[1] / x.shape[0]) ** 0.5 if is_tall else x
            kernel.mul_(1 - 0.02 * learning_rate).sub_(x.reshape(kernel.shape), alpha=learning_rate)


def make_training_workload(
    class_name: str,
    params: Params,
    batches: list[Batch],
    optimiser_name: str,
    learning_rate: float,
    loss_name: str,
    device: str,
    precision: str,
    backend: str,
) -> Callable[[], Any]:
    """Take one step of `optimiser_name` at `learning_rate` on `loss_name` for each of `batches`.

    A batch is (low_res, ground_truth, initial_estimate), and for data consistency also the
    projection onto the measured subspace. The other arguments are `make_inference_workload`'s.
    """
    _configure_torch()
    network: Any = create_torch_model(class_name, params, device)
    adam = partial(torch.optim.Adam, fused=True, capturable=_uses_cuda_graph(backend, device))
    optimiser = (adam if optimiser_name == "adam" else Muon)(network.parameters(), learning_rate)
    if backend == "compile":
        network = torch.compile(network)
    device_batches = [_to_tensors(batch, device) for batch in batches]

    def take_step(
        low_res: Tensor, ground_truth: Tensor, estimate: Tensor, projection: Tensor | None = None
    ) -> Tensor:
        optimiser.zero_grad()
        with _make_autocast(device, precision):
            prediction = network(low_res, estimate)
        if projection is not None:
            prediction = prediction + estimate - projection @ prediction
        errors = prediction - ground_truth
        if loss_name == "l1":
            loss = errors.abs().mean()
        else:
            loss = (errors.square().mean((1, 2, 3)) + 1e-8).sqrt().mean()
        loss.backward()
        optimiser.step()
        return loss.detach()

    step = _wrap_in_cuda_graph(take_step) if _uses_cuda_graph(backend, device) else take_step
    return lambda: torch.stack([step(*batch).clone() for batch in device_batches]).cpu().numpy()


def make_metrics_workload(image: np.ndarray, ground_truth: np.ndarray) -> Callable[[], Any]:
    """Run `compute_skimage_metrics` on `image` and `ground_truth`."""
    return lambda: np.array(compute_skimage_metrics(image, ground_truth))


def compute_skimage_metrics(image: np.ndarray, ground_truth: np.ndarray) -> tuple[float, float]:
    """Return scikit-image's PSNR and SSIM of the 3D `image` against `ground_truth`."""
    from skimage.metrics import peak_signal_noise_ratio, structural_similarity

    peak = ground_truth.max()
    ssim_options = {"gaussian_weights": True, "use_sample_covariance": False, "channel_axis": 2}
    psnr = peak_signal_noise_ratio(ground_truth, image, data_range=peak)
    return psnr, structural_similarity(image, ground_truth, data_range=peak, **ssim_options)

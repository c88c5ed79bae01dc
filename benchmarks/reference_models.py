"""Other projects' PyTorch networks, whose weights srzoo imports through `srzoo.convert`."""

import importlib
import importlib.util
import sys
import tempfile
import types
from pathlib import Path
from typing import Any

import torch
from torch import nn

SPANDREL_ARCHITECTURES = ("rcan", "swinir", "swinir-light")
SWINIR_OPTIONS = {"window_size": 8, "mlp_ratio": 2, "drop_path_rate": 0}


def _import_submodule(package: str, module: str) -> Any:
    """Import `package.module` without the package's `__init__`, which needs torchvision."""
    if package not in sys.modules:
        root, *subpackages = package.split(".")
        directory = Path(importlib.util.find_spec(root).submodule_search_locations[0], *subpackages)
        sys.modules[package] = types.ModuleType(package)
        sys.modules[package].__path__ = [str(directory)]
    return importlib.import_module(f"{package}.{module}")


def _import_spandrel(architecture: str) -> Any:
    return getattr(_import_submodule("spandrel", f"architectures.{architecture}"), architecture)


def import_torchsr(name: str) -> Any:
    """Return the module `torchsr.models.<name>`."""
    return _import_submodule("torchsr.models", name)


def create_reference_model(name: str, scale: int, channels: int = 3, **fields: int) -> nn.Module:
    """Return the architecture `name` at `scale` with seeded random weights, for images in 0..1.

    `fields` are srzoo's names for its sizes. `channels` applies to RCAN and SwinIR.
    """
    torch.manual_seed(0)
    if name == "rcan":
        sizes = {"n_resgroups": fields.get("groups", 10), "n_resblocks": fields.get("blocks", 20)}
        sizes |= {"n_colors": channels, "norm": channels == 3}
        network = _import_spandrel("RCAN")(scale=scale, **sizes)
    elif name.startswith("swinir"):
        groups, features, tail = (4, 60, "direct") if name.endswith("light") else (6, 180, "")
        groups = fields.get("groups", groups)
        sizes = {"depths": [fields.get("layers", 6)] * groups, "num_heads": [6] * groups}
        sizes |= {"embed_dim": features, "upsampler": f"pixelshuffle{tail}", "in_chans": channels}
        network = _import_spandrel("SwinIR")(upscale=scale, **SWINIR_OPTIONS, **sizes)
        for key, parameter in network.named_parameters():  # Otherwise attention would be uniform.
            if "residual_group" in key or "norm" in key:
                parameter.data += 0.1 * torch.randn_like(parameter)
    elif name == "rdn":
        sizes = {"D": fields["blocks"], "C": fields["layers"], "G": fields.get("growth", 64)}
        network = import_torchsr("rdn").RDN(scale, G0=64, **sizes)
    else:
        network = import_torchsr("edsr").EDSR(fields["blocks"], 256, scale, 0.1)
    return network.eval()


def convert_reference_model(network: nn.Module, name: str, scale: int, **options: Any) -> Any:
    """Return `network` as an srzoo model of the architecture `name`, at `scale`, with `options`."""
    import srzoo

    with tempfile.TemporaryDirectory() as directory:
        torch.save({"params": network.state_dict()}, path := Path(directory, "weights.pth"))
        return srzoo.convert(path, name, scale=scale, **options)

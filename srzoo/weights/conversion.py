"""Conversion of a PyTorch state dict to Flax parameters and a model card."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy
from flax.traverse_util import flatten_dict, unflatten_dict

from srzoo.errors import SrzooError, require_choice, summarise_error
from srzoo.models import Network, Params, get_parameter_shapes
from srzoo.models.registry import ARCHITECTURES, create, get_fields
from srzoo.operators import PHOTO_NORMALISATIONS, Normalisation
from srzoo.weights.model_card import ModelCard
from srzoo.weights.torch_key_maps import KEY_MAPS, KeyMap

type StateDict = dict[str, np.ndarray]

_WRAPPER_KEYS = ("params_ema", "params", "state_dict", "model_state_dict", "model")
"""The keys under which training scripts save the state dict, in order of preference."""
_WRAPPER_PREFIXES = re.compile(r"^((module|_orig_mod|model)\.)+")
_LEAF_NAMES = {"kernel": "weight", "scale": "weight", "positions": "relative_position_bias_table"}
_CONSTANT_KEYS = re.compile(r"(sub|add)_mean\.\w+|mean|.*\.(attn_mask|relative_position_index)")


def read_state_dict(path: Path) -> StateDict:
    """Return the float32 tensors in the safetensors or PyTorch file `path`, without prefixes."""
    load = safetensors.numpy.load_file if path.suffix == ".safetensors" else _load_torch_file
    try:
        return {
            _WRAPPER_PREFIXES.sub("", key): np.asarray(tensor, np.float32)
            for key, tensor in load(path).items()
        }
    except (safetensors.SafetensorError, OSError) as error:
        raise SrzooError(f"Cannot read {path}: {summarise_error(error)}.") from error


def _load_torch_file(path: Path) -> StateDict:
    try:
        import torch
    except ImportError as error:
        raise SrzooError(f"{path} needs srzoo's convert extra: pip install torch.") from error
    with path.open("rb") as file:
        try:
            content = torch.load(file, map_location="cpu", weights_only=True)
        except Exception as error:  # A corrupt file raises many exception types.
            raise SrzooError(
                f"{path} is damaged, or holds more than tensors, and srzoo runs no code from a "
                "file. Save it with torch.save(model.state_dict(), path)."
            ) from error
    content = content if isinstance(content, Mapping) else {}
    state = next(
        (content[k] for k in _WRAPPER_KEYS if isinstance(content.get(k), Mapping)), content
    )
    return {str(k): v.detach().float().numpy() for k, v in state.items() if torch.is_tensor(v)}


def get_convertible_module(architecture: str) -> Network:
    """Return the preset module of `architecture`, or raise if it has no PyTorch key map."""
    names = [
        name for name, entry in ARCHITECTURES.items() if type(entry.module).__name__ in KEY_MAPS
    ]
    require_choice("--model to convert", architecture, names)
    return ARCHITECTURES[architecture].module


def convert_state_dict(
    path: Path, architecture: str, normalisation: Normalisation | None, fields: Mapping[str, Any]
) -> tuple[Params, ModelCard]:
    """Return the parameters and the model card for a PyTorch weights file.

    Args:
        path: A .safetensors file, or a file from `torch.save`.
        architecture: The registry name of the model.
        normalisation: The input range that the weights expect. None infers it for RGB models.
        fields: The architecture's fields. By default `channels` is read from the first kernel.
    """
    key_maps = {
        f"{key_map.translate_path(('head',), {})}.weight": key_map
        for key_map in KEY_MAPS[type(get_convertible_module(architecture)).__name__]
    }
    state_dict = read_state_dict(path)
    head_key = next((key for key in key_maps if key in state_dict), None)
    if head_key is None or state_dict[head_key].ndim != 4:
        raise SrzooError(
            f"{path} does not match --model {architecture}: it has no kernel "
            f"{' or '.join(key_maps)}."
        )
    key_map = key_maps[head_key]
    defaults = {"channels": state_dict[head_key].shape[1], **key_map.default_fields}
    module = create(architecture, **{**defaults, **fields})
    try:
        params = _convert_tensors(state_dict, module, key_map)
    except SrzooError as error:
        raise SrzooError(
            f"{path} does not match --model {architecture} at ×{module.scale} in the layout of "
            f"{key_map.origin}: {error} Check --model, --scale and the model's fields."
        ) from error
    normalisation = normalisation or _infer_normalisation(path, state_dict, module, key_map)
    card = ModelCard(
        architecture, get_fields(module), module.scale, module.degradation, normalisation
    )
    if card.preprocessing.channels not in (None, module.channels):
        raise SrzooError(f"--normalisation {normalisation} is not for {module.channels} channels.")
    return params, card


def _convert_tensors(state_dict: StateDict, module: Network, key_map: KeyMap) -> Params:
    templates = flatten_dict(get_parameter_shapes(module))
    upsampler_layers = {path[:-1] for path in templates if path[-2].startswith("step")}
    fields = get_fields(module) | {"output_index": 2 * len(upsampler_layers)}
    params, remaining = {}, dict(state_dict)
    for path, template in templates.items():
        layer, leaf, shape = path[:-1], path[-1], template.shape
        key = f"{key_map.translate_path(layer, fields)}.{_LEAF_NAMES.get(leaf, leaf)}"
        if (tensor := remaining.pop(key, None)) is None:
            raise SrzooError(f"it has no tensor {key}.")
        # A kernel is OIHW in PyTorch, or OI for a linear layer, and HWIO in Flax.
        expected = shape[:1:-1] + shape[:2][: tensor.ndim - 2] if leaf == "kernel" else shape
        if tensor.shape != expected or tensor.size != template.size:
            raise SrzooError(f"{key} has the shape {tensor.shape}, expected {expected}.")
        if not np.isfinite(tensor).all():
            raise SrzooError(f"{key} is not finite.")
        # In PyTorch's pixel shuffle the subpixel index varies fastest, and in srzoo's the channel.
        if layer in upsampler_layers or layer == ("output",):
            upsampler_width = templates[*layer[:-1], "output", "kernel"].shape[2]
            channels = module.channels if layer[0] == "output" else upsampler_width
            tensor = tensor[np.arange(len(tensor)).reshape(channels, -1).T.ravel()]
        if leaf == "kernel":
            tensor = tensor.reshape(*shape[:1:-1], *shape[:2]).transpose(2, 3, 1, 0)
        params[path] = tensor
    if unexpected_keys := [key for key in remaining if not _CONSTANT_KEYS.fullmatch(key)]:
        raise SrzooError(f"it has the unexpected tensor {unexpected_keys[0]}.")
    return unflatten_dict(params)


def _infer_normalisation(
    path: Path, state_dict: StateDict, module: Network, key_map: KeyMap
) -> Normalisation:
    if module.channels != 3:
        raise SrzooError(
            f"{path} does not declare its input range. Pass --normalisation percentile-99 for "
            "scans with bright tissue at about 1, or unit for a photo's luma from 0 to 1."
        )
    if (mean_shift := state_dict.get("sub_mean.bias")) is None:
        return key_map.normalisation
    for name, candidate in PHOTO_NORMALISATIONS.items():
        if np.ndim(candidate.offset) and np.allclose(mean_shift, candidate.normalise(0), rtol=1e-3):
            return name  # type: ignore[return-value]
    raise SrzooError(f"{path}: sub_mean.bias is {mean_shift}, but only DIV2K's mean is supported.")

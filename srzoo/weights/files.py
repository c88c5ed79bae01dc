"""Weights files: one safetensors file, with the model card and a checksum in its metadata."""

import hashlib
import json
from pathlib import Path
from typing import Any

import jax
import numpy as np
import safetensors.numpy
from flax.traverse_util import flatten_dict, unflatten_dict

from srzoo.atomic_io import write_atomically
from srzoo.errors import SrzooError
from srzoo.models import Params
from srzoo.weights.model_card import ModelCard


def write_weights(path: Path, params: Params, card: ModelCard, dtype: str = "float32") -> None:
    """Write `params`, cast to `dtype`, and `card` to `path` atomically."""
    # safetensors silently writes wrong values for an array that is not C-contiguous.
    tensors = {
        name: np.array(value, dtype, order="C")
        for name, value in flatten_dict(params, sep="/").items()
    }
    if not all(np.isfinite(tensor).all() for tensor in tensors.values()):
        raise SrzooError(f"Cannot write {path}: some weights are not finite in {dtype}.")
    metadata = {"srzoo": card.to_json(), "sha256": _compute_checksum(tensors, card.to_json())}
    write_atomically(path, safetensors.numpy.save(tensors, metadata=metadata))


def read_weights(path: Path) -> tuple[Params, ModelCard]:
    """Return the float32 parameters and the model card in `path`, after verifying its checksum."""
    try:
        with safetensors.safe_open(path, "numpy") as file:
            metadata, names = file.metadata() or {}, file.keys()
            card = ModelCard.from_dict(json.loads(metadata.get("srzoo", "null")), path)
            tensors = {name: file.get_tensor(name) for name in names}
    except (safetensors.SafetensorError, json.JSONDecodeError, OSError) as error:
        raise SrzooError(f"{path} is not a valid safetensors file: {error}.") from error
    if metadata.get("sha256") not in (None, _compute_checksum(tensors, metadata["srzoo"])):
        raise SrzooError(
            f"{path} is damaged: its content does not match its SHA-256 checksum. Copy or download "
            "it again."
        )
    if not all(np.isfinite(tensor).all() for tensor in tensors.values()):
        raise SrzooError(f"{path} is damaged: some of its weights are not finite.")
    return unflatten_dict({k: v.astype(np.float32) for k, v in tensors.items()}, sep="/"), card


def hash_params(params: Any) -> str:
    """Return the SHA-256 hex digest of the values in `params`, a pytree of arrays."""
    digest = hashlib.sha256()
    for leaf in jax.tree.leaves(params):
        digest.update(np.ascontiguousarray(leaf).data)
    return digest.hexdigest()


def _compute_checksum(tensors: dict[str, np.ndarray], card_json: str) -> str:
    return hash_params([tensors, np.frombuffer(card_json.encode(), np.uint8)])

"""Finding a model by name or path."""

import os
from functools import partial
from pathlib import Path
from typing import Any, Literal, get_args

import numpy as np

from srzoo.errors import SrzooError, require_choice
from srzoo.inference.model import BaselineModel, Model
from srzoo.inference.selector import MEMBER_NAMES, SELECTOR_NAME, ModelSelector
from srzoo.layers import get_compute_dtype
from srzoo.models import BASELINES, Network, get_parameter_shapes, registry, validate_params
from srzoo.operators import Degradation, Normalisation
from srzoo.runs.manifest import Step, read_manifest
from srzoo.runtime.devices import configure_cpu_devices
from srzoo.weights.files import Params, hash_params, read_weights
from srzoo.weights.model_card import ModelCard

PRETRAINED_DIRECTORY = Path(__file__).parent.parent / "pretrained"

Precision = Literal["float32", "bfloat16"]


def _get_pretrained_path(name: object) -> Path:
    return PRETRAINED_DIRECTORY / f"{name}.safetensors"


def list_pretrained_names() -> list[str]:
    """Return the names of the models in the package."""
    return sorted([SELECTOR_NAME, *(p.stem for p in PRETRAINED_DIRECTORY.glob("*.safetensors"))])


def list_models(pretrained: bool | None = None) -> list[str]:
    """Return the architectures and the pretrained models. `pretrained` selects one of the two."""
    architectures = [] if pretrained else list(registry.ARCHITECTURES)
    return architectures + ([] if pretrained is False else list_pretrained_names())


def create(name: str, /, **fields: Any) -> Network:
    """Return the Flax module of an architecture or pretrained `name`, with other `fields`."""
    if name in list_pretrained_names():
        card = load(name).select_model(None).card
        name, fields = card.architecture, card.fields | fields
    return registry.create(name, **fields)


def load(
    checkpoint: str | os.PathLike[str],
    step: Step = "best",
    *,
    scale: int | None = None,
    precision: Precision = "float32",
) -> Model:
    """Return a model, ready to upscale.

    Args:
        checkpoint: A pretrained name, a baseline, a weights file or a run's directory.
        step: Which of a run's checkpoints: "best", "latest" or a number.
        scale: That of `mri` or a baseline, 2 by default. Any other model must have it already.
        precision: The type to compute in on a GPU.
    """
    require_choice("precision", precision, get_args(Precision))
    require_choice("scale", 2 if scale is None else scale, registry.SCALES)
    configure_cpu_devices()
    if checkpoint == SELECTOR_NAME:
        return ModelSelector(int(scale or 2), partial(load, precision=precision), _hash_members)
    if checkpoint in BASELINES:
        return BaselineModel(str(checkpoint), int(scale or 2))
    names = list_pretrained_names()
    path = _get_pretrained_path(checkpoint) if checkpoint in names else Path(checkpoint)
    if not path.exists():
        if len(path.parts) > 1 or path.suffix:
            raise SrzooError(f"There is no run or weights file at {path}.")
        require_choice("checkpoint", checkpoint, [*names, *BASELINES, "a run", "a weights file"])
    params, card = _read_run(path, step) if path.is_dir() else read_weights(path)
    if card.architecture in BASELINES:
        return BaselineModel(card.architecture, scale or card.scale)
    if card.architecture == SELECTOR_NAME:

        def load_member(name: str) -> Model:
            member_card = ModelCard.from_dict(card.fields.get(name), path)
            return _build_model(params.get(name, {}), member_card, path, precision, name)

        return ModelSelector(scale or card.scale, load_member, partial(hash_params, params))
    if scale is not None and card.degradation == "slices":
        raise SrzooError(f"{checkpoint} makes slices thinner, and has no --scale. Drop that.")
    if scale not in (None, card.scale):
        raise SrzooError(
            f"{checkpoint} enlarges ×{card.scale}, not ×{scale}. Drop --scale, or choose a model "
            "of that scale."
        )
    return _build_model(params, card, path, precision, path.stem if checkpoint in names else None)


def _hash_members() -> str:
    """Hash `mri`'s in-plane networks. Released outputs store the digest of these files."""
    names = [*MEMBER_NAMES[:4], "mri-slices"]
    return hash_params([np.fromfile(_get_pretrained_path(name), np.uint8) for name in names])


def _build_model(
    params: Params, card: ModelCard, path: Path, precision: Precision, name: str | None
) -> Model:
    module = _create_module(card, path)
    # Tracing takes much of a short command, and the tests have validated the shipped weights.
    if path.parent != PRETRAINED_DIRECTORY and not validate_params(module, params):
        raise SrzooError(f"The weights in {path} do not fit the {card.architecture} on its card.")
    return Model(module.clone(dtype=get_compute_dtype(precision)), params, card, name)


def convert(
    path: str | os.PathLike[str],
    architecture: str,
    /,
    *,
    scale: int,
    degradation: Degradation = "bd",
    normalisation: Normalisation | None = None,
    **fields: Any,
) -> Model:
    """Return a model from PyTorch's weights.

    Args:
        path: A state dictionary's file, or a safetensors file.
        architecture: The name of the network in the zoo.
        scale: Its factor.
        degradation: What it was trained to invert.
        normalisation: The input range that it expects. By default that of its original project.
        **fields: Other fields of the architecture.
    """
    from srzoo.weights.conversion import convert_state_dict

    require_choice("normalisation", normalisation, [None, *get_args(Normalisation)])
    fields |= {"scale": scale, "degradation": degradation}
    params, card = convert_state_dict(Path(path), architecture, normalisation, fields)
    return Model(_create_module(card, Path(path)), params, card)


def _create_module(card: ModelCard, path: Path) -> Network:
    try:
        return registry.create(card.architecture, **card.fields)
    except SrzooError as error:
        raise SrzooError(
            f"Cannot build the model in {path}; if it is your own, give its --plugin. {error}"
        ) from error


def _read_run(workdir: Path, step: Step) -> tuple[Params, ModelCard]:
    from srzoo.runs import checkpoints  # Orbax is slow to import, and only runs need it.

    def get_template(card: ModelCard) -> dict[str, Params]:
        return {"params": get_parameter_shapes(_create_module(card, workdir))}

    if not read_manifest(workdir) and not (workdir / checkpoints.DIRECTORY).is_dir():
        raise SrzooError(f"{workdir} holds no run: give the directory that was --workdir.")
    card, items = checkpoints.Checkpoints(workdir).read(step, get_template)
    return items["params"], card

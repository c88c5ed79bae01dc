"""`srzoo convert`."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import tyro

from srzoo.cli.display import console
from srzoo.cli.flags import parse_known_flags, parse_model_fields
from srzoo.errors import SrzooError
from srzoo.operators import Normalisation


@dataclass(frozen=True, kw_only=True)
class ConvertCommand:
    """Convert PyTorch weights to a srzoo weights file.

    Any field of the model is a flag too, as in --features 48.
    """

    input_path: Annotated[tyro.conf.Positional[Path], tyro.conf.arg(metavar="IN")]
    """A state dictionary that torch.save wrote, or a .safetensors file."""
    output_path: Annotated[tyro.conf.Positional[Path], tyro.conf.arg(metavar="OUT")]
    """The .safetensors file to write."""
    model: str
    """edsr, edsr-baseline, rdn, rcan, swinir, swinir-light or rlfn."""
    scale: int
    """The scale factor that the weights were trained for."""
    degradation: str = "bd"
    """The degradation that the weights were trained for."""
    normalisation: Normalisation | None = None
    """The range of the network's input. For colour, by default that of the original project."""
    overwrite: bool = False
    """Replace OUT."""


def run_convert(argv: Sequence[str], program: str) -> None:
    """Run `srzoo convert` with `argv`. `program` is its name in usage messages."""
    command, model_argv = parse_known_flags(ConvertCommand, argv, program)
    from srzoo.inference.loading import convert
    from srzoo.weights.conversion import get_convertible_module

    input_path, output_path = command.input_path, command.output_path
    if output_path.exists() and input_path.exists() and output_path.samefile(input_path):
        raise SrzooError(
            f"{output_path} is the input, which is never replaced. Choose another name."
        )
    if output_path.exists() and not command.overwrite:
        raise SrzooError(f"{output_path} exists. Choose another name, or pass --overwrite.")
    fields = parse_model_fields(
        get_convertible_module(command.model), model_argv, program, ConvertCommand
    )
    fields |= {"degradation": command.degradation, "normalisation": command.normalisation}
    model = convert(input_path, command.model, scale=command.scale, **fields)
    model.save(output_path)
    console.print(
        f"{output_path}: {command.model} ×{model.scale}, for the {model.preprocessing.name} "
        f"protocol, with the normalisation {model.card.normalisation}. Score it with srzoo eval "
        "--checkpoint."
    )

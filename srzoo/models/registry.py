"""The registry of architectures, by name."""

import dataclasses
import math
from numbers import Integral, Real
from typing import Any, Literal, get_args, get_origin

import flax.linen as nn

from srzoo.errors import SrzooError, require_choice
from srzoo.models import (
    BASELINES,
    Network,
    cmscn,
    csn,
    edsr,
    fc2n,
    fscwrn,
    larmor,
    rcan,
    rdn,
    rlfn,
    srcnn,
    swinir,
    vdsr,
)
from srzoo.models.adapter import adapt_module
from srzoo.operators import require_degradation

SCALES = range(2, 9)


@dataclasses.dataclass(frozen=True)
class Preset:
    """A named architecture, with its training defaults."""

    module: Network
    summary: str
    recipe: Literal["paper", "fast"] = "paper"
    """The default training recipe."""
    paper: Literal["csn", "fc2n"] = "csn"
    """The paper whose settings `--recipe paper` selects."""
    photo_channels: Literal[1, 3] = 3
    """The default channel count for photos: 1 for luma, 3 for RGB."""


ARCHITECTURES = {
    "csn": Preset(csn.CSN(), "Channel splitting network"),
    "csn-small": Preset(
        csn.CSN(blocks=2, stages=2, features=64, growth=16), "CSN for a laptop", "fast"
    ),
    "csn-c96": Preset(csn.CSN(channels=96), "CSN on 96 slices at once"),
    "csn-baseline": Preset(csn.CSN(stage="plain"), "CSN without the split"),
    "csn-sp": Preset(csn.CSN(stage="split"), "CSN without merge-and-run"),
    "csn-r3r3": Preset(csn.CSN(top="R3", bottom="R3"), "CSN with other branches"),
    "csn-d3d3": Preset(csn.CSN(top="D3", bottom="D3"), "CSN with other branches"),
    "csn-r3d5": Preset(csn.CSN(top="R3", bottom="D5"), "CSN with other branches"),
    "csn-r5d3": Preset(csn.CSN(top="R5", bottom="D3"), "CSN with other branches"),
    "csn-r3r5": Preset(csn.CSN(top="R3", bottom="R5"), "CSN with other branches"),
    "csn-d3d5": Preset(csn.CSN(top="D3", bottom="D5"), "CSN with other branches"),
    "fc2n": Preset(fc2n.FC2N(), "Fully channel-concatenated network", paper="fc2n"),
    "fc2n-light": Preset(fc2n.FC2N(groups=4, blocks=4), "The paper's light FC2N", paper="fc2n"),
    "srcnn": Preset(srcnn.SRCNN(), "Three layers on the bicubic image", photo_channels=1),
    "vdsr": Preset(vdsr.VDSR(), "Twenty layers on the bicubic image", photo_channels=1),
    "edsr": Preset(edsr.EDSR(), "Enhanced deep residual network"),
    "edsr-c96": Preset(edsr.EDSR(channels=96), "EDSR on 96 slices at once"),
    "edsr-baseline": Preset(
        edsr.EDSR(blocks=16, features=64, residual_scale=1.0), "The small EDSR"
    ),
    "rdn": Preset(rdn.RDN(), "Residual dense network"),
    "cmscn": Preset(
        cmscn.CMSCN(), "Cascaded multi-scale cross network (reconstructed)", photo_channels=1
    ),
    "fscwrn": Preset(fscwrn.FSCWRN(), "Wide residual network with a fixed skip (reconstructed)"),
    "rcan": Preset(rcan.RCAN(), "Residual channel attention network"),
    "swinir": Preset(swinir.SwinIR(), "Swin transformer for image restoration"),
    "swinir-light": Preset(swinir.SwinIR(groups=4, features=60, tail="direct"), "The small SwinIR"),
    "rlfn": Preset(rlfn.RLFN(), "Residual local feature network"),
    "larmor": Preset(larmor.Larmor(), "Our network for MR", "fast"),
}


def register(name: str, module: nn.Module, summary: str = "Your own network") -> None:
    """Add an architecture to this process. It trains with the fast recipe by default.

    Args:
        name: The name that `--model` and `srzoo.create` accept.
        module: A `Network`, or any Linen module with a `scale` field. Its fields become flags.
        summary: The description that `srzoo list` shows.
    """
    if name in ARCHITECTURES or name in BASELINES:
        raise SrzooError(f"A model named {name} is already registered. Choose another name.")
    if not isinstance(module, nn.Module):
        raise SrzooError(f"Register an instance of a Linen module, such as Mine(), not {module!r}.")
    network = module if isinstance(module, Network) else adapt_module(module)
    ARCHITECTURES[name] = Preset(network, summary, "fast")


def get_fields(module: Network) -> dict[str, Any]:
    """Return the fields that define the parameters and output of `module`, as a card holds them."""
    return {
        field.name: getattr(module, field.name)
        for field in dataclasses.fields(module)
        if field.name not in {"parent", "name", "dtype"}
    }


def create(name: str, /, **fields: Any) -> Network:
    """Return the Flax Linen module of the architecture `name`, with `fields` overridden."""
    require_choice("model", name, ARCHITECTURES)
    module = ARCHITECTURES[name].module
    for field, value in fields.items():
        if field != "dtype":
            require_choice(f"{name} field", field, get_fields(module))
            fields[field] = _validate_field(module, field, value)
    require_choice("scale", fields.get("scale", module.scale), SCALES)
    require_degradation(fields.get("degradation", module.degradation))
    return module.clone(**fields)


def _validate_field(module: Network, field: str, value: Any) -> Any:
    """Return `value` as the built-in type that `module` declares for `field`."""
    field_type = next(f.type for f in dataclasses.fields(module) if f.name == field)
    if isinstance(value, list | tuple):
        return tuple(value)
    if get_origin(field_type) is Literal:
        require_choice(field, value, get_args(field_type))
    elif field_type is int:
        must_be_positive = getattr(module, field) > 0  # A plugin's field may start at 0.
        if not isinstance(value, Integral) or (must_be_positive and value < 1):
            raise SrzooError(f"{field} must be a positive integer, not {value!r}.")
        return int(value)
    elif field_type is float:
        if not isinstance(value, Real) or not math.isfinite(value):
            raise SrzooError(f"{field} must be a number, not {value!r}.")
        return float(value)
    return value

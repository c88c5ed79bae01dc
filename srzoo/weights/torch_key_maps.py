"""Maps from the layer names of srzoo's architectures to the keys of PyTorch state dicts."""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from srzoo.operators import Normalisation


class KeyMap(NamedTuple):
    """The layer names of one architecture in one family of PyTorch projects."""

    origin: str
    """The projects that use these names, for messages."""
    normalisation: Normalisation
    """The normalisation of colour images, unless the weights hold a mean shift."""
    patterns: Mapping[str, str]
    """From a component of a Flax path, or `parent/component`, to that of the PyTorch key.

    A component without a pattern is unchanged. `#` is the layer index. The PyTorch side may also
    use `#+1`, `#*2`, and a field of the architecture in braces.
    """
    default_fields: Mapping[str, Any] = {}
    """The fields of the architecture in which these projects differ from srzoo's preset."""

    def translate_path(self, path: tuple[str, ...], fields: Mapping[str, Any]) -> str:
        """Return the PyTorch name of the layer at the Flax `path`, given the model's `fields`."""
        components, parent = [], ""
        for component in path:
            stem = component.rstrip("0123456789")
            index = int(component.removeprefix(stem) or 0)
            pattern = re.sub(r"\d+$", "#", component)
            name = self.patterns.get(f"{parent}/{pattern}", self.patterns.get(pattern, component))
            for placeholder, value in (("#+1", index + 1), ("#*2", 2 * index), ("#", index)):
                name = name.replace(placeholder, str(value))
            components.append(name.format(**fields))
            parent = pattern
        return ".".join(filter(None, components))


_SEQUENTIAL = {"head": "head.0", "tail": "tail", "step#": "0.#*2", "tail/output": "1"}
_BASICSR = {
    "head": "conv_first",
    "/smooth": "conv_after_body",
    "tail": "",
    "steps": "",
    "step#": "upsample.#*2",
    "output": "conv_last",
}

KEY_MAPS = {
    "EDSR": [
        KeyMap(
            "EDSR-PyTorch or torchsr",
            "rgb-mean",
            _SEQUENTIAL
            | {"first#": "body.#.body.0", "second#": "body.#.body.2", "smooth": "body.{blocks}"},
        ),
        KeyMap(
            "BasicSR", "rgb-mean", _BASICSR | {"first#": "body.#.conv1", "second#": "body.#.conv2"}
        ),
    ],
    "RDN": [
        KeyMap(
            "EDSR-PyTorch",
            "rgb",
            {"head": "SFENet1", "neck": "SFENet2", "block#": "RDBs.#", "layer#": "convs.#.conv.0"}
            | {"merge": "LFF", "fuse": "GFF.0", "smooth": "GFF.1"}
            | {"tail": "UPNet", "step#": "#*2", "output": "{output_index}"},
            {"upsampler_width": "growth"},
        ),
        KeyMap(
            "torchsr",
            "rgb-unit",
            {"head": "sfe1", "neck": "sfe2", "block#": "rdbs.#", "layer#": "layers.#.conv"}
            | {
                "merge": "lff",
                "fuse": "gff.0",
                "smooth": "gff.1",
                "tail": "",
                "step#": "upscale.#*2",
            },
            {"upsampler_width": "growth"},
        ),
    ],
    "RCAN": [
        KeyMap(
            "its authors or spandrel",
            "rgb-unit",
            _SEQUENTIAL
            | {"group#": "body.#", "block#": "body.#", "first": "body.0", "second": "body.2"}
            | {"squeeze": "body.3.conv_du.0", "excite": "body.3.conv_du.2"}
            | {"group#/smooth": "body.{blocks}", "smooth": "body.{groups}"},
        ),
        KeyMap(
            "BasicSR",
            "rgb-mean",
            _BASICSR
            | {
                "group#": "body.#",
                "block#": "residual_group.#",
                "first": "rcab.0",
                "second": "rcab.2",
            }
            | {"squeeze": "rcab.3.attention.1", "excite": "rcab.3.attention.3", "smooth": "conv"},
        ),
    ],
    "SwinIR": [
        KeyMap(
            "its authors, BasicSR or spandrel",
            "rgb-unit-mean",
            _BASICSR
            | {"head_norm": "patch_embed.norm", "group#": "layers.#", "smooth": "conv"}
            | {"layer#": "residual_group.blocks.#", "attention": "attn", "project": "proj"}
            | {
                "attention_norm": "norm1",
                "mlp_norm": "norm2",
                "widen": "mlp.fc1",
                "narrow": "mlp.fc2",
            }
            | {"/narrow": "conv_before_upsample.0", "/output": "upsample.0"},
        )
    ],
    "RLFN": [
        KeyMap(
            "its authors",
            "rgb",
            {
                "head": "conv_1",
                "block#": "block_#+1",
                "layer#": "c#+1_r",
                "merge": "c5",
                "gate": "esa",
            }
            | {"narrow": "conv1", "fine": "conv_f", "strided": "conv2", "coarse": "conv3"}
            | {"widen": "conv4", "smooth": "conv_2", "output": "upsampler.0"},
        )
    ],
}
"""The known key maps, by the name of the architecture's class."""

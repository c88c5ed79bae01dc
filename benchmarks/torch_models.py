"""PyTorch ports of srzoo's networks: layer by layer, with no fused layers.

A port implements only `refine`. Its inputs are (batch, channels, height, width).
"""

import functools
import itertools
import math
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import pixel_shuffle, pixel_unshuffle, relu

from benchmarks.reference_models import (
    SPANDREL_ARCHITECTURES,
    create_reference_model,
    import_torchsr,
)

Params = dict[str, Any]


def make_conv(params: Params, input_block: int = 1, output_block: int = 1) -> nn.Conv2d:
    """Return the layer of `params`, with its channels in PyTorch's order.

    `input_block` and `output_block` are the pixels per block of an adjacent pixel shuffle.
    """
    kernel = np.asarray(params["kernel"])
    size, _, in_channels, out_channels = kernel.shape
    input_order = np.arange(in_channels).reshape(input_block, -1).T.ravel()
    output_order = np.arange(out_channels).reshape(output_block, -1).T.ravel()
    layer = nn.Conv2d(in_channels, out_channels, size, padding=size // 2, bias="bias" in params)
    layer.weight.data = torch.tensor(kernel.transpose(3, 2, 0, 1)[output_order][:, input_order])
    if layer.bias is not None:
        layer.bias.data = torch.tensor(np.asarray(params["bias"])[output_order])
    return layer


def get_numbered_layers(params: Params, prefix: str) -> list[Params]:
    """Return the entries of `params` named `prefix` and an index, in order."""
    return [params[f"{prefix}{n}"] for n in range(len(params)) if f"{prefix}{n}" in params]


def make_upsampler(params: Params) -> nn.Sequential:
    """Return the pixel-shuffle make_upsampler of `params`."""
    layers: list[nn.Module] = []
    for step in get_numbered_layers(params, "step"):
        block_pixels = step["kernel"].shape[3] // step["kernel"].shape[2]
        layers += [
            make_conv(step, output_block=block_pixels),
            nn.PixelShuffle(round(block_pixels**0.5)),
        ]
    return nn.Sequential(*layers, make_conv(params["output"]))


class Stage(nn.Module):
    def __init__(self, top: Params, bottom: Params) -> None:
        super().__init__()
        self.top = nn.Sequential(make_conv(top["first"]), nn.ReLU(True), make_conv(top["second"]))
        self.grow, self.shrink = make_conv(bottom["first"]), make_conv(bottom["second"])

    def forward(self, u: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        mean = (u + v) / 2
        return self.top(u) + mean, self.shrink(torch.cat([v, relu(self.grow(v))], 1)) + mean


class SplittingBlock(nn.Module):
    def __init__(self, params: Params) -> None:
        super().__init__()
        self.stages = nn.ModuleList(
            map(
                Stage,
                get_numbered_layers(params, "top"),
                get_numbered_layers(params, "bottom"),
                strict=True,
            )
        )
        self.merge = make_conv(params["merge"])

    def forward(self, x: Tensor) -> Tensor:
        halves = x.chunk(2, 1)
        for stage in self.stages:
            halves = stage(*halves)
        return x + 0.1 * self.merge(torch.cat(halves, 1))


class CSN(nn.Module):
    def __init__(self, params: Params) -> None:
        super().__init__()
        self.head = nn.Sequential(
            *(make_conv(params["head"][name]) for name in ("first", "middle", "last"))
        )
        self.blocks = nn.ModuleList(map(SplittingBlock, get_numbered_layers(params, "block")))
        self.fuse = nn.Sequential(make_conv(params["fuse"]), make_conv(params["smooth"]))
        self.tail = make_upsampler(params["tail"])

    def forward(self, low_res: Tensor, initial_estimate: Tensor) -> Tensor:
        feature_maps = [self.head(low_res)]
        for block in self.blocks:
            feature_maps.append(block(feature_maps[-1]))
        return (
            self.tail(self.fuse(torch.cat(feature_maps, 1)) + feature_maps[0]).float()
            + initial_estimate
        )


class WeightedConcatenation(nn.Module):
    def __init__(self, params: Params) -> None:
        super().__init__()
        self.scalars, self.mix = (
            nn.Parameter(torch.tensor(np.array(params["scalars"]))),
            make_conv(params["mix"]),
        )

    def forward(self, *feature_maps: Tensor) -> Tensor:
        return self.mix(torch.cat([self.scalars[n] * x for n, x in enumerate(feature_maps)], 1))


class ConcatenationBlock(nn.Module):
    """An FC2N group, or one of its blocks."""

    def __init__(self, params: Params) -> None:
        super().__init__()
        layers: list[nn.Module] = [*map(ConcatenationBlock, get_numbered_layers(params, "block"))]
        layers = layers or [
            make_conv(params["widen"]),
            nn.ReLU(True),
            make_conv(params["join"]["last"]),
        ]
        self.body, self.join = nn.Sequential(*layers), WeightedConcatenation(params["join"])

    def forward(self, x: Tensor) -> Tensor:
        return self.join(x, self.body(x))


class FC2N(nn.Module):
    def __init__(self, params: Params) -> None:
        super().__init__()
        self.head, self.fuse = make_conv(params["head"]), WeightedConcatenation(params["fuse"])
        self.groups = nn.ModuleList(map(ConcatenationBlock, get_numbered_layers(params, "group")))
        self.tail = nn.Sequential(make_conv(params["smooth"]), make_upsampler(params["tail"]))

    def forward(self, low_res: Tensor, initial_estimate: Tensor) -> Tensor:
        feature_maps = [self.head(low_res)]
        for group in self.groups:
            feature_maps.append(group(feature_maps[-1]))
        return self.tail(self.fuse(*feature_maps)).float()


class Larmor(nn.Module):
    """For a scan without references, on which the branch for them does not run."""

    def __init__(self, params: Params) -> None:
        super().__init__()
        self.scale = round(params["output"]["kernel"].shape[3] ** 0.5)
        self.error_layers = nn.ModuleList(
            make_conv(params[name]) for name in ("error_head", "error_output") if name in params
        )
        self.is_through_plane = params["head"]["kernel"].shape[2] > self.scale**2
        self.head, self.output = make_conv(params["head"]), make_conv(params["output"])
        self.widen = nn.ModuleList(
            make_conv(block["widen"]) for block in get_numbered_layers(params, "block")
        )
        self.mix = nn.ModuleList(
            make_conv(block["mix"]) for block in get_numbered_layers(params, "block")
        )

    def forward(self, low_res: Tensor, initial_estimate: Tensor) -> Tensor:
        x = self.head(
            low_res if self.is_through_plane else pixel_unshuffle(initial_estimate, self.scale)
        )
        for widen, mix in zip(self.widen, self.mix, strict=True):
            wide = widen(x)
            value, gate = wide.chunk(2, 1)
            x = x + mix(value * gate * torch.rsqrt((wide * wide).mean(1, True) + 1e-12)) / 2
        high_res = initial_estimate + pixel_shuffle(self.output(x), self.scale)
        if not self.error_layers:
            return high_res
        head, output = self.error_layers
        features = head(torch.cat([x, torch.zeros_like(x), low_res], 1)).abs()
        error_map = pixel_shuffle(output(features), self.scale)
        return torch.cat([high_res, error_map], 1)


class VDSR(nn.Module):
    def __init__(self, params: Params) -> None:
        super().__init__()
        pairs = [
            (make_conv(layer), nn.ReLU(True)) for layer in get_numbered_layers(params, "layer")
        ]
        self.body = nn.Sequential(*itertools.chain(*pairs), make_conv(params["output"]))

    def forward(self, low_res: Tensor, initial_estimate: Tensor) -> Tensor:
        return initial_estimate + self.body(initial_estimate)


class TorchsrAdapter(nn.Module):
    """torchsr's own EDSR or RDN at its published size, with srzoo's weights in order of use."""

    def __init__(self, name: str, params: Params) -> None:
        super().__init__()
        create_network = getattr(import_torchsr(name), name)
        tail = make_upsampler(params["tail"])
        self.network = create_network(
            math.prod(getattr(layer, "upscale_factor", 1) for layer in tail)
        )
        if name == "edsr":
            self.network.sub_mean = self.network.add_mean = nn.Identity()
            body = itertools.chain(
                *zip(
                    get_numbered_layers(params, "first"),
                    get_numbered_layers(params, "second"),
                    strict=True,
                )
            )
        else:
            blocks = (
                [*get_numbered_layers(block, "layer"), block["merge"]]
                for block in get_numbered_layers(params, "block")
            )
            body = itertools.chain([params["neck"]], *blocks, [params["fuse"]])
        self.input_range = 255 if name == "edsr" else 1
        srzoo_layers = [
            *map(make_conv, [params["head"], *body, params["smooth"]]),
            *tail[:-1:2],
            tail[-1],
        ]
        torchsr_layers = [layer for layer in self.network.modules() if isinstance(layer, nn.Conv2d)]
        for target, source in zip(torchsr_layers, srzoo_layers, strict=True):
            target.weight, target.bias = source.weight, source.bias

    def forward(self, low_res: Tensor, initial_estimate: Tensor) -> Tensor:
        return self.input_range * self.network(low_res / self.input_range).float()


class SpandrelAdapter(nn.Module):
    """spandrel's network at ×2, with the seeded weights that srzoo's workload converts."""

    def __init__(self, name: str, _: Params) -> None:
        super().__init__()
        self.network = create_reference_model(name, 2, channels=1)

    def forward(self, low_res: Tensor, initial_estimate: Tensor) -> Tensor:
        return self.network(low_res.clone())  # Its RCAN scales the input in place.


def create_torch_model(class_name: str, params: Params, device: str) -> nn.Module:
    """Return the port of the architecture `class_name` with `params`, on `device`."""
    factories: dict[str, Any] = {cls.__name__: cls for cls in (CSN, FC2N, Larmor, VDSR)}
    factories |= {name.upper(): functools.partial(TorchsrAdapter, name) for name in ("edsr", "rdn")}
    factories |= {name: functools.partial(SpandrelAdapter, name) for name in SPANDREL_ARCHITECTURES}
    return factories[class_name](params).to(device, memory_format=torch.channels_last)

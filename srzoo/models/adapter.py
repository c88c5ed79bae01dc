"""Wrapping any Linen module as a `Network`: its training mode, statistics and valid sizes."""

import dataclasses
import functools
import inspect
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import numpy as np
from jax import Array

from srzoo.errors import SrzooError, summarise_error
from srzoo.models import BATCH_AXIS, Network, iterate_equations, trace_initialisation

_PRIMITIVE_TYPES = (bool, int, float, str)
_MODE_ARGUMENTS = {
    "train": True,
    "training": True,
    "is_training": True,
    "deterministic": False,
    "use_running_average": False,
}
"""The conventional names of the training-mode argument, each with its value during training."""

_SIZE_MULTIPLES = (1, 2, 4, 8, 16, 32, 64, 128, 3, 5, 6, 7, 12, 14, 24, 28, 48, 56)
"""The multiples that strides and attention windows commonly require."""


def _get_field_type(value: object) -> Any:
    """Return the type of `value` if a model card and a flag can hold it, and otherwise None."""
    if isinstance(value, tuple | list) and len(types := set(map(_get_field_type, value))) == 1:
        item_type = types.pop()
        return tuple[item_type, ...] if item_type in _PRIMITIVE_TYPES else None  # type: ignore[valid-type]
    return type(value) if type(value) in _PRIMITIVE_TYPES else None


def adapt_module(module: nn.Module) -> Network:
    """Wrap `module`, which maps a float32 batch of whole low-resolution slices to high resolution.

    Its fields of primitive types, and tuples of those, become fields of the network.
    """
    names = {field.name for field in dataclasses.fields(module)} - {"parent", "name"}
    values = {name: getattr(module, name) for name in sorted(names - {*_MODE_ARGUMENTS, "dtype"})}
    types = {name: cls for name, value in values.items() if (cls := _get_field_type(value))}
    if types.get("scale") is not int:
        raise SrzooError(f"{type(module).__name__} needs an integer field named scale.")
    arguments = inspect.signature(type(module).__call__).parameters

    @nn.compact
    def refine(self: Network, low: Array, base: Array | None) -> Any:
        is_training = self.has_rng("dropout")
        modes = {name: is_training == value for name, value in _MODE_ARGUMENTS.items()}
        fields = {name: getattr(self, name) for name in types}
        fields |= {name: value for name, value in modes.items() if name in names}
        inner = module.clone(parent=self, name="module", **fields)
        with nn.intercept_methods(functools.partial(_set_layer_mode, is_training)):
            return inner(low, **{name: value for name, value in modes.items() if name in arguments})

    members = {
        **{k: tuple(v) if isinstance(v, list) else v for k, v in values.items() if k in types},
        "__annotations__": dict(types),  # Flax adds its own fields to this.
        "refine": refine,
        "get_valid_size": nn.nowrap(lambda self, size: _find_valid_size(self, size)),
    }
    return type(type(module).__name__, (Network,), members)()


def _set_layer_mode(
    is_training: bool, method: Callable, args: tuple, kwargs: dict, context: Any
) -> Any:
    """Set the mode of a dropout or batch norm layer whose mode is unset, or fixed to training."""
    layer = context.module
    has_dropout = isinstance(layer, nn.Dropout | nn.MultiHeadDotProductAttention)
    if (has_dropout or isinstance(layer, nn.BatchNorm)) and context.method_name == "__call__":
        name = "deterministic" if has_dropout else "use_running_average"
        if isinstance(layer, nn.Dropout | nn.BatchNorm) and args[1:]:
            args, kwargs[name] = args[:1], args[1]
        is_frozen = any([getattr(layer, name), kwargs.pop(name, None)])
        object.__setattr__(layer, name, is_frozen or not is_training)
        if not has_dropout and is_training:
            object.__setattr__(layer, "axis_name", BATCH_AXIS)  # Statistics over all devices.
    return method(*args, **kwargs)


def _find_valid_size(network: Network, size: int) -> int:
    """Return the smallest common multiple from `size` up at which `network` can be traced."""
    for candidate in sorted({-(-size // multiple) * multiple for multiple in _SIZE_MULTIPLES}):
        if not (error := _get_size_error(network, candidate)):
            return candidate
    raise SrzooError(f"{type(network).__name__} accepts no input size from {size} up: {error}.")


@functools.cache
def _get_size_error(network: Network, size: int) -> str | None:
    """Return the reason why `network` fails on a `size`×`size` input, or None."""
    low_res = np.zeros((1, size, size, network.spec.input_channels), np.float32)
    try:
        jaxpr, (high_res, _) = trace_initialisation(network, low_res, None)
    except Exception as error:  # Mismatched shapes raise many types of exception.
        return summarise_error(error)
    if high_res.shape[1:3] != (size * network.scale,) * 2:
        return f"it maps the shape {low_res.shape} to {high_res.shape} at scale {network.scale}"
    results = (result for equation in iterate_equations(jaxpr.jaxpr) for result in equation.outvars)
    is_empty = any(0 in getattr(result.aval, "shape", ())[1:3] for result in results)
    return "its pooling leaves an empty feature map" if is_empty else None

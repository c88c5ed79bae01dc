"""Abstract evaluation of a network: its parameter shapes, layers and cost, without computing it."""

import functools
import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import numpy as np
from flax.traverse_util import flatten_dict
from jax.extend.core import jaxprs_in_params

from srzoo.layers import ConvParams, tracing_for
from srzoo.models.network import STATE_KEY, Network, to_params

type Params = dict[str, Any]
"""Flax's `params` collection: nested dictionaries of arrays."""

LayerPath = tuple[str, ...]


class NetworkTrace(NamedTuple):
    """The result of tracing a network's initialisation."""

    params: Params
    """The shape and dtype of each parameter."""
    output_channels: int
    pixel_ratios: dict[LayerPath, float]
    """The number of pixels that each layer's kernel is applied to, per input pixel."""
    output_layers: list[LayerPath]
    """The layers that produce the image."""
    matmul_multiply_adds: float
    """The multiply-adds of products without a kernel, as in attention, per input pixel."""


class _CallLimitError(Exception):
    """A network has called more layers than its stored parameters could belong to."""


def make_dummy_inputs(module: Network, size: int = 4) -> tuple[np.ndarray, np.ndarray | None]:
    """Return all-zero arguments for `module.refine`, at least `size` pixels high and wide."""
    size = module.get_valid_size(size)
    low_res = np.zeros((1, size, size, module.spec.input_channels), np.float32)
    return low_res, module.get_initial_estimate(low_res)


def iterate_equations(jaxpr: Any) -> Iterator[Any]:
    """Yield the equations of `jaxpr`, including those of the functions that it calls."""
    for equation in jaxpr.eqns:
        yield equation
        for inner in jaxprs_in_params(equation.params):
            yield from iterate_equations(inner)


def trace_initialisation(module: Network, low_res: np.ndarray, base: np.ndarray | None) -> Any:
    """Trace `module.refine(low_res, base)`. Return the jaxpr, and (output, variables) as shapes."""
    return jax.make_jaxpr(
        lambda: module.init_with_output(jax.random.key(0), low_res, base, method="refine"),
        return_shape=True,
    )()


@functools.cache
def trace_network(module: Network) -> NetworkTrace:
    """Trace the initialisation of `module` on a small input."""
    low_res, base = make_dummy_inputs(module)
    pixel_count = low_res.shape[1] ** 2
    pixel_ratios: dict[LayerPath, float] = {}
    output_layers: list[LayerPath] = []

    def record_call(method: Callable, args: tuple, kwargs: dict, context: Any) -> Any:
        layer, result = context.module, method(*args, **kwargs)
        if context.method_name == "__call__":
            if isinstance(layer, ConvParams):
                pixel_ratios[layer.path] = layer.grid_scale**2
            elif args and hasattr(args[0], "shape") and hasattr(result, "shape"):
                pixel_ratios[layer.path] = _count_pixels(layer, args[0], result) / pixel_count
            if getattr(layer, "is_output", False):
                output_layers.append(layer.path)
        return result

    # On a CPU attention runs in a loop, whose body would be counted only once.
    with nn.intercept_methods(record_call), tracing_for("gpu"):
        jaxpr, (output, variables) = trace_initialisation(module, low_res, base)
    matmuls = sum(map(_count_matmul_multiply_adds, iterate_equations(jaxpr.jaxpr))) / pixel_count
    return NetworkTrace(
        to_params(variables), output.shape[-1], pixel_ratios, output_layers, matmuls
    )


def _count_pixels(layer: nn.Module, inputs: Any, outputs: Any) -> int:
    """Return the number of positions at which `layer` applies its kernel."""
    if isinstance(layer, nn.ConvTranspose):
        return math.prod(inputs.shape[:-1])
    feature_axis_count = np.size(layer.features) if isinstance(layer, nn.DenseGeneral) else 1
    return math.prod(outputs.shape[:-feature_axis_count])


def _count_matmul_multiply_adds(equation: Any) -> int:
    """Return the multiply-adds of `equation` if it is a batched matrix product, and otherwise 0."""
    if equation.primitive is not jax.lax.dot_general_p:
        return 0
    (contracted_axes, _), (batch_axes, _) = equation.params["dimension_numbers"]
    term_count = math.prod(equation.invars[0].aval.shape[axis] for axis in contracted_axes)
    return equation.outvars[0].aval.size * term_count if batch_axes else 0


def get_parameter_shapes(module: Network) -> Params:
    """Return the parameters of `module`, as a tree of `jax.ShapeDtypeStruct`."""
    return trace_network(module).params


def validate_params(module: Network, params: Params) -> bool:
    """Return whether `params` has the structure and shapes that `module` needs.

    Tracing stops early if `module` is far larger than `params`.
    """
    sizes, call_counter = [np.size(leaf) for leaf in jax.tree.leaves(params)], itertools.count()
    module.get_valid_size(4)  # This traces an adapted module, outside the call limit.

    def limit_calls(method: Callable, args: tuple, kwargs: dict, _: Any) -> Any:
        if next(call_counter) > 20 * len(sizes) + 100:
            raise _CallLimitError
        return method(*args, **kwargs)

    if module.channels > max(sizes, default=1):
        return False
    try:
        with nn.intercept_methods(limit_calls):
            expected = get_parameter_shapes(module)
    except _CallLimitError:
        return False
    return jax.tree.map(np.shape, params) == jax.tree.map(np.shape, expected)


class Cost(NamedTuple):
    parameters: int
    multiply_adds: int
    """Per low-resolution pixel, counted layer by layer before any fusion."""


def compute_cost(module: Network) -> Cost:
    """Count the trainable parameters and the multiply-adds of `module`."""
    trace = trace_network(module)
    leaves = flatten_dict(trace.params).items()
    kernel_multiply_adds = sum(
        leaf.size * trace.pixel_ratios.get(path[:-1], 1)
        for path, leaf in leaves
        if path[-1] == "kernel"
    )
    return Cost(
        sum(leaf.size for path, leaf in leaves if path[0] != STATE_KEY),
        round(kernel_multiply_adds + trace.matmul_multiply_adds),
    )

"""Optax's Muon optimiser, with the orthogonalisation batched and distributed over the devices."""

import math
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax

WEIGHT_DECAY = 0.02
ITERATION_COUNT = 5
_COEFFICIENTS = (3.4445, -4.775, 2.0315)
"""Jordan's coefficients of the quintic Newton-Schulz iteration."""


def make_muon(
    schedule: optax.Schedule, is_matrix: Callable[[Any, Array], bool], axis_name: str | None = None
) -> optax.GradientTransformation:
    """Return Muon for the kernels, each as an (inputs × taps, outputs) matrix, and else Adam.

    Args:
        schedule: The learning rate at each step.
        is_matrix: Whether the parameter with this path and value is a kernel.
        axis_name: The mesh axis whose devices all take the same step, and divide its work.
    """

    def get_dimension_numbers(kernel: Array) -> Any:
        return optax.contrib.MuonDimensionNumbers(tuple(range(kernel.ndim - 1)), kernel.ndim - 1)

    muon = optax.chain(
        optax.contrib.scale_by_muon(
            ns_steps=0, weight_dimension_numbers=lambda x: jax.tree.map(get_dimension_numbers, x)
        ),
        optax.stateless(lambda updates, _: _orthogonalise_updates(updates, axis_name)),
        optax.add_decayed_weights(WEIGHT_DECAY),
        optax.scale_by_learning_rate(schedule),
    )
    return optax.partition(
        {"muon": muon, "adam": optax.adamw(schedule, weight_decay=0, nesterov=True)},
        # Checkpoints store these labels.
        lambda params: jax.tree.map_with_path(
            lambda *x: "muon" if is_matrix(*x) else "adam", params
        ),
    )


def _orthogonalise_updates(updates: Any, axis_name: str | None) -> Any:
    leaves, structure = jax.tree.flatten(updates)
    indices_by_shape = defaultdict(list)
    for index, leaf in enumerate(leaves):
        indices_by_shape[math.prod(leaf.shape[:-1]), leaf.shape[-1]].append(index)
    for (row_count, column_count), indices in indices_by_shape.items():
        stack = jnp.stack([leaves[index].reshape(row_count, column_count) for index in indices])
        stack = _orthogonalise_sharded(stack, axis_name) * max(1, column_count / row_count) ** 0.5
        for index, matrix in zip(indices, stack, strict=True):
            leaves[index] = matrix.reshape(leaves[index].shape)
    return jax.tree.unflatten(structure, leaves)


def _orthogonalise_sharded(stack: Array, axis_name: str | None) -> Array:
    """Orthogonalise a part of `stack` on each device of `axis_name`, and gather the parts."""
    if axis_name is None or len(stack) == 1 or (device_count := lax.axis_size(axis_name)) == 1:
        return _iterate_newton_schulz(stack)
    shard_size = math.ceil(len(stack) / device_count)
    padded = jnp.pad(stack, ((0, shard_size * device_count - len(stack)), (0, 0), (0, 0)))
    shard = lax.dynamic_slice_in_dim(padded, lax.axis_index(axis_name) * shard_size, shard_size)
    return lax.all_gather(_iterate_newton_schulz(shard), axis_name, tiled=True)[: len(stack)]


def _iterate_newton_schulz(stack: Array) -> Array:
    """Move the singular values of the normalised matrices in `stack` towards 1."""
    if stack.shape[1] > stack.shape[2]:
        return _iterate_newton_schulz(stack.mT).mT
    linear, cubic, quintic = _COEFFICIENTS
    for _ in range(ITERATION_COUNT):
        gram = stack @ stack.mT
        stack = linear * stack + (cubic * gram + quintic * gram @ gram) @ stack
    return stack

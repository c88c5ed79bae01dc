"""Manjón and others, "Non-local MRI upsampling", 2010, within each slice. It has no parameters."""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from srzoo.geometry import PLANE_AXES, Array, upsample_bicubic, upsample_nearest

SEARCH_RADIUS = 3
MIN_DECAY = 1.2
"""The change per iteration has stalled when it shrinks by less than this factor."""
MAX_ITERATIONS = 40


def _average_patches(padded: Array) -> Array:
    """Return the 3×3 means of an image that is `padded` by one pixel."""
    rows = padded[:-2] + padded[1:-1] + padded[2:]
    return (rows[:, :-2] + rows[:, 1:-1] + rows[:, 2:]) / 9


def _filter_non_local(image: Array, strength: Array) -> Array:
    padded, size = jnp.pad(image, SEARCH_RADIUS + 1, "symmetric"), 2 * SEARCH_RADIUS + 1
    centre = padded[SEARCH_RADIUS:-SEARCH_RADIUS, SEARCH_RADIUS:-SEARCH_RADIUS]
    sharpness = 1 / (2 * strength**2)

    def get_shifted(index: Array) -> Array:
        return lax.dynamic_slice(padded, divmod(index, size), centre.shape)

    # Each iteration slices the next one's neighbours. Sliced where they are used, they would be
    # sliced nine times in a loop that XLA does not vectorise.
    def add_neighbours(index: Array, carry: tuple[Array, ...]) -> tuple[Array, ...]:
        total, weights, shifted = carry
        weight = jnp.exp(-_average_patches(jnp.square(centre - shifted)) * sharpness)
        return total + weight * shifted[1:-1, 1:-1], weights + weight, get_shifted(index + 1)

    zeros = jnp.zeros_like(image)
    total, weights, _ = lax.fori_loop(0, size**2, add_neighbours, (zeros, zeros, get_shifted(0)))
    return total / weights


class _State(NamedTuple):
    high_res: Array
    strength: Array
    change: Array
    change_at_halving: Array
    just_halved: Array
    remaining_count: Array


@partial(jax.jit, static_argnames="scale")
def _upsample_slice(low_res: Array, initial: Array, scale: int) -> Array:
    unit = jnp.abs(low_res).max() / 256 + 1e-30
    low_res, initial = low_res / unit, initial / unit
    padded = jnp.pad(initial, 1, "symmetric")
    std = jnp.sqrt(jnp.maximum(_average_patches(padded**2) - _average_patches(padded) ** 2, 0))
    strength = jnp.maximum(_average_patches(jnp.pad(std, 1, "symmetric")) / 2, 0.5)

    def update_state(state: _State) -> _State:
        high_res = _filter_non_local(state.high_res, state.strength)
        block_means = high_res.reshape(len(low_res), scale, -1, scale).mean(axis=(1, 3))
        high_res += upsample_nearest(low_res - block_means, scale)
        change = jnp.abs(high_res - state.high_res).mean()
        should_halve = (MIN_DECAY * change > state.change) & ~state.just_halved
        is_done = (should_halve & (MIN_DECAY * change > state.change_at_halving)) | (change < 1e-3)
        return _State(
            high_res,
            jnp.where(should_halve, state.strength / 2, state.strength),
            change,
            jnp.where(should_halve, change, state.change_at_halving),
            should_halve,
            jnp.where(is_done, 0, state.remaining_count - 1),
        )

    infinity = jnp.float32(jnp.inf)
    first = _State(
        initial, strength, infinity, infinity, jnp.array(False), jnp.int32(MAX_ITERATIONS)
    )
    return unit * lax.while_loop(lambda s: s.remaining_count > 0, update_state, first).high_res


def upsample_non_local(low_res: Array, scale: int) -> Array:
    """Enlarge `low_res`, (batch, height, width, 1), by `scale`."""
    pairs = zip(low_res[..., 0], upsample_bicubic(low_res, scale, PLANE_AXES)[..., 0], strict=True)
    slices = [_upsample_slice(*pair, scale=scale) for pair in pairs]
    return low_res.__array_namespace__().stack(slices)[..., None]

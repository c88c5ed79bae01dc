"""The registry of losses."""

from collections.abc import Callable

import jax
import jax.numpy as jnp

from srzoo.errors import SrzooError, require_choice

Loss = Callable[[jax.Array, jax.Array], jax.Array]
"""Maps one patch's prediction and ground truth, both (height, width, channels), to a scalar."""

LOSSES: dict[str, Loss] = {
    "l1": lambda prediction, ground_truth: jnp.abs(prediction - ground_truth).mean(),
    "l2": lambda prediction, ground_truth: jnp.square(prediction - ground_truth).mean(),
    "rms": lambda prediction, ground_truth: jnp.sqrt(LOSSES["l2"](prediction, ground_truth) + 1e-8),
}


def register_loss(name: str, loss: Loss) -> None:
    """Make `loss` available as `--loss name` in this process.

    `loss(prediction, ground_truth)` is a JAX function from two arrays of shape (height, width,
    channels) to a scalar.
    """
    if name in LOSSES:
        raise SrzooError(f"There is a loss named {name} already. Choose another name.")
    LOSSES[name] = loss


def validate_loss(name: str, patch_shape: tuple[int, ...]) -> None:
    """Raise `SrzooError` unless the loss `name` exists and gives a scalar for `patch_shape`."""
    require_choice("--loss", name, LOSSES)
    patch = jax.ShapeDtypeStruct(patch_shape, jnp.float32)
    if shape := jax.eval_shape(LOSSES[name], patch, patch).shape:
        raise SrzooError(f"--loss {name} must give one number for a patch, not the shape {shape}.")

"""FC2N's adversarial training: a discriminator, and a generator loss of four terms.

The paper fixes the layers' widths and the terms' weights. The pooling, the activations, the feature
layers and VGG-16 in place of VGG-19 are srzoo's choices. The discriminator and VGG take images of
shape (batch, height, width, channels) in which white is about 1.
"""

from pathlib import Path
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import safetensors

from srzoo.errors import SrzooError
from srzoo.layers import Conv, Convolution, einsum_highest_precision, get_compute_dtype
from srzoo.training.recipes import Recipe
from srzoo.weights.files import Params

LOSS_WEIGHTS = {"mse": 1.0, "features": 0.1, "adversarial": 0.002, "style": 1.0}
MIN_PATCH_SIZE = 16
"""In high-resolution pixels: VGG halves a patch four times."""

VGG_REPOSITORY = "timm/vgg16.tv_in1k"
VGG_STAGES = ((0, 2), (5, 7), (10, 12, 14), (17, 19, 21), (24, 26, 28))
"""The indices of each stage's convolutions in torchvision's and timm's `features`."""
IMAGENET_MEAN, IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)

Vgg = list[list[tuple[Any, Any]]]
"""For each stage of VGG-16, the kernel and the bias of each convolution."""


def _split_blocks(x: jax.Array) -> jax.Array:
    """Reshape `x` to (batch, height / 2, 2, width / 2, 2, channels), for 2×2 pooling."""
    batch_size, height, width, channels = x.shape
    cropped = x[:, : height // 2 * 2, : width // 2 * 2]
    return cropped.reshape(batch_size, height // 2, 2, width // 2, 2, channels)


class Discriminator(nn.Module):
    """A classifier with one logit for each image, which is high for a ground truth."""

    dtype: Any = jnp.float32

    @nn.compact
    def __call__(self, images: jax.Array) -> jax.Array:
        x = images.astype(self.dtype)
        for features in (64, 128, 256):
            x = _split_blocks(nn.leaky_relu(Conv(features)(x), 0.2)).mean(axis=(2, 4))
        x = nn.leaky_relu(Conv(1024, 1)(x.mean(axis=(1, 2), keepdims=True)), 0.2)
        return Conv(1, 1)(x).astype(jnp.float32).ravel()


def read_vgg(path: Path | None) -> Vgg:
    """Read VGG-16 from the safetensors file at `path`, by default timm's on Hugging Face."""
    try:
        with safetensors.safe_open(path or _download_vgg(), "numpy") as file:

            def read_layer(index: int) -> tuple[Any, Any]:
                kernel = file.get_tensor(f"features.{index}.weight").transpose(2, 3, 1, 0)
                return kernel.copy(), file.get_tensor(f"features.{index}.bias")

            return [list(map(read_layer, stage)) for stage in VGG_STAGES]
    except (safetensors.SafetensorError, OSError) as error:
        raise SrzooError(
            f"Cannot read VGG-16 from {path or VGG_REPOSITORY}: {error}. Set --vgg to the "
            f"model.safetensors of {VGG_REPOSITORY}."
        ) from error


def _download_vgg() -> str:
    try:
        from huggingface_hub import hf_hub_download
    except ImportError as error:
        raise SrzooError("--recipe gan needs --vgg, or srzoo's gan extra to fetch it.") from error
    return hf_hub_download(VGG_REPOSITORY, "model.safetensors")


def _extract_features(vgg: Vgg, images: jax.Array, dtype: Any) -> list[jax.Array]:
    """Return the outputs of stages 2 to 5. Greyscale `images` are broadcast to three channels."""
    x = ((images - jnp.array(IMAGENET_MEAN)) / jnp.array(IMAGENET_STD)).astype(dtype)
    outputs: list[jax.Array] = []
    for stage in vgg:
        x = _split_blocks(x).max(axis=(2, 4)) if outputs else x
        for kernel, bias in stage:
            x = nn.relu(Convolution().apply({}, x, kernel, bias))  # type: ignore[arg-type]
        outputs.append(x.astype(jnp.float32))
    return outputs[1:]


def _compute_gram_matrices(features: list[jax.Array]) -> list[jax.Array]:
    return [einsum_highest_precision("bhwi,bhwj->bij", x, x) / x[0].size for x in features]


def _compute_mse(actual: list[jax.Array], expected: list[jax.Array]) -> jax.Array:
    """Return each patch's mean squared error, averaged over the pairs of arrays."""
    errors = [jnp.square(a - b).reshape(len(a), -1) for a, b in zip(actual, expected, strict=True)]
    return jnp.stack([error.mean(axis=1) for error in errors]).mean(axis=0)


def compute_generator_losses(
    prediction: jax.Array, ground_truth: jax.Array, params: Params, vgg: Vgg, recipe: Recipe
) -> dict[str, jax.Array]:
    """Return each patch's terms of `LOSS_WEIGHTS`, and under `loss` their weighted sum.

    `prediction` and `ground_truth` are batches in the normalisation of `recipe`. `params` are the
    discriminator's, and `vgg` provides the features.
    """
    prediction, ground_truth = recipe.to_unit_range(prediction), recipe.to_unit_range(ground_truth)
    dtype = get_compute_dtype(recipe.precision)
    features = [_extract_features(vgg, images, dtype) for images in (prediction, ground_truth)]
    logits: Any = Discriminator(dtype).apply({"params": params}, prediction)
    terms = {
        "mse": _compute_mse([prediction], [ground_truth]),
        "features": _compute_mse(*features),
        "adversarial": jax.nn.softplus(-logits),
        "style": _compute_mse(*map(_compute_gram_matrices, features)),
    }
    weighted = [weight * terms[name] for name, weight in LOSS_WEIGHTS.items()]
    return {"loss": jnp.stack(weighted).sum(axis=0), **terms}


def compute_discriminator_loss(
    params: Params,
    prediction: jax.Array,
    ground_truth: jax.Array,
    weights: jax.Array,
    recipe: Recipe,
) -> tuple[jax.Array, jax.Array]:
    """Return the loss of the discriminator with `params`: summed with `weights`, and per patch.

    `prediction` and `ground_truth` are batches in the normalisation of `recipe`.
    """
    images = recipe.to_unit_range(jnp.concatenate([prediction, ground_truth]))
    logits: Any = Discriminator(get_compute_dtype(recipe.precision)).apply(
        {"params": params}, images
    )
    fake_logits, real_logits = jnp.split(logits, 2)
    losses = jax.nn.softplus(fake_logits) + jax.nn.softplus(-real_logits)
    return (weights * losses).sum(), losses

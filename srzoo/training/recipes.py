"""Training hyperparameters: each paper's published ones, and srzoo's own."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
import optax

from srzoo.operators import PHOTO_NORMALISATIONS, Normalisation, SliceProfile
from srzoo.training.losses import LOSSES
from srzoo.training.muon import make_muon


@dataclass(frozen=True)
class Recipe:
    """The hyperparameters of a run. Model cards and manifests store the names of these fields."""

    name: Literal["paper", "fast", "gan"]
    """Only a label: the other fields determine the behaviour."""
    steps: int
    batch_size: int
    patch_size: int
    learning_rate: float
    loss: str
    halve_every: float | None = None
    """The fraction of `steps` between halvings of the learning rate. None for a linear decay."""
    inverts: bool = False
    """Whether the intensities of half of the pairs are inverted, which is valid only for photos."""
    normalisation: Normalisation = "percentile-99"
    noisy_share: float = 0.0
    """The fraction of the inputs that get Rician noise."""
    precision: Literal["float32", "bfloat16"] = "float32"
    seed: int = 0
    optimiser: Literal["adam", "muon", "muon-for-convolutions"] = "adam"
    """Runs from before version 0.3 use the last, which leaves dense kernels to Adam."""
    skips_air: bool = False
    """Whether patches are sampled mostly from tissue. The papers sample them uniformly."""
    starts_silent: bool = False
    """Whether the output layer starts at zero, so that training starts at the interpolation."""
    adversarial: bool = False
    slice_profile: SliceProfile | None = None
    """The profile of the simulated slices. None for an in-plane degradation."""
    references: Sequence[str] = ()
    """The types of reference scan that are simulated: `planes`, `contrasts`, or both."""
    freeze: Sequence[str] = ()
    """The prefixes of the names of the top-level layers that keep their initial weights."""

    def get_step_key(self, step: jax.Array) -> jax.Array:
        """Return the random key of `step`."""
        return jax.random.fold_in(jax.random.key(self.seed), step)

    def invert_image(self, image: jax.Array) -> jax.Array:
        """Map each 8-bit value x of the normalised photo `image` to 255 - x."""
        normalisation = PHOTO_NORMALISATIONS[self.normalisation]
        return (255 - 2 * normalisation.offset) / normalisation.scale - image

    def to_unit_range(self, image: jax.Array) -> jax.Array:
        """Rescale the normalised `image` so that black is 0 and white is about 1."""
        photo = PHOTO_NORMALISATIONS.get(self.normalisation)
        return (image * photo.scale + photo.offset) / 255 if photo else image

    def make_schedule(self) -> optax.Schedule:
        """Return the learning rate as a function of the step."""
        if self.halve_every:
            fractions = np.arange(self.halve_every, 0.999, self.halve_every)
            halvings = {max(1, round(fraction * self.steps)): 0.5 for fraction in fractions}
            return optax.piecewise_constant_schedule(self.learning_rate, halvings)
        warmup_steps = min(100, self.steps // 10) + 1

        def get_learning_rate(step: jax.Array) -> jax.Array:
            decay = (self.steps - step) / max(1, self.steps - warmup_steps)
            return self.learning_rate * jnp.minimum((step + 1) / warmup_steps, decay)

        return get_learning_rate

    def make_optimiser(self, axis_name: str | None = None) -> optax.GradientTransformation:
        """Return the optimiser. The devices of the mesh axis `axis_name` may divide its work."""
        if self.optimiser == "adam":
            return optax.adam(self.make_schedule(), b1=0.9, b2=0.999, eps=1e-8)

        def is_matrix(path: Any, leaf: jax.Array) -> bool:
            is_dense = leaf.ndim > 1 and path[-1].key == "kernel"
            return leaf.ndim == 4 or (is_dense and self.optimiser == "muon")

        return make_muon(self.make_schedule(), is_matrix, axis_name)

    def compute_loss(
        self, prediction: jax.Array, stages: list[jax.Array], ground_truth: jax.Array
    ) -> jax.Array:
        """Return each patch's loss against `ground_truth`, (batch, height, width, channels).

        The intermediate outputs `stages` together have the same weight as `prediction`.
        """
        loss = jax.vmap(LOSSES[self.loss])
        stage_loss = sum(loss(stage, ground_truth) for stage in stages) / max(len(stages), 1)
        return loss(prediction, ground_truth) + stage_loss


PAPER_RECIPES = {
    "csn": Recipe("paper", 1_000_000, 16, 24, 1e-4, "l1", halve_every=0.2),
    "fc2n": Recipe("paper", 1_000_000, 16, 48, 2e-4, "l1", halve_every=0.4, inverts=True),
}
FAST_RECIPE = Recipe(
    "fast", 5000, 8, 24, 8e-3, "rms", optimiser="muon", skips_air=True, starts_silent=True
)
GAN_RECIPE = Recipe(
    "gan", 200_000, 16, 48, 1e-4, "l2", halve_every=0.5, inverts=True, adversarial=True
)

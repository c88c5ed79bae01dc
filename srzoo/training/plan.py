"""A run's network, degradation and recipe, derived from its settings before anything compiles."""

from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from typing import Any

import jax

from srzoo.datasets.degradation import REFERENCE_TYPES, DegradationConfig
from srzoo.datasets.loading import is_photo_dataset
from srzoo.errors import SrzooError, require_choice
from srzoo.layers import get_compute_dtype, get_fastest_precision
from srzoo.models import Network, registry, trace_network
from srzoo.models.network import PreUpsampling
from srzoo.training.adversarial import MIN_PATCH_SIZE
from srzoo.training.exam_sampling import ExamSampler
from srzoo.training.losses import validate_loss
from srzoo.training.recipes import FAST_RECIPE, GAN_RECIPE, PAPER_RECIPES, Recipe
from srzoo.training.sampling import InPlaneSampler, PatchSampler, ScannerSampler
from srzoo.training.settings import TrainSettings
from srzoo.training.through_plane_sampling import ThroughPlaneSampler
from srzoo.weights.model_card import ModelCard

DEFAULT_MODEL = "csn-small"
DEFAULT_REFERENCE_SLOTS = 2

RANDOM_DEGRADATION_SAMPLERS: dict[str, type[PatchSampler]] = {
    "slices": ThroughPlaneSampler,
    "scanner": ScannerSampler,
}
"""The sampler for each degradation whose parameters are random during training."""

FieldGetter = Callable[[Network], dict[str, Any]]
"""Returns the model fields that the user set, given the module of the chosen architecture."""


@dataclass(frozen=True)
class TrainingPlan:
    """What a run trains, and how."""

    architecture: str
    network: Network
    """In float32, whatever the precision of the recipe."""
    degradation_config: DegradationConfig
    recipe: Recipe
    split_seed: int
    history: ModelCard
    """The card that lists the data on which the weights are trained."""

    @property
    def sampler(self) -> PatchSampler:
        """The patch sampler, whose module computes in the precision of the recipe."""
        module = self.network.clone(dtype=get_compute_dtype(self.recipe.precision))
        cls = RANDOM_DEGRADATION_SAMPLERS.get(module.degradation, InPlaneSampler)
        return (ExamSampler if module.reference_slots else cls)(
            module, self.degradation_config, self.recipe
        )

    @property
    def card(self) -> ModelCard:
        """The model card at step 0."""
        return ModelCard(
            architecture=self.architecture,
            fields=registry.get_fields(self.network),
            scale=self.network.scale,
            degradation=self.network.degradation,
            normalisation=self.recipe.normalisation,
            recipe=asdict(self.recipe),
            voxel_sizes=self.history.voxel_sizes,
            split_seed=self.split_seed,
            ixi_subjects=self.history.ixi_subjects,
            fingerprints=self.history.fingerprints,
            split=self.history.split,
        )

    @property
    def flags(self) -> dict[str, Any]:
        """The values that determine the run's result, by the name of the flag that sets each."""
        recipe = asdict(self.recipe)
        return {
            "model": self.architecture,
            "degradation": self.network.degradation,
            **registry.get_fields(self.network),
            "recipe": recipe.pop("name"),
            **recipe,
            **self.degradation_config.acquisition.flags,
            "split_seed": self.split_seed,
        }

    def format_degradation(self, separator: str) -> str:
        """Return the degradation's name and, if it has a scale, `separator` and that scale."""
        suffix = "" if self.network.is_through_plane else f"{separator}{self.network.scale}"
        return self.network.degradation + suffix


def make_training_plan(
    settings: TrainSettings, get_fields: FieldGetter, parent_card: ModelCard | None
) -> TrainingPlan:
    """Return the validated plan for `settings` and the model fields from `get_fields`.

    Unset values come from `parent_card`, the card of `--init`, or else are the defaults.
    """
    name = settings.model or (parent_card.architecture if parent_card else DEFAULT_MODEL)
    require_choice("--model", name, registry.ARCHITECTURES)
    preset = registry.ARCHITECTURES[name]
    inherited = parent_card.fields if parent_card and parent_card.architecture == name else {}
    fields = inherited | (explicit_fields := get_fields(preset.module))
    is_photo, *is_mixed = {is_photo_dataset(data, settings) for data in settings.data}
    if is_mixed:
        raise SrzooError("--data mixes scans with photos. Train on one type, or set --protocol.")
    photo_channels = settings.make_config(is_photo, preset.photo_channels).preprocessing.channels
    channels = fields.setdefault("channels", photo_channels or preset.module.channels)
    config = settings.make_config(is_photo, channels, parent_card)
    fields |= {"scale": config.acquisition.scale, "degradation": config.acquisition.name}
    if not config.acquisition.is_through_plane and "reference_slots" not in explicit_fields:
        fields.pop("reference_slots", None)  # From an --init that is through-plane.
    if settings.references and not fields.get("reference_slots"):
        fields["reference_slots"] = DEFAULT_REFERENCE_SLOTS
    network = registry.create(name, **fields)
    if network.reference_slots < 0 or (network.reference_slots and not network.is_through_plane):
        raise SrzooError("--reference-slots must be 0 or more, and needs --degradation slices.")
    if network.reference_slots and isinstance(network, PreUpsampling):
        raise SrzooError(
            f"The only input of {name} is the interpolated image, so it cannot take --references. "
            "Use another --model, such as larmor."
        )
    if network.reference_slots:
        config = replace(config, references=settings.references or REFERENCE_TYPES)
    recipe = _make_recipe(settings, preset, config, network)
    if parent_card and parent_card.preprocessing is config.preprocessing:
        recipe = replace(recipe, normalisation=parent_card.normalisation)
    elif parent_card and parent_card.degradation:
        raise SrzooError(
            f"--init is a {parent_card.preprocessing.name} model, and cannot be trained on "
            f"{config.preprocessing.name} data."
        )

    if is_photo and network.channels != config.preprocessing.channels:
        raise SrzooError("Photos need --channels 3 for the photo protocol, or 1 for luma.")
    if settings.noisy_share and (is_photo or network.degradation == "scanner"):
        raise SrzooError("--noisy-share is for scans, and --degradation scanner has its own noise.")
    _validate_shapes(name, network, recipe)
    history = parent_card or ModelCard(name, {}, 0)
    return TrainingPlan(name, network, config, recipe, settings.split_seed, history)


def _make_recipe(
    settings: TrainSettings, preset: registry.Preset, config: DegradationConfig, network: Network
) -> Recipe:
    recipes = {"paper": PAPER_RECIPES[preset.paper], "fast": FAST_RECIPE, "gan": GAN_RECIPE}
    recipe, is_photo = recipes[settings.recipe or preset.recipe], config.preprocessing.is_for_photos
    if recipe.adversarial and settings.loss:
        raise SrzooError("--recipe gan has its own loss. Omit --loss.")
    overrides: dict[str, Any] = {name: getattr(settings, name, None) for name in asdict(recipe)} | {
        "patch_size": settings.patch_size or network.get_valid_size(recipe.patch_size),
        "precision": settings.precision or get_fastest_precision(jax.local_devices()[0]),
        "inverts": recipe.inverts and is_photo,
        "skips_air": recipe.skips_air and not is_photo,
        "slice_profile": config.acquisition.flags.get("slice_profile"),
        "references": config.references,
        "normalisation": config.preprocessing.normalisation,
    }
    return replace(recipe, **{k: v for k, v in overrides.items() if v is not None})


def _validate_shapes(name: str, network: Network, recipe: Recipe) -> None:
    """Raise `SrzooError` unless `network` and the loss accept the patches of `recipe`."""
    channels, high_res_size = network.channels, recipe.patch_size * network.scale
    expected = (1, 1 + network.predicts_error)
    if network.is_through_plane and (channels, trace_network(network).output_channels) != expected:
        raise SrzooError(
            f"--degradation slices needs a network with one output channel, and this {name} has "
            f"{trace_network(network).output_channels}."
        )
    if (valid_size := network.get_valid_size(recipe.patch_size)) != recipe.patch_size:
        raise SrzooError(
            f"This network does not take --patch-size {recipe.patch_size}. Use {valid_size}."
        )
    if recipe.adversarial and (high_res_size < MIN_PATCH_SIZE or channels not in (1, 3)):
        raise SrzooError(
            f"--recipe gan needs 1 or 3 channels and ground-truth patches of at least "
            f"{MIN_PATCH_SIZE} pixels, not {channels} and {high_res_size}."
        )
    for prefix in recipe.freeze:
        layers = list(trace_network(network).params)
        if not any(layer.startswith(prefix) for layer in layers):
            raise SrzooError(f"--freeze {prefix} matches no layer of {name}: {', '.join(layers)}.")
    validate_loss(recipe.loss, (high_res_size, high_res_size, channels))

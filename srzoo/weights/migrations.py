"""Migrations of model cards and run manifests from every released format version.

To change a stored field: increment `FORMAT_VERSION`, add a step to both tables here, and write an
archive with tests/weights/released/make.py. A new field of a model needs no migration if its
default gives the previous network. Splits of old runs are in `datasets/legacy_splits.py`.
"""

from collections.abc import Callable
from typing import Any

from srzoo.errors import SrzooError

FORMAT_VERSION = 3
"""The version of everything that srzoo stores: model cards, weights files and runs."""

type JsonObject = dict[str, Any]


class NewerFormatError(SrzooError):
    """A file from a later srzoo version, which must not be treated as a corrupt one."""


def _get_format_1_recipe_fields(recipe_name: str, normalisation: str) -> JsonObject:
    """Return the recipe fields that format 1 derived from `recipe_name` and `normalisation`."""
    return {
        "optimiser": "muon-for-convolutions" if recipe_name == "fast" else "adam",
        "skips_air": recipe_name == "fast" and normalisation == "percentile-99",
        "starts_silent": recipe_name == "fast",
        "adversarial": recipe_name == "gan",
    }


def _migrate_card_from_1(card: JsonObject) -> JsonObject:
    # In format 1, only Larmor had a `degradation` field.
    fields = {"degradation": card["degradation"] or "kspace"} | card["fields"]
    if recipe := card["recipe"]:
        recipe = recipe | _get_format_1_recipe_fields(recipe["name"], card["normalisation"])
    return card | {"fields": fields, "recipe": recipe}


def _migrate_flags_from_1(flags: JsonObject) -> JsonObject:
    return flags | _get_format_1_recipe_fields(flags["recipe"], flags["normalisation"])


def _get_format_2_recipe_fields(degradation: str | None) -> JsonObject:
    """Return the recipe fields that format 2 lacked: it had Gaussian slices, and no references."""
    profile = "gaussian" if degradation == "slices" else None
    return {"slice_profile": profile, "references": [], "freeze": []}


def _migrate_card_from_2(card: JsonObject) -> JsonObject:
    recipe = card["recipe"] and card["recipe"] | _get_format_2_recipe_fields(card["degradation"])
    return card | {"recipe": recipe}


def _migrate_flags_from_2(flags: JsonObject) -> JsonObject:
    """Up to format 2, other rules decided which files are scans."""
    return flags | _get_format_2_recipe_fields(flags["degradation"]) | {"has_legacy_cases": True}


_CARD_STEPS = {1: _migrate_card_from_1, 2: _migrate_card_from_2}
_FLAG_STEPS = {1: _migrate_flags_from_1, 2: _migrate_flags_from_2}


def _migrate(
    serialized: Any, origin: object, apply_step: Callable[[JsonObject, int], JsonObject]
) -> JsonObject:
    if not isinstance(serialized, dict) or not isinstance(serialized.get("format"), int):
        raise SrzooError(f"{origin} was not written by srzoo: it has no format version.")
    if serialized["format"] > FORMAT_VERSION:
        raise NewerFormatError(
            f"{origin} has format version {serialized['format']}, and this srzoo reads up to "
            f"{FORMAT_VERSION}. Upgrade srzoo."
        )
    try:
        for version in range(serialized["format"], FORMAT_VERSION):
            serialized = apply_step(serialized, version)
    except (KeyError, TypeError) as error:
        raise SrzooError(f"{origin} is damaged: {error!r}.") from error
    return serialized | {"format": FORMAT_VERSION}


def migrate_card(serialized: object, origin: object) -> JsonObject:
    """Return the `serialized` model card in the current format. Errors name the file `origin`."""
    return _migrate(serialized, origin, lambda card, version: _CARD_STEPS[version](card))


def migrate_manifest(serialized: object, origin: object) -> JsonObject:
    """Return the `serialized` run.json in the current format. Errors name the file `origin`.

    The model card in it has its own format version, and `ModelCard.from_dict` migrates it.
    """
    return _migrate(
        serialized, origin, lambda run, version: run | {"flags": _FLAG_STEPS[version](run["flags"])}
    )

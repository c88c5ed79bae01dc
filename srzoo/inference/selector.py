"""`mri`: one model that selects a network for each scan and each step."""

import functools
import hashlib
import logging
import os
from collections.abc import Callable
from typing import Any, Literal

from srzoo.inference.model import Model
from srzoo.inference.options import UpscaleOptions
from srzoo.operators import Degradation
from srzoo.weights.model_card import ModelCard

log = logging.getLogger(__name__)

SELECTOR_NAME = "mri"

FULLY_SAMPLED_MEMBERS = {scale: f"mri-kspace-x{scale}" for scale in (2, 3, 4)}
OTHER_MEMBERS = {"scanner": "mri-scanner-x2", "slices": "mri-exam"}
MEMBER_NAMES = [*FULLY_SAMPLED_MEMBERS.values(), *OTHER_MEMBERS.values()]


class ModelSelector(Model):
    """Networks for fully sampled k-space, for filtered k-space, and for thick slices.

    `load_member` returns one by name, when it is first needed. `hash_weights` covers those that
    work in-plane.
    """

    def __init__(
        self, scale: int, load_member: Callable[[str], Model], hash_weights: Callable[[], str]
    ) -> None:
        object.__setattr__(self, "pretrained_name", SELECTOR_NAME)
        self._scale, self._load_member = scale, functools.cache(load_member)
        self._hash_weights = functools.cache(hash_weights)  # type: ignore[method-assign]

    def __repr__(self) -> str:
        return f"ModelSelector(scale={self.scale}, members={MEMBER_NAMES})"

    def __getattr__(self, name: str) -> Any:
        """Give `module`, `params` and `card` of the member for fully sampled slices, and say so."""
        if name not in ("module", "params", "card"):
            raise AttributeError(name)
        member = self.select_model(None)
        log.warning("mri.%s is that of %s. See mri.members for the others.", name, member.name)
        return getattr(member, name)

    @property
    def scale(self) -> int:
        return self._scale

    @property
    def members(self) -> dict[str, Model]:
        """Each network by its name."""
        return {name: self._load_member(name) for name in MEMBER_NAMES}

    def select_model(self, degradation: Degradation | None) -> Model:
        name = OTHER_MEMBERS.get(degradation or "")
        return self._load_member(name) if name else self.get_in_plane_model(self.scale, False)

    def get_in_plane_model(self, ratio: float, is_filtered: bool) -> Model:
        scale = next((scale for scale in FULLY_SAMPLED_MEMBERS if scale + 0.25 > ratio), 4)
        name = OTHER_MEMBERS["scanner"] if is_filtered else FULLY_SAMPLED_MEMBERS[scale]
        return self._load_member(name)

    def get_through_plane_model(self) -> Model:
        return self.select_model("slices")

    def get_digest(self, options: UpscaleOptions, degradation: Degradation | None = None) -> str:
        digest = super().get_digest(options, degradation)
        if not options.voxel_size and degradation != "slices":
            return digest
        key = digest + self.get_through_plane_model().get_digest(options)
        return hashlib.sha256(key.encode()).hexdigest()[:12]

    def save(
        self, path: str | os.PathLike[str], dtype: Literal["float32", "float16"] = "float32"
    ) -> None:
        """Write all members, with their weights in `dtype`, to the safetensors file `path`."""
        params = {name: member.params for name, member in self.members.items()}
        cards = {name: member.card.to_dict() for name, member in self.members.items()}
        Model(None, params, ModelCard(SELECTOR_NAME, cards, self.scale)).save(path, dtype)  # type: ignore[arg-type]

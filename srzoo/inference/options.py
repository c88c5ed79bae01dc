"""The options of upscaling. This module imports no JAX, so that `--help` is quick."""

import math
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from srzoo.errors import SrzooError, require_choice
from srzoo.operators import PROFILE_WEIGHTS, SliceProfile
from srzoo.settings import require_length

Ensemble = Literal["+", "++"]
VoxelSize = tuple[float, ...] | Literal["iso"]


def parse_voxel_size(value: Any) -> VoxelSize:
    """Return three sizes in mm or `iso` for `value`: one number, three, or the same as text."""
    if isinstance(value, str) and value.lower() == "iso":
        return "iso"
    try:
        sizes = tuple(map(float, np.ravel(value.split() if isinstance(value, str) else value)))
    except TypeError, ValueError:
        sizes = ()
    if len(sizes) not in (1, 3) or not all(0 < size < math.inf for size in sizes):
        raise SrzooError(
            f"--voxel-size must be one positive size in mm, three of them, or iso, not {value}."
        )
    return sizes * (3 // len(sizes))


@dataclass(frozen=True)
class UpscaleOptions:
    """All that determines a result, apart from the model and the scan."""

    voxel_size: Any = None
    """Anything that `parse_voxel_size` takes, which is stored as a `VoxelSize`."""
    slice_thickness: float | None = None
    axis: int | None = None
    labels: bool | None = None
    """None infers it from the scan."""
    ensemble: Any = None
    """An `Ensemble`, or a boolean for `+`."""
    denoise: bool = False
    slice_profile: SliceProfile | None = None
    keep_stripes: bool = False

    def __post_init__(self) -> None:
        object.__setattr__(
            self, "ensemble", "+" if self.ensemble is True else self.ensemble or None
        )
        require_choice("ensemble", self.ensemble, [None, "+", "++"])
        require_length("slice_thickness", self.slice_thickness)
        require_choice("slice_profile", self.slice_profile, [None, *PROFILE_WEIGHTS])
        if self.voxel_size is not None:
            object.__setattr__(self, "voxel_size", parse_voxel_size(self.voxel_size))

    @property
    def digest_key(self) -> str:
        """The text that the digest in an output's header covers. Its form is stored."""
        profile = (
            f", slice_profile={self.slice_profile!r}"
            if self.voxel_size or self.slice_profile
            else ""
        )
        return (
            f"Request(voxel_size={self.voxel_size!r}, slice_thickness={self.slice_thickness!r}, "
            f"axis={self.axis!r}, labels={self.labels!r}, ensemble={self.ensemble!r}, "
            f"denoise={self.denoise!r}{profile}{', keep_stripes=True' * self.keep_stripes})"
        )

"""Reconstruction methods without parameters."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from srzoo.geometry import PLANE_AXES, Array, Kernel, upsample
from srzoo.models.nlm import upsample_non_local
from srzoo.operators import zero_fill


class Baseline(NamedTuple):
    summary: str
    upscale: Callable[[Array, int], Array]
    """Enlarges a (batch, height, width, channels) array by a scale."""
    kernel: Kernel | None = None
    """Set for a separable interpolation, which works at any ratio and along any axis."""


def _make_interpolation(summary: str, kernel: Kernel) -> Baseline:
    return Baseline(summary, partial(upsample, axes=PLANE_AXES, kernel=kernel), kernel)


BASELINES = {
    "bicubic": _make_interpolation("MATLAB's bicubic interpolation", "cubic"),
    "spline": _make_interpolation("Cubic B-spline interpolation", "spline"),
    "zero-fill": Baseline("Zeros for the missing frequencies", partial(zero_fill, axes=PLANE_AXES)),
    "nlm": Baseline("Non-local means upsampling", upsample_non_local),
}

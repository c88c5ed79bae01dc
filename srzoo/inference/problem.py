"""The input and the output of a reconstruction."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Self

from srzoo.estimation.stripes import Stripes
from srzoo.geometry import Array, Grid, ImageType, RigidTransform, Volume
from srzoo.inference.options import UpscaleOptions
from srzoo.inference.references import Reference
from srzoo.operators import KSpaceFilter, ThickSlices
from srzoo.operators.kspace import KSpaceWeighting
from srzoo.progress import Progress


class Flag(NamedTuple):
    """A reason to inspect a result."""

    code: str
    """`dark_slice`, `slice_motion`, `poor_registration`, `voxel_size` or `below_spline`."""
    reason: str
    """The cause with its values, as a clause. File names in it are base names."""


class SelfCheck(NamedTuple):
    """The PSNR gain over a spline on hidden slices, in dB.

    It tests twice the real slice spacing, and does not test the slice profile.
    """

    gain_without_references: float
    gain_with_references: float | None = None
    """None if the plan has no references."""

    @property
    def gain(self) -> float:
        """The gain that applies to the plan's result: with its references, if it has any."""
        if self.gain_with_references is None:
            return self.gain_without_references
        return self.gain_with_references

    @property
    def flag(self) -> Flag | None:
        """The flag for a `gain` below 0."""
        reason = f"hidden slices are predicted {-self.gain:.2f} dB worse than by a spline"
        return Flag("below_spline", reason) if self.gain < 0 else None


@dataclass(frozen=True)
class Metadata:
    """What was declared, assumed or estimated of an acquisition. None where it was not needed."""

    slices: ThickSlices | None = None
    """The input's slice thickness, spacing and profile."""
    kspace_filter: KSpaceFilter | None = None
    """As the scan's spectrum shows it. None also if k-space was fully sampled."""
    kspace_weighting: KSpaceWeighting | None = None
    """Its gains, as measured against the network's prediction. Data consistency uses them."""
    stripes: Stripes | None = None
    """The alternating brightness of the slices, which is divided out."""
    references: tuple[Reference, ...] = ()
    """The references that the network got, each with its `name` and its `motion`."""
    excluded_references: dict[str, str] = field(default_factory=dict)
    """Why each other one was left out, by its name."""
    motion: RigidTransform | None = None
    """What takes the grid of `like` onto the input's anatomy."""
    sources: dict[str, str] = field(default_factory=dict)
    """Where `slice_axis`, `image_type`, `slice_thickness` and `slice_profile` came from."""
    image_type: ImageType | None = None
    slice_axis: int | None = None
    """In the order of the file's axes."""
    flags: tuple[Flag, ...] = ()
    """The reasons to inspect the result."""
    self_check: SelfCheck | None = None
    """None unless it was requested and the scan allows it."""


class Measurement(NamedTuple):
    """One 3D volume of a scan, and what defines its operators on any finer grid."""

    volume: Volume
    metadata: Metadata


class Problem(NamedTuple):
    """A measurement, and the grid to reconstruct it on."""

    measurement: Measurement
    grid: Grid
    options: UpscaleOptions


@dataclass(frozen=True)
class Reconstruction:
    """The result for one volume, and all that was assumed or estimated for it."""

    volume: Volume
    metadata: Metadata
    error_map: Volume | None = None
    """The expected absolute error in the image's units, if the network predicts it."""

    def with_voxels(self, voxels: Array, grid: Grid | None = None) -> Self:
        """Return it with other `voxels`, on `grid` or else on its own."""
        return replace(self, volume=self.volume.with_voxels(voxels, grid))


class UpscaleResult(NamedTuple):
    """What `Model.reconstruct` returns. The images have the input's type."""

    image: Any
    error_map: Any
    """The expected absolute error in the image's units. None if no network predicted it."""
    metadata: Metadata


class Stage(NamedTuple):
    """One step of the pipeline. It is pure, and takes NumPy or JAX voxels."""

    grid: Grid
    """The grid of its result."""
    apply: Callable[[Reconstruction, Progress], Reconstruction]
    model: Any = None
    """The `Model` whose network it runs, if any."""

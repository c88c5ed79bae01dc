"""Acquisition models, which users know as `--degradation`: a grid, an operator and a magnitude."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from numbers import Integral
from typing import Any, ClassVar

import numpy as np
from numpy.typing import ArrayLike

from srzoo.errors import SrzooError, require_choice
from srzoo.geometry import (
    INDEX_TOLERANCE,
    PLANE_AXES,
    Array,
    Grid,
    Volume,
    to_float_voxels,
    to_slices,
)
from srzoo.operators.base import Composition, LinearOperator
from srzoo.operators.bicubic import BicubicResize
from srzoo.operators.data_consistency import enforce_data_consistency
from srzoo.operators.intensity import fill_missing
from srzoo.operators.kspace import KSpaceLowPass, KSpaceTruncation, KSpaceWeighting
from srzoo.operators.kspace_filter import NAMED_FILTERS, FilterName, KSpaceFilter, invert_gains
from srzoo.operators.slice_profile import (
    PROFILE_WEIGHTS,
    SliceGeometry,
    SliceProfile,
    SliceSelection,
)

type Degradation = str
"""`slices`, or a name in `IN_PLANE`."""


class Acquisition(ABC):
    """How a scan follows from a finer ground truth."""

    name: ClassVar[Degradation]
    baselines: ClassVar[tuple[str, ...]]
    """The methods that are always scored beside a model. Gains are over the first."""
    metric_axes: ClassVar[tuple[int, ...]]
    """The axes that index the planes in which detail is lost, and SSIM and HFEN are computed."""
    is_through_plane: ClassVar[bool] = False
    scale: int
    """The ratio of a network's output size to its input size, on both axes."""

    @property
    @abstractmethod
    def flags(self) -> dict[str, Any]:
        """Its settings, under the names of the flags that set them."""

    @property
    @abstractmethod
    def digest_key(self) -> str:
        """The text that the digest in a degraded file's header covers. Its form is stored."""

    @property
    def sidecar_fields(self) -> dict[str, Any]:
        """The BIDS fields that describe its scan."""
        return {}

    @abstractmethod
    def crop_to_multiple(self, high_res: Volume) -> Volume:
        """Crop `high_res` to an integer number of low-resolution voxels, with the slices last."""

    @abstractmethod
    def get_low_res_grid(self, grid: Grid) -> Grid:
        """Return the scan's grid for a cropped ground truth on `grid`."""

    def get_slice_model(self, low_res_grid: Grid) -> ThickSlices:
        """Return the thickness, spacing and profile of the slices of its scan on `low_res_grid`."""
        return ThickSlices(spacing := float(low_res_grid.voxel_size[2]), spacing)

    def simulate_scan(self, high_res: Volume) -> Volume:
        """Return the float32 scan of the cropped `high_res`. A voxel that covers a NaN is NaN."""
        voxels, missing = fill_missing(high_res.voxels)
        grid = self.get_low_res_grid(high_res.grid)
        low_res = self._degrade(voxels, high_res.grid)
        if missing is not None:
            for axis, length in enumerate(grid.shape):
                nearest = np.floor(high_res.grid.get_positions(grid, axis) + 0.5)
                starts = np.searchsorted(nearest.clip(0, length - 1), np.arange(length))
                missing = np.logical_or.reduceat(missing, starts, axis)
            low_res[missing] = np.nan
        return high_res.with_voxels(low_res, grid)

    @abstractmethod
    def _degrade(self, voxels: np.ndarray, grid: Grid) -> np.ndarray: ...


@dataclass(frozen=True)
class InPlane(Acquisition):
    """Pixels that are `scale` times as large on both axes of each slice."""

    scale: int = 2
    baselines = ("bicubic", "zero-fill")
    metric_axes = (2,)
    takes_magnitude: ClassVar[bool] = False
    """Whether the scan of a non-negative image is the magnitude, and not the real part."""

    def __str__(self) -> str:
        return f"{self.name} ×{self.scale}"

    @property
    def flags(self) -> dict[str, Any]:
        return {"scale": self.scale}

    @property
    def digest_key(self) -> str:
        stored_names = {"kspace": "KSpace", "bd": "BicubicDownsampling", "td": "Truncation"}
        settings = ", ".join(f"{name}={value!r}" for name, value in self.flags.items())
        return f"{(stored_names | {'scanner': 'Scanner'}).get(self.name, self.name)}({settings})"

    def crop_to_multiple(self, high_res: Volume) -> Volume:
        size = high_res.grid.shape[:2]
        if not isinstance(self.scale, Integral) or not 1 <= self.scale <= min(size):
            raise SrzooError(
                f"The scale must be an integer from 1 to the image's size, {min(size)}, "
                f"not {self.scale}."
            )
        return high_res.crop([*(slice(n - n % self.scale) for n in size), slice(None)])

    def get_low_res_grid(self, grid: Grid) -> Grid:
        return grid.scale_in_plane(1 / self.scale)

    def make_operator(self, low_res_shape: tuple[int, ...]) -> LinearOperator:
        """Return the operator for batches whose measurement is the (height, width) given."""
        return KSpaceTruncation(self.scale)

    def interpolate(self, low_res: Array) -> Array:
        """Return a network's initial estimate for the batch `low_res`: its zero-filling."""
        return KSpaceTruncation(self.scale).pseudo_inverse(low_res)

    def restore(self, high_res: Array, low_res: Array) -> Array:
        """Make the batch `high_res` consistent with `low_res`, if that is a measurement."""
        return high_res

    def _degrade(self, voxels: np.ndarray, grid: Grid) -> np.ndarray:
        slices, is_signed = to_slices(voxels), bool(voxels.min() < 0)
        # A few slices at a time stay in cache, which is three times as fast as a volume at once.
        chunks = np.array_split(slices, min(len(slices), 1 + slices.size // 2**17))
        low_res = np.concatenate([self._degrade_slices(x.copy(), is_signed) for x in chunks])
        return np.moveaxis(low_res, 0, 2).reshape(*low_res.shape[1:], *voxels.shape[2:], order="F")

    def _degrade_slices(self, slices: np.ndarray, is_signed: bool) -> np.ndarray:
        operator = self.make_operator(tuple(n // self.scale for n in slices.shape[1:]))
        measured = operator.forward(slices)
        return np.abs(measured) if self.takes_magnitude and not is_signed else measured.real


class KSpace(InPlane):
    """A scanner's image with a smaller matrix."""

    name = "kspace"
    takes_magnitude = True

    def restore(self, high_res: Array, low_res: Array) -> Array:
        is_magnitude = low_res.min(axis=PLANE_AXES, keepdims=True) >= 0
        operator = self.make_operator(low_res.shape[1:3])
        return enforce_data_consistency(operator, high_res, low_res, is_magnitude)


@dataclass(frozen=True)
class Scanner(InPlane):
    """`kspace`, with the smaller matrix filtered before the magnitude is taken."""

    window: KSpaceFilter | FilterName = "partial"
    name = "scanner"
    takes_magnitude = True

    def __str__(self) -> str:
        return f"scanner ×{self.scale}, {self.window} window"

    @property
    def flags(self) -> dict[str, Any]:
        return {"scale": self.scale, "window": self.window}

    def make_operator(self, low_res_shape: tuple[int, ...]) -> Composition:
        kspace_filter = NAMED_FILTERS[self.window] if isinstance(self.window, str) else self.window
        gains = kspace_filter.get_gain_map(low_res_shape)
        return Composition(
            KSpaceTruncation(self.scale), KSpaceWeighting(gains, invert_gains(gains))
        )

    def apply_filter(self, measured: np.ndarray, is_signed: bool) -> np.ndarray:
        """Filter the complex (slices, height, width) `measured`; `is_signed` skips the modulus."""
        image = self.make_operator(measured.shape[1:]).second.forward(measured)
        return image.real if is_signed else np.abs(image)


class BicubicDownsampling(InPlane):
    """MATLAB's `imresize`."""

    name = "bd"

    def make_operator(self, low_res_shape: tuple[int, ...]) -> LinearOperator:
        return BicubicResize(self.scale)


class Truncation(InPlane):
    """The frequencies of `kspace` at full size, followed by `bd`."""

    name = "td"

    def make_operator(self, low_res_shape: tuple[int, ...]) -> LinearOperator:
        return Composition(KSpaceLowPass(self.scale), BicubicResize(self.scale))


IN_PLANE: dict[Degradation, type[InPlane]] = {
    cls.name: cls for cls in (KSpace, BicubicDownsampling, Truncation, Scanner)
}


@dataclass(frozen=True)
class ThickSlices(Acquisition):
    """Thick slices. Lengths are in mm, or for a raster image in pixels."""

    thickness: float = 4.0
    spacing: float = 5.0
    axis: int | None = None
    """The slice axis in the ground truth's file. By default the slices are axial."""
    profile: SliceProfile = "flat-top"
    name = "slices"
    baselines = ("spline",)
    metric_axes = (0, 1)
    is_through_plane = True
    scale = 2  # At any ratio, a network works on blocks of 2×2 voxels of the finer grid.

    def __str__(self) -> str:
        return f"{self.thickness:.3g} mm {self.profile} slices {self.spacing:.3g} mm apart"

    @property
    def flags(self) -> dict[str, Any]:
        lengths = {"slice_thickness": self.thickness, "slice_spacing": self.spacing}
        return lengths | {"axis": self.axis, "slice_profile": self.profile}

    @property
    def digest_key(self) -> str:
        lengths = f"thickness={self.thickness}, spacing={self.spacing}"
        profile = "" if self.profile == "gaussian" else f", slice_profile={self.profile!r}"
        return f"Slices({lengths}, axis={self.axis}{profile})"

    @property
    def sidecar_fields(self) -> dict[str, Any]:
        lengths = {"SliceThickness": self.thickness, "SpacingBetweenSlices": self.spacing}
        return lengths | {"MRAcquisitionType": "3D" if self.profile == "sinc" else "2D"}

    def crop_to_multiple(self, high_res: Volume) -> Volume:
        axis = _find_axial_axis(high_res, self.spacing) if self.axis is None else self.axis
        high_res = high_res.with_slice_axis(axis)
        size, length = high_res.grid.voxel_size[2], high_res.grid.shape[2]
        slice_count = math.floor(length * size / self.spacing + INDEX_TOLERANCE)
        if self.spacing <= size * (1 + INDEX_TOLERANCE) or slice_count < 2:
            raise SrzooError(
                f"Its axis {axis} has {length} voxels of {size:.3g} mm, which cannot be made into "
                f"{self}. Change --slice-spacing or --axis."
            )
        count = min(length, round(slice_count * self.spacing / size))
        # The same voxels are dropped in whichever direction the file stores them.
        direction = high_res.grid.affine[:3, 2]
        start = 0 if direction[np.abs(direction).argmax()] > 0 else length - count
        return high_res.crop(np.s_[:, :, start : start + count])

    def get_low_res_grid(self, grid: Grid) -> Grid:
        return grid.resize_axis(2, self.spacing)

    def get_slice_model(self, low_res_grid: Grid) -> ThickSlices:
        return self

    def make_operator(self, high_res_grid: Grid, slice_count: int) -> SliceSelection:
        """Return the operator for `slice_count` slices along the third axis of `high_res_grid`."""
        size, length = float(high_res_grid.voxel_size[2]), high_res_grid.shape[2]
        lengths = self.spacing / size, self.thickness / size
        return SliceGeometry(length, slice_count, *lengths, self.profile).make_operator()

    def _degrade(self, voxels: np.ndarray, grid: Grid) -> np.ndarray:
        return self.make_operator(grid, self.get_low_res_grid(grid).shape[2]).forward(voxels)


def _find_axial_axis(high_res: Volume, spacing: float) -> int:
    """Return the file axis nearest to head-to-foot among those fine enough to be a ground truth.

    So a single slice, or a stack that is thick already, is cut within its own slices.
    """
    grid = high_res.to_file_orientation().grid
    sizes, axes = grid.voxel_size, grid.get_fine_axes()
    if grid.in_mm:
        axes += [axis for axis in range(3) if grid.shape[axis] > 1 and 2 * sizes[axis] <= spacing]
    cosines = np.abs(grid.affine[:3, :3] / sizes) if grid.in_mm else np.eye(3)[::-1]
    return max(axes or [2], key=lambda axis: 2 * cosines[2, axis] + cosines[1, axis])


def require_degradation(name: object) -> None:
    """Raise unless `name` is a known degradation."""
    require_choice("degradation", name, [*IN_PLANE, "slices"])


def register_degradation(name: str, shrink: Callable[[np.ndarray, int], ArrayLike]) -> None:
    """Make `shrink(slice, scale)` the `--degradation` called `name` in this process.

    It takes a (height, width) ground truth in the scan's units, and must be deterministic.
    """
    if name in (*IN_PLANE, "slices"):
        raise SrzooError(f"There is a degradation named {name} already. Choose another name.")

    def degrade_slices(self: InPlane, slices: np.ndarray, is_signed: bool) -> np.ndarray:
        low_res = np.array([shrink(each, self.scale) for each in slices], np.float32)
        if low_res.shape[1:] != (expected := tuple(n // self.scale for n in slices.shape[1:])):
            raise SrzooError(f"The degradation {name} gave {low_res.shape[1:]}, not {expected}.")
        return low_res

    IN_PLANE[name] = type(name, (InPlane,), {"name": name, "_degrade_slices": degrade_slices})


def degrade(
    image: ArrayLike,
    scale: int = 2,
    kind: Degradation = "kspace",
    window: FilterName | None = None,
    slice_profile: SliceProfile | None = None,
) -> np.ndarray:
    """Return the low-resolution scan of `image` in float32. A pixel that covers a NaN is NaN.

    Args:
        image: (height, width, ...). Trailing voxels are dropped down to a multiple of `scale`.
        scale: The factor on the first two axes, or the slices' thickness and spacing in voxels.
        kind: `kspace`, `bd`, `td`, `scanner`, or `slices` along the third axis.
        window: The k-space filter of `scanner`. By default `partial`.
        slice_profile: The profile of `slices`. By default `flat-top`.
    """
    require_degradation(kind)
    voxels = to_float_voxels(image)
    windows = [None, *NAMED_FILTERS] if kind == "scanner" else [None]
    profiles = [None, *PROFILE_WEIGHTS] if kind == "slices" else [None]
    require_choice(f"window for {kind}", window, windows)
    require_choice(f"slice_profile for {kind}", slice_profile, profiles)
    slices = ThickSlices(scale, scale, 2, slice_profile or ThickSlices.profile)
    acquisition = IN_PLANE[kind](scale) if kind in IN_PLANE else slices
    acquisition = Scanner(scale, window) if window else acquisition
    high_res = acquisition.crop_to_multiple(Volume.from_array(voxels))
    low_res = acquisition.simulate_scan(high_res).voxels
    return low_res if voxels.ndim > 2 else low_res[..., 0]

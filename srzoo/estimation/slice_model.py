"""Inference of the thickness and the profile of a scan's slices."""

from srzoo.errors import SrzooError
from srzoo.io import Inferred, Scan, Sidecar
from srzoo.io.sidecars import is_positive_number
from srzoo.operators import SliceProfile

MAX_THICKNESS_RATIO = 8
"""In slice spacings. Scanners interpolate up to fourfold; much more is a slab, or another unit."""
ASSUMED_THICKNESS = 0.8
"""In slice spacings. An underestimate costs sharpness, and an overestimate adds bright rims."""


def infer_slice_model(
    scan: Scan, spacing: float, thickness: float | None = None, profile: SliceProfile | None = None
) -> tuple[Inferred[float], Inferred[SliceProfile]]:
    """Return the slice thickness in mm and the slice profile of `scan`.

    `spacing` is the distance between its slices in mm. A `thickness` in mm or a `profile` from the
    user overrides the sidecar, which overrides the defaults.
    """
    inferred_profile = (
        Inferred(profile, "as asked") if profile else infer_slice_profile(scan.sidecar())
    )
    if thickness is not None:
        inferred = Inferred(thickness, "as asked")
    elif declared := read_slice_thickness(scan.sidecar()):
        inferred = declared
    elif inferred_profile.value == "sinc":
        inferred = Inferred(spacing, "their spacing, as a 3D acquisition has no gaps")
    else:
        inferred = Inferred(ASSUMED_THICKNESS * spacing, f"assumed, {ASSUMED_THICKNESS} spacings")
    if inferred.value > MAX_THICKNESS_RATIO * spacing:
        raise SrzooError(
            f"{scan.name}: the slice thickness of {inferred.value:.3g} mm ({inferred.reason}) "
            f"exceeds {MAX_THICKNESS_RATIO} times the slice spacing of {spacing:.3g} mm. Pass the "
            "correct --slice-thickness."
        )
    return inferred, inferred_profile


def read_slice_thickness(sidecar: Sidecar) -> Inferred[float] | None:
    """Return the SliceThickness of `sidecar` in mm, or None if it has none."""
    if (value := sidecar.fields.get("SliceThickness")) in (None, "n/a"):
        return None
    source = sidecar.sources["SliceThickness"]
    if not is_positive_number(value):
        raise SrzooError(
            f"The SliceThickness in {source} is {value!r}, not a positive number of mm. Correct "
            "it, or give --slice-thickness."
        )
    return Inferred(float(value), f"from {source}")


def infer_slice_profile(sidecar: Sidecar) -> Inferred[SliceProfile]:
    """Return `sinc` if `sidecar` declares a 3D acquisition, and otherwise `flat-top`."""
    if str(sidecar.fields.get("MRAcquisitionType")).strip().upper() == "3D":
        return Inferred("sinc", f"a 3D acquisition, from {sidecar.sources['MRAcquisitionType']}")
    return Inferred("flat-top", "the default")

"""The flags of `srzoo upscale` and `degrade`. It imports no JAX, so that `--help` is fast."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from srzoo.datasets.options import DegradationOptions
from srzoo.errors import SrzooError
from srzoo.inference.options import Ensemble, UpscaleOptions
from srzoo.operators import SliceProfile
from srzoo.settings import Settings


@dataclass(frozen=True, kw_only=True)
class UpscaleSettings(Settings):
    checkpoint: str = "mri"
    """A run's directory, a weights file, a pretrained name or a baseline."""
    voxel_size: str | None = None
    """The output's, in mm: one size, three in the order of the file's axes, or iso for the input's
    finest. This is how thick slices become thin."""
    reference: tuple[Path, ...] = ()
    """Other scans of the same visit, of any contrast, plane and format. They are registered to the
    input, and supply detail across its slices."""
    like: Path | None = None
    """A scan of the same visit. The result is registered to it and gets its grid, at --voxel-size
    if that is given."""
    joint: bool = False
    """For a directory: each exam's scans are each other's references, and share one grid."""
    slice_thickness: float | None = None
    """The input's, in mm. By default from DICOM or a BIDS sidecar, or else 0.8 of the spacing."""
    slice_profile: SliceProfile | None = None
    """The input's. By default sinc if DICOM or a sidecar says 3D, or else flat-top."""
    scale: int | None = None
    """Without --voxel-size, the in-plane factor. By default the checkpoint's own."""
    axis: Literal[0, 1, 2] | None = None
    """The slice axis. By default from the header."""
    labels: Literal["auto", "yes", "no"] = "auto"
    """Whether the input is a mask or label map, which is resampled by nearest neighbour."""
    series: tuple[int, ...] = ()
    """The numbers of the DICOM series to convert. By default all."""
    ensemble: Ensemble | None = None
    """Average over eight flips and rotations (+), and for a photo model its inversion too (++)."""
    denoise: bool = False
    """Also remove noise. By default all that was measured stays, noise included."""
    keep_stripes: bool = False
    """Leave an alternating brightness of the slices as it is. By default it is divided out."""
    report: bool = False
    """Also write report.html and qc.csv, with flags, images and a self-check on hidden slices."""
    preview: bool = False
    """Also write a picture of the result beside a spline's, as NAME.preview.png."""
    error_map: bool = False
    """Also write the expected absolute error of each voxel, as NAME_error.nii.gz."""
    precision: Literal["float32", "bfloat16"] = "float32"
    """The type to compute in on a GPU. A CPU always takes float32, which is faster there."""
    overwrite: bool = False
    """Replace existing outputs. An input is never replaced."""

    def to_options(self) -> UpscaleOptions:
        """Return the flags that determine a result."""
        if self.voxel_size is not None and self.scale is not None:
            raise SrzooError("--scale and --voxel-size both set the output's size. Give one.")
        self._validate_exam_flags()
        labels = None if self.labels == "auto" else self.labels == "yes"
        return UpscaleOptions(
            self.voxel_size,
            self.slice_thickness,
            self.axis,
            labels,
            self.ensemble,
            self.denoise,
            self.slice_profile,
            self.keep_stripes,
        )

    def _validate_exam_flags(self) -> None:
        if self.like and self.scale is not None:
            raise SrzooError("--scale and --like both set the output's size. Give one.")
        if self.joint and (self.like or self.reference):
            raise SrzooError(
                "--joint chooses each exam's references and grid. Omit --reference and --like."
            )
        if self.joint and self.voxel_size is None:
            raise SrzooError(
                "--joint needs the size of the shared grid's voxels. Add --voxel-size."
            )
        for flag, value in {"--reference": self.reference, "--error-map": self.error_map}.items():
            if value and self.voxel_size is None and not self.like:
                raise SrzooError(
                    f"{flag} is for making slices thinner. Add --voxel-size or --like."
                )


@dataclass(frozen=True, kw_only=True)
class DegradeSettings(DegradationOptions):
    series: tuple[int, ...] = ()
    """The numbers of the DICOM series to convert. By default all."""
    overwrite: bool = False
    """Replace existing outputs. An input is never replaced."""

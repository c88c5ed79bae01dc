"""The data and degradation flags that training, evaluation and `srzoo degrade` share."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from srzoo.datasets.degradation import REFERENCE_TYPES, DegradationConfig, ReferenceType
from srzoo.errors import SrzooError
from srzoo.operators import (
    IN_PLANE,
    LUMA,
    PHOTO,
    PREPROCESSINGS,
    SCAN,
    Degradation,
    FilterName,
    ProtocolName,
    Scanner,
    SliceProfile,
    ThickSlices,
    require_degradation,
)
from srzoo.settings import Settings, format_flag, require_length
from srzoo.weights.model_card import ModelCard

_IMPLIED_DEGRADATIONS = {
    "window": "scanner",
    "slice_thickness": "slices",
    "slice_spacing": "slices",
    "slice_profile": "slices",
    "references": "slices",
}
"""The options that apply to one degradation only, and therefore select it."""


@dataclass(frozen=True, kw_only=True)
class DegradationOptions(Settings):
    """Options for simulating low-resolution images from the ground truth."""

    degradation: Degradation | None = None
    """slices, scanner, kspace, bd, td or a plugin's. By default the model's, or without a model
    kspace for scans and bd for photos."""
    scale: int | None = None
    """The in-plane scale factor. By default the model's, or 2. Not for --degradation slices."""
    window: FilterName | None = None
    """The k-space filter of --degradation scanner; by default partial. Training samples random
    filters, and validates on this one."""
    slice_thickness: float | None = None
    """The slice thickness of --degradation slices, in mm; by default --slice-spacing, or 4.
    Training samples random values, and validates on this one."""
    slice_spacing: float | None = None
    """The slice spacing of --degradation slices, in mm; by default --slice-thickness, or 5.
    Training samples random values, and validates on this one."""
    slice_profile: SliceProfile | None = None
    """The slice profile of --degradation slices. By default flat-top."""
    axis: Literal[0, 1, 2] | None = None
    """The slice axis. By default inferred from each header; simulated thick slices are axial."""
    protocol: ProtocolName | None = None
    """The preprocessing and metrics. By default scan; for colour images photo, or luma with a
    one-channel model."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.degradation is not None:
            require_degradation(self.degradation)
        require_length("slice_thickness", self.slice_thickness)
        require_length("slice_spacing", self.slice_spacing)
        for name, degradation in _IMPLIED_DEGRADATIONS.items():
            if getattr(self, name, None):
                if self.degradation not in (None, degradation):
                    raise SrzooError(
                        f"{format_flag(name)} needs --degradation {degradation}, not "
                        f"{self.degradation}."
                    )
                object.__setattr__(self, "degradation", degradation)

    def make_config(
        self, is_photo_dataset: bool, channels: int, model_card: ModelCard | None = None
    ) -> DegradationConfig:
        """Resolve these options for a model with `channels` input channels.

        Unset options come from `model_card`, or else from the defaults for photos (if
        `is_photo_dataset`) or for scans.
        """
        for_photos = PREPROCESSINGS.get(self.protocol or "") or (LUMA if channels == 1 else PHOTO)
        preprocessing = for_photos if is_photo_dataset else SCAN
        name = (
            self.degradation or (model_card and model_card.degradation) or preprocessing.degradation
        )
        if name in IN_PLANE:
            scale = (model_card.scale if model_card else 2) if self.scale is None else self.scale
            acquisition = Scanner(scale, self.window) if self.window else IN_PLANE[name](scale)
            return DegradationConfig(acquisition, preprocessing, channels)
        if is_photo_dataset or self.scale is not None:
            reason = (
                "is for scans, and the data is photos" if is_photo_dataset else "takes no --scale"
            )
            raise SrzooError(f"--degradation slices {reason}.")
        return DegradationConfig(
            ThickSlices(
                self.slice_thickness or self.slice_spacing or ThickSlices.thickness,
                self.slice_spacing or self.slice_thickness or ThickSlices.spacing,
                self.axis,
                self.slice_profile or ThickSlices.profile,
            ),
            preprocessing,
        )


@dataclass(frozen=True, kw_only=True)
class DataOptions(DegradationOptions):
    """The degradation options, and the options for reading `--data`."""

    references: tuple[ReferenceType, ...] = ()
    """For --degradation slices, what the model also gets: planes simulates stacks in the other
    planes, and contrasts takes the subject's other scans. Either or both."""
    low: Path | None = None
    """A directory of precomputed low-resolution files, named as their ground truths."""
    subject_pattern: str | None = None
    """A regular expression whose first group, or whole match, in a file's path is its subject."""
    ixi_source: Path | None = None
    """A local IXI archive or unpacked directory, to use instead of the download."""
    data_dir: Path | None = None
    """The directory of prepared IXI and DIV2K data. By default TFDS's, ~/tensorflow_datasets."""

    def __post_init__(self) -> None:
        super().__post_init__()
        # Runs and results compare this field, so its order and its duplicates must not count.
        references = tuple(name for name in REFERENCE_TYPES if name in self.references)
        object.__setattr__(self, "references", references)

    def make_config(
        self, is_photo_dataset: bool, channels: int, model_card: ModelCard | None = None
    ) -> DegradationConfig:
        config = super().make_config(is_photo_dataset, channels, model_card)
        return replace(config, references=self.references)

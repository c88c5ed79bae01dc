"""The metadata that is stored with every set of weights."""

import json
from dataclasses import asdict, dataclass, field
from typing import Any

from srzoo.errors import SrzooError
from srzoo.operators import LUMA, PHOTO, SCAN, Degradation, Normalisation, Preprocessing
from srzoo.weights.migrations import FORMAT_VERSION, migrate_card


@dataclass(frozen=True)
class ModelCard:
    """Everything needed to use a set of weights. It holds no path, name or private identifier.

    The field names are the stored JSON keys, so renaming one requires a migration.
    """

    architecture: str
    fields: dict[str, Any]
    """The constructor arguments of the architecture."""
    scale: int
    degradation: Degradation | None = None
    """The degradation that it was trained to invert. None for a baseline."""
    normalisation: Normalisation = "percentile-99"
    recipe: dict[str, Any] = field(default_factory=dict)
    step: int = 0
    validation_psnr: float | None = None
    bicubic_psnr: float | None = None
    """The PSNR of bicubic interpolation on the same validation cases, in dB."""
    spline_psnr: float | None = None
    """That of spline interpolation, which is the baseline for the `slices` degradation."""
    voxel_sizes: list[float] = field(default_factory=list)
    """The in-plane spacings of the ground-truth training images, in mm."""
    split_seed: int = 0
    ixi_subjects: list[int] = field(default_factory=list, repr=False)
    fingerprints: list[str] = field(default_factory=list, repr=False)
    """Digests of the voxels of the training cases."""
    split: dict[str, list[list[str]]] = field(default_factory=dict, repr=False)
    """The subjects of each split of its run, each as the fingerprints of its cases."""
    format: int = FORMAT_VERSION

    @property
    def preprocessing(self) -> Preprocessing:
        """The preprocessing of the images that the weights are for."""
        return {"percentile-99": SCAN, "unit": LUMA}.get(self.normalisation, PHOTO)

    @property
    def baseline_psnr(self) -> float | None:
        """The validation PSNR of the interpolation baseline, in dB."""
        return self.spline_psnr if self.bicubic_psnr is None else self.bicubic_psnr

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)

    def to_json(self) -> str:
        return json.dumps(self.to_dict())

    @classmethod
    def from_dict(cls, serialized: object, origin: object) -> ModelCard:
        """Parse the `serialized` card of any released format. Errors name the file `origin`."""
        try:
            return cls(**migrate_card(serialized, origin))
        except TypeError as error:
            raise SrzooError(f"The model card in {origin} is damaged: {error}.") from error

"""The configuration by which a case becomes a pair of a low-resolution image and a ground truth."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from srzoo.datasets.case import CaseData
from srzoo.errors import SrzooError
from srzoo.geometry import Volume, format_shape
from srzoo.operators import MIN_PLANE_SIZE, SCAN, Acquisition, KSpace, Preprocessing

ReferenceType = Literal["planes", "contrasts"]
REFERENCE_TYPES: tuple[ReferenceType, ...] = ("planes", "contrasts")


@dataclass(frozen=True)
class DegradationConfig:
    """The simulated acquisition and the preprocessing that are applied to a dataset."""

    acquisition: Acquisition = KSpace()  # noqa: RUF009
    preprocessing: Preprocessing = SCAN
    channels: int = 1
    """The number of slices that the model takes at once."""
    references: tuple[ReferenceType, ...] = ()
    """The types of reference scan with which a model that takes any is scored."""

    def make_pair(self, case_data: CaseData) -> tuple[Volume, Volume]:
        """Return (low-resolution image, ground truth) of `case_data`, with one field of view."""
        return self.preprocessing.make_pair(
            self.acquisition, case_data.ground_truth, case_data.low_res
        )

    def get_validation_error(self, ground_truth: Volume) -> str | None:
        """Return the reason why `ground_truth` cannot be scored, or None if it can."""
        try:
            shape = self.acquisition.crop_to_multiple(ground_truth).grid.shape
        except SrzooError as error:
            return str(error)
        plane = max((np.delete(shape, axis) for axis in self.acquisition.metric_axes), key=min)
        if min(plane) - 2 * self.preprocessing.get_border(self.acquisition.scale) < MIN_PLANE_SIZE:
            return (
                f"Its planes are {format_shape(plane)}, too small for SSIM's "
                f"{MIN_PLANE_SIZE}×{MIN_PLANE_SIZE} kernel. Remove it, or check --axis."
            )
        return None

"""Bicubic downsampling as a linear operator."""

import numpy as np

from srzoo.geometry import (
    Array,
    apply_matrix,
    downsample_bicubic,
    upsample_bicubic,
)
from srzoo.operators.base import ScaleOperator


class BicubicResize(ScaleOperator):
    """MATLAB's `imresize` by 1 / `scale` on `axes`. Its estimate is bicubic interpolation."""

    def forward(self, image: Array) -> Array:
        return downsample_bicubic(image, self.scale, self.axes)

    def adjoint(self, measurement: Array) -> Array:
        for axis in self.axes:
            identity = np.eye(measurement.shape[axis] * self.scale, dtype=np.float32)
            transpose = downsample_bicubic(identity, self.scale, (1,))
            measurement = apply_matrix(transpose, measurement, axis)
        return measurement

    def pseudo_inverse(self, measurement: Array) -> Array:
        return upsample_bicubic(measurement, self.scale, self.axes)

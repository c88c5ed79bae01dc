"""Rigid motion in world space."""

from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike


class RigidTransform(NamedTuple):
    """A rotation about `centre`, followed by a translation. Coordinates are RAS, in mm."""

    rotation_vector: ArrayLike = (0, 0, 0)
    """The rotation's axis, scaled by its angle in degrees."""
    translation: ArrayLike = (0, 0, 0)
    centre: ArrayLike = (0, 0, 0)

    @property
    def angle(self) -> float:
        """The rotation, in degrees."""
        return float(np.linalg.norm(self.rotation_vector))

    @property
    def distance(self) -> float:
        """How far `centre` moves, in mm."""
        return float(np.linalg.norm(self.translation))

    @property
    def inverse(self) -> RigidTransform:
        """The motion that reverses this one."""
        centre = np.add(self.centre, self.translation)
        return RigidTransform(
            np.negative(self.rotation_vector), np.negative(self.translation), centre
        )

    def __str__(self) -> str:
        return f"{self.distance:.1f} mm and {self.angle:.1f}°"

    @property
    def matrix(self) -> np.ndarray:
        """The (4, 4) affine from a point to its moved position."""
        from scipy.spatial.transform import Rotation  # Slow to import.

        rotation = Rotation.from_rotvec(self.rotation_vector, degrees=True).as_matrix()
        offset = np.add(self.centre, self.translation) - rotation @ self.centre
        return np.vstack([np.column_stack([rotation, offset]), [0, 0, 0, 1]])

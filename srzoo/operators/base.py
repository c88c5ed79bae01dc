"""The interface of linear forward models, and their composition."""

import functools
import threading
from abc import ABC, abstractmethod
from dataclasses import dataclass, field

from srzoo.geometry import PLANE_AXES, Array, Axes

STATIC = {"static": True}
"""The metadata of an operator's field that JAX does not trace."""

_registration_lock = threading.Lock()


@functools.cache
def _register_pytree(cls: type) -> None:
    import jax  # Not at module level, since `--help` imports the operators' names.

    jax.tree_util.register_dataclass(cls)


@dataclass(frozen=True, eq=False)
class LinearOperator(ABC):
    """A linear map from an image to a measurement, on NumPy or JAX arrays. It is a pytree."""

    def __post_init__(self) -> None:
        with _registration_lock:
            _register_pytree(type(self))

    @abstractmethod
    def forward(self, image: Array) -> Array:
        """Return the measurement of `image`."""

    @abstractmethod
    def adjoint(self, measurement: Array, /) -> Array:
        """Apply the conjugate transpose of `forward` to `measurement`."""

    @abstractmethod
    def pseudo_inverse(self, measurement: Array, /) -> Array:
        """Return a regularised linear estimate of the image that gave `measurement`."""


@dataclass(frozen=True, eq=False)
class ScaleOperator(LinearOperator):
    """An operator that lowers the resolution on `axes` by the integer factor `scale`."""

    scale: int = field(metadata=STATIC)
    axes: Axes = field(default=PLANE_AXES, metadata=STATIC)


@dataclass(frozen=True, eq=False)
class Composition(LinearOperator):
    """The operator `first`, followed by `second`."""

    first: LinearOperator
    second: LinearOperator

    def forward(self, image: Array) -> Array:
        return self.second.forward(self.first.forward(image))

    def adjoint(self, measurement: Array) -> Array:
        return self.first.adjoint(self.second.adjoint(measurement))

    def pseudo_inverse(self, measurement: Array) -> Array:
        return self.first.pseudo_inverse(self.second.pseudo_inverse(measurement))

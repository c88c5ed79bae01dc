"""A scanner's k-space filter: partial sampling, cut corners and a tapered periphery."""

import math
from dataclasses import dataclass
from typing import Literal, Self

import numpy as np
from numpy.typing import ArrayLike

FilterName = Literal["partial", "zip", "tapered"]

MIN_POWER = 0.05
"""The squared gain below which a frequency is too attenuated to be inverted."""


def compute_gains(
    u: ArrayLike,
    v: ArrayLike,
    edges: ArrayLike,
    radius: ArrayLike,
    width: ArrayLike,
    taper: ArrayLike,
) -> np.ndarray:
    """Return the gains at frequencies `u` and `v`, for one filter or broadcast over many.

    `edges`, `radius`, `width` and `taper` are `KSpaceFilter`'s. `edges` has the two axes first.
    """

    def evaluate_cutoff(limit: ArrayLike, frequency: ArrayLike) -> np.ndarray:
        return 1 + np.tanh(np.subtract(limit, frequency) / width / 2)  # Twice the logistic.

    gains = evaluate_cutoff(radius, np.hypot(u, v)) / evaluate_cutoff(radius, 0)
    for edge, frequency in zip(np.asarray(edges), (u, v), strict=True):
        tapered = 1 - taper * np.sin(np.pi / 2 * np.asarray(frequency)) ** 2
        gains = gains * tapered * evaluate_cutoff(edge, frequency) / evaluate_cutoff(edge, 0)
    return gains


@dataclass(frozen=True)
class KSpaceFilter:
    """Frequencies run from 0 at the centre of k-space to 1 at the Nyquist limit of each axis."""

    edges: tuple[float, float] = (math.inf, math.inf)
    """The half-gain frequency along each axis."""
    radius: float = math.inf
    """The half-gain frequency in any direction."""
    width: float = 0.03
    """The transition width of those cutoffs."""
    taper: float = 0.0
    """The fraction that is lost at the limit of each axis, gradually from the centre on."""
    confidence: float = 1.0
    """Of an estimate: from 0 to 1, the evidence for any filter against full sampling."""

    @classmethod
    def sample(cls, rng: np.random.Generator) -> Self:
        """Draw a clinical filter from `rng`: mostly 65 to 100% sampled, sometimes half."""

        def sample_cutoff(probability: float, low: float, high: float) -> float:
            return rng.uniform(low, high) if rng.random() < probability else math.inf

        width = math.exp(rng.uniform(math.log(0.01), math.log(0.06)))
        if (category := rng.random()) < 0.2:
            radius = sample_cutoff(0.3, 0.9, 1.4)
            return cls(radius=radius, width=width, taper=rng.uniform(0.3, 0.85))
        taper = rng.uniform(0, 0.6) if rng.random() < 0.3 else 0
        if category < 0.5:
            edges = (sample_cutoff(0.3, 0.4, 0.7), sample_cutoff(0.3, 0.4, 0.7))
            return cls(edges, rng.uniform(0.42, 0.7), width, taper)
        edges = (sample_cutoff(0.8, 0.55, 1), sample_cutoff(0.8, 0.55, 1))
        return cls(edges, sample_cutoff(0.8, 0.75, 1.2), width, taper)

    @property
    def sampled_fractions(self) -> tuple[float, float]:
        """The fraction of each axis that was measured."""
        return min(self.edges[0], self.radius, 1), min(self.edges[1], self.radius, 1)

    def get_gains(self, u: ArrayLike, v: ArrayLike) -> np.ndarray:
        """Return the gains at the frequencies `u` and `v`, which broadcast."""
        return compute_gains(u, v, self.edges, self.radius, self.width, self.taper)

    def get_gain_map(self, shape: tuple[int, ...]) -> np.ndarray:
        """Return the gains for a (height, width) `shape`, in the order of `numpy.fft`."""
        u, v = np.ix_(*(2 * np.abs(np.fft.fftfreq(length)) for length in shape))
        return self.get_gains(u, v).astype(np.float32)


def invert_gains(gains: np.ndarray, noise_power: ArrayLike = 0) -> np.ndarray:
    """Return the Wiener inverse of `gains`. Without `noise_power`, it is 1 for a gain of 1."""
    return gains / (gains**2 + MIN_POWER * (1 - gains**2) + noise_power)


NAMED_FILTERS: dict[FilterName, KSpaceFilter] = {
    "partial": KSpaceFilter((0.7, 0.9), radius=1, width=0.03),
    "zip": KSpaceFilter(radius=0.5, width=0.02),
    "tapered": KSpaceFilter(taper=0.7),
}

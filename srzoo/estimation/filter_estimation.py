"""Estimation of a scan's k-space filter from its power spectrum.

The power of anatomy falls smoothly with frequency, and similarly in all scans. The estimate is the
filter that, divided out, leaves the spectrum with the highest probability under that prior. The
constants were chosen on training scans under known filters.
"""

import functools
import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from srzoo.geometry.arrays import make_gaussian_matrix
from srzoo.operators import KSpaceFilter, compute_gains
from srzoo.operators.kspace import KSpaceWeighting
from srzoo.operators.kspace_filter import invert_gains

BIN_COUNT = 24
"""The frequency bins per axis. A slice with fewer pixels is too small for an estimate."""


@functools.cache
def _get_bin_frequencies(bin_count: int) -> tuple[np.ndarray, ...]:
    return np.ix_(*[((np.arange(bin_count) + 0.5) / bin_count).astype(np.float32)] * 2)


_U, _V = _get_bin_frequencies(BIN_COUNT)
_INFORMATIVE_BINS = np.hypot(_U, _V) > 0.15  # The centre depends on the head's shape alone.

# The Gaussian prior on the coefficients of the log power, in the basis of `_SpectrumPrior`.
_COEFFICIENT_MEAN = np.array([0, -2.7, -0.3, 0.15, -0.1, -0.1])
_COEFFICIENT_STD = np.array([100, 0.5, 0.4, 0.4, 0.4, 0.25])
_BIN_STD = 1.5
"""The noise in one bin's log power. It is set high because neighbouring bins are correlated."""
_COMPONENT_PENALTY = 4.0
"""The cost of each cutoff or taper that a filter has."""
_EVIDENCE_RANGE = (-4, 6)
"""How much less a filter costs than full sampling, at a confidence of 0 and of 1."""
_MIN_ATTENUATION = 0.05
"""The mean attenuation below which a filter's confidence falls, to 0 for full sampling."""
_GAIN_SIGMA = 0.02
"""The fraction of each frequency axis over which measured gains are averaged."""
_RESIDUAL_RANGE = (0.3, 0.6)
"""The fraction of a prediction's difference that the gains leave in a clean and a noisy scan."""
_MAX_NOISE_POWER = 20
"""The noise term of the Wiener inverse in a noisy scan, at the Nyquist limit."""


class _Candidate(NamedTuple):
    """The parameters of a filter, or an array of each for many filters."""

    row_edge: Any = math.inf
    column_edge: Any = math.inf
    radius: Any = math.inf
    width: Any = 0.045
    taper: Any = 0.0
    leakage: Any = 0.01
    """The fraction of the power that appears in the stopband, since a scan is a magnitude."""

    def get_gains(self, bin_count: int) -> np.ndarray:
        u, v = _get_bin_frequencies(bin_count)
        return compute_gains(u, v, self[:2], self.radius, self.width, self.taper)

    def to_filter(self, confidence: float) -> KSpaceFilter:
        row_edge, column_edge, radius, width, taper, _ = (round(float(x), 4) for x in self)
        return KSpaceFilter((row_edge, column_edge), radius, width, taper, confidence)


_EDGE_VALUES = (*np.arange(0.2, 1.01, 0.0125), math.inf)
_SEARCH_VALUES = {
    "leakage": (1e-4, 3e-4, 1e-3, 3e-3, 1e-2, 3e-2),
    "taper": tuple(np.arange(0, 0.91, 0.025)),
    "width": (0.01, 0.015, 0.02, 0.03, 0.045, 0.06),
    "radius": (*np.arange(0.2, 1.3, 0.0125), math.inf),
    "column_edge": _EDGE_VALUES,
    "row_edge": _EDGE_VALUES,
}
_UNFILTERED_CANDIDATES = [_Candidate(), _Candidate(taper=0.25)]
_FILTERED_CANDIDATES = [
    *(_Candidate(taper=taper) for taper in (0.5, 0.7)),
    *(
        _Candidate(**{name: cutoff})
        for name in ("row_edge", "column_edge", "radius")
        for cutoff in (0.5, 0.8, 0.95)
    ),
    _Candidate(radius=1.15),
]


class _SpectrumPrior:
    """The distribution of the log power of anatomy in the frequency bins of the boolean `mask`."""

    def __init__(self, mask: np.ndarray) -> None:
        radius = np.hypot(_U, _V, dtype=float)
        log_radius = np.log(radius / 0.6)
        cosine, sine = (_U**2 - _V**2) / radius**2, 2 * _U * _V / radius**2  # Of twice the angle.
        terms = [log_radius**0, log_radius, log_radius**2, cosine, cosine * log_radius, sine**2]
        basis = np.stack(terms, -1)[mask]
        precision = basis.T @ basis + np.diag((_BIN_STD / _COEFFICIENT_STD) ** 2)
        self.mask, self.mean = mask, basis @ _COEFFICIENT_MEAN
        # Of the squared norm of a residual x, smooth variation explains |x @ projection|².
        self.projection = basis @ np.linalg.cholesky(np.linalg.inv(precision))

    def compute_costs(self, power: np.ndarray, candidates: _Candidate) -> np.ndarray:
        """Return the penalised misfit of the binned `power` under each of `candidates`."""
        power_gains = np.square(candidates.get_gains(BIN_COUNT)) + candidates.leakage
        log_power = np.log(power[self.mask] / power[self.mask].mean())
        residual = log_power - self.mean - np.log(power_gains[:, self.mask])
        misfit = np.square(residual).sum(axis=1) - np.square(residual @ self.projection).sum(axis=1)
        component_counts = np.isfinite(candidates[:3]).sum(axis=0) + (candidates.taper > 0)
        return misfit / _BIN_STD**2 + _COMPONENT_PENALTY * component_counts.ravel()


_FULL_PRIOR = _SpectrumPrior(_INFORMATIVE_BINS)

type _CostFunction = Callable[[_Candidate], np.ndarray]


def _select_best(compute_costs: _CostFunction, candidates: Sequence[_Candidate]) -> _Candidate:
    return candidates[int(compute_costs(_stack_candidates(candidates)).argmin())]


def _stack_candidates(candidates: Sequence[_Candidate]) -> _Candidate:
    return _Candidate(*np.array(candidates, np.float32).T[..., None, None])


def _descend_coordinates(
    compute_costs: _CostFunction, best: _Candidate, names: Iterable[str]
) -> _Candidate:
    """Return `best` after optimising each of the parameters `names` in turn."""
    for name in names:
        variants = (best._replace(**{name: value}) for value in _SEARCH_VALUES[name])
        best = _select_best(compute_costs, [best, *variants])
    return best


def _average_in_bins(spectra: np.ndarray, bin_count: int) -> np.ndarray:
    """Return the means of `spectra`, (slices, height, width), as (bin_count, bin_count)."""
    means = spectra.mean(axis=0, dtype=float)
    for axis, length in enumerate(means.shape):
        starts = -(-np.arange(bin_count) * length // bin_count)
        counts = np.expand_dims(np.diff(starts, append=length), 1 - axis)
        means = np.add.reduceat(means, starts, axis) / counts
    return means


def _compute_dct(slices: np.ndarray) -> np.ndarray:
    """Return the 2D DCT-II of `slices`. Unlike the DFT, it sees no discontinuity at the border."""
    for _ in range(2):
        length = slices.shape[2]
        spectrum = np.fft.rfft(np.concatenate([slices, slices[..., ::-1]], 2), norm="forward")
        shift = np.exp(-0.5j * np.pi * np.arange(length) / length).astype(spectrum.dtype)
        slices = (spectrum[..., :length] * shift).real.swapaxes(1, 2)
    return slices


def _sample_slices(volume: np.ndarray) -> np.ndarray:
    """Return up to 16 evenly spaced slices of (height, width, slices), with the slices first."""
    step = -(-volume.shape[2] // 16)
    return np.moveaxis(volume[..., (volume.shape[2] - 1) % step // 2 :: step], 2, 0)


def estimate_kspace_filter(volume: np.ndarray) -> KSpaceFilter | None:
    """Return the filter of `volume`, (height, width, slices), or None if it is fully sampled."""
    if min(volume.shape[:2]) < BIN_COUNT:
        return None
    # More than the central 512×512 pixels would not improve the estimate.
    centre = (slice(max(0, size // 2 - 256), size // 2 + 256) for size in volume.shape[:2])
    slices = _sample_slices(volume[*centre])
    slices = slices / (np.ptp(slices) or 1)
    power = _average_in_bins(np.square(_compute_dct(slices)), BIN_COUNT)
    return fit_power_spectrum(power) if power.min() > 0 else None


def fit_power_spectrum(power: np.ndarray) -> KSpaceFilter | None:
    """Return the filter that best explains `power`, (BIN_COUNT, BIN_COUNT), if there may be one.

    Its confidence is continuous in `power`.
    """
    compute_costs = functools.partial(_FULL_PRIOR.compute_costs, power)
    unfiltered_cost, filtered_cost = (
        compute_costs(_stack_candidates(candidates)).min()
        for candidates in (_UNFILTERED_CANDIDATES, _FILTERED_CANDIDATES)
    )
    if not (
        confidence := float(np.interp(unfiltered_cost - filtered_cost, _EVIDENCE_RANGE, (0, 1)))
    ):
        return None
    # The three cutoffs can substitute for each other, so a coarse grid search sets them jointly.
    edges, radii = (0.35, 0.5, 0.65, 0.8, math.inf), (0.35, 0.5, 0.65, 0.8, 1, 1.15, math.inf)
    coarse = [_Candidate(*x) for x in itertools.product(edges, edges, radii, [0.045], [0, 0.6])]
    best = _select_best(compute_costs, coarse)
    best = _descend_coordinates(compute_costs, best, [*_SEARCH_VALUES] * 2)
    # Leakage into the stopband decays like a taper, so the taper is refitted on the passband.
    passband = _INFORMATIVE_BINS & (best._replace(taper=0).get_gains(BIN_COUNT) > 0.8)
    if passband.any():
        compute_costs = functools.partial(_SpectrumPrior(passband).compute_costs, power)
        best = _descend_coordinates(compute_costs, best, ["taper"])
    confidence *= min(1, float(1 - best.get_gains(BIN_COUNT).mean()) / _MIN_ATTENUATION)
    return best.to_filter(confidence) if confidence > 0 else None


def fit_kspace_weighting(
    sharp: np.ndarray, low_res: np.ndarray, shows_noise: bool
) -> KSpaceWeighting:
    """Return the gains that map `sharp` to `low_res`, both (height, width, slices), by regression.

    A network sees the ringing at every edge, so its prediction, downsampled to `sharp`, determines
    the gains better than the power spectrum alone. They are continuous in both images. If what they
    leave unexplained `shows_noise`, their inverse is damped at high frequencies.
    """
    source, target = (_compute_dct(_sample_slices(volume)) for volume in (sharp, low_res))
    shape = low_res.shape[:2]
    radius = np.hypot(*np.ix_(*(np.arange(length) / length for length in shape)))
    rows, columns = (make_gaussian_matrix(length, _GAIN_SIGMA * length) for length in shape)
    whitening = radius**3 + 1e-4  # Lest the lowest frequency dominate each average.
    power, cross_power = (
        rows @ ((source * x).mean(0) * whitening) @ columns.T for x in (source, target)
    )
    gains = np.clip(cross_power / (power + 1e-30), 0, 1)
    residual, total = (np.square(x - target).sum() for x in (source * gains, source))
    noise_level = np.interp(math.sqrt(residual / (total + 1e-30)), _RESIDUAL_RANGE, (0, 1))
    inverse_gains = invert_gains(gains, shows_noise * noise_level * _MAX_NOISE_POWER * radius**2)
    # The frequency of DFT index k is that of DCT index 2k.
    order = np.ix_(
        *(np.minimum(2 * np.minimum(np.arange(n), n - np.arange(n)), n - 1) for n in shape)
    )
    return KSpaceWeighting(gains[order].astype(np.float32), inverse_gains[order].astype(np.float32))

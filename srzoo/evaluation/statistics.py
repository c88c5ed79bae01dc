"""Confidence intervals and tests over subjects, since one subject's cases are not independent."""

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Comparison:
    """A two-sided, paired Wilcoxon signed-rank test. The field names are keys in `results.json`."""

    metric: str
    first: str
    second: str
    difference: float
    """The mean of the method `second` minus that of the method `first`."""
    p: float
    p_holm: float
    """`p`, corrected for all pairs of methods under this metric."""


def compute_margin_of_error(values: Sequence[float]) -> float | None:
    """Return the half-width of Student's 95% interval of the mean of `values`; None for one."""
    from scipy.special import stdtrit

    if len(values) < 2:
        return None
    return float(stdtrit(len(values) - 1, 0.975) * np.std(values, ddof=1) / np.sqrt(len(values)))


def apply_holm_correction(p_values: Sequence[float]) -> list[float]:
    """Return `p_values` after Holm's step-down correction, in the same order."""
    order = np.argsort(p_values)
    corrected = np.maximum.accumulate(np.take(p_values, order) * np.arange(len(order), 0, -1))
    return np.minimum(corrected, 1)[np.argsort(order)].tolist()


def get_min_subject_count(method_count: int) -> int:
    """Return the fewest subjects that allow a corrected p below 0.05 among `method_count` methods.

    With n subjects, the minimum p of one test is 2 / 2^n.
    """
    pair_count = max(1, math.comb(method_count, 2))
    return next(n for n in itertools.count(1) if pair_count * 2 / 2**n < 0.05)


def compare_methods(metric: str, values: Mapping[str, Sequence[float]]) -> list[Comparison]:
    """Test every pair of methods. `values` has each method's `metric`, in one order of subjects."""
    pairs = list(itertools.combinations(values, 2))
    differences = [np.subtract(values[second], values[first]) for first, second in pairs]
    if not pairs or len(differences[0]) < 2:
        return []
    from scipy.stats import wilcoxon  # Slow to import.

    p_values = [float(wilcoxon(paired).pvalue) if paired.any() else 1.0 for paired in differences]
    tests = zip(pairs, differences, p_values, apply_holm_correction(p_values), strict=True)
    return [
        Comparison(metric, *pair, float(paired.mean()), p, p_holm)
        for pair, paired, p, p_holm in tests
    ]

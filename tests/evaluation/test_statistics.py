"""Confidence intervals and paired tests."""

import numpy as np
import pytest
from scipy import stats

from srzoo.evaluation.statistics import (
    apply_holm_correction,
    compare_methods,
    compute_margin_of_error,
)


def test_compute_margin_of_error_matches_scipy_t_interval():
    values = [30.1, 31.4, 29.8, 33.0]
    lower, upper = stats.t.interval(0.95, 3, np.mean(values), stats.sem(values))
    assert compute_margin_of_error(values) == pytest.approx((upper - lower) / 2)
    assert compute_margin_of_error(values[:1]) is None


def test_apply_holm_correction_steps_down_and_preserves_order():
    corrected = apply_holm_correction([0.01, 0.04, 0.03, 0.005])
    assert corrected == pytest.approx([0.03, 0.06, 0.06, 0.02])
    assert apply_holm_correction([0.6, 0.9]) == [1, 1]


def test_compare_methods_gives_exact_p_for_six_positive_differences():
    baseline = np.arange(6.0)
    values = {"a": baseline, "b": 2 * baseline + 1, "c": baseline}
    improved, identical, _ = compare_methods("psnr", values)
    assert improved.second == "b"
    assert improved.difference == 3.5
    assert improved.p == 2 / 64
    assert improved.p_holm == 6 / 64
    assert identical.p == 1

"""The cohort's distributions, as the coordinates of box plots with a point for each scan."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from srzoo.batch.report.table import Row


class Metric(NamedTuple):
    """A number that the page plots and tabulates for each scan."""

    title: str
    unit: str
    get_value: Callable[[Row], float | None]
    number_format: str = "{:.1f}"


def _get_reference_gain(row: Row) -> float | None:
    gain = row.get("holdout_gain_with_references_db")
    return None if gain is None else round(gain - row["holdout_gain_without_references_db"], 2)


def _get_largest_motion(row: Row) -> float | None:
    motions = [*row.get("reference_motions_mm", []), row.get("like_motion_mm")]
    return max((motion for motion in motions if motion is not None), default=None)


def _get_stripe_percentage(row: Row) -> float | None:
    return None if (strength := row.get("stripe_strength")) is None else 100 * strength


METRICS = (
    Metric("Self-check gain", "dB", lambda row: row.get("holdout_gain_db"), "{:+.2f}"),
    Metric("Gain from references", "dB", _get_reference_gain, "{:+.2f}"),
    Metric("Slice spacing", "mm", lambda row: row.get("slice_spacing_mm")),
    Metric("Slice thickness", "mm", lambda row: row.get("slice_thickness_mm")),
    Metric("Largest motion", "mm", _get_largest_motion),
    Metric("Stripes", "%", _get_stripe_percentage),
)


class Distribution(NamedTuple):
    """One plot. Positions are percentages of its axis, which includes zero."""

    metric: Metric
    median: float
    quartile_positions: list[float]
    ticks: list[tuple[float, float]]
    """Each value with its position."""
    points: list[tuple[int, float, float, float]]
    """Each scan's row index, value, position, and jitter from -1 to 1."""


def compute_distributions(rows: Sequence[Row]) -> Iterator[Distribution]:
    """Yield the distribution of each of `METRICS` that any of `rows` has."""
    for metric in METRICS:
        values = {i: x for i, x in enumerate(map(metric.get_value, rows)) if x is not None}
        if values:
            yield _compute_distribution(metric, values)


def _compute_distribution(metric: Metric, values: dict[int, float]) -> Distribution:
    low, high = min(0, *values.values()), max(0.1, *values.values())
    steps = np.multiply([1, 2, 5, 10], 10 ** np.floor(np.log10((high - low) / 5)))
    step = steps[steps >= (high - low) / 5][0]
    ticks = (step * np.arange(np.floor(low / step), np.ceil(high / step) + 1)).round(6).tolist()

    def get_position(value: float) -> float:
        return round(100 * (value - ticks[0]) / (ticks[-1] - ticks[0]), 1)

    quartiles = np.percentile(list(values.values()), [25, 50, 75]).tolist()
    jitters = np.random.default_rng(0).uniform(-1, 1, len(values)).round(2).tolist()
    return Distribution(
        metric,
        quartiles[1],
        [*map(get_position, quartiles)],
        [(tick, get_position(tick)) for tick in ticks],
        [(i, x, get_position(x), y) for (i, x), y in zip(values.items(), jitters, strict=True)],
    )

"""Scoring of every method on the same cases."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from srzoo.datasets.case import Case
from srzoo.datasets.degradation import DegradationConfig
from srzoo.errors import SrzooError
from srzoo.evaluation.methods import EvaluationSample, Method, ModelMethod
from srzoo.evaluation.metrics import (
    SSIM_KERNEL_SIZE,
    Metric,
    compute_foreground_mask,
    hfen,
    nrmse,
    psnr,
    ssim,
)
from srzoo.evaluation.references import ReferenceCache, is_within_slice
from srzoo.geometry import Volume, get_slices_last_order, resample
from srzoo.io.figures import get_display_image, orient_for_display
from srzoo.operators import Acquisition, Preprocessing, ThickSlices, compute_luma, round_to_bytes
from srzoo.parallel import get_core_count, map_threaded

MAX_PREVIEW_SIZE = 576
"""The maximum size of a preview along each axis, in pixels of the ground truth."""


@dataclass(frozen=True)
class Score:
    """The metrics of one method on one case. The field names are the columns of `cases.csv`."""

    method: str
    case: str
    subject: str
    psnr: float
    ssim: float
    nrmse: float
    hfen: float


@dataclass(frozen=True)
class CaseResult:
    """One case's scores, and 2D previews of its predictions, its input and its ground truth."""

    scores: list[Score]
    previews: dict[str, np.ndarray]
    """By method name."""
    low_res: np.ndarray
    ground_truth: np.ndarray
    pixel_size: tuple[float, float] | None
    """In mm, of the preview of the ground truth."""
    has_references: bool = False
    """Whether any method got a reference."""
    is_within_slice: bool = False
    """Whether thick slices were simulated within the ground truth's own slices."""


@dataclass(frozen=True)
class MetricSuite:
    """The rules by which a `--protocol` computes all metrics of one case."""

    preprocessing: Preprocessing
    acquisition: Acquisition

    def score(
        self, prediction: np.ndarray, ground_truth: np.ndarray, mask: np.ndarray | None = None
    ) -> dict[Metric, float]:
        """Score `prediction` against `ground_truth` inside `mask`.

        All are (height, width, slices, ...), or for a photo (height, width, channels) with a `mask`
        of one channel. A photo is scored on its luma, without its border, with a peak of 255. SSIM
        and HFEN are averaged over the plane orientations in which the acquisition loses detail.
        """
        peak = 255 if self.preprocessing.is_for_photos else None
        if self.preprocessing.is_for_photos:
            border = self.preprocessing.get_border(self.acquisition.scale)
            interior = np.s_[border:-border, border:-border]
            prediction = compute_luma(round_to_bytes(prediction))[interior]
            ground_truth = compute_luma(ground_truth)[interior]
            mask = None if mask is None else mask[interior]

        def score_planes(axis: int) -> tuple[float, float]:
            planes = prediction.swapaxes(axis, 2), ground_truth.swapaxes(axis, 2)
            plane_mask = None if mask is None else mask.swapaxes(axis, 2)
            return ssim(*planes, peak, plane_mask), hfen(*planes, plane_mask)

        axes, shape = self.acquisition.metric_axes, ground_truth.shape[:3]
        # If no orientation is large enough, `ssim` raises the error that explains why.
        usable_axes = [axis for axis in axes if np.delete(shape, axis).min() >= SSIM_KERNEL_SIZE]
        mean_ssim, mean_hfen = np.mean(list(map(score_planes, usable_axes or axes)), 0).tolist()
        return {
            "psnr": psnr(prediction, ground_truth, peak, mask),
            "ssim": mean_ssim,
            "nrmse": nrmse(prediction, ground_truth, mask),
            "hfen": mean_hfen,
        }


def _orient_for_preview(volume: Volume, sample: EvaluationSample) -> Volume:
    """Reslice `volume` into upright planes in which the acquisition of `sample` loses detail."""
    shape, axes = sample.ground_truth.grid.shape, sample.config.acquisition.metric_axes
    shortest_axis = min(axes, key=lambda axis: shape[axis])
    file_axis = get_slices_last_order(volume.slice_axis)[shortest_axis]
    return orient_for_display(volume.with_slice_axis(file_axis))


def _make_preview(volume: Volume, sample: EvaluationSample) -> np.ndarray:
    """Return the centre of the middle upright plane of `volume`, or of a photo in 8-bit colour."""
    volume = _orient_for_preview(volume, sample)
    plane_shape = np.array(_orient_for_preview(sample.ground_truth, sample).grid.shape[:2])
    margins = (volume.grid.shape[:2] * (1 - MAX_PREVIEW_SIZE / plane_shape) / 2).clip(0).astype(int)
    centre = volume.voxels[tuple(slice(margin, -margin or None) for margin in margins)]
    return get_display_image(centre, is_colour=sample.config.preprocessing.channels == 3)


def _get_mask(sample: EvaluationSample, region: bool | Mapping[str, Path]) -> np.ndarray | None:
    """Return the voxels of `sample` to score, or None for all. `region` is as in `score_cases`."""
    ground_truth = sample.ground_truth.voxels
    if isinstance(region, bool):
        slices = ground_truth.reshape(*ground_truth.shape[:2], -1)
        return compute_foreground_mask(slices).reshape(ground_truth.shape) if region else None
    mask = np.abs(sample.load_paired_voxels(path := region[sample.case.name], is_mask=True)) >= 0.5
    if not mask.any():
        raise SrzooError(f"The mask {path} is empty: it has no value of 0.5 or more.")
    if sample.config.preprocessing.is_for_photos:
        return mask.any(axis=2, keepdims=True)
    return np.broadcast_to(mask[..., *[None] * (ground_truth.ndim - mask.ndim)], ground_truth.shape)


def score_cases(
    cases: Sequence[Case],
    methods: Mapping[str, Method],
    config: DegradationConfig,
    region: bool | Mapping[str, Path] = False,
    on_prediction: Callable[[str, EvaluationSample, np.ndarray], None] | None = None,
    reference_cache: ReferenceCache | None = None,
) -> Iterator[CaseResult]:
    """Score `methods` on `cases`, degraded according to `config`, and yield the results in order.

    Args:
        region: The voxels to score: all (False), the head (True), or a mask file by case name.
        on_prediction: Called on a worker thread with a method's name, a sample and the prediction.
        reference_cache: Keeps the cases' references for later calls with the same `config`.
    """
    metric_suite = MetricSuite(config.preprocessing, config.acquisition)

    def score_case(case: Case) -> CaseResult:
        sample = EvaluationSample.from_case(case, config, reference_cache)
        low_res, ground_truth = sample.low_res, sample.ground_truth
        mask, max_nan_count = _get_mask(sample, region), 0
        if (is_missing := np.isnan(low_res.voxels)).any():
            max_nan_count = resample(is_missing, low_res.grid, ground_truth.grid, "nearest").sum()
        scores, previews, has_references = [], {}, False
        for name, method in methods.items():
            if isinstance(method, ModelMethod):
                prediction = method.predict(sample, references := method.get_references(sample))
                has_references |= bool(references)
            else:
                prediction = method.predict(sample)
            # The metrics exclude NaN, which must not benefit a method that produces its own.
            if np.count_nonzero(~np.isfinite(prediction)) > max_nan_count:
                raise SrzooError(f"{name} predicts values that are not finite on {case.name}.")
            try:
                metrics = metric_suite.score(prediction, ground_truth.voxels, mask)
            except SrzooError as error:
                raise SrzooError(f"Cannot score {name} on {case.name}. {error}") from error
            if metrics["psnr"] == np.inf:
                raise SrzooError(
                    f"{name} is identical to the ground truth on {case.name}: its PSNR is infinite."
                )
            scores.append(Score(name, case.name, case.subject, **metrics))
            if on_prediction:
                on_prediction(name, sample, prediction)
            previews[name] = _make_preview(ground_truth.with_voxels(prediction), sample)
        return CaseResult(
            scores,
            previews,
            _make_preview(low_res, sample),
            _make_preview(ground_truth, sample),
            _orient_for_preview(ground_truth, sample).pixel_size,
            has_references,
            isinstance(slices := config.acquisition, ThickSlices)
            and is_within_slice(ground_truth, slices),
        )

    # The slices of one volume occupy all cores; a second volume only overlaps its serial parts.
    for is_2d, group in itertools.groupby(cases, lambda case: case.metadata.shape[2:] == (1,)):
        worker_count = get_core_count() if is_2d else min(2, get_core_count())
        yield from map_threaded(score_case, group, worker_count)


def average_by_subject(scores: Iterable[Score], method: str, metric: Metric) -> list[float]:
    """Return each subject's mean `metric` for `method` in `scores`, sorted by subject.

    Statistics over these means weight all subjects equally, however many cases each has.
    """
    values = defaultdict(list)
    for score in scores:
        if score.method == method:
            values[score.subject].append(getattr(score, metric))
    return [float(np.mean(values[subject])) for subject in sorted(values)]


def compute_mean_score(scores: Iterable[Score], method: str, metric: Metric) -> float:
    """Return the mean over subjects of `metric` for `method` in `scores`."""
    return float(np.mean(average_by_subject(scores, method, metric)))

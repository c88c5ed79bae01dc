"""The plots of the scores, and the self-contained HTML report that embeds them.

The report is for sharing, so it numbers the subjects and names no file.
"""

import base64
import io
import itertools
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import jinja2
import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator
from PIL import Image

from srzoo.evaluation.results import MethodSummary, Results
from srzoo.evaluation.scoring import CaseResult
from srzoo.evaluation.tables import build_comparison_table, build_cost_table, build_score_table
from srzoo.io.figures import ZOOM_RANGE, get_aspect_ratio, get_display_range, rotate_for_display
from srzoo.runs.logs import read_metrics


def _encode_png(image: np.ndarray) -> bytes:
    """Encode `image`, whose display range is 0 to 1, as an 8-bit PNG file."""
    file = io.BytesIO()
    pixels = (255 * np.nan_to_num(image).clip(0, 1)).round().astype(np.uint8)
    Image.fromarray(pixels).save(file, "PNG", compress_level=3)
    return file.getvalue()


def _build_case_context(case: CaseResult, results: Results) -> dict[str, Any]:
    """Return the template's variables for `case`: a panel for each method and the ground truth."""
    ground_truth = rotate_for_display(case.ground_truth, case.pixel_size).astype(np.float32)
    black, white = get_display_range(case.ground_truth)
    inset = tuple(
        slice(*(round(fraction * size) for fraction in ZOOM_RANGE))
        for size in ground_truth.shape[:2]
    )
    previews = [
        rotate_for_display(case.previews[score.method], case.pixel_size) for score in case.scores
    ]
    errors = [np.atleast_3d(np.abs(preview - ground_truth)).mean(axis=2) for preview in previews]
    # The first method is the baseline, whose error sets the range of all error maps.
    max_error = float(np.quantile(np.nan_to_num(errors[0]), 0.995)) or 1.0

    def build_panel(label: str, preview: np.ndarray) -> dict[str, Any]:
        scaled = (preview - black) / (white - black or 1)
        return {"label": label, "image": _encode_png(scaled), "inset": _encode_png(scaled[inset])}

    panels = [
        build_panel(results.methods[score.method].label, preview)
        | {"score": score, "error": _encode_png(error / max_error)}
        for score, preview, error in zip(case.scores, previews, errors, strict=True)
    ]
    subjects = sorted({score.subject for score in results.scores})
    return {
        "subject": subjects.index(case.scores[0].subject) + 1,
        "panels": [*panels, build_panel("truth", ground_truth)],
        "aspect_ratio": get_aspect_ratio(ground_truth, case.pixel_size),
        "display_range": (black, white),
        "max_error": max_error,
    }


def render_report(results: Results, cases: Sequence[CaseResult], plots: Mapping[str, bytes]) -> str:
    """Return the HTML page for `results`, with `plots` (PNG files by title).

    It shows the best, median and worst of `cases`, by the PSNR of the method with the best mean.
    """
    best_method = max(results.methods, key=lambda name: results.methods[name].psnr)
    ranked = sorted(
        cases,
        key=lambda case: next(score.psnr for score in case.scores if score.method == best_method),
    )
    indices = {1: {"The only": 0}, 2: {"Best": -1, "Worst": 0}}.get(
        len(ranked), {"Best": -1, "Median": len(ranked) // 2, "Worst": 0}
    )

    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("srzoo.evaluation", ""), autoescape=True, trim_blocks=True
    )
    environment.filters["to_data_url"] = lambda png: (
        f"data:image/png;base64,{base64.b64encode(png).decode()}"
    )
    return environment.get_template("report.html.jinja").render(
        degradation=results.describe_degradation(),
        score_table=build_score_table(results),
        cost_table=build_cost_table(results),
        comparison_table=results.can_be_significant and build_comparison_table(results),
        plots=plots,
        cases={
            title: _build_case_context(ranked[index], results) for title, index in indices.items()
        },
        inset_margin=f"{ZOOM_RANGE[0]:.0%}",
        best_label=results.methods[best_method].label,
    )


def _create_figure(label_count: int) -> tuple[Figure, Any]:
    """Return a figure and its axes, tall enough for a legend of `label_count` entries."""
    figure = Figure((7.2, max(3.4, 0.22 * label_count + 0.4)), layout="constrained")
    axes = figure.subplots()
    axes.grid(alpha=0.3)
    return figure, axes


def _add_legend(figure: Figure, lines: Sequence[Any], labels: Iterable[str]) -> None:
    """Name `lines` by `labels` in a legend, where they cannot overlap."""
    legend = figure.legend(lines, ["name"] * len(lines), loc="outside right upper", frameon=False)
    for text, label in zip(legend.get_texts(), labels, strict=True):
        text.set(text=label if len(label) < 40 else f"…{label[-38:]}", parse_math=False, size=9)


def plot_score_against_cost(summaries: Iterable[MethodSummary]) -> Figure:
    """Plot PSNR against MultiAdds for `summaries`. One without a count is a horizontal line."""
    summaries = sorted(summaries, key=lambda summary: -summary.psnr)
    figure, axes = _create_figure(len(summaries))
    markers, line_styles = itertools.cycle("osD^vP*"), itertools.cycle([":", "--", "-."])
    for summary in summaries:
        if summary.multiply_adds:
            axes.plot(summary.multiply_adds / 1e9, summary.psnr, next(markers))
        else:
            axes.axhline(summary.psnr, color="grey", linestyle=next(line_styles), linewidth=1)
    costs = [summary.multiply_adds / 1e9 for summary in summaries if summary.multiply_adds]
    limits = (min(costs, default=10) / 3, max(costs, default=100) * 3)
    axes.set(xscale="log", xlim=limits, xlabel="MultiAdds for 1280×720, G", ylabel="PSNR, dB")
    axes.xaxis.set_major_locator(LogLocator(subs=(1, 3) if limits[1] < 1e3 * limits[0] else (1,)))
    axes.xaxis.set(major_formatter="{x:g}", minor_formatter="")
    axes.margins(y=0.15)
    _add_legend(figure, list(axes.lines), (summary.label for summary in summaries))
    return figure


def plot_validation_curves(run_directories: Mapping[str, Path]) -> Figure:
    """Plot the validation PSNR of `run_directories`, which are keyed by label.

    The curves are gains over the baseline, so that runs on different data are comparable.
    """
    (figure, axes), trained_gains = _create_figure(len(run_directories)), [0.0]
    for run_directory in run_directories.values():
        gains = {
            row["step"]: row["validation_psnr"] - row.get("bicubic_psnr", row.get("spline_psnr", 0))
            for row in read_metrics(run_directory)
            if "validation_psnr" in row
        }
        axes.plot(list(gains), list(gains.values()), ".-")
        trained_gains += [gain for step, gain in gains.items() if step]
    axes.set(xlim=(0, None), xlabel="Step", ylabel="Validation PSNR over the baseline, dB")
    # Random weights can start 30 dB below the baseline, which would flatten the rest of the curve.
    bottom = max(axes.get_ylim()[0], min(trained_gains) - 1)
    top = max(0, *(max(line.get_ydata(), default=0) for line in axes.lines))
    axes.set_ylim(bottom, top + 0.05 * (top - bottom))
    _add_legend(figure, list(axes.lines), run_directories)
    return figure

"""The files in the `--out` directory of an evaluation."""

import csv
import dataclasses
import io
import json
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from srzoo.atomic_io import write_atomically
from srzoo.datasets.case import Case
from srzoo.errors import SrzooError
from srzoo.evaluation import tables
from srzoo.evaluation.methods import EvaluationSample
from srzoo.evaluation.report import plot_score_against_cost, plot_validation_curves, render_report
from srzoo.evaluation.results import Conditions, Results
from srzoo.evaluation.scoring import CaseResult, Score
from srzoo.io.figures import Panels, plot_comparisons, render_figure
from srzoo.io.filenames import get_stem
from srzoo.io.writing import write_volume
from srzoo.operators import round_to_bytes
from srzoo.settings import format_flag

SUMMARY_FORMAT_VERSION = 1
CASES_FILENAME, SUMMARY_FILENAME = "cases.csv", "results.json"
REPORT_FILENAME, COMPARISON_FILENAME = "report.html", "comparison.png"
PREDICTIONS_DIRECTORY = "predictions"
TABLE_FORMATTERS = {"table.md": tables.format_markdown, "table.tex": tables.format_latex}
FIGURE_TITLES = {
    "comparison": "",
    "cost": "Score against cost",
    "curves": "Validation during training",
}
"""By file stem. Each figure is a PNG and a PDF file. Those with a title are also in the report."""
FIGURE_FILENAMES = [f"{stem}{suffix}" for stem in FIGURE_TITLES for suffix in (".png", ".pdf")]
OUTPUT_NAMES = [
    *(CASES_FILENAME, SUMMARY_FILENAME, REPORT_FILENAME, PREDICTIONS_DIRECTORY),
    *TABLE_FORMATTERS,
    *FIGURE_FILENAMES,
]


def require_no_other_results(
    directory: Path, conditions: Conditions, digests: Mapping[str, str]
) -> None:
    """Raise if `directory` holds results whose `conditions` or input `digests` are different.

    An evaluation may be repeated into its own directory, but never replaces another's files.
    """
    if not any((directory / name).exists() for name in OUTPUT_NAMES):
        return
    try:
        previous = json.loads((directory / SUMMARY_FILENAME).read_bytes())
        # "ready_made" is not a flag, and the digest of the --low files covers it.
        differences = [
            format_flag(key)
            for key, value in conditions.to_dict().items()
            if previous.get(key) != value and key != "ready_made"
        ] + [key for key, digest in previous["identity"].items() if digests.get(key) != digest]
    except OSError, ValueError, KeyError, TypeError, AttributeError:
        differences = ["settings"]
    if differences:
        raise SrzooError(
            f"{directory} holds results with other {differences[0]}. "
            "Choose another --out, or pass --overwrite."
        )


class PredictionWriter:
    """The writer of `--predictions`. Files are named after the cases, as `--outputs` expects."""

    def __init__(
        self, output_directory: Path, labels: Mapping[str, str], cases: Sequence[Case]
    ) -> None:
        """Plan the paths in `output_directory` for `cases`, and for the methods in `labels`."""
        root = output_directory / PREDICTIONS_DIRECTORY
        slugs = {name: re.sub(r"[^\w+-]+", "_", label) for name, label in labels.items()}
        slug_counts = Counter(slugs.values())
        self._directories = {
            name: root / (slug if slug_counts[slug] == 1 else f"{slug}-{index}")
            for index, (name, slug) in enumerate(slugs.items(), start=1)
        }
        stems = {case.name: Path(case.name).with_name(get_stem(Path(case.name))) for case in cases}
        stem_counts = Counter(stems.values())
        self._stems = {
            name: stem if stem_counts[stem] == 1 else name for name, stem in stems.items()
        }

    def write(self, method_name: str, sample: EvaluationSample, prediction: np.ndarray) -> None:
        """Write `prediction` for `sample` as PNG or NIfTI, if `method_name` has a label."""
        if directory := self._directories.get(method_name):
            is_photo = sample.config.preprocessing.is_for_photos
            path = directory / f"{self._stems[sample.case.name]}{'.png' if is_photo else '.nii.gz'}"
            voxels = round_to_bytes(prediction) if is_photo else prediction
            write_volume(path, sample.ground_truth.with_voxels(voxels), "srzoo eval")


def _escape_formula(value: Any) -> Any:
    """Prefix `value` with a quote if a spreadsheet would evaluate it as a formula."""
    is_formula = isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@"))
    return f"'{value}" if is_formula else value


def _format_cases_csv(scores: Sequence[Score]) -> str:
    buffer = io.StringIO()
    writer = csv.writer(buffer, lineterminator="\n")
    writer.writerow(field.name for field in dataclasses.fields(Score))
    writer.writerows(map(_escape_formula, dataclasses.astuple(score)) for score in scores)
    return buffer.getvalue()


def _format_summary_json(results: Results, digests: Mapping[str, str]) -> str:
    summary = {
        "format": SUMMARY_FORMAT_VERSION,
        **results.conditions.to_dict(),
        "cases": results.case_count,
        "subjects": results.subject_count,
        "left_out": results.excluded_count,
        **({"within_slice": results.within_slice_count} if results.within_slice_count else {}),
        **({"with_references": results.reference_case_count} if results.reference_methods else {}),
        "methods": results.methods,
        "comparisons": results.comparisons,
        "identity": digests,
    }
    return json.dumps(summary, indent=1, default=dataclasses.asdict) + "\n"


def write_results(
    directory: Path,
    results: Results,
    digests: Mapping[str, str],
    cases: Sequence[CaseResult],
    displayed_case: CaseResult,
    run_directories: Mapping[str, Path],
) -> None:
    """Write the summary, tables, figures and report of `results` into `directory`.

    Args:
        digests: The digests of the inputs, which `require_no_other_results` compares.
        cases: All scored cases, from which the report picks three.
        displayed_case: The case in the comparison figure.
        run_directories: The runs whose validation curves are plotted, by label.
    """
    write_atomically(directory / SUMMARY_FILENAME, _format_summary_json(results, digests))
    write_atomically(directory / CASES_FILENAME, _format_cases_csv(results.scores))
    result_tables = [tables.build_score_table(results), tables.build_cost_table(results)]
    result_tables += [tables.build_comparison_table(results)] if results.can_be_significant else []
    for filename, format_table in TABLE_FORMATTERS.items():
        write_atomically(directory / filename, "\n".join(map(format_table, result_tables)))

    titles = {
        score.method: f"{results.methods[score.method].label}\n{score.psnr:.2f} dB"
        for score in displayed_case.scores
    }
    images = {
        "input\n": displayed_case.low_res,
        **{titles[name]: preview for name, preview in displayed_case.previews.items()},
        "truth\n": displayed_case.ground_truth,
    }
    figures = {
        "comparison": plot_comparisons(Panels(images, displayed_case.pixel_size)),
        "cost": plot_score_against_cost(results.methods.values()),
    } | ({"curves": plot_validation_curves(run_directories)} if run_directories else {})
    files = {
        f"{stem}.{file_format}": render_figure(figure, file_format)
        for stem, figure in figures.items()
        for file_format in ("png", "pdf")
    }
    for filename in FIGURE_FILENAMES:
        if filename in files:
            write_atomically(directory / filename, files[filename])
        else:  # A stale figure from the results that these replace.
            (directory / filename).unlink(missing_ok=True)
    plots = {FIGURE_TITLES[stem]: files[f"{stem}.png"] for stem in figures if FIGURE_TITLES[stem]}
    write_atomically(directory / REPORT_FILENAME, render_report(results, cases, plots))

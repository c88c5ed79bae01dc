"""The results as text tables, and their Markdown and LaTeX forms, with users' names escaped."""

import re
from collections import defaultdict
from typing import NamedTuple

from srzoo.evaluation.metrics import METRICS
from srzoo.evaluation.results import MethodSummary, Results

DECIMALS = {"psnr": 2, "ssim": 4, "nrmse": 4, "hfen": 4}

_LATEX_ESCAPES = str.maketrans(
    {character: "\\" + character for character in "&%$#_{}"}
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}"}
    | {"[": "{[}", "]": "{]}", "*": "{*}", "×": r"$\times$", "±": r"$\pm$"}
)


class Table(NamedTuple):
    """A table of formatted, unescaped cells."""

    headers: list[str]
    rows: list[list[str]]
    text_column_count: int
    """The number of leading columns that hold names. The other columns hold numbers."""
    caption: str


def _annotate_name(name: str, summary: MethodSummary) -> str:
    return f"{name} (trained for {summary.trained_for})" if summary.trained_for else name


def _format_mean(summary: MethodSummary, metric: str) -> str:
    values = getattr(summary, metric), getattr(summary, f"{metric}_interval")
    return " ± ".join(f"{value:.{DECIMALS[metric]}f}" for value in values if value is not None)


def build_score_table(results: Results, full_names: bool = False) -> Table:
    """Tabulate the mean scores in `results`. With `full_names`, names keep their directories."""
    has_seeds = any(summary.seed_deviations for summary in results.methods.values())
    rows = [
        [
            _annotate_name(name if full_names else summary.label, summary),
            _format_mean(summary, "psnr"),
            f"{summary.gain:+.2f}",
            *[f"{summary.seed_deviations['psnr']:.2f}" if summary.seed_deviations else ""]
            * has_seeds,
            *(_format_mean(summary, metric) for metric in ("ssim", "nrmse", "hfen")),
        ]
        for name, summary in results.methods.items()
    ]
    headers = ["Method", "PSNR, dB", "Gain", *["Spread"] * has_seeds, "SSIM", "NRMSE", "HFEN"]
    legend = "Means over subjects, with 95% intervals. Lower is better for NRMSE and HFEN."
    legend += " The spread is the standard deviation of the seeds' PSNR." * has_seeds
    return Table(headers, rows, 1, f"{results.caption} {legend}")


def build_cost_table(results: Results, full_names: bool = False) -> Table:
    """Tabulate the models' costs in `results`. With `full_names`, names keep their directories."""
    rows = [
        [
            name if full_names else summary.label,
            f"{summary.parameters:,}" if summary.parameters else "",
            f"{summary.multiply_adds / 1e9:,.1f}" if summary.multiply_adds else "",
            f"{1000 * summary.seconds:,.1f}",
        ]
        for name, summary in results.methods.items()
        if summary.seconds is not None
    ]
    caption = "MultiAdds are for an output of 1280×720, and times for one slice of the first case."
    caption += " They exclude the references." * bool(results.reference_methods)
    return Table(["Method", "Parameters", "MultiAdds, G", "Time, ms"], rows, 1, caption)


def build_comparison_table(results: Results) -> Table:
    """Tabulate the paired tests in `results`, with one row for each pair of methods."""
    labels = {
        name: _annotate_name(summary.label, summary) for name, summary in results.methods.items()
    }
    pairs: dict[tuple[str, str], list[str]] = defaultdict(list)
    for test in results.comparisons:
        pairs[test.second, test.first].append(
            f"{test.difference:+.{DECIMALS[test.metric]}f} ({test.p_holm:.2g})"
        )
    rows = [[labels[second], labels[first], *cells] for (second, first), cells in pairs.items()]
    caption = (
        "Mean differences, with p from two-sided paired Wilcoxon tests over subjects, under "
        "Holm's correction per metric."
    )
    return Table(["Method", "Against", *map(str.upper, METRICS)], rows, 2, caption)


def _escape_markdown(text: str) -> str:
    return re.sub(r"[\\`*_\[\]<>|&$~]", r"\\\g<0>", " ".join(text.split()))


def format_markdown(table: Table) -> str:
    """Return `table` as Markdown, followed by its caption."""
    header, *rows = (
        f"| {' | '.join(map(_escape_markdown, cells))} |" for cells in (table.headers, *table.rows)
    )
    number_column_count = len(table.headers) - table.text_column_count
    alignments = "|:--" * table.text_column_count + "|--:" * number_column_count + "|"
    return "\n".join([header, alignments, *rows, "", table.caption, ""])


def _escape_latex(text: str) -> str:
    return " ".join(text.split()).translate(_LATEX_ESCAPES)


def format_latex(table: Table) -> str:
    """Return `table` as a LaTeX `table*` environment."""
    header, *rows = (
        " & ".join(map(_escape_latex, cells)) + r" \\" for cells in (table.headers, *table.rows)
    )
    alignments = ("l" * table.text_column_count).ljust(len(table.headers), "r")
    return "\n".join(
        [
            r"\begin{table*}",
            r"\centering\footnotesize\setlength{\tabcolsep}{3pt}",
            rf"\caption{{{_escape_latex(table.caption)}}}\medskip",
            rf"\begin{{tabular}}{{{alignments}}}",
            *(r"\hline", header, r"\hline", *rows, r"\hline"),
            r"\end{tabular}",
            r"\end{table*}",
            "",
        ]
    )

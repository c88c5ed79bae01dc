"""`qc.csv`, which has a row for each scan."""

import csv
import io
import re
from collections.abc import Sequence
from typing import Any

type Row = dict[str, Any]

LEADING_COLUMNS = ("input", "output", "flags", "flag_reasons", "holdout_gain_db")
_FORMULA_START = re.compile(r"(^|[;\t\r\n])(?=\s*[=+\-@])")
"""Also after the characters at which a spreadsheet's import may split a cell."""


def format_table(rows: Sequence[Row]) -> str:
    """Return `rows` as CSV. A list is joined by semicolons, and a missing value is empty."""
    columns = dict.fromkeys([*LEADING_COLUMNS, *(name for row in rows for name in row)])
    writer = csv.DictWriter(text := io.StringIO(), list(columns))
    writer.writeheader()
    writer.writerows({name: _format_cell(value) for name, value in row.items()} for row in rows)
    return text.getvalue()


def _format_cell(value: Any) -> Any:
    """Return `value`, with an apostrophe before any text that a spreadsheet would evaluate."""
    text = ";".join(map(str, value)) if isinstance(value, list) else value
    return _FORMULA_START.sub(r"\1'", text) if isinstance(text, str) else text

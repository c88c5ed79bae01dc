"""Reading text tables as editors and spreadsheets save them, and writing them as BIDS requires."""

import csv
import functools
import io
import json
import logging
import re
from collections.abc import Collection
from pathlib import Path

from srzoo.errors import SrzooError
from srzoo.io.sidecars import load_bids_schema

log = logging.getLogger(__name__)

type Table = list[list[str]]
"""The header, and then rows of the same length."""

_DECIMAL_COMMA_NUMBER = re.compile(r"-?\d+,\d+")
_GROUPED_NUMBER = re.compile(r"-?[1-9]\d{0,2},\d{3}")
_ID_PREFIXES = {"participant_id": "sub-", "session_id": "ses-"}
_NUMERIC_COLUMNS = ("age", "onset", "duration", "response_time")


def read_text(path: Path) -> str:
    """Return the text in `path`, which is UTF-8 or UTF-16, with or without a byte order mark."""
    try:
        content = path.read_bytes()
        return content.decode(json.detect_encoding(content))
    except OSError as error:
        raise SrzooError(f"{path} cannot be read: {error.strerror}.") from error
    except UnicodeError as error:
        raise SrzooError(f"{path} is neither UTF-8 nor UTF-16. Save it as UTF-8.") from error


@functools.cache
def _load_column_names() -> dict[str, str]:
    columns = load_bids_schema()["objects"]["columns"].values()
    return {column["name"].lower(): column["name"] for column in columns}


def normalise_column_name(name: str) -> str:
    """Return `name` as the BIDS schema spells it, or unchanged if BIDS defines no such column."""
    return _load_column_names().get(name.strip().lower(), name.strip())


def read_table(path: Path, required_column: str) -> Table:
    """Return the table in `path`, whose delimiter is a tab, a semicolon or a comma.

    The header must hold `required_column`, which becomes the first. Blank rows are dropped, and
    empty cells become `n/a`.
    """
    text = read_text(path)
    first_line = next((line for line in text.splitlines() if line.strip()), "")
    delimiter = next((character for character in "\t;," if character in first_line), "\t")
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter)
    try:
        rows = [(reader.line_num, [cell.strip() for cell in row]) for row in reader]
    except csv.Error as error:
        raise SrzooError(f"{path} cannot be read as a table: {error}.") from error
    rows = [(number, row) for number, row in rows if any(row)]
    header = [normalise_column_name(name) for name in rows[0][1]] if rows else []
    while header and not header[-1]:
        header.pop()
    if required_column not in header:
        raise SrzooError(
            f"{path} has no column {required_column} in its first line. Start it with a header "
            "whose names are separated by tabs."
        )
    table = [header]
    for number, row in rows[1:]:
        if any(row[len(header) :]):
            raise SrzooError(
                f"{path} has {len(row)} cells in line {number}, and {len(header)} in its header. "
                "Separate the cells by tabs."
            )
        cells = zip(header, row + [""] * len(header), strict=False)
        table.append([_normalise_cell(path, column, cell) for column, cell in cells])
    order = sorted(range(len(header)), key=lambda index: header[index] != required_column)
    return [[row[index] for index in order] for row in table]


def _normalise_cell(path: Path, column: str, cell: str) -> str:
    if not cell.startswith(prefix := _ID_PREFIXES.get(column, "")):
        raise SrzooError(
            f"{path} has a row whose {column} is {cell!r}, and not {prefix}LABEL. Correct the "
            "value, or remove a row that holds units or totals."
        )
    if column not in _NUMERIC_COLUMNS or not _DECIMAL_COMMA_NUMBER.fullmatch(cell):
        return cell or "n/a"
    if _GROUPED_NUMBER.fullmatch(cell):
        raise SrzooError(
            f"{path} has {cell} in its column {column}, where the comma may mark decimals or "
            "thousands. Write numbers with a decimal point and no grouping."
        )
    return cell.replace(",", ".")


def select_columns(table: Table, allowed_names: Collection[str], path: Path) -> Table:
    """Return the columns of `table` that `allowed_names` lists in lower case.

    The others are logged as omitted from `path`.
    """
    indices = [index for index, name in enumerate(table[0]) if name.lower() in allowed_names]
    if omitted := [name for name in table[0] if name.lower() not in allowed_names]:
        log.info("Left out columns of %s that may identify a person: %s.", path, ", ".join(omitted))
    header = [table[0][index].lower() for index in indices]
    return [header, *([row[index] for index in indices] for row in table[1:])]


def encode_table(table: Table) -> bytes:
    """Return `table` as a BIDS TSV file."""

    def quote_cell(cell: str) -> str:
        return '"' + cell.replace('"', '""') + '"' if re.search(r'^"|[\t\r\n]', cell) else cell

    return "".join("\t".join(map(quote_cell, row)) + "\n" for row in table).encode()

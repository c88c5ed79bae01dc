"""Writing `report.html` and `qc.csv` from the records of a command's scans."""

import csv
import logging
from collections import Counter
from importlib.metadata import version
from pathlib import Path

from srzoo.atomic_io import lock_output, open_atomic, write_atomically
from srzoo.batch.outputs import BatchResult
from srzoo.batch.planes import ERROR_RANGE
from srzoo.batch.report.distributions import compute_distributions
from srzoo.batch.report.records import Record, RecordStore, read_record
from srzoo.batch.report.table import LEADING_COLUMNS, Row, format_table
from srzoo.errors import SrzooError
from srzoo.inference.problem import Flag
from srzoo.io import bids
from srzoo.io.bids import REPORT_PAGE, REPORT_TABLE
from srzoo.progress import escape_undecodable, format_count

log = logging.getLogger(__name__)

_GENERATOR = "srzoo upscale --report"
_LAST_COLUMNS = ("like_motion_degrees", LEADING_COLUMNS[-1])
"""The second ends the header if every input failed."""


def is_report_file(path: Path) -> bool:
    """Return whether `path` is the page or the table of a report, with no column added to it."""
    try:
        with path.open(encoding="utf-8", errors="replace") as file:
            start = file.read(4096)
    except OSError:
        return False
    if path.name == REPORT_PAGE:
        return f'<meta name="generator" content="{_GENERATOR}">' in start
    columns = tuple(next(csv.reader(start.splitlines()), ()))
    return columns[: len(LEADING_COLUMNS)] == LEADING_COLUMNS and columns[-1] in _LAST_COLUMNS


def require_replaceable_report(directory: Path) -> None:
    """Raise if a file in `directory` has the name of a report's file, and is not one."""
    for path in (directory / REPORT_PAGE, directory / REPORT_TABLE):
        if path.exists() and not is_report_file(path):
            raise SrzooError(
                f"{path} is not from srzoo's --report, or has been edited, so it is never "
                "replaced. Rename it, or choose another output directory."
            )


def write_report(store: RecordStore, result: BatchResult) -> None:
    """Write the report on the scans in `result` to the output directory of `store`.

    This completes `result.flags` with the scans that were up to date.
    """
    directory, output_paths = store.output_root, {*result.written, *result.skipped}
    scans: list[Record] = []
    for path in output_paths:
        record = _read_required_record(store, path)
        scans.append(record | {"planes": []})  # Only one scan's images are in memory at a time.
        row = record["row"]
        result.flags[path] = tuple(map(Flag, row["flags"], row["flag_reasons"], strict=True))
    input_paths = {error: path for path, error in result.failed_inputs.items()}
    for error in result.failures:
        name = store.format_input(input_paths[error]) if error in input_paths else ""
        row = {"input": name, "output": "", "flags": ["failed"], "flag_reasons": [str(error)]}
        scans.append({"row": row})
    scans.sort(key=lambda scan: _rank_row(scan["row"]))

    page_path, table_path = directory / REPORT_PAGE, directory / REPORT_TABLE
    with lock_output(page_path, table_path):
        require_replaceable_report(directory)
        bids.extend_ignore_file(directory)
        write_atomically(table_path, format_table([scan["row"] for scan in scans]))
        _write_page(page_path, scans, store)
        store.remove_orphans(output_paths)
    count = format_count(len(output_paths), "scan")
    log.info("Wrote %s and %s for %s. They show images and names.", page_path, table_path, count)


def _rank_row(row: Row) -> tuple[bool, bool, str, str]:
    """Sort failures first, then flagged scans, and then by name."""
    return bool(row["output"]), not row["flags"], row["input"], row["output"]


def _read_required_record(store: RecordStore, output_path: Path) -> Record:
    if record := read_record(store.get_path(output_path)):
        return record
    raise SrzooError(f"{store.directory} was changed during this run. Repeat the command.")


def _write_page(path: Path, scans: list[Record], store: RecordStore) -> None:
    import jinja2  # Only a report needs it.

    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("srzoo.batch.report"),
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["format_count"] = format_count
    rows = [scan["row"] for scan in scans]
    chunks = environment.get_template("page.html.jinja").generate(
        generator=_GENERATOR,
        version=version("srzoo"),
        scans=scans,
        flag_counts=Counter(code for row in rows for code in dict.fromkeys(row["flags"])),
        distributions=list(compute_distributions(rows)),
        error_range=ERROR_RANGE,
        read_planes=lambda name: _read_required_record(store, store.output_root / name)["planes"],
    )
    with open_atomic(path) as file:
        file.writelines(escape_undecodable(chunk).encode() for chunk in chunks)

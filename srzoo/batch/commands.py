"""`srzoo upscale` and `srzoo degrade` as functions, which the command line calls too.

JAX is slow to import, so it is imported only after the settings and the input are validated.
"""

import dataclasses
import logging
import os
import tempfile
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from srzoo.batch.convert_directory import convert_path, is_directory_conversion
from srzoo.batch.outputs import BatchResult
from srzoo.batch.settings import DegradeSettings, UpscaleSettings
from srzoo.errors import SrzooError, require_choice
from srzoo.io import bids, dicom_series, reading
from srzoo.progress import Progress, format_count, no_progress
from srzoo.settings import Settings

log = logging.getLogger(__name__)

type PathLike = str | os.PathLike[str]

RECORD_DIRECTORY = ".srzoo-report"
"""It is hidden, so it is no input of a later run, and BIDS ignores it."""


def upscale_path(
    input_path: PathLike, output_path: PathLike, *, progress: Progress = no_progress, **flags: Any
) -> BatchResult:
    """Upscale the file, DICOM series or directory `input_path` to `output_path`.

    `flags` are those of `srzoo upscale` as keywords, and `progress(task, done, total, detail)` is
    called as the work advances. An error in a single input raises. In a directory it is added to
    the result's `failures`.

    >>> srzoo.upscale_path("study", "out", voxel_size=1, joint=True, report=True)
    """
    settings = _parse_keywords(UpscaleSettings, flags)
    return run_upscaling(Path(input_path), Path(output_path), settings, progress)


def degrade_path(
    input_path: PathLike, output_path: PathLike, *, progress: Progress = no_progress, **flags: Any
) -> BatchResult:
    """Write the low-resolution images of `input_path` to `output_path`.

    `flags` are those of `srzoo degrade` as keywords. See `upscale_path` for the rest.
    """
    settings = _parse_keywords(DegradeSettings, flags)
    return run_degradation(Path(input_path), Path(output_path), settings, progress)


def run_upscaling(
    input_path: Path, output_path: Path, settings: UpscaleSettings, progress: Progress
) -> BatchResult:
    """Upscale `input_path` to `output_path` under `settings`, and report to `progress`."""
    _validate_input(input_path)
    options = settings.to_options()
    if settings.joint and not input_path.is_dir():
        raise SrzooError(
            f"--joint needs a directory, and {input_path} is a file. Give its directory, "
            "or name the other scans with --reference."
        )
    from srzoo.batch.report import records, writer
    from srzoo.batch.upscale import UpscaleOperation

    is_directory = is_directory_conversion(input_path, output_path)
    directory = output_path if is_directory or output_path.is_dir() else output_path.parent
    with ExitStack() as stack:
        store = None
        if settings.report:
            writer.require_replaceable_report(directory)
            record_directory = directory / RECORD_DIRECTORY
            if not is_directory:  # A single output is never resumed.
                record_directory = Path(stack.enter_context(tempfile.TemporaryDirectory()))
            input_root = input_path if input_path.is_dir() else input_path.parent
            store = records.RecordStore(record_directory, input_root, directory)
        operation = UpscaleOperation(settings, options, progress, store)
        result = convert_path(
            input_path, output_path, operation, settings.series, settings.overwrite, progress
        )
        page_path = directory / bids.REPORT_PAGE
        if store:
            writer.write_report(store, result)
        elif result.flags and writer.is_report_file(page_path):
            log.warning(
                "%s does not show this run's results. Add --report to update it.", page_path
            )
    _log_flagged_scans(result)
    return result


def run_degradation(
    input_path: Path, output_path: Path, settings: DegradeSettings, progress: Progress
) -> BatchResult:
    """Degrade `input_path` to `output_path` under `settings`, and report to `progress`."""
    _validate_input(input_path)
    from srzoo.batch.degrade import DegradeOperation

    operation = DegradeOperation(settings, input_path)
    return convert_path(
        input_path, output_path, operation, settings.series, settings.overwrite, progress
    )


def _parse_keywords[T: Settings](cls: type[T], keywords: dict[str, Any]) -> T:
    settings, unknown = cls.from_keywords(**keywords)
    for name in unknown:
        require_choice("keyword", name, [field.name for field in dataclasses.fields(cls)])
    return settings


def _validate_input(path: Path) -> None:
    if not path.is_dir() and not dicom_series.is_dicom(path):
        reading.open_scan(path)


def _log_flagged_scans(result: BatchResult) -> None:
    """Repeat the flags after a run of several scans, whose messages have scrolled away."""
    lines = [
        f"{path}: {', '.join(dict.fromkeys(flag.code for flag in flags))}"
        for path, flags in sorted(result.flags.items())
        if flags
    ]
    if lines and (len(result.written) > 1 or result.skipped):
        log.warning(
            "Inspect %s:\n  %s", format_count(len(lines), "flagged scan"), "\n  ".join(lines)
        )

"""Converting a file, a DICOM series or a directory tree: pairs each input with its output path."""

import contextlib
import itertools
from collections.abc import Generator, Sequence
from pathlib import Path

from srzoo.atomic_io import require_writable_directory
from srzoo.batch.dataset_files import write_dataset_files
from srzoo.batch.inputs import Input, InputSet, find_inputs, is_error_map
from srzoo.batch.operation import FileOperation
from srzoo.batch.outputs import BatchResult, OutputWriter
from srzoo.errors import SrzooError
from srzoo.io import filenames, writing
from srzoo.io.dicom_series import find_containing_series, is_dicom
from srzoo.parallel import map_threaded
from srzoo.progress import Progress, format_truncated_list, track_progress


def convert_path(
    input_path: Path,
    output_path: Path,
    operation: FileOperation,
    series_numbers: Sequence[int],
    overwrite: bool,
    progress: Progress,
) -> BatchResult:
    """Apply `operation` to the file or directory `input_path`, and write to `output_path`.

    An error in a single input raises. In a directory it is recorded, and conversion continues.

    Args:
        series_numbers: The DICOM series to select from a directory. Empty selects every scan.
        overwrite: Whether existing outputs are replaced.
        progress: Receives the count of finished inputs.
    """
    if not input_path.is_dir():
        if series_numbers:
            raise SrzooError(f"--series selects within a directory, and {input_path} is a file.")
        if is_error_map(writing.read_description(input_path)):
            raise SrzooError(f"{input_path} is an error map of srzoo's. Give a scan as the input.")
        source = find_containing_series(input_path) if is_dicom(input_path) else input_path
        return _convert_single(Input(source), output_path, operation, overwrite, [])
    if output_path.exists() and output_path.samefile(input_path):
        raise SrzooError(f"{output_path} is the input directory, which is never written to.")
    input_set = find_inputs(input_path, output_path, set(series_numbers), operation.is_upscaling)
    if not is_directory_conversion(input_path, output_path):
        if len(sources := [item.source for item in input_set.inputs]) > 1:
            raise SrzooError(
                f"{output_path} names one file, but {input_path} holds "
                f"{format_truncated_list(sources, 3)}. Give a directory as the output, or choose "
                "one DICOM series with --series."
            )
        return _convert_single(
            Input(sources[0]), output_path, operation, overwrite, input_set.failures
        )

    require_writable_directory(output_path)
    writer = OutputWriter(operation, input_set.files, overwrite, input_set.failures, input_path)
    other_files = _convert_inputs(input_set, input_path, output_path, writer, progress)
    if not series_numbers and (writer.result.written or writer.result.skipped):
        with writer.result.record_failure():
            write_dataset_files(other_files, input_path, output_path, writer)
    return writer.result


def is_directory_conversion(input_path: Path, output_path: Path) -> bool:
    """Return whether `output_path` mirrors the directory `input_path`, and is not one image."""
    return input_path.is_dir() and (output_path.is_dir() or not filenames.is_image(output_path))


def _convert_single(
    item: Input,
    output_path: Path,
    operation: FileOperation,
    overwrite: bool,
    failures: list[SrzooError],
) -> BatchResult:
    """Convert `item` to the file `output_path`, or into it if it is a directory."""
    path = output_path / item.path.name if output_path.is_dir() else output_path
    require_writable_directory(path.parent)
    writer = OutputWriter(operation, item.list_all_files(), overwrite, failures)
    with operation.open_group([item]):
        writer.convert_input(item, path, is_exact_path=path == output_path)
    return writer.result


def _is_small_raster(item: Input) -> bool:
    is_raster = filenames.get_suffix(item.path) in filenames.RASTER_FORMATS
    return is_raster and item.path.is_file() and item.path.stat().st_size < 1e6


def _convert_inputs(
    input_set: InputSet,
    root: Path,
    output_directory: Path,
    writer: OutputWriter,
    progress: Progress,
) -> list[Path]:
    """Convert `input_set` from `root` into `output_directory`. Return the files of no input."""
    used_files = set(input_set.known_files)
    groups = writer.operation.group_inputs(input_set.inputs, root)

    def convert_input(item: Input) -> None:
        with writer.result.record_failure(item.path):
            used_files.update(path.absolute() for path in item.list_all_files())
            writer.convert_input(item, output_directory / item.path.relative_to(root))

    def convert_groups() -> Generator[None]:
        for group in groups:
            with writer.operation.open_group(group):
                # The slices of one volume occupy every core. Small raster images take one each.
                for is_small, items in itertools.groupby(group, _is_small_raster):
                    yield from (map_threaded if is_small else map)(convert_input, items)

    with contextlib.closing(convert_groups()) as conversions:
        list(track_progress(conversions, "Files", len(input_set.inputs), progress))
    return [path for path in input_set.files if not {path, path.absolute()} & used_files]

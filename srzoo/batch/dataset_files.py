"""The files of an output directory that belong to no single scan."""

import logging
from pathlib import Path

from srzoo.batch.outputs import OutputWriter
from srzoo.io import bids, filenames
from srzoo.io.sidecars import DATASET_DESCRIPTION
from srzoo.progress import format_count, format_truncated_list

log = logging.getLogger(__name__)


def write_dataset_files(
    files: list[Path], root: Path, output_directory: Path, writer: OutputWriter
) -> None:
    """Write those `files` below `root` that belong in `output_directory`, and log the others.

    `writer` writes them, and records any failure.
    """
    copied_files, stimuli = [], set[Path]()
    if bids.is_bids_dataset(root):
        with writer.result.record_failure():
            _write_description(root, output_directory, writer)
        copied_files += [root / DATASET_DESCRIPTION, root / "README"]
        tables = (
            x for x in files if bids.is_copied_table(x) and not bids.is_auxiliary_file(x, root)
        )
        for path in tables:
            copied_files.append(path)
            with writer.result.record_failure():
                content, stimulus_names = bids.build_table(path)
                name = bids.get_table_name(path, writer.operation.is_upscaling)
                target = output_directory / path.relative_to(root).with_name(name)
                writer.write_files({target: content})
                stimuli.update(root / bids.STIMULI_DIRECTORY / x for x in stimulus_names)
    for path in files:
        # Gradients without an image of their name cannot be rotated, and would become wrong.
        is_gradient_table = filenames.get_suffix(path) in bids.GRADIENT_SUFFIXES
        keeps_gradients = not (writer.operation.aligns_scans or bids.is_bids_dataset(root))
        if path in stimuli or (is_gradient_table and keeps_gradients):
            copied_files.append(path)
            with writer.result.record_failure():
                target = output_directory / path.relative_to(root)
                writer.write_files({target: bids.read_bytes(path)})
    if omitted := sorted(path.relative_to(root) for path in set(files) - set(copied_files)):
        log.info(
            "Left out %s (not a scan in a supported format): %s.",
            format_count(len(omitted), "file"),
            format_truncated_list(omitted, 20),
        )


def _write_description(root: Path, output_directory: Path, writer: OutputWriter) -> None:
    """Write the derivative's top-level files. Those of an earlier run may have been edited."""
    description = writer.operation.description
    contents = bids.build_dataset_files(root, output_directory, description)
    if writer.overwrite or not bids.is_srzoo_derivative(output_directory):
        writer.write_files(contents)
        return
    contents = {path: content for path, content in contents.items() if not path.exists()}
    if writer.result.written:
        extended = bids.extend_dataset_description(root, output_directory, description)
        contents[output_directory / DATASET_DESCRIPTION] = extended
    writer.write_files(contents, is_own=True)

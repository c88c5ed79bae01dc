"""`srzoo upscale` and `srzoo degrade`, which convert files and directories."""

import dataclasses
import re
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import tyro

from srzoo.batch.settings import DegradeSettings, UpscaleSettings
from srzoo.cli.display import console, show_progress
from srzoo.cli.flags import parse_flags
from srzoo.cli.imports import import_without_optional_dependencies
from srzoo.errors import SrzooError
from srzoo.progress import format_count
from srzoo.settings import format_flag


@dataclass(frozen=True, kw_only=True)
class _PathArguments:
    input_path: Annotated[tyro.conf.Positional[Path], tyro.conf.arg(metavar="IN")]
    """A NIfTI, Analyze, MGZ, NRRD, MHA, DICOM or raster image file, or a directory of them."""
    output_path: Annotated[tyro.conf.Positional[Path], tyro.conf.arg(metavar="OUT")]
    """The file to write, or a directory, which gets the same layout as IN."""


@dataclass(frozen=True, kw_only=True)
class UpscaleCommand(_PathArguments, UpscaleSettings):
    """Make thick slices thin with --voxel-size, or enlarge scans within their slices.

    The result overlays the original exactly.
    """


@dataclass(frozen=True, kw_only=True)
class DegradeCommand(_PathArguments, DegradeSettings):
    """Write the low-resolution images that `srzoo eval` simulates, for other tools to upscale."""


def run_upscale(argv: Sequence[str], program: str) -> None:
    """Run `srzoo upscale` with `argv`. `program` is its name in usage messages."""
    _run_operation(parse_flags(UpscaleCommand, _move_references_last(argv), program))


def _move_references_last(argv: Sequence[str]) -> list[str]:
    """Return `argv` with one `--reference` after the other flags, so that it consumes no path.

    If IN and OUT appear nowhere else, they are the last two paths that follow `--reference`.
    """
    end = argv.index("--") if "--" in argv else len(argv)
    tokens, references, is_reference = list[str](), list[str](), False
    for token in argv[:end]:
        flag, _, value = token.partition("=")
        if flag == "--reference":
            is_reference = not value
            references += [value] if value else []
        elif is_reference and not token.startswith("-"):
            references.append(token)
        else:
            is_reference = False
            tokens.append(token)
    if not references:
        if "--reference" in argv[:end]:
            raise SrzooError("--reference needs at least one file.")
        return list(argv)
    if not argv[end + 1 :] and not _has_positional(tokens):
        if len(references) < 3 and not {"-h", "--help"} & set(tokens):
            raise SrzooError("Give IN, OUT and at least one file for --reference.")
        tokens, references = [*references[-2:], *tokens], references[:-2]
    return [*tokens, "--reference", *references, *argv[end:]]


def _has_positional(tokens: Sequence[str]) -> bool:
    """Return whether any of `tokens` is neither a flag of `srzoo upscale` nor a flag's value."""
    fields = dataclasses.fields(UpscaleSettings)
    valued_flags = {format_flag(field.name) for field in fields if field.type is not bool}
    flag, is_first_value = "", False
    for token in tokens:
        if token.startswith("-"):
            flag, is_first_value = token.replace("_", "-"), True
            continue
        is_value = is_first_value and flag in valued_flags
        if flag == "--ensemble":
            is_value = token in ("+", "++")
        elif flag in ("--voxel-size", "--series"):
            is_value = is_value or bool(re.fullmatch(r"[\d.]+", token))
        if not is_value:
            return True
        is_first_value = False
    return False


def run_degrade(argv: Sequence[str], program: str) -> None:
    """Run `srzoo degrade` with `argv`. `program` is its name in usage messages."""
    _run_operation(parse_flags(DegradeCommand, argv, program))


def _run_operation(command: UpscaleCommand | DegradeCommand) -> None:
    import_without_optional_dependencies("nibabel")
    from srzoo.batch import commands

    paths = command.input_path, command.output_path
    with show_progress() as progress:
        if isinstance(command, UpscaleCommand):
            result = commands.run_upscaling(*paths, command, progress)
        else:
            result = commands.run_degradation(*paths, command, progress)
    if result.skipped:
        console.print(f"Skipped {format_count(len(result.skipped), 'file')}, already up to date.")
    for failure in result.failures:
        print(f"Error: {failure}", file=sys.stderr)
    if result.failures:
        raise SrzooError(
            f"{format_count(len(result.failures), 'file')} failed; "
            f"{len(result.written) + len(result.skipped)} finished."
        )

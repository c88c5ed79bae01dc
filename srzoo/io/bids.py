"""The files that accompany the images and sidecars in an output directory.

For a BIDS dataset they make the output a valid derivative. No identifying information is copied.
"""

import functools
import os
from importlib.metadata import version
from pathlib import Path
from typing import Any

from srzoo.atomic_io import write_atomically
from srzoo.errors import SrzooError
from srzoo.io import filenames, tables
from srzoo.io.bids_names import SOURCE_DATASET, derive_name, parse_entities
from srzoo.io.sidecars import (
    DATASET_DESCRIPTION,
    encode_json,
    load_bids_schema,
    normalise_field_names,
    read_json_object,
)

GRADIENT_SUFFIXES = (".bval", ".bvec")
STIMULI_DIRECTORY = "stimuli"
REPORT_PAGE, REPORT_TABLE = "report.html", "qc.csv"

_IGNORE_FILE = ".bidsignore"
_IGNORED_PATTERNS = (f"*{filenames.PREVIEW_SUFFIX}", REPORT_PAGE, REPORT_TABLE)

_REQUIRED_COLUMNS = {
    "events": "onset",
    "aslcontext": "volume_type",
    "dseg": "index",
    "participants": "participant_id",
    "sessions": "session_id",
}
"""The tables that are copied with their JSON descriptions, and a column that each must have."""
_RECORDINGS = ("physio", "stim")
"""Compressed tables without a header, which are copied unchanged."""

_SAFE_COLUMNS = {
    "participants": {"participant_id", "age", "sex", "handedness", "species", "strain", "group"},
    "sessions": {"session_id"},
}
"""The only columns that are copied from tables about people."""

_PIPELINE_FIELDS = ("Name", "Version", "CodeURL", "Container")
"""What is kept of an earlier pipeline. Its `Description` is free text."""

_README = (
    "srzoo made this dataset from a BIDS study. dataset_description.json gives the operation.\n\n"
    "Its images are estimates, for research and not for diagnosis. Sidecars and tables hold no "
    "identifying information. The study has the rest, and says how to cite it.\n"
)


def is_bids_dataset(root: Path) -> bool:
    """Return whether the directory `root` has a BIDS dataset description."""
    return (root / DATASET_DESCRIPTION).is_file()


@functools.cache
def _load_opaque_directories() -> set[str]:
    rules = load_bids_schema()["rules"]["directories"]
    return {x["name"] for kind in rules.values() for x in kind.values() if x.get("opaque")}


def is_auxiliary_file(path: Path, root: Path) -> bool:
    """Return whether `path`, below `root`, is in a BIDS dataset but cannot be one of its scans.

    These are raster images, and the files in directories such as `stimuli/` and `code/`.
    """
    parts = path.relative_to(root).parts
    depths = (
        depth for depth in range(len(parts)) if is_bids_dataset(root.joinpath(*parts[:depth]))
    )
    return any(
        filenames.get_suffix(path) in filenames.RASTER_FORMATS
        or parts[depth].lower() in _load_opaque_directories()
        for depth in depths
    )


def get_required_fields(image_path: Path) -> dict[str, Any]:
    """Return defaults for the fields that BIDS requires of the derivative `image_path`."""
    return {
        "SkullStripped": False,
        **({} if "_space-" in image_path.name else {"SpatialReference": "orig"}),
    }


def _split_table_name(path: Path) -> tuple[str, str]:
    """Return the BIDS suffix and the extension of `path`, in lower case."""
    suffix, _, extension = path.name.lower().rpartition("_")[2].partition(".")
    return suffix, extension


def is_copied_table(path: Path) -> bool:
    """Return whether `path` is a table, or a table's description, that a derivative gets."""
    suffix, extension = _split_table_name(path)
    is_table = suffix in _REQUIRED_COLUMNS and extension in ("tsv", "json")
    return is_table or (suffix in _RECORDINGS and extension in ("tsv.gz", "json"))


def get_table_name(path: Path, has_renamed_images: bool) -> str:
    """Return the name of the table `path` in a derivative.

    With `has_renamed_images`, a table that selects its images by `desc` or `res` follows them.
    """
    name = "".join(path.name.rpartition("_")[:2]) + ".".join(_split_table_name(path))
    follows_images = has_renamed_images and parse_entities(name).keys() & {"desc", "res"}
    return derive_name(name) if follows_images else name


def build_table(path: Path) -> tuple[bytes, list[str]]:
    """Return a derivative's copy of the table or description `path`, and the stimuli it names."""
    suffix, extension = _split_table_name(path)
    safe_columns = _SAFE_COLUMNS.get(suffix)
    if extension == "tsv.gz":
        return read_bytes(path), []
    if extension == "json":
        fields = read_json_object(path)
        if safe_columns:
            fields = {x.lower(): fields[x] for x in fields if x.lower() in safe_columns}
        elif suffix not in _RECORDINGS:
            fields = {tables.normalise_column_name(name): fields[name] for name in fields}
        return encode_json(fields), []
    table = tables.read_table(path, _REQUIRED_COLUMNS[suffix])
    table = tables.select_columns(table, safe_columns, path) if safe_columns else table
    stimuli = [row[table[0].index("stim_file")] for row in table[1:] if "stim_file" in table[0]]
    return tables.encode_table(table), stimuli


def read_bytes(path: Path) -> bytes:
    """Return the content of `path`, a file that is copied unchanged."""
    try:
        return path.read_bytes()
    except OSError as error:
        raise SrzooError(f"{path} cannot be read: {error.strerror}.") from error


def build_dataset_files(root: Path, output_directory: Path, description: str) -> dict[Path, bytes]:
    """Return the top-level files of a new derivative of `root` in `output_directory`.

    `description` names the operation.
    """
    fields = _describe_derivative(root, output_directory, description)
    return {
        output_directory / DATASET_DESCRIPTION: encode_json(fields),
        output_directory / "README": _README.encode(),
        output_directory / _IGNORE_FILE: "\n".join([*_IGNORED_PATTERNS, ""]).encode(),
    }


def extend_ignore_file(directory: Path) -> None:
    """If `directory` is a BIDS dataset, make the validator ignore a report and previews in it."""
    if is_bids_dataset(directory):
        path = directory / _IGNORE_FILE
        lines = tables.read_text(path).splitlines() if path.exists() else []
        if missing := [pattern for pattern in _IGNORED_PATTERNS if pattern not in lines]:
            write_atomically(path, "\n".join([*lines, *missing, ""]))


def is_srzoo_derivative(directory: Path) -> bool:
    """Return whether the dataset description in `directory` has srzoo as its latest pipeline."""
    if not is_bids_dataset(directory):
        return False
    pipelines = _get_pipelines(read_json_object(directory / DATASET_DESCRIPTION))
    return bool(pipelines) and pipelines[0]["Name"] == "srzoo"


def extend_dataset_description(root: Path, output_directory: Path, description: str) -> bytes:
    """Return the description in `output_directory`, a derivative of `root`, with this run added.

    `description` names the operation. Earlier runs and the user's own fields are kept.
    """
    existing = read_json_object(output_directory / DATASET_DESCRIPTION)
    fields = _describe_derivative(root, output_directory, description)
    current = fields["GeneratedBy"][0]
    pipelines = [current, *(entry for entry in _get_pipelines(existing) if entry != current)]
    return encode_json(fields | existing | {"GeneratedBy": pipelines})


def _get_pipelines(fields: dict[str, Any]) -> list[dict[str, Any]]:
    entries = fields.get("GeneratedBy")
    entries = entries if isinstance(entries, list) else [entries]
    return [entry for entry in entries if isinstance(entry, dict) and "Name" in entry]


def _describe_derivative(root: Path, output_directory: Path, description: str) -> dict[str, Any]:
    """Return the dataset description of the derivative of `root` in `output_directory`.

    The source's DOI identifies only the source. Its name, its authors and its path are free text.
    """
    source = normalise_field_names(read_json_object(root / DATASET_DESCRIPTION))
    doi, relative_path = source.get("DatasetDOI"), Path(os.path.relpath(root, output_directory))
    is_nested = set(relative_path.parts) == {".."}
    location = relative_path.as_posix() if is_nested else f"sourcedata/{SOURCE_DATASET}"
    has_doi_uri = isinstance(doi, str) and doi.startswith(("doi:", "https://"))
    earlier_pipelines = [
        {name: entry[name] for name in _PIPELINE_FIELDS if name in entry}
        for entry in _get_pipelines(source)
    ]
    pipeline = {"Name": "srzoo", "Version": version("srzoo"), "Description": description}
    return {
        "Name": "Results of srzoo",
        "BIDSVersion": load_bids_schema()["bids_version"],
        "DatasetType": "derivative",
        "GeneratedBy": [pipeline, *earlier_pipelines],
        "DatasetLinks": {SOURCE_DATASET: doi if has_doi_uri and not is_nested else location},
        **({"License": source["License"]} if "License" in source else {}),
        **({"SourceDatasets": [{"DOI": doi}]} if doi else {}),
    }

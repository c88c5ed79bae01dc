"""The names of files in a BIDS derivative, and the sidecar fields that refer to other files."""

import os
import re
from pathlib import Path
from typing import Any

from srzoo.io import filenames

IMAGE_LABEL = "srzoo"
ERROR_MAP_LABEL = "srzooError"
SOURCE_DATASET = "source"
"""The input dataset's name in BIDS URIs and in `DatasetLinks`."""

_STEM = re.compile(r"((?:[a-z]+-[^_]+_)+)([^_-]+)")


def parse_entities(name: str) -> dict[str, str]:
    """Return the label of each entity in the file name `name`, or nothing if it is not BIDS."""
    match = _STEM.fullmatch(name.partition(".")[0])
    return dict(re.findall(r"([a-z]+)-([^_]+)_", match[1])) if match else {}


def derive_name(name: str, label: str = IMAGE_LABEL) -> str:
    """Return the name of the result for the file `name`, whose `desc` entity ends in `label`.

    An earlier `desc` is kept as a prefix. `res` no longer applies, and also moves into `desc`, so
    that two resolutions of a scan get two names. A name that is not BIDS is returned unchanged.
    """
    if not (entities := parse_entities(name)):
        return name
    stem, dot, extension = name.partition(".")
    resolution = entities.pop("res", None)
    words = [entities.pop("desc", None), resolution and f"fromRes{resolution}", label]
    first, *others = filter(None, words)
    entities["desc"] = first + "".join(word[0].upper() + word[1:] for word in others)
    prefix = "".join(f"{key}-{value}_" for key, value in entities.items())
    return prefix + stem.rpartition("_")[2] + dot + extension


def has_derivative_entity(name: str) -> bool:
    """Return whether the file name `name` has an entity that raw images cannot have."""
    return bool(parse_entities(name).keys() & {"space", "res", "desc"})


def derive_intended_for(value: Any) -> Any:
    """Return the `IntendedFor` `value` with the names that its images have in the derivative."""
    if isinstance(value, list):
        return [derive_intended_for(item) for item in value]
    is_local = isinstance(value, str) and not re.match(r"bids:[^:]+:", value)
    if not is_local or filenames.get_suffix(Path(value)) not in filenames.VOLUME_SUFFIXES:
        return value
    directory, separator, name = value.replace("\\", "/").rpartition("/")
    return directory + separator + derive_name(name)


def get_source_uri(path: Path, root: Path) -> str | None:
    """Return the BIDS URI of `path` in the input dataset at `root`, or None if it is outside."""
    # Links are not resolved, since DataLad's files are links into its object store.
    relative_path = Path(os.path.relpath(path, root))
    is_outside = ".." in relative_path.parts or filenames.find_excluded_directory(relative_path)
    return None if is_outside else f"bids:{SOURCE_DATASET}:{relative_path.as_posix()}"

"""Matching a ground truth by name with its low-resolution file, its mask or a tool's output."""

import re
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable
from pathlib import Path
from typing import NamedTuple

from srzoo.errors import SrzooError
from srzoo.io import filenames
from srzoo.io.bids_names import IMAGE_LABEL
from srzoo.progress import format_truncated_list

_ROLE_DIRECTORY = re.compile(
    r"(\w*_)?(?P<role>hr|gt(?=mod)|gt$|lr)(mod\d+|[-_ ].*?|bic)?(x(?P<scale>\d))?"
)
_SCALE_DIRECTORY = re.compile(r"(x|image_srf_)(?P<scale>\d)")
_STEM = re.compile(
    r"(?P<key>.+?)(_srf_(?P<srf>\d))?([-_ ](?P<role>hr|gt|lr|sr)(bi)?)?([-_ ]?x(?P<scale>\d))?",
    re.DOTALL,  # A file name may hold a line break.
)
_DERIVED_LABEL = re.compile(rf"(_desc-|(?P<earlier>_desc-[^_]+?))({IMAGE_LABEL})+(?=_)")
"""What a BIDS derivative of srzoo's adds to a name."""
_ROLES = {"hr": "high_res", "gt": "high_res", "lr": "low_res"}


class PathTags(NamedTuple):
    """The tags in a path, by the naming conventions of the public benchmarks."""

    key: Path
    """The path without its tags and extension, in lower case."""
    role: str | None
    """`high_res`, `low_res`, or None if the path has neither tag."""
    scale: int | None


def parse_path_tags(relative_path: Path) -> PathTags:
    """Parse `relative_path`: directories such as `HR/` and `X2/`, and stems such as `0801x2`."""
    untagged, matches = [], []
    for name in map(str.lower, relative_path.parts[:-1]):
        if match := _ROLE_DIRECTORY.fullmatch(name) or _SCALE_DIRECTORY.fullmatch(name):
            matches.append(match)
        else:
            untagged.append(name)
    stem = _DERIVED_LABEL.sub(r"\g<earlier>", filenames.get_stem(relative_path).lower())
    matches += filter(None, [_STEM.fullmatch(stem)])
    tags = {tag: value for match in matches for tag, value in match.groupdict().items() if value}
    scale = tags.get("scale") or tags.get("srf")
    return PathTags(
        Path(*untagged, tags["key"]),
        _ROLES.get(tags.get("role", "")),
        int(scale) if scale else None,
    )


def index_files(
    directory: Path,
    get_keys: Callable[[Path], Iterable[Hashable]],
    hint: str,
    files: Iterable[Path] | None = None,
) -> Callable[[Path | str, Iterable[Hashable]], Path]:
    """Index the images below `directory`, and return the function `find_file(name, keys)`.

    `find_file` returns the file of the first of `keys` that is in the index. It raises an error
    that names `name` if there is no such file, or more than one.

    Args:
        directory: The directory to search.
        get_keys: Maps a file's path, relative to `directory`, to its keys.
        hint: The remedy, which ends each error message.
        files: The relative paths to index. By default all images below `directory`.
    """
    if not directory.is_dir():
        raise SrzooError(f"{directory}: no such directory. {hint}")
    if files is None:
        files = (
            image.relative_to(directory)
            for image in filenames.select_images(filenames.list_visible_files(directory))
        )
    index = defaultdict(set)
    for file in files:
        for key in get_keys(file):
            index[key].add(file)

    def find_file(name: Path | str, keys: Iterable[Hashable]) -> Path:
        matches = next((sorted(index[key]) for key in keys if key in index), None)
        if not matches:
            raise SrzooError(f"{directory} has no file for {name}. {hint}")
        if len(matches) > 1:
            raise SrzooError(
                f"{directory} has several files for {name}: {format_truncated_list(matches)}. "
                f"{hint}"
            )
        return directory / matches[0]

    return find_file


def index_paired_files(
    directory: Path, scale: int, files: Iterable[Path] | None = None
) -> Callable[[Path], Path]:
    """Return a function from a ground truth's relative path to its counterpart in `directory`.

    Files that are tagged with a scale other than `scale` are ignored. `files` are the candidates,
    relative to `directory`; by default all its images.
    """
    find_file = index_files(
        directory,
        lambda file: [tags.key] if (tags := parse_path_tags(file)).scale in (None, scale) else [],
        "Name a directory with exactly one file for each ground truth, under the same name; for "
        "low-resolution files the flag is --low.",
        files,
    )
    # The second key serves a flat directory of results, when the ground truths are in a tree.
    return lambda name: find_file(name, [key := parse_path_tags(name).key, Path(key.name)])

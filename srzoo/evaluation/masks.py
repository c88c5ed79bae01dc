"""Matching of each case with its file in the `--masks` directory."""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path

from srzoo.datasets.case import Case
from srzoo.datasets.file_matching import index_files
from srzoo.io.filenames import get_stem


def _get_token_prefixes(path: Path) -> list[tuple[str, ...]]:
    """Return the token prefixes of the relative `path`, then of its stem, longest first."""
    texts = (f"{path.parent.as_posix()}/{get_stem(path)}", get_stem(path))
    sequences = [tuple(re.findall(r"[^\W_]+", text.casefold())) for text in texts]
    prefixes = (tokens[:count] for tokens in sequences for count in range(len(tokens), 0, -1))
    return list(dict.fromkeys(prefixes))


def find_masks(
    directory: Path, cases: Sequence[Case], ground_truth_paths: Iterable[Path]
) -> dict[str, Path]:
    """Return the mask file in `directory` of each of `cases`, by case name.

    A case's mask shares the longest prefix with its name that no other subject's case has. The
    masks may be stored among the images, so `ground_truth_paths` are never taken as masks.
    """
    excluded = {path.resolve() for path in ground_truth_paths}
    find_file = index_files(
        directory,
        lambda path: [] if (directory / path).resolve() in excluded else _get_token_prefixes(path),
        "--masks needs one file for each case, whose name starts as that of the ground truth.",
    )
    subjects_by_prefix = defaultdict(set)
    for case in cases:
        for prefix in _get_token_prefixes(Path(case.name)):
            subjects_by_prefix[prefix].add(case.subject)

    def get_keys(case: Case) -> list[tuple[str, ...]]:
        # A prefix must contain the subject's tokens, or else be the entire file name.
        subject_tokens = set(_get_token_prefixes(Path(case.subject))[0])
        name_tokens = _get_token_prefixes(Path(Path(case.name).name))[0]
        return [
            prefix
            for prefix in _get_token_prefixes(Path(case.name))
            if len(subjects_by_prefix[prefix]) == 1
            and (subject_tokens <= set(prefix) or prefix == name_tokens)
        ]

    return {case.name: find_file(case.name, get_keys(case)) for case in cases}

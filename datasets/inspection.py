"""One pass over the cases before training or scoring, to find damaged and unusable files."""

import logging
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace

from srzoo.datasets.case import Case, CaseData, UnusableCaseError
from srzoo.datasets.degradation import DegradationConfig
from srzoo.datasets.digests import compute_digests
from srzoo.errors import SrzooError
from srzoo.parallel import map_threaded
from srzoo.progress import (
    Progress,
    format_count,
    format_truncated_list,
    no_progress,
    track_progress,
)

log = logging.getLogger(__name__)


def inspect_cases(
    cases: Sequence[Case],
    config: DegradationConfig,
    progress: Progress = no_progress,
    cache_bytes: float = 0,
) -> list[Case]:
    """Return those of `cases` that are usable under `config`, with their metadata and digests.

    Unusable cases are logged, and a damaged file raises. Reading is reported to `progress`. The
    first `cache_bytes` bytes of ground truth stay in memory, so that they are not read again.
    """

    def inspect_case(case: Case) -> tuple[Case, CaseData | UnusableCaseError | None]:
        if case.cached_metadata:
            return case, None
        try:
            case_data = case.read()
            return replace(
                case,
                cached_metadata=case_data.compute_metadata(config.preprocessing),
                validation_error=config.get_validation_error(case_data.ground_truth),
                digests=case.digests if case.is_synthetic else compute_digests(case_data),
            ), case_data
        except UnusableCaseError as error:
            return case, error

    usable, skipped = [], defaultdict(list)
    for case, result in track_progress(
        map_threaded(inspect_case, cases), "Reading", len(cases), progress
    ):
        if isinstance(result, UnusableCaseError):
            skipped[str(result)].append(case.name)
        elif result and (cache_bytes := cache_bytes - result.ground_truth.voxels.nbytes) >= 0:
            usable.append(replace(case, read=lambda cached=result: cached))  # type: ignore[misc]
        else:
            usable.append(case)
    for reason, names in skipped.items():
        log.warning("Skipped, as %s: %s.", reason, format_truncated_list(names))
    axes = Counter(filter(None, (case.metadata.axis_description for case in usable)))
    for description, count in axes.items():
        log.info("Slice axis %s: %s.", description, format_count(count, "case"))
    return usable


def require_scorable(cases: Iterable[Case]) -> None:
    """Raise for the first of the inspected `cases` that has a validation error."""
    for case in cases:
        if case.validation_error:
            raise SrzooError(f"Cannot score {case.name}. {case.validation_error}")

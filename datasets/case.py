"""The records that every dataset provides: cases, their voxels and their metadata."""

import hashlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np

from srzoo.errors import SrzooError
from srzoo.geometry import Volume
from srzoo.operators import SCAN, Preprocessing

Split = Literal["train", "validation", "test"]
SPLITS: tuple[Split, ...] = ("train", "validation", "test")


class UnusableCaseError(SrzooError):
    """A valid file that cannot be a ground truth, such as a mask. The message is the reason."""


class CaseMetadata(NamedTuple):
    """The properties of a case that are available without keeping its voxels in memory."""

    shape: tuple[int, ...]
    """After channel conversion, and before cropping to a multiple of the scale."""
    pixel_size: tuple[float, float] | None
    """In-plane, in mm. None if the file has no physical units."""
    axis_description: str
    """The slice axis and the reason for it, for the log. May be empty."""
    fingerprint: str
    """A digest of the sorted values: invariant to renaming, flipping or converting the file."""


class CaseDigests(NamedTuple):
    """Digests of the properties that affect a result, but not the fingerprint."""

    layout: str = ""
    """Of the ground truth's voxels in order, with their size and direction."""
    low_res: str = ""
    """Of the precomputed low-resolution image. Empty if there is none."""


@dataclass(frozen=True)
class CaseData:
    """The voxels of a case."""

    ground_truth: Volume
    """float32: a scan in scanner units, or a photo in 0..255."""
    low_res: np.ndarray | None = None
    """The precomputed low-resolution image, if the dataset has one."""
    axis_reason: str = ""
    """How the slice axis was chosen. Empty if it is not to be logged."""
    has_position: bool = False
    """Whether the file specifies a position in scanner coordinates."""
    other_scans: Mapping[str, Volume] = field(default_factory=dict)
    """The rest of its exam by case name, if `attach_other_scans` has added it."""

    def get_shape(self, preprocessing: Preprocessing) -> tuple[int, ...]:
        """Return the ground truth's shape after the channel conversion of `preprocessing`."""
        shape = self.ground_truth.voxels.shape
        return (*shape[:2], preprocessing.channels) if preprocessing.channels else shape

    def compute_metadata(self, preprocessing: Preprocessing = SCAN) -> CaseMetadata:
        """Return the metadata under `preprocessing`. Raise `UnusableCaseError` if it is blank."""
        values = np.sort(self.ground_truth.voxels.ravel("K"))
        # NaN and zero have several bit patterns: drop the first, and add 0 to turn -0 into 0.
        values = values[: values.searchsorted(np.float32("inf"))] + 0
        finite = values[values.searchsorted(np.float32("-inf"), side="right") :]
        if not finite.size or finite[-1] <= max(finite[0], 0):
            raise UnusableCaseError("blank")
        return CaseMetadata(
            self.get_shape(preprocessing),
            self.ground_truth.pixel_size,
            self.axis_reason and f"{self.ground_truth.slice_axis} ({self.axis_reason})",
            hashlib.sha256(values.data).hexdigest()[:16],
        )


@dataclass(frozen=True)
class Case:
    """A volume, a single slice or a photo, which is read on demand."""

    name: str
    subject: str
    """Empty before `identify_subjects`, unless the dataset or `--subject-pattern` declares it."""
    read: Callable[[], CaseData]
    split: Split | None = None
    """Initially set only if the dataset has predefined splits."""
    ixi_id: int | None = None
    is_synthetic: bool = False
    subject_path: Path = Path()
    """The part of the relative path from which the subject is inferred."""
    patient_id: str | None = None
    """The PatientID of a DICOM series."""
    study_uid: str | None = None
    """The StudyInstanceUID of a DICOM series, which identifies the visit."""
    cached_metadata: CaseMetadata | None = None
    """Set from a prepared dataset's index, or by `inspect_cases`."""
    digests: CaseDigests = CaseDigests()  # noqa: RUF009
    """Set by `inspect_cases`. Empty for prepared and synthetic cases, which never change."""
    validation_error: str | None = None
    """The reason why the case cannot be scored, if `inspect_cases` found one."""

    @property
    def metadata(self) -> CaseMetadata:
        """The metadata of an inspected case."""
        assert self.cached_metadata, f"inspect_cases has not been called on {self.name}."
        return self.cached_metadata


@dataclass(frozen=True)
class Dataset:
    """The cases of one `--data` value."""

    name: str
    cases: list[Case]
    assign_splits: Callable[[int], dict[str, Split]] | None = None
    """A benchmark's own split rule, which maps a seed to each subject's split."""
    has_low_res_files: bool = False
    """Whether the low-resolution images are read from the user's files."""
    unfiltered_cases: Sequence[Case] = ()
    """All images of a directory, of any image type. A legacy run may have trained on any."""

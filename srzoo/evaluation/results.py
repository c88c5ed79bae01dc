"""The results of an evaluation."""

from dataclasses import asdict, dataclass, field
from typing import Any

from srzoo.datasets.degradation import ReferenceType
from srzoo.datasets.loading import DATASET_NAMES
from srzoo.evaluation.scoring import Score
from srzoo.evaluation.statistics import Comparison, get_min_subject_count
from srzoo.operators import SliceProfile, ThickSlices
from srzoo.progress import format_count

_REFERENCE_DESCRIPTIONS = {
    "planes": "simulated stacks in the other planes",
    "contrasts": "the subject's other scans",
}


@dataclass(frozen=True)
class Conditions:
    """The settings of an evaluation. Scores are comparable only under equal conditions."""

    data: str
    protocol: str
    degradation: str
    split: str
    foreground: bool
    precomputed_inputs: bool
    """Whether the low-resolution images came from the user's files."""
    masks: bool = False
    """Whether the scores are restricted to the user's masks."""
    scale: int | None = None
    window: str | None = None
    slice_thickness: float | None = None
    slice_spacing: float | None = None
    axis: int | None = None
    slice_profile: SliceProfile | None = None
    references: list[ReferenceType] | None = None

    def to_dict(self) -> dict[str, Any]:
        """Return the fields under their keys in `results.json`."""
        stored_keys = {"precomputed_inputs": "ready_made"}
        return {stored_keys.get(name, name): value for name, value in asdict(self).items()}

    def describe_degradation(self) -> str:
        """Describe how the low-resolution inputs follow from the ground truth."""
        thickness, spacing, profile = self.slice_thickness, self.slice_spacing, self.slice_profile
        if thickness and spacing and profile:
            return str(ThickSlices(thickness, spacing, None, profile))
        window = f", {self.window} window" if self.window else ""
        return f"{self.degradation} ×{self.scale}{window}"


@dataclass(frozen=True)
class MethodSummary:
    """One method's costs, and its means: over each subject's cases, then over the subjects.

    The field names are keys in `results.json`.
    """

    label: str
    """The method's name without any directory, for the files that are meant to be shared."""
    psnr: float
    psnr_interval: float | None
    """The half-width of the 95% confidence interval, as for the other metrics."""
    ssim: float
    ssim_interval: float | None
    nrmse: float
    nrmse_interval: float | None
    hfen: float
    hfen_interval: float | None
    gain: float
    """The PSNR gain in dB over the first baseline: bicubic, or the spline for thick slices."""
    parameters: int | None = None
    multiply_adds: int | None = None
    """For an output of 1280×720, as the papers count them."""
    seconds: float | None = None
    """For one slice or photo of the first case."""
    trained_for: str | None = None
    """The model's training degradation, if it differs from the one that was scored."""
    seed_deviations: dict[str, float] | None = None
    """For the mean of several seeds: each metric's standard deviation over the seeds."""


@dataclass(frozen=True)
class Results:
    """The summaries, paired tests and per-case scores of an evaluation."""

    conditions: Conditions
    methods: dict[str, MethodSummary]
    comparisons: list[Comparison]
    scores: list[Score] = field(repr=False)
    excluded_count: int
    """The number of cases that were excluded because a checkpoint trained on their subject."""
    within_slice_count: int = 0
    """The number of 2D images and thick stacks, in whose own slices thick slices were simulated."""
    reference_case_count: int = 0
    """The number of cases that had a usable reference."""
    reference_methods: list[str] = field(default_factory=list)
    """The names of the methods that took references."""

    @property
    def case_count(self) -> int:
        return len({score.case for score in self.scores})

    @property
    def subject_count(self) -> int:
        return len({score.subject for score in self.scores})

    @property
    def can_be_significant(self) -> bool:
        """Whether there are paired tests, and enough subjects for one of them to give p < 0.05."""
        return bool(self.comparisons) and self.subject_count >= get_min_subject_count(
            len(self.methods)
        )

    def describe_degradation(self) -> str:
        """Describe the inputs, and say if their slices were simulated within the true slices."""
        description = self.conditions.describe_degradation()
        if not self.within_slice_count:
            return description
        is_partial = self.within_slice_count < self.case_count
        cases = f" in {self.within_slice_count} of {self.case_count} cases" * is_partial
        return f"{description}, simulated within the slice{cases}"

    def _describe_references(self) -> str:
        if not (types := self.conditions.references):
            return ""
        if not self.reference_methods:
            return " No method takes references."
        labels = ", ".join(self.methods[name].label for name in self.reference_methods)
        return (
            f" References for {labels}: {' and '.join(_REFERENCE_DESCRIPTIONS[x] for x in types)}, "
            f"in {self.reference_case_count} of {format_count(self.case_count, 'case')}."
        )

    @property
    def caption(self) -> str:
        """A description of the conditions that names no file."""
        conditions = self.conditions
        dataset = conditions.data if conditions.data in DATASET_NAMES else "own images"
        split = "all cases" if conditions.split == "all" else f"{conditions.split} split"
        inputs = "precomputed inputs, taken as " * conditions.precomputed_inputs
        region = ", inside the head" * conditions.foreground + ", inside masks" * conditions.masks
        caption = (
            f"Data: {dataset}, {split}; {format_count(self.case_count, 'case')} of "
            f"{format_count(self.subject_count, 'subject')}; "
            f"{inputs}{self.describe_degradation()}; {conditions.protocol} protocol{region}."
        )
        if self.within_slice_count:
            caption += (
                " A 2D image or a thick stack has no finer detail across its slices, so those "
                "scores are for an in-plane axis."
            )
        caption += self._describe_references()
        if len(self.methods) > 1 and not self.can_be_significant:
            caption += (
                " No test can reach significance with fewer than "
                f"{get_min_subject_count(len(self.methods))} subjects."
            )
        return caption

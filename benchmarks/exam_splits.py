"""The files on which `benchmarks.exams` measures, relative to its data directory."""

from typing import NamedTuple

HEAD_SHAPE, PROSTATE_SHAPE = (100, 100, 15), (60, 60, 11)


class RealExam(NamedTuple):
    """A real thick `stack`, and other scans of the same visit."""

    name: str
    stack: str
    references: list[str]
    crop_shape: tuple[int, int, int] = HEAD_SHAPE


class Split(NamedTuple):
    real_exams: list[RealExam]
    """The first is a T2 whose reference is a T1 with gadolinium."""
    ground_truth: str | None
    """A 3D scan of the first real exam, in the contrast of its stack."""
    heads: list[str]
    """3D scans of different people, with voxels of about 1 mm."""
    contrasts: tuple[str, str]
    """A 3D T2 and a 3D T1 of one person."""


def _list_head_exams(prefix: str) -> list[RealExam]:
    subject, references = prefix.rpartition("sub-")[2], [f"{prefix}_ce-gd_T1w.nii.gz"]
    return [
        RealExam(f"`{subject}`, {name}, with its 3D T1", f"{prefix}_acq-thick_{suffix}", references)
        for name, suffix in [("T2", "T2w.nii.gz"), ("FLAIR", "FLAIR.nii.gz")]
    ]


def _make_prostate_exam(prefix: str) -> RealExam:
    stack, *references = (f"{prefix}_acq-{plane}_T2w.nii.gz" for plane in ("tra", "cor", "sag"))
    name = f"`{prefix.rpartition('sub-')[2]}`, axial, with its coronal and sagittal stacks"
    return RealExam(name, stack, references, PROSTATE_SHAPE)


SPLITS = {
    "validation": Split(
        [
            *_list_head_exams("exams/validation/sub-remind03/sub-remind03"),
            _make_prostate_exam("exams/validation/sub-prostatex0207/sub-prostatex0207"),
        ],
        None,
        [
            "mr3d/validation/sub-aomic02_T1w.nii.gz",
            "multicontrast/validation/sub-arc2295_T2w.nii.gz",
            "mr3d/validation/sub-msx19_FLAIR.nii.gz",
        ],
        (
            "multicontrast/validation/sub-arc2295_T2w.nii.gz",
            "multicontrast/validation/sub-arc2295_T1w.nii.gz",
        ),
    ),
    "test": Split(
        [
            *_list_head_exams("exams/test/sub-remind02/sub-remind02"),
            _make_prostate_exam("thick/sub-prostate"),
        ],
        "exams/test/sub-remind02/sub-remind02_T2w.nii.gz",
        [f"mr3d/test/sub-{name}.nii.gz" for name in ("chop_T1w", "arc2208_T2w", "msx26_FLAIR")],
        (
            "exams/test/sub-remind10/sub-remind10_T2w.nii.gz",
            "exams/test/sub-remind10/sub-remind10_T1w.nii.gz",
        ),
    ),
}

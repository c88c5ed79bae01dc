"""The quality and the safety of through-plane upscaling, with and without reference scans.

usage: python -m benchmarks.exams DATA [--checkpoint NAME] [--split SPLIT] [--tables TABLE...]

DATA holds the files that benchmarks/exam_splits.py lists. Gains are in dB of PSNR over a spline.
Choose models on the validation split, and use the test split only to report.
"""

import argparse
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import nibabel as nib
import numpy as np

import srzoo
from benchmarks import exam_safety as safety
from benchmarks.exam_splits import SPLITS, Split
from benchmarks.hidden_slices import crop_stack, measure_hidden_slice_gain
from benchmarks.markdown import print_header, print_row
from benchmarks.real_exams import ThinStack
from benchmarks.simulated_exams import ReferenceNames, SimulatedExam
from benchmarks.slice_profiles import print_profile_table

REFERENCE_TITLES: dict[ReferenceNames, str] = {
    (): "alone",
    ("sagittal",): "with a sagittal stack",
    ("sagittal", "coronal"): "with a sagittal and a coronal stack",
    ("contrast",): "with its real 3D T1",
}


@dataclass
class ExamBenchmark:
    """The tables for `model` on one `split` of `directory`. They share their results."""

    model: srzoo.Model
    directory: Path
    split: Split
    figure_path: Path | None = None

    @cached_property
    def heads(self) -> list[SimulatedExam]:
        paths = [self.directory / name for name in self.split.heads]
        return [SimulatedExam.from_file(path, seed=seed) for seed, path in enumerate(paths)]

    @cached_property
    def contrast_exam(self) -> SimulatedExam:
        t2_name, t1_name = self.split.contrasts
        return SimulatedExam.from_file(self.directory / t2_name, self.directory / t1_name)

    @cached_property
    def thin_stack(self) -> ThinStack:
        _, stack, (reference,), _ = self.split.real_exams[0]
        return ThinStack.from_stack(
            self.model, self._load_image(stack), self._load_image(reference)
        )

    def _load_image(self, name: str) -> nib.Nifti1Image:
        return nib.load(self.directory / name)

    def measure_black_dots(self) -> tuple[float, float]:
        """Return `ThinStack.measure_black_dots` for the first real exam, and draw any figure."""
        scan = self._load_image(self.split.real_exams[0].references[0])
        enhanced = self.thin_stack.align_scan(scan)
        if self.figure_path:
            self.thin_stack.write_vessel_figure(enhanced, self.figure_path)
        return self.thin_stack.measure_black_dots(enhanced)

    def print_hidden_slices(self) -> None:
        """Print the gains on the hidden slices of real stacks."""
        print_header("Hidden slices of a real stack", "Gain alone, dB", "With the references")
        for exam in self.split.real_exams:
            stack = crop_stack(self._load_image(exam.stack), exam.crop_shape)
            references = list(map(self._load_image, exam.references))
            gains = (measure_hidden_slice_gain(self.model, stack, x) for x in ([], references))
            print_row(exam.name, *(f"{gain:+.2f}" for gain in gains))

    def print_real_truth(self) -> None:
        """Print the correlations with a real 3D scan, if the split has one."""
        if not self.split.ground_truth:
            print("\nThis split has no real 3D scan in the contrast of a stack.")
            return
        print_header("Correlation with a real 3D T2", "Spline", "Alone", "With the references")
        values = self.thin_stack.correlate_differences(self._load_image(self.split.ground_truth))
        print_row(self.split.real_exams[0].name, *(f"{value:.3f}" for value in values))

    def print_slice_profiles(self) -> None:
        """Print the gain for each true slice profile."""
        print_profile_table(self.model, [self.directory / name for name in self.split.heads])

    def print_simulated_exams(self) -> None:
        """Print the mean gains on simulated stacks."""
        print_header("Simulated exam", "Gain alone, dB", "With the references", "Worst")
        for names in filter(None, REFERENCE_TITLES):
            exams = [self.contrast_exam] if "contrast" in names else self.heads
            alone, gains = ([x.measure_gain(self.model, n) for x in exams] for n in ((), names))
            title = f"{', '.join(f'`{exam.name}`' for exam in exams)}, {REFERENCE_TITLES[names]}"
            print_row(title, *(f"{x:+.2f}" for x in (np.mean(alone), np.mean(gains), min(gains))))

    def print_safety(self) -> None:
        """Print each safety figure beside its bound."""
        print_header("Safety check", "Result", "Bound")
        for exam, other in zip(self.heads, [*self.heads[1:], self.heads[0]], strict=True):
            loss = safety.measure_other_person_loss(self.model, exam, other)
            title = f"`{exam.name}` with another person's scan, against no reference"
            print_row(title, "refused" if loss is None else f"{-loss:+.2f} dB", "-0.15, or refused")
        for exam, name in [(self.contrast_exam, "contrast"), (self.heads[0], "sagittal")]:
            self._print_reference_safety(exam, name)
        print_row(
            "Voxels that a T1 with gadolinium darkens: in its vessels; elsewhere",
            "; ".join(f"{fraction:.2%}" for fraction in self.measure_black_dots()),
            "inspect `--vessel-figure`",
        )
        for names, title in REFERENCE_TITLES.items():
            exams = [self.contrast_exam] if "contrast" in names else self.heads
            if exams[0].get_result(self.model, names).error_map is not None:
                values = np.array([safety.measure_error_map(self.model, x, names) for x in exams])
                correlations, ratios = (", ".join(f"{x:.2f}" for x in row) for row in values.T)
                print_row(f"Error map {title}: rank correlation", correlations, "at least 0.55")
                print_row(f"Error map {title}: its mean over the true one", ratios, "0.8 to 1.25")

    def _print_reference_safety(self, exam: SimulatedExam, name: str) -> None:
        title = f"`{exam.name}` {REFERENCE_TITLES[name,]}"
        error = safety.measure_registration_error(exam, name)
        print_row(f"{title} that is 2 mm off: registration error", f"{error:.2f} mm", "under 0.3")
        copied = safety.measure_copied_contrast(self.model, exam, name)
        print_row(f"{title}: lesions in the reference alone appear", f"{copied:.1%}", "at most 10%")
        alone, kept = (safety.measure_kept_contrast(self.model, exam, x) for x in ((), (name,)))
        bound = f"at least {alone - 0.03:.1%}, 3 points below no reference"
        print_row(f"{title}: lesions in the input alone are kept", f"{kept:.1%}", bound)


TABLES = {
    "hidden-slices": ExamBenchmark.print_hidden_slices,
    "real-truth": ExamBenchmark.print_real_truth,
    "slice-profiles": ExamBenchmark.print_slice_profiles,
    "simulated-exams": ExamBenchmark.print_simulated_exams,
    "safety": ExamBenchmark.print_safety,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--checkpoint", default="mri")
    parser.add_argument("--split", choices=SPLITS, default="test")
    parser.add_argument("--tables", nargs="+", choices=TABLES, default=list(TABLES))
    parser.add_argument("--vessel-figure", type=Path, help="a PNG file that the safety table draws")
    arguments = parser.parse_args()
    model, split = srzoo.load(arguments.checkpoint), SPLITS[arguments.split]
    benchmark = ExamBenchmark(model, arguments.data, split, arguments.vessel_figure)
    for name, print_table in TABLES.items():
        if name in arguments.tables:
            print_table(benchmark)


if __name__ == "__main__":
    main()

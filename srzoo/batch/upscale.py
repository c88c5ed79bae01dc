"""The operation of `srzoo upscale`: it plans each scan, with the other scans of its exam."""

import hashlib
import logging
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from pathlib import Path

from srzoo.atomic_io import hash_file
from srzoo.batch.exam_grouping import group_by_exam, make_layout_error
from srzoo.batch.exam_scans import ExamScans
from srzoo.batch.inputs import Input, find_single_input
from srzoo.batch.joint_exam import JointExam, assign_alone
from srzoo.batch.named_exam import NamedExam, require_one_exam
from srzoo.batch.operation import FileOperation, Output, WritePlan
from srzoo.batch.report.records import RecordStore
from srzoo.batch.settings import UpscaleSettings
from srzoo.batch.upscaled_scan import UpscaledScan, upscale_scan
from srzoo.errors import SrzooError
from srzoo.geometry import ImageType
from srzoo.inference.loading import load
from srzoo.inference.options import UpscaleOptions
from srzoo.inference.plan import Plan, log_flag, make_plan
from srzoo.inference.quality import add_self_check, describe_metadata
from srzoo.inference.references import Exam, Reference
from srzoo.io import Scan
from srzoo.io.dicom import SeriesPart
from srzoo.progress import Progress

log = logging.getLogger(__name__)


class UpscaleOperation(FileOperation):
    """Upscales each scan under `options` with the model of `settings`, reporting to `progress`.

    With `records`, each scan also gets a self-check and a record for the report.
    """

    is_upscaling = True

    def __init__(
        self,
        settings: UpscaleSettings,
        options: UpscaleOptions,
        progress: Progress,
        records: RecordStore | None,
    ) -> None:
        self._records = records
        self._settings, self._options, self._progress = settings, options, progress
        self._references = [find_single_input(Path(x), "--reference") for x in settings.reference]
        self._like = find_single_input(settings.like, "--like") if settings.like else None
        self.named_inputs = [*self._references, *([self._like] if self._like else [])]
        self.aligns_scans = settings.joint or bool(self._like)

        model = load(settings.checkpoint, scale=settings.scale, precision=settings.precision)
        model.validate_options(options)
        self._model, self.accepts_photos = model, model.preprocessing.channels == 3
        self._validate_model()
        self.description = model.get_description(options)
        if self._like and not options.voxel_size:
            self.description = f"srzoo {model.name[:48]} like {model.get_digest(options, 'slices')}"
        self._may_suggest_voxel_size = not (options.voxel_size or self._like)
        self._exam: JointExam | NamedExam | None = None
        self._content_hashes: dict[Path, bytes] = {}

    def _validate_model(self) -> None:
        model = self._model
        if self.accepts_photos and (self.named_inputs or self.aligns_scans):
            raise SrzooError(f"{model.name} is for photos, which cannot be aligned with scans.")
        if self._references and not self._like and not model.reference_slots:
            raise SrzooError(f"{model.name} takes no references. Use --checkpoint mri.")
        if self._settings.error_map:
            member = model.get_through_plane_model()
            if not (member and member.module.predicts_error):
                raise SrzooError(
                    f"{model.name} does not predict its error. Use mri, or omit --error-map."
                )

    def group_inputs(self, inputs: list[Input], root: Path) -> list[list[Input]]:
        """Split `inputs`, the scans below `root`, into exams, or raise if that is not possible."""
        if len(inputs) > 1 and self._settings.joint:
            if None in (groups := group_by_exam(inputs, root)):
                raise make_layout_error("--joint", groups[None], root)
            return list(groups.values())
        if len(inputs) > 1 and self.named_inputs:
            flag = "--reference" if self._references else "--like"
            require_one_exam(inputs, root, self.named_inputs, flag)
        return [inputs]

    @contextmanager
    def open_group(self, inputs: list[Input]) -> Iterator[None]:
        """Keep the scans of the exam `inputs` and their motions until the block ends."""
        with ExamScans() as scans:
            try:
                if self._settings.joint:
                    self._exam = JointExam(scans, inputs, self._options)
                elif self.named_inputs:
                    self._exam = NamedExam(
                        scans, inputs, self._references, self._like, self._options
                    )
                    if len(inputs) > 1 and self._model.reference_slots:
                        self._exam.register_references()
                yield
            finally:
                self._exam = None

    def open_input(self, item: Input) -> AbstractContextManager[list[SeriesPart]]:
        """Return a context that yields the scans of `item`. An exam has already opened them."""
        if self._exam:
            return nullcontext(self._exam.scans.open_input(item)[0])
        return super().open_input(item)

    def hash_dependencies(self, item: Input) -> bytes:
        """Return a digest of the other scans and the gradients that the result for `item` uses."""
        if not self._exam:
            return b""
        digest = hashlib.sha256(b"joint" if self._settings.joint else b"named")
        for role, other in self._exam.list_dependencies(item):
            if other.path not in self._content_hashes:
                self._content_hashes[other.path] = other.hash_content()
            digest.update(repr(role).encode() + self._content_hashes[other.path])
        digest.update(b"".join(map(hash_file, item.list_gradient_files())))
        return digest.digest()

    def list_missing_files(self, output: Output) -> list[Path]:
        """List the preview and the error map of `output`, if they are requested and not current."""
        paths = []
        if self._settings.preview and not (output.is_current and output.preview_path.exists()):
            paths.append(output.preview_path)
        if self._settings.error_map and not (output.is_current and output.has_error_map()):
            paths.append(output.error_map_path)
        return paths

    def is_finished(self, output: Output) -> bool:
        """Return whether the image of `output`, its extra files and its record are up to date."""
        return super().is_finished(output) and not self._needs_record(output)

    def _needs_record(self, output: Output) -> bool:
        return bool(self._records and not (output.is_current and self._records.is_current(output)))

    def _assign_exam(self, scan: Scan, output: Output) -> tuple[Exam, UpscaleOptions]:
        is_slice = scan.grid.in_mm and min(scan.grid.shape) == 1
        if is_slice and not output.is_only_scan and (self._options.voxel_size or self._like):
            return assign_alone(scan, self._options, "it is a single slice")
        if self._exam:
            return self._exam.assign(self._exam.scans.get_member(scan))
        return Exam(), self._options

    def make_write_plan(self, scan: Scan, output: Output) -> WritePlan | None:
        """Validate upscaling `scan` to `output`. The returned plan runs the model."""
        exam, options = self._assign_exam(scan, output)
        plan = make_plan(scan, self._model, options, exam)
        extra_paths = self.list_missing_files(output)
        if output.error_map_path in extra_paths and not plan.has_error_map:
            _report_missing_error_map(plan, output)
            extra_paths.remove(output.error_map_path)
        needs_record = self._needs_record(output) or output.error_map_path in extra_paths
        records = self._records if needs_record else None
        if output.is_current and not extra_paths and not records:
            return None
        if records:
            plan = add_self_check(plan)
            if (check := plan.metadata.self_check) and check.flag:
                log_flag(scan, check.flag)

        def write_outputs() -> None:
            upscaled = upscale_scan(plan, output, extra_paths, self._progress)
            if records:
                records.write_record(upscaled, _list_registered_scans(plan, exam))
            self._log_scan(upscaled, extra_paths)

        motion = plan.metadata.motion
        grid = plan.output_grid.transform(motion) if motion else plan.output_grid
        is_realigned = grid.get_changed_axes(scan.grid.with_voxel_size(grid.voxel_size))
        return WritePlan(
            write_outputs,
            grid,
            plan.first_volume.slice_axis,
            extra_paths=extra_paths,
            like_path=Path(exam.like.name) if exam.like and is_realigned else None,
            reference_paths=[Path(reference.name) for reference in plan.metadata.references],
            quality_fields=describe_metadata(plan) if records or not output.is_current else {},
            flags=plan.metadata.flags,
        )

    def _log_scan(self, upscaled: UpscaledScan, extra_paths: list[Path]) -> None:
        """Log the finished scan `upscaled`, or only its `extra_paths` if the image was current."""
        if upscaled.output.is_current:
            added = " and ".join(map(str, extra_paths)) or f"{upscaled.output.path} to the report"
            log.info("Added %s.", added)
            return
        lines, volume = [upscaled.summarise()], upscaled.plan.first_volume
        if check := upscaled.plan.metadata.self_check:
            lines.append(f"Self-check on hidden slices: {check.gain:+.2f} dB against a spline.")
        grid = volume.grid
        *pixel_size, spacing = grid.voxel_size
        is_thick = grid.in_mm and grid.shape[2] > 1 and spacing >= max(2, 1.5 * max(pixel_size))
        if is_thick and volume.image_type is ImageType.INTENSITY and self._may_suggest_voxel_size:
            self._may_suggest_voxel_size = False
            lines.append(
                f"Its slices are still {spacing:.3g} mm apart. To thin them, add --voxel-size 1."
            )
        log.info("%s", "\n  ".join(lines))


def _list_registered_scans(plan: Plan, exam: Exam) -> list[Reference]:
    """List the references of `plan`, or without any the scan of `exam` whose grid it gets."""
    if plan.metadata.references or not exam.like:
        return list(plan.metadata.references)
    return [replace(Reference.from_scan(exam.like), motion=plan.metadata.motion)]


def _report_missing_error_map(plan: Plan, output: Output) -> None:
    image_type = plan.first_volume.image_type
    is_intensity = image_type is ImageType.INTENSITY
    reason = "no network makes its slices thinner" if is_intensity else f"it is {image_type.value}"
    message = f"{plan.scan.name} has no error map, as {reason}."
    if output.is_only_scan:
        raise SrzooError(f"{message} Omit --error-map.")
    log.info("%s", message)

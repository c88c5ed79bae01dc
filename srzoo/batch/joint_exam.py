"""`--joint`: an exam whose scans are each other's references, and whose outputs share a grid."""

import logging
import math
import re
from dataclasses import replace
from functools import cached_property
from pathlib import Path

from srzoo.batch.exam_scans import ExamScans, Member
from srzoo.batch.inputs import Input
from srzoo.estimation.registration import RegistrationError
from srzoo.geometry import ImageType
from srzoo.inference.options import UpscaleOptions
from srzoo.inference.references import Exam
from srzoo.io import Scan, filenames, sidecars

log = logging.getLogger(__name__)

MIN_SLICE_COUNT = 4
"""A stack with fewer slices is a localiser."""
MIN_ANCHOR_EXTENT = 0.5
"""The anchor's field of view, as a fraction of the exam's largest by volume."""
_LOCALISER = re.compile(r"locali[sz]er|scout", re.IGNORECASE)


def _find_obstacle(member: Member) -> str | None:
    """Return why `member` cannot take part in an exam, or None if it can."""
    scan, stem = member.scan, filenames.get_stem(Path(member.scan.name))
    if not scan.has_world_position:
        return "it has no position in the scanner"
    if min(scan.grid.shape) == 1:
        return "it is a single slice"
    if member.image_type is None:
        return "it cannot be read as a reference"
    fields = scan.sidecar().fields
    text = f"{stem} {fields.get('SeriesDescription')} {fields.get('ImageType')}"
    if min(scan.grid.shape) < MIN_SLICE_COUNT or _LOCALISER.search(text):
        return "it is a localiser"
    if member.image_type is ImageType.VECTORS:
        return "its vectors would not be rotated"
    if sidecars.requires_own_axes(fields, stem):
        return "its phase encoding or slice timing applies only on its own axes"
    return None


def _measure_extent(member: Member) -> float:
    """Return the volume of the field of view of `member`, in mm³."""
    return float(math.prod(member.scan.grid.voxel_size * member.scan.grid.shape))


class JointExam:
    """Gives each of `inputs`, opened in `scans`, the others as references and the anchor's grid."""

    def __init__(self, scans: ExamScans, inputs: list[Input], options: UpscaleOptions) -> None:
        self.scans, self._options = scans, options
        members = scans.open_members(inputs, options.labels)
        self._images = [x for x in members if x.is_intensity and not _find_obstacle(x)]

    def list_dependencies(self, item: Input) -> list[tuple[str, Input]]:
        """List the scans that determine the result for `item`, each with its file name."""
        return [(image.item.path.name, image.item) for image in self._images]

    @cached_property
    def _anchor(self) -> Member:
        """The finest image with a large field of view, passing over any that aligns with none."""
        min_extent = MIN_ANCHOR_EXTENT * max(map(_measure_extent, self._images))

        def rank_image(image: Member) -> tuple[float, ...]:
            sizes, extent = image.scan.grid.voxel_size.round(2), _measure_extent(image)
            return extent < min_extent, sizes.max(), sizes.prod().round(4), -round(extent)

        images = sorted(self._images, key=rank_image)
        aligned = (x for x in images if any(self._can_align(y, x) for y in images if y is not x))
        anchor = next(aligned, images[0])
        log.info("The exam of %s gets the grid of that scan.", anchor.scan.name)
        return anchor

    def _can_align(self, member: Member, other: Member) -> bool:
        try:
            self.scans.find_motion(member, other)
        except RegistrationError:
            return False
        return True

    def assign(self, member: Member) -> tuple[Exam, UpscaleOptions]:
        """Return the other scans for `member`, and the options to upscale it with."""
        if obstacle := _find_obstacle(member):
            return assign_alone(member.scan, self._options, obstacle)
        image = member
        if not member.is_intensity:
            if not (images := member.select_images_on_grid(self._images)):
                return assign_alone(
                    member.scan, self._options, "no image of its exam lies on its grid"
                )
            image = self.scans.select_followed_image(member, images, self._anchor)
            log.info("%s follows %s.", member.scan.name, image.scan.name)
        try:
            motion = self.scans.find_motion(image, self._anchor)
        except RegistrationError as error:
            reason = f"it cannot be aligned with {self._anchor.scan.name}: {error}"
            return assign_alone(member.scan, self._options, reason)
        references = self.scans.make_references(member, self._images if member is image else [])
        if image is self._anchor:
            return Exam(references), self._options
        return Exam(references, self._anchor.scan, motion), self._options


def assign_alone(scan: Scan, options: UpscaleOptions, reason: str) -> tuple[Exam, UpscaleOptions]:
    """Return an empty exam and the `options` that apply to `scan`, and warn with `reason`."""
    if not (is_stack := scan.grid.in_mm and min(scan.grid.shape) > 1):
        options = replace(options, voxel_size=None, slice_thickness=None, slice_profile=None)
    scope = "on its own grid" if is_stack else "within its slices"
    log.warning("%s is upscaled alone, %s, as %s.", scan.name, scope, reason)
    return Exam(), options

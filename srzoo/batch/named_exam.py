"""`--reference` and `--like`: an exam whose other scans the user names."""

import itertools
import logging
from collections.abc import Sequence
from pathlib import Path

from srzoo.batch.exam_grouping import group_by_exam, identify_exam, make_layout_error
from srzoo.batch.exam_scans import ExamScans, Member
from srzoo.batch.inputs import Input, list_sibling_volumes
from srzoo.errors import SrzooError
from srzoo.estimation.registration import RegistrationError
from srzoo.geometry import ImageType, RigidTransform
from srzoo.inference.options import UpscaleOptions
from srzoo.inference.references import Exam
from srzoo.progress import format_truncated_list

log = logging.getLogger(__name__)


def require_one_exam(inputs: list[Input], root: Path, named: Sequence[Input], flag: str) -> None:
    """Raise unless `inputs`, below `root`, and the scans `named` by `flag` are of one exam."""
    groups = group_by_exam(inputs, root)
    if list(groups) == [None] and _has_one_image(inputs):
        return
    if None in groups:
        raise make_layout_error(flag, groups[None], root)
    if len(groups) > 1:
        names = format_truncated_list([x[0].path.relative_to(root) for x in groups.values()], 3)
        raise SrzooError(
            f"{flag} is for one person and visit, and {root} holds {len(groups)} exams, those of "
            f"{names}. Give one exam's directory as the input, or use --joint instead."
        )
    if strangers := [x.path for x in named if _is_other_exam(x, inputs[0])]:
        raise SrzooError(
            f"{format_truncated_list(strangers)} is of another person or visit than the scans in "
            f"{root}. Give {flag} scans of the same exam."
        )


def _has_one_image(inputs: list[Input]) -> bool:
    """Return whether at most one of `inputs` is an intensity image, as in a scan with its masks."""

    def is_image(item: Input) -> bool:
        with ExamScans() as scans:
            return any(member.is_intensity for member in scans.open_members([item]))

    return len(list(itertools.islice(filter(is_image, inputs), 2))) < 2


def _is_other_exam(item: Input, other: Input) -> bool:
    first, second = (identify_exam(x, x.path.parent) for x in (item, other))
    return bool(first and second and first.contradicts(second))


class NamedExam:
    """Gives each of `inputs` the scans `references` and `like`, all opened in `scans`.

    A named scan that is unreadable or no intensity image is an error on construction.
    """

    def __init__(
        self,
        scans: ExamScans,
        inputs: list[Input],
        references: Sequence[Input],
        like: Input | None,
        options: UpscaleOptions,
    ) -> None:
        self.scans, self._options, self._is_single = scans, options, len(inputs) == 1
        self._members = scans.open_members(inputs, options.labels)
        self._references = [*dict.fromkeys(self._open_image(x, "--reference") for x in references)]
        self._like = self._open_image(like, "--like") if like else None
        for item in references:
            if _is_other_exam(item, inputs[0]):
                log.warning("%s is of another person or visit than %s.", item.path, inputs[0].path)

    def _open_image(self, item: Input, flag: str) -> Member:
        members = self.scans.open_input(item)[1]
        if image := next((member for member in members if member.is_intensity), None):
            return image
        image_type = members[0].read_reference().volume.image_type
        raise SrzooError(
            f"{members[0].scan.name} is {image_type.value}, and {flag} needs an intensity image, "
            "which can be registered. Give the image that it belongs to."
        )

    def register_references(self) -> None:
        """Register each reference to each intensity image, and raise if any pair fails."""
        images = (member for member in self._members if member.is_intensity)
        for image, reference in itertools.product(images, self._references):
            try:
                self.scans.find_motion(image, reference)
            except RegistrationError as error:
                raise SrzooError(
                    f"{reference.scan.name} cannot be used as a reference for {image.scan.name}: "
                    f"{error}. Remove it from --reference."
                ) from error

    def list_dependencies(self, item: Input) -> list[tuple[str, Input]]:
        """List the other scans that determine the result for `item`, each with its role."""
        dependencies = [("reference", member.item) for member in self._references]
        if self._like:
            masks = (
                x for x in self.scans.open_members([item]) if x.image_type and not x.is_intensity
            )
            images = [image.item for mask in masks for image in self._find_images(mask)]
            dependencies += [("like", self._like.item), *((x.path.name, x) for x in images)]
        return dependencies

    def assign(self, member: Member) -> tuple[Exam, UpscaleOptions]:
        """Return the other scans for `member`, and the options to upscale it with."""
        like = self._like.scan if self._like else None
        if member.image_type in (None, ImageType.VECTORS):  # Planning says what is wrong with it.
            references = [reference.read_reference() for reference in self._references]
            return Exam(references, like, is_strict=True), self._options
        others = self._references if member.is_intensity else []
        motion = self._find_like_motion(member, self._like) if self._like else None
        references = self.scans.make_references(member, others)
        return Exam(references, like, motion, is_strict=True), self._options

    def _find_images(self, mask: Member) -> list[Member]:
        """Return the images on the grid of `mask` that it may follow."""
        assert self._like
        if not self._is_single:
            others = dict.fromkeys([*self._members, *self._references, self._like])
            return mask.select_images_on_grid(others)
        if images := mask.select_images_on_grid([*self._members, *self._references]):
            return images
        siblings = (
            x for x in list_sibling_volumes(mask.item.path) if not _is_other_exam(x, mask.item)
        )
        return mask.select_images_on_grid(
            dict.fromkeys([*self.scans.open_members(siblings), self._like])
        )

    def _find_like_motion(self, member: Member, like: Member) -> RigidTransform:
        image, name = member, member.scan.name
        if not member.is_intensity:
            if not (images := self._find_images(member)):
                raise SrzooError(
                    f"{name} is {member.read_reference().volume.image_type.value}, which cannot be "
                    "registered, and no image beside it lies on its grid. Give its image as "
                    "--reference, and it will follow that image."
                )
            image = self.scans.select_followed_image(member, images, like)
            log.info("%s follows %s.", name, image.scan.name)
        try:
            return self.scans.find_motion(image, like)
        except RegistrationError as error:
            raise SrzooError(f"{name} cannot be aligned with {like.scan.name}: {error}.") from error
